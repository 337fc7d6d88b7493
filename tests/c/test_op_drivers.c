// The operator table, and the drivers on edges whose types are not known at load.
#include "ops/builder.h"
#include "support/check.h"

static void every_descriptor_is_whole_and_found(void **state) {
    (void)state;
    for (fr_opcode code = OP_UNKNOWN + 1; code < OP_COUNT; code++) {
        assert_ptr_equal(fr_op_find(fr_opcode_domain(code), fr_opcode_name(code), FR_NEWEST_OPSET),
                         fr_opcode_is_inner(code) ? NULL : fr_op_of(code));
        for (int opset = fr_op_of(code)->since; opset <= FR_NEWEST_OPSET; opset++) {
            const fr_op *op = fr_op_version(code, opset);
            // An inner operator that only `cpu` runs needs no evaluation.
            if (fr_opcode_is_inner(code) && !op->expand && op->shapes) continue;
            assert_true(!op->shapes == !op->evaluate);
            assert_true(op->evaluate || op->evaluate_values || (op->expand && op->types) || op->flags & FR_OP_CONTROL);
        }
        for (const fr_change *change = fr_op_of(code)->history; change && change->opset; change++)
            assert_true(!change[1].opset || change->opset < change[1].opset);
    }
    assert_in_range(OP_COUNT, 200, 1000);
    assert_false(fr_op_find("", "Add", 6)->flags & FR_OP_ELEMENTWISE);
    assert_ptr_equal(fr_op_find("", "Add", FR_NEWEST_OPSET + 1), fr_op_find("", "Add", 7));
    assert_true(fr_op_find("", "Add", 7)->flags & FR_OP_ELEMENTWISE);
    assert_null(fr_op_find("", "Trilu", 13));
    assert_null(fr_op_find("com.example", "Add", 13));
}

static ferrule_meaning moved(fr_opcode opcode, int inputs, const char *attribute, int from, int to) {
    fr_edge edge = {0}, *edges[] = {&edge, &edge, &edge, &edge};
    fr_node node = {.domain = "",
                    .opcode = opcode,
                    .opset = from,
                    .inputs = edges,
                    .input_count = inputs,
                    .attributes = &(fr_attribute){attribute},
                    .attribute_count = attribute != NULL};
    return ferrule_node_meaning_at(&node, to);
}

// The expected answers are from ONNX's changelog.
static void history_says_which_nodes_may_change_opset(void **state) {
    (void)state;
    assert_int_equal(moved(OP_Softmax, 1, NULL, 13, 26), FERRULE_MEANING_SAME);
    assert_int_equal(moved(OP_Softmax, 1, NULL, 12, 13), FERRULE_MEANING_CHANGED);
    assert_int_equal(moved(OP_Softmax, 1, NULL, 13, 12), FERRULE_MEANING_CHANGED);
    // Negative indices came at opset 11, which affects only a move backwards.
    assert_int_equal(moved(OP_Gather, 2, NULL, 9, 26), FERRULE_MEANING_SAME);
    assert_int_equal(moved(OP_Gather, 2, NULL, 26, 9), FERRULE_MEANING_CHANGED);
    // The reductions "max" and "min" came at opset 18.
    assert_int_equal(moved(OP_ScatterND, 3, NULL, 26, 16), FERRULE_MEANING_SAME);
    assert_int_equal(moved(OP_ScatterND, 3, "reduction", 26, 16), FERRULE_MEANING_CHANGED);
    // An attribute, an input or a whole operator that came later.
    assert_int_equal(moved(OP_Reshape, 2, NULL, 26, 13), FERRULE_MEANING_SAME);
    assert_int_equal(moved(OP_Reshape, 2, "allowzero", 26, 13), FERRULE_MEANING_UNKNOWN);
    assert_int_equal(moved(OP_Pad, 3, NULL, 18, 13), FERRULE_MEANING_SAME);
    assert_int_equal(moved(OP_Pad, 4, NULL, 18, 13), FERRULE_MEANING_UNKNOWN);
    assert_int_equal(moved(OP_Gelu, 1, NULL, 26, 19), FERRULE_MEANING_UNKNOWN);
    assert_int_equal(moved(OP_UNKNOWN, 1, NULL, 26, 19), FERRULE_MEANING_UNKNOWN);
    // Selu's defaults changed at opset 6, and Concat lost its default axis at 4.
    assert_int_equal(moved(OP_Selu, 1, NULL, 5, 13), FERRULE_MEANING_CHANGED);
    assert_int_equal(moved(OP_Concat, 2, NULL, 3, 13), FERRULE_MEANING_UNKNOWN);
    // Of keys that are repeated, the last counts from version 4.
    assert_int_equal(moved(OP_ML_LabelEncoder, 1, NULL, 2, 4), FERRULE_MEANING_CHANGED);
}

// Before opset 24, an infinity became NaN in the types that have no negative zero.
static void only_some_casts_changed_at_opset_24(void **state) {
    (void)state;
    fr_edge result = {0};
    fr_node node = {.domain = "", .opset = 23, .outputs = (fr_edge *[]){&result}, .output_count = 1};
    for (int like = 0; like <= 1; like++) {
        node.opcode = like ? OP_CastLike : OP_Cast;
        result.type.dtype = FERRULE_FLOAT8_E4M3FN;
        assert_int_equal(ferrule_node_meaning_at(&node, 24), FERRULE_MEANING_SAME);
        result.type.dtype = FERRULE_FLOAT8_E4M3FNUZ;
        assert_int_equal(ferrule_node_meaning_at(&node, 24), FERRULE_MEANING_CHANGED);
        assert_int_equal(ferrule_node_meaning_at(&node, 19), FERRULE_MEANING_SAME);
    }
}

static ferrule_value *scalar(ferrule_dtype dtype, void *element) {
    ferrule_value *value = NULL;
    assert_ok(fr_value_from_tensor(&(fr_tensor){.dtype = dtype, .data = element}, &value));
    return value;
}

static void unknown_types_come_from_the_values(void **state) {
    (void)state;
    fr_builder builder = {.graph = fr_graph_create("graph", FR_NEWEST_OPSET)};
    fr_edge *unknown = fr_graph_add_edge(builder.graph, "unknown");
    fr_node *square = FR_EMIT(&builder, OP_Mul, unknown, unknown)->producer;
    fr_node *mixed = FR_EMIT(&builder, OP_Mul, unknown, fr_emit_scalar(&builder, FERRULE_FLOAT32, 2))->producer;
    assert_ok(builder.status);
    assert_false(fr_node_is_static(square));
    assert_int_equal(square->outputs[0]->type.dtype, FERRULE_UNDEFINED);
    assert_int_equal(mixed->outputs[0]->type.dtype, FERRULE_FLOAT32);

    ferrule_value *whole = scalar(FERRULE_INT32, &(int32_t){7}), *real = scalar(FERRULE_FLOAT32, &(float){2});
    ferrule_value *sequence = NULL, *result = NULL;
    assert_ok(ferrule_sequence_create(&real, 1, &sequence));
    assert_ok(fr_node_evaluate(square, (ferrule_value *[]){whole, whole}, &result));
    assert_int_equal(result->tensor.dtype, FERRULE_INT32);
    assert_int_equal(*(int32_t *)result->tensor.data, 49);
    ferrule_value_release(result);

    assert_fails(fr_node_evaluate(mixed, (ferrule_value *[]){whole, real}, &result), FERRULE_INVALID_MODEL,
                 "must be int32");
    assert_fails(fr_node_evaluate(mixed, (ferrule_value *[]){real, whole}, &result), FERRULE_INVALID_ARGUMENT,
                 "is int32, but the model has it as float32");
    assert_fails(fr_node_evaluate(mixed, (ferrule_value *[]){sequence, real}, &result), FERRULE_INVALID_MODEL,
                 "must be a tensor");
    assert_null(result);

    ferrule_value_release(whole);
    ferrule_value_release(real);
    ferrule_value_release(sequence);
    fr_graph_free(builder.graph);
}

// Evaluates a node of constants with no scratch arena at all, and gives its first element.
static int64_t evaluate_in_place(const fr_edge *result) {
    const fr_node *node = result->producer;
    const fr_tensor *in[3];
    for (int i = 0; i < node->input_count; i++) in[i] = fr_edge_tensor(node->inputs[i]);
    int64_t elements[8];
    fr_tensor out = {.data = elements};
    fr_call call = {node, in, &out};
    assert_ok(fr_call_shapes(&call));
    assert_ok(fr_call_evaluate(&call));
    return elements[0];
}

static void shape_arithmetic_needs_no_scratch(void **state) {
    (void)state;
    fr_builder builder = {.graph = fr_graph_create("graph", FR_NEWEST_OPSET)}, *b = &builder;
    fr_edge *dims = FR_INTS(b, 2, 3, 5), *one = FR_INTS(b, 1), *two = FR_INTS(b, 2);
    assert_int_equal(evaluate_in_place(FR_EMIT(b, OP_Shape, dims)), 3);
    assert_int_equal(evaluate_in_place(FR_EMIT(b, OP_Gather, dims, two)), 5);
    assert_int_equal(evaluate_in_place(FR_EMIT(b, OP_Slice, dims, one, two)), 3);
    assert_int_equal(evaluate_in_place(FR_EMIT(b, OP_Mul, dims, two)), 4);
    assert_int_equal(evaluate_in_place(FR_EMIT(b, OP_Min, dims, two, one)), 1);
    assert_int_equal(evaluate_in_place(FR_EMIT(b, OP_ReduceProd, dims)), 30);
    fr_graph_free(builder.graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_descriptor_is_whole_and_found),
        cmocka_unit_test(history_says_which_nodes_may_change_opset),
        cmocka_unit_test(only_some_casts_changed_at_opset_24),
        cmocka_unit_test(unknown_types_come_from_the_values),
        cmocka_unit_test(shape_arithmetic_needs_no_scratch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

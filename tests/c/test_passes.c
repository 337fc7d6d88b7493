// Folding, estimates and specialisation, on graphs built by hand.
#include <string.h>

#include "pipeline/pipeline.h"
#include "support/check.h"

enum { ROWS = 200, COLUMNS = 100 };

static int64_t elements_read;

// Element i is i.
static fr_status read_ramp(const fr_weight *weight, int64_t first, int64_t count, void *elements) {
    (void)weight;
    for (int64_t i = 0; i < count; i++) ((float *)elements)[i] = (float)(first + i);
    elements_read += count;
    return NULL;
}

static const fr_weight ramp = {{FERRULE_FLOAT32, {2, {ROWS, COLUMNS}}}, {1, 2}, read_ramp};

static fr_builder start(void) {
    elements_read = 0;
    return (fr_builder){fr_graph_create("test", FR_NEWEST_OPSET), "test"};
}

static fr_edge *add_input(fr_builder *b, ferrule_dtype dtype, fr_shape shape) {
    fr_edge *edge = fr_graph_add_edge(b->graph, "input");
    edge->type.dtype = dtype;
    edge->shape = shape;
    assert_true(FR_PUSH(&b->graph->arena, b->graph->inputs, edge));
    return edge;
}

static fr_graph *finish(fr_builder *b, fr_edge *first, fr_edge *second) {
    fr_graph *graph = b->graph;
    assert_ok(b->status);
    assert_true(FR_PUSH(&graph->arena, graph->outputs, first));
    if (second) assert_true(FR_PUSH(&graph->arena, graph->outputs, second));
    assert_ok(fr_graph_tidy(graph));
    assert_ok(fr_run_model_stages(graph, NULL));
    assert_ok(fr_graph_verify(graph));
    return graph;
}

static void assert_output_shape(const fr_graph *graph, size_t output, const char *expected) {
    assert_string_equal(fr_shape_text(&graph->outputs.items[output]->shape).chars, expected);
}

static void a_tied_weight_is_not_read_until_it_is_needed(void **state) {
    (void)state;
    fr_builder b = start();
    fr_edge *table = fr_graph_add_constant(b.graph, "table", &ramp);
    fr_edge *rows = FR_EMIT(&b, OP_Gather, table, add_input(&b, FERRULE_INT64, (fr_shape){1, {FR_UNKNOWN}}));
    fr_graph *graph =
        finish(&b, FR_EMIT(&b, OP_MatMul, rows, FR_EMIT(&b, OP_Transpose, table)), FR_EMIT(&b, OP_Size, table));
    fr_graph *special;
    assert_ok(fr_specialise(graph, &(fr_tensor){FERRULE_INT64, {1, {3}}}, &special));
    assert_int_equal(elements_read, 0);
    assert_int_equal(special->nodes.count, 2);
    assert_true(special->nodes.items[1]->flops == 2.0 * 3 * ROWS * COLUMNS);

    const fr_edge *turned = special->nodes.items[1]->inputs[1];
    assert_true(fr_node_is(fr_folded_from(turned), OP_Transpose));
    assert_ptr_equal(fr_folded_from(turned)->inputs[0]->weight, &ramp);
    float pair[2];
    assert_ok(ferrule_weight_read(turned->weight, ROWS + 2, 2, pair));
    assert_true(pair[0] == 2 * COLUMNS + 1 && pair[1] == 3 * COLUMNS + 1);
    fr_graph_free(special);
    fr_graph_free(graph);
}

static void elementwise_recipes_read_only_what_is_asked_for(void **state) {
    (void)state;
    fr_builder b = start();
    fr_edge *flat = FR_EMIT(&b, OP_Reshape, fr_graph_add_constant(b.graph, "w", &ramp), FR_INTS(&b, -1));
    fr_edge *halved = FR_EMIT(&b, OP_Mul, flat, fr_emit_scalar(&b, FERRULE_FLOAT32, 0.5));
    fr_edge *doubled = FR_EMIT(&b, OP_Mul, flat, fr_emit_scalar(&b, FERRULE_FLOAT32, 2));
    fr_with_int(&b, "to", FERRULE_FLOAT64);
    fr_graph *graph = finish(&b, FR_EMIT(&b, OP_Cast, halved), doubled);
    const fr_weight *weight = graph->outputs.items[0]->weight;
    assert_false(fr_key_equal(fr_folded_from(graph->outputs.items[0])->inputs[0]->weight->key,
                              graph->outputs.items[1]->weight->key));

    static double elements[17000];
    assert_ok(ferrule_weight_read(weight, 11, FR_COUNT_OF(elements), elements));
    assert_int_equal(elements_read, FR_COUNT_OF(elements));
    for (size_t i = 0; i < FR_COUNT_OF(elements); i++) assert_true(elements[i] == (double)(11 + i) / 2);
    fr_graph_free(graph);
}

static void quantised_weights_stay_quantised(void **state) {
    (void)state;
    fr_builder b = start();
    fr_edge *real =
        FR_EMIT(&b, OP_DequantizeLinear, fr_emit_scalar(&b, FERRULE_INT8, 3), fr_emit_scalar(&b, FERRULE_FLOAT32, 2));
    fr_graph *graph = finish(&b, real, NULL), *special;
    assert_ok(fr_specialise(graph, NULL, &special));
    assert_int_equal(special->nodes.count, 1);
    fr_graph_free(special);
    fr_graph_free(graph);
}

// x[batch, length, 6] becomes [batch * length, 2, 3], beside a range as long as x's second axis.
static fr_graph *shape_arithmetic(void) {
    fr_builder b = start();
    fr_edge *x = add_input(&b, FERRULE_FLOAT32, (fr_shape){3, {FR_UNKNOWN, FR_UNKNOWN, 6}}),
            *shape = FR_EMIT(&b, OP_Shape, x);
    fr_edge *one = fr_emit_scalar(&b, FERRULE_INT64, 1), *length = FR_EMIT(&b, OP_Gather, shape, one);
    fr_edge *rows = FR_EMIT(&b, OP_Mul, FR_EMIT(&b, OP_Gather, shape, FR_INTS(&b, 0)), length);
    fr_edge *tail = FR_INTS(&b, 2, 3);
    fr_with_int(&b, "axis", 0);
    fr_edge *y = FR_EMIT(&b, OP_Reshape, x, FR_EMIT(&b, OP_Concat, rows, tail));
    return finish(&b, y, FR_EMIT(&b, OP_Range, fr_emit_scalar(&b, FERRULE_INT64, 0), length, one));
}

static void hints_tell_dynamic_sizes_from_fixed_ones(void **state) {
    (void)state;
    fr_graph *graph = shape_arithmetic();
    assert_output_shape(graph, 0, "[?, 2, 3]");
    const fr_node *range = graph->outputs.items[1]->producer;
    assert_true(range->flops == 128);
    assert_ok(fr_estimate_shapes(graph, &(fr_shape){3, {4, 10, 6}}));
    assert_output_shape(graph, 0, "[?, 2, 3]");
    assert_true(range->flops == 10);

    bool derived[32];
    fr_mark_shape_derived(graph, derived);
    assert_true(!derived[graph->outputs.items[0]->id] && derived[graph->outputs.items[1]->id]);
    fr_graph_free(graph);
}

static void hints_go_on_past_sizes_that_data_decides(void **state) {
    (void)state;
    fr_builder b = start();
    fr_edge *found = FR_EMIT(&b, OP_NonZero, add_input(&b, FERRULE_BOOL, (fr_shape){2, {3, 4}}));
    fr_edge *anything = FR_EMIT(&b, OP_Relu, add_input(&b, FERRULE_FLOAT32, (fr_shape){FR_UNKNOWN}));
    fr_graph *graph = finish(&b, FR_EMIT(&b, OP_Transpose, found), anything);
    assert_output_shape(graph, 0, "[?, 2]");
    assert_output_shape(graph, 1, "[...]");
    fr_graph_free(graph);
}

static void a_signature_folds_small_values_and_leaves_large_ones(void **state) {
    (void)state;
    fr_graph *graph = shape_arithmetic(), *special;
    assert_ok(fr_specialise(graph, &(fr_tensor){FERRULE_FLOAT32, {3, {2, 5, 6}}}, &special));
    assert_ok(fr_graph_verify(special));
    char *text;
    assert_ok(fr_graph_print(special, &text));
    assert_non_null(strstr(text, "%2: float32[10, 2, 3] = Reshape(%0, int64[3]{10, 2, 3})"));
    assert_non_null(strstr(text, "return %2, int64[5]{0, 1, 2, 3, 4}"));
    fr_free(text);
    fr_graph_free(special);

    assert_ok(fr_specialise(graph, &(fr_tensor){FERRULE_FLOAT32, {3, {2, 5000, 6}}}, &special));
    assert_true(special->nodes.count == 2 && fr_node_is(special->outputs.items[1]->producer, OP_Range));
    fr_graph_free(special);
    assert_fails(fr_specialise(graph, &(fr_tensor){FERRULE_FLOAT32, {3, {2, 5, 7}}}, &special),
                 FERRULE_INVALID_ARGUMENT, "(Reshape)");
    fr_graph_free(graph);
}

static void whatever_decides_a_shape_is_folded(void **state) {
    (void)state;
    fr_builder b = start();
    fr_edge *index = add_input(&b, FERRULE_INT64, (fr_shape){1, {1}});
    fr_edge *flat = FR_EMIT(&b, OP_Reshape, fr_graph_add_constant(b.graph, "w", &ramp), FR_INTS(&b, -1));
    fr_edge *size = FR_EMIT(&b, OP_Gather, flat, index);
    fr_with_int(&b, "to", FERRULE_INT64);
    fr_graph *graph = finish(&b, FR_EMIT(&b, OP_ConstantOfShape, FR_EMIT(&b, OP_Cast, size)), NULL), *special;
    assert_int_equal(elements_read, 0);
    assert_fails(fr_specialise(graph, &(fr_tensor){FERRULE_INT64, {1, {1}}}, &special), FERRULE_UNSUPPORTED,
                 "do not follow");
    assert_ok(fr_specialise(graph, &(fr_tensor){FERRULE_INT64, {1, {1}}, &(int64_t){7000}}, &special));
    assert_output_shape(special, 0, "[7000]");
    assert_int_equal(special->inputs.count, 1);
    fr_graph_free(special);
    fr_graph_free(graph);
}

static void a_key_follows_structure_but_not_names(void **state) {
    (void)state;
    fr_graph *graph = shape_arithmetic(), *clone;
    assert_ok(fr_graph_clone(graph, &clone));
    fr_node *reshape = clone->outputs.items[0]->producer;
    reshape->name = reshape->outputs[0]->name = "renamed";
    assert_true(fr_key_equal(fr_graph_key(graph), fr_graph_key(clone)));
    reshape->inputs[1] = clone->nodes.items[0]->outputs[0];
    assert_false(fr_key_equal(fr_graph_key(graph), fr_graph_key(clone)));
    assert_fails(fr_graph_verify(clone), FERRULE_INTERNAL_ERROR, "node 'renamed' (Reshape)");
    fr_graph_free(clone);
    fr_graph_free(graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tied_weight_is_not_read_until_it_is_needed),
        cmocka_unit_test(elementwise_recipes_read_only_what_is_asked_for),
        cmocka_unit_test(quantised_weights_stay_quantised),
        cmocka_unit_test(hints_tell_dynamic_sizes_from_fixed_ones),
        cmocka_unit_test(hints_go_on_past_sizes_that_data_decides),
        cmocka_unit_test(a_signature_folds_small_values_and_leaves_large_ones),
        cmocka_unit_test(whatever_decides_a_shape_is_folded),
        cmocka_unit_test(a_key_follows_structure_but_not_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// Element-wise operators that combine two or more broadcast inputs: arithmetic, comparisons and logic.
// Integer arithmetic wraps round, and a quotient or remainder by zero is zero.
#include <inttypes.h>

#include "ops/arithmetic.h"
#include "ops/loops.h"
#include "ops/parameters.h"
#include "ops/rules.h"
#include "ops/string_order.h"

static fr_status operation_of(const fr_node *node, fr_operation *operation) {
    *operation = (fr_operation)node->op->variant;
    if (*operation == FR_MOD && ferrule_node_int(node, "fmod", 0)) *operation = FR_FMOD;
    if (*operation == FR_SHIFT_LEFT) {
        int direction = 0;
        FR_TRY(fr_choice_attribute(node, "direction", (const char *[]){"", "LEFT", "RIGHT", NULL}, &direction));
        FR_CHECK_MODEL(direction != 0, "attribute 'direction' is missing");
        if (direction == 2) *operation = FR_SHIFT_RIGHT;
    }
    return NULL;
}

// ---- Types and shapes ----

static fr_status comparison_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(fr_types_alike(node, node->op->variant == FR_EQUAL ? FR_NUMBERS | FR_BOOLS | FR_STRINGS : FR_NUMBERS));
    fr_set_output_dtype(node, 0, FERRULE_BOOL);
    return NULL;
}

static fr_status logic_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    return fr_types_alike(node, FR_BOOLS);
}

static fr_status bitwise_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_operation operation;
    FR_TRY(operation_of(node, &operation));
    return fr_types_alike(node, FR_INTEGERS);
}

static fr_status pow_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    FR_TRY(fr_expect_dtype(node, 0, FR_NUMBERS));
    return fr_expect_dtype(node, 1, FR_NUMBERS);
}

static fr_status binary_shapes(fr_call *call);

bool fr_broadcasts_by_axis(const fr_node *node) {
    return node->op && node->op->shapes == binary_shapes && !(node->op->flags & FR_OP_ELEMENTWISE);
}

fr_status fr_operand_shape_of(const fr_call *call, int input, fr_shape *shape) {
    *shape = call->in[input]->shape;
    if (input != 1 || !fr_broadcasts_by_axis(call->node)) return NULL;
    int rank = call->in[0]->shape.rank;
    if (shape->rank >= rank || fr_shape_count(shape) == 1) return NULL;

    int64_t axis = rank - shape->rank;
    if (call->node->op->variant == FR_PRELU) {
        if (shape->dims[0] == call->in[0]->shape.dims[1]) axis = 1;
    } else if (ferrule_node_int(call->node, "broadcast", 0)) {
        axis = ferrule_node_int(call->node, "axis", axis);
        if (axis < 0) axis += rank;
    }
    FR_CHECK_INPUT(axis >= 0 && axis <= rank - shape->rank, "shape %s does not fit into %s at axis %" PRId64,
                   fr_shape_text(shape).chars, fr_shape_text(&call->in[0]->shape).chars, axis);
    while (shape->rank < rank - axis) shape->dims[shape->rank++] = 1;
    return NULL;
}

static fr_status binary_shapes(fr_call *call) {
    fr_shape second;
    FR_TRY(fr_operand_shape_of(call, 1, &second));
    return fr_shape_broadcast(&call->in[0]->shape, &second, &call->out[0].shape);
}

// ---- Evaluation ----

// `result` may be `a`.
static void combine(fr_operation operation, const fr_tensor *a, const fr_tensor *b, const fr_tensor *result) {
    int64_t strides[2][FR_MAX_RANK];
    fr_broadcast_strides(&a->shape, &result->shape, strides[0]);
    fr_broadcast_strides(&b->shape, &result->shape, strides[1]);
    bool real = fr_dtype_is_float(a->dtype) || fr_dtype_is_float(b->dtype), is_unsigned = b->dtype == FERRULE_UINT64;
    fr_walk walk;
    for (fr_walk_start(&walk, &result->shape, strides, 2, FR_RUN); walk.length > 0; fr_walk_next(&walk)) {
        if (a->dtype == FERRULE_STRING) {
            const fr_string *x = fr_element_at(a, walk.offset[0]), *y = fr_element_at(b, walk.offset[1]);
            bool *equal = fr_element_at(result, walk.position);
            for (int64_t i = 0; i < walk.length; i++)
                equal[i] = fr_string_compare(x[i * walk.step[0]], y[i * walk.step[1]]) == 0;
        } else if (real) {
            double x[FR_RUN], y[FR_RUN];
            fr_load_reals(a, walk.offset[0], walk.step[0], walk.length, x);
            fr_load_reals(b, walk.offset[1], walk.step[1], walk.length, y);
            for (int64_t i = 0; i < walk.length; i++) x[i] = fr_combine_reals(operation, x[i], y[i]);
            fr_store_reals(result, walk.position, walk.length, x);
        } else {
            int64_t x[FR_RUN], y[FR_RUN];
            fr_load_ints(a, walk.offset[0], walk.step[0], walk.length, x);
            fr_load_ints(b, walk.offset[1], walk.step[1], walk.length, y);
            for (int64_t i = 0; i < walk.length; i++) x[i] = fr_combine_ints(operation, x[i], y[i], is_unsigned);
            fr_store_ints(result, walk.position, walk.length, x);
        }
    }
}

static fr_status binary_evaluate(fr_call *call) {
    fr_operation operation;
    fr_tensor second = *call->in[1];
    FR_TRY(operation_of(call->node, &operation));
    FR_TRY(fr_operand_shape_of(call, 1, &second.shape));
    combine(operation, call->in[0], &second, &call->out[0]);
    return NULL;
}

// Max and Min never round, so they can work in the output itself.
static fr_status extreme_evaluate(fr_call *call) {
    int count = call->node->input_count;
    fr_operation operation = (fr_operation)call->node->op->variant;
    combine(operation, call->in[0], call->in[count > 1], &call->out[0]);
    for (int i = 2; i < count; i++) combine(operation, &call->out[0], call->in[i], &call->out[0]);
    return NULL;
}

// Applies a last operation with a scalar to the sum of the inputs, which is kept in double until then.
static fr_status sum_then(fr_call *call, fr_operation last, double scalar) {
    const fr_tensor *result = &call->out[0];
    fr_tensor sum = {FERRULE_FLOAT64, result->shape};
    FR_NEED(sum.data = fr_arena_alloc(call->scratch, (size_t)fr_shape_count(&sum.shape), sizeof(double)));
    for (int i = 0; i < call->node->input_count; i++) combine(FR_ADD, &sum, call->in[i], &sum);
    combine(last, &sum, &(fr_tensor){.dtype = FERRULE_FLOAT64, .data = &scalar}, result);
    return NULL;
}

static fr_status sum_evaluate(fr_call *call) {
    return call->node->input_count == 2 ? binary_evaluate(call) : sum_then(call, FR_MUL, 1);
}

static fr_status mean_evaluate(fr_call *call) {
    return sum_then(call, FR_DIV, call->node->input_count);
}

#define RULES(operation, type_rule) \
    FR_INPUTS(2, 2), .variant = (operation), .types = (type_rule), .shapes = binary_shapes, .evaluate = binary_evaluate
#define BINARY(operation, type_rule) RULES(operation, type_rule), .flags = FR_OP_ELEMENTWISE
// Before opset 7 these had a broadcasting rule of their own, so their old rules are not FR_OP_ELEMENTWISE.
#define AXIS_ATTRIBUTES FR_ATTRIBUTES({"axis", ATTR_INT, .until = 7}, {"broadcast", ATTR_SWITCH, .until = 7})
#define BY_AXIS(operation, type_rule) 7, FR_REDEFINED, .old = (&(fr_op){RULES(operation, type_rule)})
#define OLD_BINARY(operation, type_rule) \
    BINARY(operation, type_rule), AXIS_ATTRIBUTES, FR_HISTORY({BY_AXIS(operation, type_rule)})
// These took more element types from opset `widened`.
#define OLD_COMPARISON(operation, widened)                \
    BINARY(operation, comparison_types), AXIS_ATTRIBUTES, \
        FR_HISTORY({BY_AXIS(operation, comparison_types)}, {widened, FR_EXTENDED})
// These broadcast only from opset 8.
#define VARIADIC(operation, type_rule, evaluation)                                                        \
    FR_INPUTS(1, FR_ANY_COUNT), .flags = FR_OP_ELEMENTWISE, .variant = (operation), .types = (type_rule), \
                                .shapes = fr_shapes_broadcast, .evaluate = (evaluation), FR_HISTORY({8, FR_EXTENDED})

FR_OPERATOR(Add, 1, OLD_BINARY(FR_ADD, fr_types_all_numbers));
FR_OPERATOR(Sub, 1, OLD_BINARY(FR_SUB, fr_types_all_numbers));
FR_OPERATOR(Mul, 1, OLD_BINARY(FR_MUL, fr_types_all_numbers));
FR_OPERATOR(Div, 1, OLD_BINARY(FR_DIV, fr_types_all_numbers));
FR_OPERATOR(Pow, 1, OLD_BINARY(FR_POW, pow_types));
FR_OPERATOR(PRelu, 1, BINARY(FR_PRELU, fr_types_all_numbers), FR_HISTORY({BY_AXIS(FR_PRELU, fr_types_all_numbers)}));
FR_OPERATOR(Mod, 10, BINARY(FR_MOD, fr_types_all_numbers), FR_ATTRIBUTES({"fmod", ATTR_SWITCH}),
            FR_HISTORY({28, FR_EXTENDED}));
FR_OPERATOR(Equal, 1, OLD_COMPARISON(FR_EQUAL, 11));
FR_OPERATOR(Less, 1, OLD_COMPARISON(FR_LESS, 9));
FR_OPERATOR(Greater, 1, OLD_COMPARISON(FR_GREATER, 9));
FR_OPERATOR(LessOrEqual, 12, BINARY(FR_LESS_OR_EQUAL, comparison_types));
FR_OPERATOR(GreaterOrEqual, 12, BINARY(FR_GREATER_OR_EQUAL, comparison_types));
FR_OPERATOR(And, 1, OLD_BINARY(FR_AND, logic_types));
FR_OPERATOR(Or, 1, OLD_BINARY(FR_OR, logic_types));
FR_OPERATOR(Xor, 1, OLD_BINARY(FR_XOR, logic_types));
FR_OPERATOR(BitwiseAnd, 18, BINARY(FR_AND, bitwise_types));
FR_OPERATOR(BitwiseOr, 18, BINARY(FR_OR, bitwise_types));
FR_OPERATOR(BitwiseXor, 18, BINARY(FR_XOR, bitwise_types));
FR_OPERATOR(BitShift, 11, BINARY(FR_SHIFT_LEFT, bitwise_types), FR_ATTRIBUTES({"direction", ATTR_STRING}),
            FR_HISTORY({28, FR_EXTENDED}));
FR_OPERATOR(Max, 1, VARIADIC(FR_MAX, fr_types_all_numbers, extreme_evaluate));
FR_OPERATOR(Min, 1, VARIADIC(FR_MIN, fr_types_all_numbers, extreme_evaluate));
FR_OPERATOR(Sum, 1, VARIADIC(FR_ADD, fr_types_all_floats, sum_evaluate));
FR_OPERATOR(Mean, 1, VARIADIC(FR_ADD, fr_types_all_floats, mean_evaluate));

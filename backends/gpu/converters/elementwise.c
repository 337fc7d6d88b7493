// Element-wise operators, which become formulas.
#include <string.h>

#include "gpu/converters/converters.h"

// ---- Functions of one input ----

// Code in which the input is `a`, and the attributes are `b` and `c`.
typedef struct function {
    const char *real_code, *integer_code;
    const char *attributes[2];
} function;

// One row for each operator: its name, then the members of its `function`. Both the table and the converters'
// declarations are made from these rows.
// clang-format off
#define NUMBER_FUNCTIONS(X) \
    X(Abs, "fabs(a)", "a > 0 ? (u64)a : 0 - (u64)a") \
    X(Neg, "-a", "0 - (u64)a") \
    X(Sign, "a > 0 ? 1.0f : a < 0 ? -1.0f : a", "a > 0 ? 1 : a ? -1 : 0") \
    X(Relu, "a < 0 ? 0.0f : a", "a > 0 ? a : 0") \
    X(Not, NULL, "!a") \
    X(BitwiseNot, NULL, "~a")

#define REAL_FUNCTIONS(X) \
    X(Ceil, "ceil(a)") \
    X(Floor, "floor(a)") \
    X(Round, "rint(a)") \
    X(Reciprocal, "1.0f / a") \
    X(Sqrt, "sqrt(a)") \
    X(Exp, "exp(a)") \
    X(Expm1, "expm1(a)") \
    X(Log, "log(a)") \
    X(Log1p, "log1p(a)") \
    X(Erf, "erf(a)") \
    X(Sin, "sin(a)") \
    X(Cos, "cos(a)") \
    X(Tan, "tan(a)") \
    X(Asin, "asin(a)") \
    X(Acos, "acos(a)") \
    X(Atan, "atan(a)") \
    X(Sinh, "sinh(a)") \
    X(Cosh, "cosh(a)") \
    X(Tanh, "tanh(a)") \
    X(Asinh, "asinh(a)") \
    X(Acosh, "acosh(a)") \
    X(Atanh, "atanh(a)") \
    X(Sigmoid, "1.0f / (1.0f + exp(-a))") \
    X(HardSigmoid, "to_unit(b * a + c)", NULL, {"alpha", "beta"}) \
    X(HardSwish, "a * to_unit((a + 3.0f) * (1.0f / 6))") \
    X(Swish, "a / (1.0f + exp(-b * a))", NULL, {"alpha"}) \
    X(LeakyRelu, "a < 0 ? b * a : a", NULL, {"alpha"}) \
    X(ThresholdedRelu, "a > b ? a : 0.0f", NULL, {"alpha"}) \
    X(Elu, "a < 0 ? b * expm1(a) : a", NULL, {"alpha"}) \
    X(Selu, "c * (a > 0 ? a : b * expm1(a))", NULL, {"alpha", "gamma"}) \
    X(Celu, "a > 0 ? a : b * expm1(a / b)", NULL, {"alpha"}) \
    X(Gelu, "0.5f * a * (1.0f + erf(0.707106781f * a))") \
    X(Mish, "a * tanh(softplus(a))") \
    X(Softplus, "softplus(a)") \
    X(Softsign, "a / (1.0f + fabs(a))") \
    X(Shrink, "a < -b ? a + c : a > b ? a - c : 0.0f", NULL, {"lambd", "bias"}) \
    X(IsNaN, "a != a") \
    X(IsInf, "a == -ENDLESS ? b != 0 : a == ENDLESS && c != 0", NULL, {"detect_negative", "detect_positive"})
// clang-format on

#define AS_TABLE_ROW(op, ...) [OP_##op] = {__VA_ARGS__},
#define AS_NAME(op, ...) FR_OPS(op)

static const function functions[OP_COUNT] = {NUMBER_FUNCTIONS(AS_TABLE_ROW) REAL_FUNCTIONS(AS_TABLE_ROW)};

static fr_status convert_function(void *lowering, const fr_node *node) {
    function f = functions[node->opcode];
    if (fr_node_is(node, OP_Gelu) && !strcmp(ferrule_node_string(node, "approximate", "none"), "tanh"))
        f.real_code = "a / (1.0f + exp(-1.59576912f * (a + 0.044715f * a * a * a)))";
    gpu_expression *x = fr_gpu_value(lowering, node->inputs[0]), *attributes[2] = {0};
    for (int i = 0; i < 2 && f.attributes[i]; i++)
        attributes[i] = fr_gpu_number(x, fr_node_number(node, f.attributes[i]));
    bool is_real = fr_dtype_is_float(x->dtype);
    gpu_expression *y = fr_gpu_formula(node->outputs[0]->type.dtype, is_real ? f.real_code : f.integer_code, x,
                                       attributes[0], attributes[1]);
    if (fr_node_is(node, OP_IsNaN)) y->role = GPU_ROLE_IS_NAN;
    fr_gpu_bind(lowering, node->outputs[0], y);
    return NULL;
}

const ferrule_converter fr_gpu_real_function = {GPU_CONVERTER(GPU_FLOATS, convert_function),
                                                .ops = REAL_FUNCTIONS(AS_NAME)};
const ferrule_converter fr_gpu_number_function = {GPU_CONVERTER(GPU_DTYPES, convert_function),
                                                  .ops = NUMBER_FUNCTIONS(AS_NAME)};

// ---- Operations on two or more ----

// For reals, signed integers and unsigned ones. Where one is left out, it is the one before.
static const char *const operations[][3] = {
    [FR_ADD] = {"a + b", "(u64)a + (u64)b"},
    [FR_SUB] = {"a - b", "(u64)a - (u64)b"},
    [FR_MUL] = {"a * b", "(u64)a * (u64)b"},
    [FR_DIV] = {"a / b", "b == 0 ? 0 : b == -1 ? (T)(0 - (u64)a) : a / b", "b == 0 ? 0 : a / b"},
    [FR_MOD] = {"fmod(a, b) == 0 ? copysign(0.0f, b) : (a < 0) != (b < 0) ? fmod(a, b) + b : fmod(a, b)",
                "b == 0 || b == -1 ? 0 : a % b != 0 && (a < 0) != (b < 0) ? a % b + b : a % b", "b == 0 ? 0 : a % b"},
    [FR_FMOD] = {"fmod(a, b)", "b == 0 || b == -1 ? 0 : a % b", "b == 0 ? 0 : a % b"},
    [FR_PRELU] = {"a < 0 ? a * b : a", "a < 0 ? (T)((u64)a * (u64)b) : a", "a"},
    [FR_MAX] = {"a >= b || a != a ? a : b", "a < b ? b : a"},
    [FR_MIN] = {"a <= b || a != a ? a : b", "b < a ? b : a"},
    [FR_EQUAL] = {"a == b"},
    [FR_LESS] = {"a < b"},
    [FR_LESS_OR_EQUAL] = {"a <= b"},
    [FR_GREATER] = {"a > b"},
    [FR_GREATER_OR_EQUAL] = {"a >= b"},
    [FR_AND] = {"a & b"},
    [FR_OR] = {"a | b"},
    [FR_XOR] = {"a ^ b"},
    [FR_SHIFT_LEFT] = {"(u64)b < 64 ? (u64)a << b : 0"},
    [FR_SHIFT_RIGHT] = {NULL, "(i64)a >> ((u64)b < 64 ? b : 63)", "(u64)b < 64 ? (u64)a >> b : 0"},
};

const char *fr_gpu_operation_code(fr_operation operation, ferrule_dtype dtype) {
    int form = fr_dtype_is_float(dtype) ? 0 : fr_dtype_is_signed(dtype) ? 1 : 2;
    while (form && !operations[operation][form]) form--;
    return operations[operation][form];
}

static bool is_moderate(const gpu_expression *factor) {
    return factor->kind == GPU_SCALAR && factor->number > 1e-6 && factor->number < 1e6;
}

gpu_expression *fr_gpu_combine(fr_operation operation, gpu_expression *a, gpu_expression *b) {
    if (operation == FR_MUL && a->kind == GPU_SCALAR && b->kind != GPU_SCALAR) return fr_gpu_combine(FR_MUL, b, a);
    gpu_expression *result = fr_gpu_formula(a->dtype, fr_gpu_operation_code(operation, a->dtype), a, b, NULL);
    if (a->dtype != FERRULE_FLOAT32) return result;
    if (operation == FR_ADD) result->role = GPU_ROLE_SUM;
    if ((operation == FR_MUL || operation == FR_DIV) && is_moderate(b)) {
        result->role = GPU_ROLE_SCALED;
        result->number = operation == FR_MUL ? b->number : 1 / b->number;
    }
    return result;
}

static gpu_expression *operand_of(gpu_lowering *lowering, const fr_node *node, int input) {
    const fr_edge *edge = node->inputs[input];
    fr_shape shape = edge->shape;
    fr_edge_call call;
    if (input == 1) fr_gpu_try(lowering, fr_operand_shape_of(fr_call_from_edges(&call, node), input, &shape));
    return fr_gpu_broadcast(fr_gpu_value(lowering, edge), &shape, &node->outputs[0]->shape);
}

static fr_status convert_binary(void *lowering, const fr_node *node) {
    fr_operation operation = (fr_operation)node->op->variant;
    if (operation == FR_MOD && ferrule_node_int(node, "fmod", 0)) operation = FR_FMOD;
    if (!strcmp(ferrule_node_string(node, "direction", ""), "RIGHT") && operation == FR_SHIFT_LEFT)
        operation = FR_SHIFT_RIGHT;
    bool compares = operation >= FR_EQUAL && operation <= FR_GREATER_OR_EQUAL;
    gpu_expression *y = operand_of(lowering, node, 0);
    for (int i = 1; i < node->input_count; i++) {
        gpu_expression *next = operand_of(lowering, node, i);
        y = compares ? fr_gpu_formula(FERRULE_BOOL, fr_gpu_operation_code(operation, y->dtype), y, next, NULL)
                     : fr_gpu_combine(operation, y, next);
    }
    if (fr_node_is(node, OP_Mean)) y = fr_gpu_combine(FR_DIV, y, fr_gpu_number(y, node->input_count));
    fr_gpu_bind(lowering, node->outputs[0], y);
    return NULL;
}

const ferrule_converter fr_gpu_binary = {GPU_CONVERTER(GPU_DTYPES, convert_binary),
                                         .ops = FR_OPS(Add, Sub, Mul, Div, Mod, PRelu, Equal, Less, Greater,
                                                       LessOrEqual, GreaterOrEqual, And, Or, Xor, BitwiseAnd, BitwiseOr)
                                             FR_OPS(BitwiseXor, BitShift, Max, Min, Sum, Mean)};

static const char *check_power(const ferrule_device *device, const fr_node *node) {
    if (!fr_dtype_is_float(node->inputs[0]->type.dtype) && fr_dtype_is_float(node->inputs[1]->type.dtype))
        return "an integer to a real power needs float64 to be exact";
    return fr_gpu_check_types(device, node);
}

static fr_status convert_power(void *lowering, const fr_node *node) {
    gpu_expression *base = operand_of(lowering, node, 0), *exponent = operand_of(lowering, node, 1);
    double fixed = exponent->kind == GPU_SCALAR ? exponent->number : 0;
    const char *code = fixed == 2 ? "a * a" : fixed == 3 ? "a * a * a" : "pow(a, (float)b)";
    if (!fr_dtype_is_float(base->dtype)) {
        code = !fr_dtype_is_signed(exponent->dtype)
                   ? "whole_power((u64)a, (u64)b)"
                   : "b < 0 && a != 1 && (i64)a != -1 ? 0 : whole_power((u64)a, (u64)b)";
    }
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_formula(base->dtype, code, base, exponent, NULL));
    return NULL;
}

const ferrule_converter fr_gpu_power = {.size = sizeof(ferrule_converter),
                                        .ops = FR_OPS(Pow),
                                        .dtypes = GPU_NUMBERS,
                                        .check = check_power,
                                        .convert = convert_power};

// ---- Where and Clip ----

static gpu_expression *where(gpu_expression *condition, gpu_expression *yes, gpu_expression *no) {
    gpu_expression *y = fr_gpu_formula(yes->dtype, "a ? b : c", condition, yes, no);
    bool is_zero = yes->kind == GPU_SCALAR && yes->number == 0;
    if (is_zero && condition->role == GPU_ROLE_IS_NAN && fr_gpu_operand_at(condition, 0) == no)
        y->role = GPU_ROLE_NAN_GUARD;
    return y;
}

static gpu_expression *clip(gpu_lowering *lowering, const fr_node *node) {
    gpu_expression *y = fr_gpu_value(lowering, node->inputs[0]);
    for (int is_high = 0; is_high < 2; is_high++) {
        const fr_edge *given = fr_node_input(node, 1 + is_high);
        const fr_attribute *listed =
            ferrule_node_find_attribute(node, is_high ? "max" : "min", FERRULE_ATTRIBUTE_FLOAT);
        if (!given && !listed) continue;
        gpu_expression *bound =
            given ? fr_gpu_spread(fr_gpu_value(lowering, given), 1, y->count) : fr_gpu_number(y, listed->floats[0]);
        y = fr_gpu_formula(y->dtype, is_high ? "a > b ? (T)b : a" : "a < b ? (T)b : a", y, bound, NULL);
    }
    return y;
}

static fr_status convert_selection(void *lowering, const fr_node *node) {
    gpu_expression *operands[3];
    bool is_where = fr_node_is(node, OP_Where);
    for (int i = 0; is_where && i < 3; i++) operands[i] = operand_of(lowering, node, i);
    fr_gpu_bind(lowering, node->outputs[0],
                is_where ? where(operands[0], operands[1], operands[2]) : clip(lowering, node));
    return NULL;
}

const ferrule_converter fr_gpu_selection = {GPU_CONVERTER(GPU_DTYPES, convert_selection), .ops = FR_OPS(Where, Clip)};

// ---- Cast ----

gpu_expression *fr_gpu_cast(gpu_expression *value, ferrule_dtype to) {
    if (value->dtype == to) return value;
    const char *code = to == FERRULE_BOOL ? "a != 0" : to == FERRULE_FLOAT16 ? "from_half(to_half((float)a))" : "a";
    if (fr_dtype_is_float(value->dtype) && fr_dtype_is_integer(to)) {
        code = to != FERRULE_UINT64 ? "truncated(a)"
                                    : "a >= 18446744073709551616.0f ? ~(u64)0 : a > 0 ? (u64)a : (u64)truncated(a)";
    }
    return fr_gpu_formula(to, code, value, NULL, NULL);
}

static fr_status convert_cast(void *lowering, const fr_node *node) {
    const fr_edge *output = node->outputs[0];
    fr_gpu_bind(lowering, output, fr_gpu_cast(fr_gpu_value(lowering, node->inputs[0]), output->type.dtype));
    return NULL;
}

const ferrule_converter fr_gpu_cast_converter = {GPU_CONVERTER(GPU_DTYPES, convert_cast), .ops = FR_OPS(Cast)};

// ---- BatchNormalization ----

static const char *check_batch_norm(const ferrule_device *device, const fr_node *node) {
    return fr_batch_norm_is_training(node) ? "it is in training mode" : fr_gpu_check_types(device, node);
}

static fr_status convert_batch_norm(void *lowering, const fr_node *node) {
    enum { X, SCALE, BIAS, MEAN, VARIANCE, COUNT };
    gpu_expression *in[COUNT];
    for (int i = 0; i < COUNT; i++) in[i] = fr_gpu_value(lowering, node->inputs[i]);
    int64_t count = in[X]->count, plane = count / node->inputs[X]->shape.dims[0] / in[SCALE]->count;
    gpu_expression *epsilon = fr_gpu_number(in[SCALE], ferrule_node_float(node, "epsilon", 1e-5f));
    gpu_expression *factor = fr_gpu_formula(FERRULE_FLOAT32, "a * rsqrt(b + c)", in[SCALE], in[VARIANCE], epsilon);
    gpu_expression *centred = fr_gpu_combine(FR_SUB, in[X], fr_gpu_spread(in[MEAN], plane, count));
    factor = fr_gpu_spread(factor, plane, count);
    fr_gpu_bind(lowering, node->outputs[0],
                fr_gpu_formula(FERRULE_FLOAT32, "a * b + c", centred, factor, fr_gpu_spread(in[BIAS], plane, count)));
    return NULL;
}

const ferrule_converter fr_gpu_batch_norm = {.size = sizeof(ferrule_converter),
                                             .ops = FR_OPS(BatchNormalization),
                                             .dtypes = GPU_FLOATS,
                                             .check = check_batch_norm,
                                             .convert = convert_batch_norm};

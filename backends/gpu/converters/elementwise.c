// Element-wise operators, which become formulas.
#include <string.h>

#include "gpu/converters/converters.h"

// ---- Functions of one input ----

// The input is `a`, and the attributes are `b` and `c`.
typedef struct function {
    const char *op;
    const char *real_code, *integer_code;
    struct {
        const char *name;
        float otherwise;
    } attributes[2];
} function;

static const function functions[] = {
    {"Abs", "fabs(a)", "a > 0 ? (u64)a : 0 - (u64)a"},
    {"Neg", "-a", "0 - (u64)a"},
    {"Sign", "a > 0 ? 1.0f : a < 0 ? -1.0f : a", "a > 0 ? 1 : a ? -1 : 0"},
    {"Relu", "a < 0 ? 0.0f : a", "a > 0 ? a : 0"},
    {"Not", NULL, "!a"},
    {"BitwiseNot", NULL, "~a"},
    {"Ceil", "ceil(a)"},
    {"Floor", "floor(a)"},
    {"Round", "rint(a)"},
    {"Reciprocal", "1.0f / a"},
    {"Sqrt", "sqrt(a)"},
    {"Exp", "exp(a)"},
    {"Expm1", "expm1(a)"},
    {"Log", "log(a)"},
    {"Log1p", "log1p(a)"},
    {"Erf", "erf(a)"},
    {"Sin", "sin(a)"},
    {"Cos", "cos(a)"},
    {"Tan", "tan(a)"},
    {"Asin", "asin(a)"},
    {"Acos", "acos(a)"},
    {"Atan", "atan(a)"},
    {"Sinh", "sinh(a)"},
    {"Cosh", "cosh(a)"},
    {"Tanh", "tanh(a)"},
    {"Asinh", "asinh(a)"},
    {"Acosh", "acosh(a)"},
    {"Atanh", "atanh(a)"},
    {"Sigmoid", "1.0f / (1.0f + exp(-a))"},
    {"HardSigmoid", "to_unit(b * a + c)", NULL, {{"alpha", 0.2f}, {"beta", 0.5f}}},
    {"HardSwish", "a * to_unit((a + 3.0f) * (1.0f / 6))"},
    {"Swish", "a / (1.0f + exp(-b * a))", NULL, {{"alpha", 1}}},
    {"LeakyRelu", "a < 0 ? b * a : a", NULL, {{"alpha", 0.01f}}},
    {"ThresholdedRelu", "a > b ? a : 0.0f", NULL, {{"alpha", 1}}},
    {"Elu", "a < 0 ? b * expm1(a) : a", NULL, {{"alpha", 1}}},
    {"Selu", "c * (a > 0 ? a : b * expm1(a))", NULL, {{"alpha", 1.67326319f}, {"gamma", 1.05070102f}}},
    {"Celu", "a > 0 ? a : b * expm1(a / b)", NULL, {{"alpha", 1}}},
    {"Gelu", "0.5f * a * (1.0f + erf(0.707106781f * a))"},
    {"Mish", "a * tanh(softplus(a))"},
    {"Softplus", "softplus(a)"},
    {"Softsign", "a / (1.0f + fabs(a))"},
    {"Shrink", "a < -b ? a + c : a > b ? a - c : 0.0f", NULL, {{"lambd", 0.5f}, {"bias", 0}}},
    {"IsNaN", "a != a"},
    {"IsInf",
     "a == -ENDLESS ? b != 0 : a == ENDLESS && c != 0",
     NULL,
     {{"detect_negative", 1}, {"detect_positive", 1}}},
};

static function function_of(const fr_node *node) {
    const function *listed = functions;
    while (strcmp(listed->op, node->op_type) != 0) listed++;
    function found = *listed;
    if (fr_node_is(node, OP_Gelu) && !strcmp(ferrule_node_string(node, "approximate", "none"), "tanh"))
        found.real_code = "a / (1.0f + exp(-1.59576912f * (a + 0.044715f * a * a * a)))";
    if (fr_node_is(node, OP_Selu) && node->opset < 6) {
        found.attributes[0].otherwise = 1.6732f;
        found.attributes[1].otherwise = 1.0507f;
    }
    return found;
}

static fr_status convert_function(void *lowering, const fr_node *node) {
    function f = function_of(node);
    gpu_expression *x = fr_gpu_value(lowering, node->inputs[0]), *attributes[2] = {0};
    for (int i = 0; i < 2 && f.attributes[i].name; i++) {
        const char *name = f.attributes[i].name;
        attributes[i] =
            fr_gpu_number(x, fr_node_is(node, OP_IsInf) ? (float)(ferrule_node_int(node, name, 1) != 0)
                                                        : ferrule_node_float(node, name, f.attributes[i].otherwise));
    }
    bool is_real = fr_dtype_is_float(x->dtype);
    gpu_expression *y = fr_gpu_formula(node->outputs[0]->type.dtype, is_real ? f.real_code : f.integer_code, x,
                                       attributes[0], attributes[1]);
    if (fr_node_is(node, OP_IsNaN)) y->role = GPU_ROLE_IS_NAN;
    fr_gpu_bind(lowering, node->outputs[0], y);
    return NULL;
}

const ferrule_converter fr_gpu_real_function = {
    GPU_CONVERTER(GPU_FLOATS, convert_function),
    .ops = FR_OPS(Ceil, Floor, Round, Reciprocal, Sqrt, Exp, Log, Erf, Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh)
        FR_OPS(Tanh, Asinh, Acosh, Atanh, Sigmoid, HardSigmoid, HardSwish, Swish, LeakyRelu, ThresholdedRelu, Elu, Selu,
               Celu, Gelu, Mish, Softplus) FR_OPS(Softsign, Shrink, IsNaN, IsInf, Expm1, Log1p)};

const ferrule_converter fr_gpu_number_function = {GPU_CONVERTER(GPU_DTYPES, convert_function),
                                                  .ops = FR_OPS(Abs, Neg, Sign, Relu, Not, BitwiseNot)};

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

// Element-wise operators of one input: mathematical functions, activations and tests.
#include <math.h>

#include "ops/loops.h"
#include "ops/rules.h"

typedef enum unary {
    // Those up to LAST_EXACT have an integer form.
    ABS,
    NEG,
    SIGN,
    RELU,
    NOT,
    BITWISE_NOT,
    LAST_EXACT = BITWISE_NOT,
    CEIL,
    FLOOR,
    ROUND,
    RECIPROCAL,
    SQRT,
    EXP,
    EXPM1,
    LOG,
    LOG1P,
    ERF,
    SIN,
    COS,
    TAN,
    ASIN,
    ACOS,
    ATAN,
    SINH,
    COSH,
    TANH,
    ASINH,
    ACOSH,
    ATANH,
    SIGMOID,
    HARD_SIGMOID,
    HARD_SWISH,
    SWISH,
    LEAKY_RELU,
    THRESHOLDED_RELU,
    ELU,
    SELU,
    CELU,
    GELU,
    TANH_GELU,
    MISH,
    SOFTPLUS,
    SOFTSIGN,
    SHRINK,
    IS_NAN,
    IS_INF,
} unary;

// An operator with its attributes, of which none has more than two.
typedef struct function {
    unary kind;
    double alpha, beta;
} function;

static fr_status function_of(const fr_node *node, function *f) {
    *f = (function){.kind = (unary)node->op->variant};
    switch (f->kind) {
    case HARD_SIGMOID:
        f->alpha = ferrule_node_float(node, "alpha", 0.2f);
        f->beta = ferrule_node_float(node, "beta", 0.5f);
        break;
    case LEAKY_RELU: f->alpha = ferrule_node_float(node, "alpha", 0.01f); break;
    case SWISH:
    case THRESHOLDED_RELU:
    case ELU:
    case CELU: f->alpha = ferrule_node_float(node, "alpha", 1); break;
    case SELU:
        f->alpha = ferrule_node_float(node, "alpha", node->opset < 6 ? 1.6732f : 1.67326319217681884765625f);
        f->beta = ferrule_node_float(node, "gamma", node->opset < 6 ? 1.0507f : 1.05070102214813232421875f);
        break;
    case SHRINK:
        f->alpha = ferrule_node_float(node, "lambd", 0.5f);
        f->beta = ferrule_node_float(node, "bias", 0);
        break;
    case IS_INF:
        f->alpha = ferrule_node_int(node, "detect_negative", 1) != 0;
        f->beta = ferrule_node_int(node, "detect_positive", 1) != 0;
        break;
    case GELU: {
        int uses_tanh = 0;
        FR_TRY(fr_choice_attribute(node, "approximate", (const char *[]){"none", "tanh", NULL}, &uses_tanh));
        if (uses_tanh) f->kind = TANH_GELU;
        break;
    }
    default: break;
    }
    return NULL;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double softplus(double x) {
    return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

static double clamp_to_unit(double x) {
    return x < 0 ? 0 : x > 1 ? 1 : x;
}

static double round_to_even(double x) {
    return fabs(x - trunc(x)) == 0.5 ? 2 * round(x / 2) : round(x);
}

static double apply_real(const function *f, double x) {
    switch (f->kind) {
    case ABS: return fabs(x);
    case NEG: return -x;
    case SIGN: return x > 0 ? 1 : x < 0 ? -1 : x;
    case RELU: return x < 0 ? 0 : x;
    case CEIL: return ceil(x);
    case FLOOR: return floor(x);
    case ROUND: return round_to_even(x);
    case RECIPROCAL: return 1 / x;
    case SQRT: return sqrt(x);
    case EXP: return exp(x);
    case EXPM1: return expm1(x);
    case LOG: return log(x);
    case LOG1P: return log1p(x);
    case ERF: return erf(x);
    case SIN: return sin(x);
    case COS: return cos(x);
    case TAN: return tan(x);
    case ASIN: return asin(x);
    case ACOS: return acos(x);
    case ATAN: return atan(x);
    case SINH: return sinh(x);
    case COSH: return cosh(x);
    case TANH: return tanh(x);
    case ASINH: return asinh(x);
    case ACOSH: return acosh(x);
    case ATANH: return atanh(x);
    case SIGMOID: return sigmoid(x);
    case HARD_SIGMOID: return clamp_to_unit(f->alpha * x + f->beta);
    case HARD_SWISH: return x * clamp_to_unit(x / 6 + 0.5);
    case SWISH: return x * sigmoid(f->alpha * x);
    case LEAKY_RELU: return x < 0 ? f->alpha * x : x;
    case THRESHOLDED_RELU: return x > f->alpha ? x : 0;
    case ELU: return x < 0 ? f->alpha * expm1(x) : x;
    case SELU: return f->beta * (x > 0 ? x : f->alpha * expm1(x));
    case CELU: return x > 0 ? x : f->alpha * expm1(x / f->alpha);
    case GELU: return 0.5 * x * erfc(-x * M_SQRT1_2);
    case TANH_GELU: return 0.5 * x * (1 + tanh(sqrt(M_2_PI) * (x + 0.044715 * x * x * x)));
    case MISH: return x * tanh(softplus(x));
    case SOFTPLUS: return softplus(x);
    case SOFTSIGN: return x / (1 + fabs(x));
    case SHRINK: return x < -f->alpha ? x + f->beta : x > f->alpha ? x - f->beta : 0;
    case IS_NAN: return isnan(x) != 0;
    case IS_INF: return x == -INFINITY ? f->alpha : x == INFINITY ? f->beta : 0;
    default: return x;
    }
}

static int64_t apply_integer(unary kind, int64_t x, bool is_signed) {
    bool negative = is_signed && x < 0;
    int64_t opposite = (int64_t)(0 - (uint64_t)x);
    switch (kind) {
    case ABS: return negative ? opposite : x;
    case NEG: return opposite;
    case SIGN: return negative ? -1 : x != 0;
    case RELU: return negative ? 0 : x;
    case NOT: return !x;
    default: return ~x;
    }
}

static fr_status evaluate(fr_call *call) {
    const fr_tensor *x = call->in[0], *y = &call->out[0];
    function f;
    FR_TRY(function_of(call->node, &f));
    bool exact = f.kind <= LAST_EXACT && !fr_dtype_is_float(x->dtype), is_signed = fr_dtype_is_signed(x->dtype);
    int64_t count = fr_shape_count(&x->shape);
    for (int64_t first = 0; first < count; first += FR_RUN) {
        int64_t length = fr_min(FR_RUN, count - first);
        if (exact) {
            int64_t values[FR_RUN];
            fr_load_ints(x, first, 1, length, values);
            for (int64_t i = 0; i < length; i++) values[i] = apply_integer(f.kind, values[i], is_signed);
            fr_store_ints(y, first, length, values);
        } else {
            double values[FR_RUN];
            fr_load_reals(x, first, 1, length, values);
            for (int64_t i = 0; i < length; i++) values[i] = apply_real(&f, values[i]);
            fr_store_reals(y, first, length, values);
        }
    }
    return NULL;
}

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    function f;
    FR_TRY(function_of(node, &f));
    switch (f.kind) {
    case NOT: return fr_types_alike(node, FR_BOOLS);
    case BITWISE_NOT: return fr_types_alike(node, FR_INTEGERS);
    case ABS:
    case NEG:
    case SIGN:
    case RELU:
    case ERF:
    case SHRINK: return fr_types_alike(node, FR_NUMBERS);
    case IS_NAN:
    case IS_INF: fr_set_output_dtype(node, 0, FERRULE_BOOL); return fr_expect_dtype(node, 0, FR_FLOATS | FR_FLOAT8S);
    default: return fr_types_alike(node, FR_FLOATS);
    }
}

#define UNARY(op_name, opset, kind)                                                                        \
    {                                                                                                      \
        .name = (op_name), .since = (opset), .min_inputs = 1, .max_inputs = 1, .flags = FR_OP_ELEMENTWISE, \
        .variant = (kind), .types = types, .shapes = fr_shapes_like_input, .evaluate = evaluate            \
    }

const fr_op fr_unary_ops[] = {
    UNARY("Abs", 1, ABS),
    UNARY("Acos", 7, ACOS),
    UNARY("Acosh", 9, ACOSH),
    UNARY("Asin", 7, ASIN),
    UNARY("Asinh", 9, ASINH),
    UNARY("Atan", 7, ATAN),
    UNARY("Atanh", 9, ATANH),
    UNARY("BitwiseNot", 18, BITWISE_NOT),
    UNARY("Ceil", 1, CEIL),
    UNARY("Celu", 12, CELU),
    UNARY("Cos", 7, COS),
    UNARY("Cosh", 9, COSH),
    UNARY("Elu", 1, ELU),
    UNARY("Erf", 9, ERF),
    UNARY("Exp", 1, EXP),
    UNARY("Expm1", 29, EXPM1),
    UNARY("Floor", 1, FLOOR),
    UNARY("Gelu", 20, GELU),
    UNARY("HardSigmoid", 1, HARD_SIGMOID),
    UNARY("HardSwish", 14, HARD_SWISH),
    UNARY("IsInf", 10, IS_INF),
    UNARY("IsNaN", 9, IS_NAN),
    UNARY("LeakyRelu", 1, LEAKY_RELU),
    UNARY("Log", 1, LOG),
    UNARY("Log1p", 29, LOG1P),
    UNARY("Mish", 18, MISH),
    UNARY("Neg", 1, NEG),
    UNARY("Not", 1, NOT),
    UNARY("Reciprocal", 1, RECIPROCAL),
    UNARY("Relu", 1, RELU),
    UNARY("Round", 11, ROUND),
    UNARY("Selu", 1, SELU),
    UNARY("Shrink", 9, SHRINK),
    UNARY("Sigmoid", 1, SIGMOID),
    UNARY("Sign", 9, SIGN),
    UNARY("Sin", 7, SIN),
    UNARY("Sinh", 9, SINH),
    UNARY("Softplus", 1, SOFTPLUS),
    UNARY("Softsign", 1, SOFTSIGN),
    UNARY("Sqrt", 1, SQRT),
    UNARY("Swish", 24, SWISH),
    UNARY("Tan", 7, TAN),
    UNARY("Tanh", 1, TANH),
    UNARY("ThresholdedRelu", 10, THRESHOLDED_RELU),
    {0},
};

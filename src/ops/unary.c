// Element-wise operators of one input: mathematical functions, activations and tests. Each is its descriptor, after
// its formula if libm has no function for it.
#include <math.h>

#include "ops/loops.h"
#include "ops/rules.h"

#define MOST_ATTRIBUTES 2

typedef struct fr_scalar_function {
    double (*plain)(double x);
    void (*formula)(double *values, int64_t count, const double *a); // in place of `plain`; see FORMULA
    void (*exact)(int64_t *values, int64_t count, bool is_signed);   // for integers; if NULL, they go through double
    uint64_t dtypes;                                                 // of the input; 0 means FR_FLOATS
    bool gives_bool;                                                 // otherwise the output has the input's type
} fr_scalar_function;

// These define a loop that applies an expression of `x` to a run of values in place, since a call for each element
// would cost more than a cheap expression does. `a` has the operator's attributes, in the order of its descriptor.
#define FORMULA(name, expression)                                      \
    static void name(double *values, int64_t count, const double *a) { \
        (void)a;                                                       \
        for (int64_t i = 0; i < count; i++) {                          \
            double x = values[i];                                      \
            values[i] = (expression);                                  \
        }                                                              \
    }
#define EXACT(name, expression)                                        \
    static void name(int64_t *values, int64_t count, bool is_signed) { \
        (void)is_signed;                                               \
        for (int64_t i = 0; i < count; i++) {                          \
            int64_t x = values[i];                                     \
            values[i] = (expression);                                  \
        }                                                              \
    }

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    const fr_scalar_function *f = node->op->scalar;
    uint64_t dtypes = f->dtypes ? f->dtypes : FR_FLOATS;
    if (!f->gives_bool) return fr_types_alike(node, dtypes);
    fr_set_output_dtype(node, 0, FERRULE_BOOL);
    return fr_expect_dtype(node, 0, dtypes);
}

static fr_status apply(const fr_call *call, const fr_scalar_function *f) {
    const fr_node *node = call->node;
    const fr_tensor *x = call->in[0], *y = &call->out[0];
    double a[MOST_ATTRIBUTES] = {0};
    const fr_known_attribute *known = f->formula ? fr_schema_next(node->opcode, node->opset, NULL) : NULL;
    for (int i = 0; known && i < MOST_ATTRIBUTES; i++) {
        a[i] = fr_node_number(node, known->name);
        known = fr_schema_next(node->opcode, node->opset, known);
    }

    bool exact = f->exact && !fr_dtype_is_float(x->dtype), is_signed = fr_dtype_is_signed(x->dtype);
    int64_t count = fr_shape_count(&x->shape);
    for (int64_t first = 0; first < count; first += FR_RUN) {
        int64_t length = fr_min(FR_RUN, count - first);
        if (exact) {
            int64_t values[FR_RUN];
            fr_load_ints(x, first, 1, length, values);
            f->exact(values, length, is_signed);
            fr_store_ints(y, first, length, values);
        } else {
            double values[FR_RUN];
            fr_load_reals(x, first, 1, length, values);
            if (f->formula) {
                f->formula(values, length, a);
            } else {
                for (int64_t i = 0; i < length; i++) values[i] = f->plain(values[i]);
            }
            fr_store_reals(y, first, length, values);
        }
    }
    return NULL;
}

static fr_status evaluate(fr_call *call) {
    return apply(call, call->node->op->scalar);
}

#define ELEMENTWISE FR_INPUTS(1, 1), .flags = FR_OP_ELEMENTWISE, .shapes = fr_shapes_like_input
// The arguments are the fields of a fr_scalar_function.
#define UNARY(...) \
    ELEMENTWISE, .types = types, .evaluate = evaluate, .scalar = (&(const fr_scalar_function){__VA_ARGS__})

// ---- Mathematical functions ----

FR_OPERATOR(Acos, 7, UNARY(acos));
FR_OPERATOR(Acosh, 9, UNARY(acosh));
FR_OPERATOR(Asin, 7, UNARY(asin));
FR_OPERATOR(Asinh, 9, UNARY(asinh));
FR_OPERATOR(Atan, 7, UNARY(atan));
FR_OPERATOR(Atanh, 9, UNARY(atanh));
FR_OPERATOR(Ceil, 1, UNARY(ceil));
FR_OPERATOR(Cos, 7, UNARY(cos));
FR_OPERATOR(Cosh, 9, UNARY(cosh));
FR_OPERATOR(Erf, 9, UNARY(erf, .dtypes = FR_NUMBERS));
FR_OPERATOR(Exp, 1, UNARY(exp));
FR_OPERATOR(Expm1, 29, UNARY(expm1));
FR_OPERATOR(Floor, 1, UNARY(floor));
FR_OPERATOR(Log, 1, UNARY(log));
FR_OPERATOR(Log1p, 29, UNARY(log1p));
FR_OPERATOR(Sin, 7, UNARY(sin));
FR_OPERATOR(Sinh, 9, UNARY(sinh));
FR_OPERATOR(Tan, 7, UNARY(tan));
FR_OPERATOR(Tanh, 1, UNARY(tanh));

FORMULA(square_root, sqrt(x))
FR_OPERATOR(Sqrt, 1, UNARY(.formula = square_root));

FORMULA(reciprocal, 1 / x)
FR_OPERATOR(Reciprocal, 1, UNARY(.formula = reciprocal));

static double round_to_even(double x) {
    return fabs(x - trunc(x)) == 0.5 ? 2 * round(x / 2) : round(x);
}
FR_OPERATOR(Round, 11, UNARY(round_to_even));

// ---- Those with a form for integers, which wraps round ----

FORMULA(negate, -x)
EXACT(negate_exactly, (int64_t)(0 - (uint64_t)x))
FR_OPERATOR(Neg, 1, UNARY(.formula = negate, .exact = negate_exactly, .dtypes = FR_NUMBERS));

FORMULA(absolute, fabs(x))
EXACT(abs_exactly, x < 0 && is_signed ? (int64_t)(0 - (uint64_t)x) : x)
FR_OPERATOR(Abs, 1, UNARY(.formula = absolute, .exact = abs_exactly, .dtypes = FR_NUMBERS));

FORMULA(sign, x > 0 ? 1 : x < 0 ? -1 : x)
EXACT(sign_exactly, x < 0 && is_signed ? -1 : x != 0)
FR_OPERATOR(Sign, 9, UNARY(.formula = sign, .exact = sign_exactly, .dtypes = FR_NUMBERS));

FORMULA(relu, x < 0 ? 0 : x)
EXACT(relu_exactly, x < 0 && is_signed ? 0 : x)
FR_OPERATOR(Relu, 1, UNARY(.formula = relu, .exact = relu_exactly, .dtypes = FR_NUMBERS));

EXACT(logical_not, !x)
FR_OPERATOR(Not, 1, UNARY(.exact = logical_not, .dtypes = FR_BOOLS));

EXACT(bitwise_not, ~x)
FR_OPERATOR(BitwiseNot, 18, UNARY(.exact = bitwise_not, .dtypes = FR_INTEGERS));

// ---- Activations ----

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}
FR_OPERATOR(Sigmoid, 1, UNARY(sigmoid));

static inline double clamp_to_unit(double y) {
    return y < 0 ? 0 : y > 1 ? 1 : y;
}

FORMULA(hard_sigmoid, clamp_to_unit(a[0] * x + a[1]))
FR_OPERATOR(HardSigmoid, 1, UNARY(.formula = hard_sigmoid),
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT, .otherwise = 0.2f}, {"beta", ATTR_FLOAT, .otherwise = 0.5f}));

FORMULA(hard_swish, clamp_to_unit(x / 6 + 0.5) * x)
FR_OPERATOR(HardSwish, 14, UNARY(.formula = hard_swish));

FORMULA(swish, sigmoid(a[0] * x) * x)
FR_OPERATOR(Swish, 24, UNARY(.formula = swish), FR_ATTRIBUTES({"alpha", ATTR_FLOAT, .otherwise = 1}));

FORMULA(leaky_relu, x < 0 ? a[0] * x : x)
FR_OPERATOR(LeakyRelu, 1, UNARY(.formula = leaky_relu), FR_ATTRIBUTES({"alpha", ATTR_FLOAT, .otherwise = 0.01f}));

FORMULA(thresholded_relu, x > a[0] ? x : 0)
FR_OPERATOR(ThresholdedRelu, 10, UNARY(.formula = thresholded_relu),
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT, .otherwise = 1}));

FORMULA(elu, x < 0 ? a[0] * expm1(x) : x)
FR_OPERATOR(Elu, 1, UNARY(.formula = elu), FR_ATTRIBUTES({"alpha", ATTR_FLOAT, .otherwise = 1}));

FORMULA(selu, a[1] * (x > 0 ? x : a[0] * expm1(x)))
FR_OPERATOR(Selu, 1, UNARY(.formula = selu),
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT, .until = 6, .otherwise = 1.6732f},
                          {"gamma", ATTR_FLOAT, .until = 6, .otherwise = 1.0507f},
                          {"alpha", ATTR_FLOAT, .since = 6, .otherwise = 1.67326319217681884765625f},
                          {"gamma", ATTR_FLOAT, .since = 6, .otherwise = 1.05070102214813232421875f}),
            FR_HISTORY({6, FR_REDEFINED}));

FORMULA(celu, x > 0 ? x : a[0] * expm1(x / a[0]))
FR_OPERATOR(Celu, 12, UNARY(.formula = celu), FR_ATTRIBUTES({"alpha", ATTR_FLOAT, .otherwise = 1}));

static double softplus(double x) {
    return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}
FR_OPERATOR(Softplus, 1, UNARY(softplus));

static double mish(double x) {
    return x * tanh(softplus(x));
}
FR_OPERATOR(Mish, 18, UNARY(mish));

FORMULA(softsign, x / (1 + fabs(x)))
FR_OPERATOR(Softsign, 1, UNARY(.formula = softsign));

FORMULA(shrink, (x < -a[0]) ? x + a[1] : (x > a[0]) ? x - a[1] : 0)
FR_OPERATOR(Shrink, 9, UNARY(.formula = shrink, .dtypes = FR_NUMBERS),
            FR_ATTRIBUTES({"lambd", ATTR_FLOAT, .otherwise = 0.5f}, {"bias", ATTR_FLOAT}));

static double gelu(double x) {
    return 0.5 * x * erfc(-x * M_SQRT1_2);
}

static double tanh_gelu(double x) {
    return 0.5 * x * (1 + tanh(sqrt(M_2_PI) * (x + 0.044715 * x * x * x)));
}

static fr_status gelu_types(fr_node *node, fr_arena *arena) {
    int uses_tanh;
    FR_TRY(FR_CHOICE(node, "approximate", &uses_tanh, "none", "tanh"));
    return fr_types_all_floats(node, arena);
}

static fr_status gelu_evaluate(fr_call *call) {
    int uses_tanh = 0;
    FR_TRY(FR_CHOICE(call->node, "approximate", &uses_tanh, "none", "tanh"));
    return apply(call, &(fr_scalar_function){uses_tanh ? tanh_gelu : gelu});
}
FR_OPERATOR(Gelu, 20, ELEMENTWISE, .types = gelu_types, .evaluate = gelu_evaluate,
            FR_ATTRIBUTES({"approximate", ATTR_STRING}));

// ---- Tests ----

FORMULA(is_nan, isnan(x) != 0)
FR_OPERATOR(IsNaN, 9, UNARY(.formula = is_nan, .dtypes = FR_FLOATS | FR_FLOAT8S, .gives_bool = true));

FORMULA(is_inf, x == -INFINITY ? a[0] : x == INFINITY ? a[1] : 0)
FR_OPERATOR(IsInf, 10, UNARY(.formula = is_inf, .dtypes = FR_FLOATS | FR_FLOAT8S, .gives_bool = true),
            FR_ATTRIBUTES({"detect_negative", ATTR_SWITCH, .otherwise = 1},
                          {"detect_positive", ATTR_SWITCH, .otherwise = 1}));

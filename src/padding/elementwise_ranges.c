// Range rules for element-wise operators.
#include "ops/activation.h"
#include "ops/op.h"
#include "padding/ranges.h"

// ---- Ties to lengths ----

// The tie of an input, if the output has the same elements in the same order and a type that is as wide.
static fr_length_tie kept_tie(const fr_range_call *call, int input, fr_value_range range) {
    const fr_edge *from = call->node->inputs[input], *to = call->node->outputs[0];
    bool is_wide = to->type.dtype == FERRULE_FLOAT32 || to->type.dtype == FERRULE_FLOAT64;
    return is_wide && fr_shape_count(&from->shape) == fr_shape_count(&to->shape) ? range.tie : (fr_length_tie){0};
}

// The tie of something that is at least as large as the input.
static fr_length_tie tie_from_below(const fr_range_call *call, int input, fr_value_range range) {
    return range.tie.power > 0 ? kept_tie(call, input, range) : (fr_length_tie){0};
}

static fr_length_tie raised_tie(fr_length_tie tie, double exponent) {
    return exponent == 0 ? (fr_length_tie){0}
                         : (fr_length_tie){tie.of, tie.axes, pow(tie.factor, exponent), tie.power * exponent};
}

static fr_length_tie scaled_tie(fr_length_tie tie, fr_value_range by) {
    tie.factor *= tie.power > 0 ? by.low : by.high;
    return by.low > 0 ? tie : (fr_length_tie){0};
}

// The tie of an input if it is to the other input, `x`, and each of its elements meets the slice that it goes with.
static fr_length_tie tie_to(const fr_range_call *call, int input, const fr_edge *x) {
    const fr_edge *edge = call->node->inputs[input];
    if (fr_node_is(edge->producer, OP_Expand)) edge = edge->producer->inputs[0];
    fr_length_tie tie = call->ranges[edge->id].tie;
    bool fits =
        tie.of == x && edge->shape.rank == x->shape.rank && fr_shape_equal(&x->shape, &call->node->outputs[0]->shape);
    for (int axis = 0; fits && axis < x->shape.rank; axis++)
        fits = edge->shape.dims[axis] == (tie.axes >> axis & 1 ? 1 : x->shape.dims[axis]);
    return fits ? tie : (fr_length_tie){0};
}

// Narrows the range of x * factor, if the factor is at most a constant over the length of x's slice.
static fr_value_range normalised(const fr_range_call *call, fr_value_range y, fr_length_tie tie,
                                 fr_value_range factor) {
    if (!tie.of || tie.power != -1 || factor.low < 0) return y;
    double slice = 1;
    for (int axis = 0; axis < tie.of->shape.rank; axis++)
        if (tie.axes >> axis & 1) slice *= (double)tie.of->shape.dims[axis];
    double length = tie.factor + FR_LEAST_SQUARED * sqrt(slice) * factor.high;
    return (fr_value_range){fmax(y.low, -length), fmin(y.high, length),
                            .norm = fmin(y.norm, length * sqrt(fr_row_width(call, tie.of) / slice))};
}

// ---- Arithmetic ----

static fr_value_range spanning(double a, double b, double c, double d) {
    return fr_range_between(fmin(fmin(a, b), fmin(c, d)), fmax(fmax(a, b), fmax(c, d)));
}

static double least_magnitude(fr_value_range x) {
    return x.low > 0 ? x.low : x.high < 0 ? -x.high : 0;
}

static fr_value_range product(fr_value_range a, fr_value_range b) {
    fr_value_range y = spanning(a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high);
    y.norm = fmin(a.norm * fr_range_largest(b), b.norm * fr_range_largest(a));
    return y;
}

static fr_value_range inverse(fr_range_call *call, int input) {
    fr_value_range x = fr_input_range(call, input);
    if (least_magnitude(x) == 0) return fr_range_fault(call, "may divide by 0");
    fr_value_range y = fr_range_between(1 / x.high, 1 / x.low);
    y.tie = raised_tie(kept_tie(call, input, x), -1);
    return y;
}

static fr_value_range sum_rule(fr_range_call *call) {
    const fr_node *node = call->node;
    double share = fr_node_is(node, OP_Mean) ? 1.0 / node->input_count : 1;
    fr_value_range y = {0};
    bool has_negatives = false;
    for (int i = 0; i < node->input_count; i++) {
        fr_value_range x = fr_broadcast_range(call, i);
        if (i == 1 && fr_node_is(node, OP_Sub)) x = (fr_value_range){-x.high, -x.low, .norm = x.norm};
        y = (fr_value_range){y.low + x.low, y.high + x.high, .norm = y.norm + x.norm,
                             .tie = y.tie.of ? y.tie : tie_from_below(call, i, x)};
        has_negatives |= x.low < 0;
        if (fr_range_largest(y) > FLT_MAX) return fr_range_fault(call, "may overflow");
    }
    return (fr_value_range){y.low * share, y.high * share, .norm = y.norm * share,
                            .tie = has_negatives || share < 1 ? (fr_length_tie){0} : y.tie};
}

static fr_value_range multiply_rule(fr_range_call *call) {
    fr_edge *const *in = call->node->inputs;
    fr_value_range a = fr_broadcast_range(call, 0), b = fr_broadcast_range(call, 1), y = product(a, b);
    if (in[0] == in[1]) y.low = least_magnitude(a) * least_magnitude(a);
    y = normalised(call, normalised(call, y, tie_to(call, 1, in[0]), b), tie_to(call, 0, in[1]), a);
    y.tie = a.tie.of ? scaled_tie(kept_tie(call, 0, a), b) : scaled_tie(kept_tie(call, 1, b), a);
    return y;
}

static fr_value_range divide_rule(fr_range_call *call) {
    fr_value_range a = fr_broadcast_range(call, 0), b = inverse(call, 1), y = product(a, b);
    y = normalised(call, y, raised_tie(tie_to(call, 1, call->node->inputs[0]), -1), b);
    y.tie = a.tie.of ? scaled_tie(kept_tie(call, 0, a), b) : scaled_tie(b.tie, a);
    return y;
}

static fr_value_range reciprocal_rule(fr_range_call *call) {
    return inverse(call, 0);
}

static fr_value_range power_rule(fr_range_call *call) {
    fr_value_range x = fr_input_range(call, 0);
    fr_value_range p = fr_node_is(call->node, OP_Sqrt) ? fr_range_between(0.5, 0.5) : fr_input_range(call, 1);
    bool is_fixed = p.low == p.high, is_whole = is_fixed && p.low == floor(p.low);
    if (x.low < 0 && !is_whole) return fr_range_fault(call, "may take a root of a negative number");
    if (p.low < 0 && least_magnitude(x) == 0) return fr_range_fault(call, "may divide by 0");
    if (is_whole && fmod(p.low, 2) == 0) x = fr_range_between(least_magnitude(x), fr_range_largest(x));
    fr_value_range y = spanning(pow(x.low, p.low), pow(x.low, p.high), pow(x.high, p.low), pow(x.high, p.high));
    if (is_fixed && x.low >= 0) y.tie = raised_tie(kept_tie(call, 0, x), p.low);
    return y;
}

// ---- Choices ----

// Max, Min and Where, whose every element is one of an input's.
static fr_value_range choice_rule(fr_range_call *call) {
    const fr_node *node = call->node;
    int first = fr_node_is(node, OP_Where);
    bool is_max = fr_node_is(node, OP_Max);
    fr_value_range y = fr_broadcast_range(call, first);
    y.tie = is_max ? tie_from_below(call, first, y) : (fr_length_tie){0};
    for (int i = first + 1; i < node->input_count; i++) {
        fr_value_range x = fr_broadcast_range(call, i);
        y.low = is_max ? fmax(y.low, x.low) : fmin(y.low, x.low);
        y.high = fr_node_is(node, OP_Min) ? fmin(y.high, x.high) : fmax(y.high, x.high);
        y.norm = hypot(y.norm, x.norm);
        if (is_max && !y.tie.of) y.tie = tie_from_below(call, i, x);
    }
    return y;
}

static fr_value_range clamp_rule(fr_range_call *call) {
    fr_activation clamp = {0};
    fr_activation_of(call->node, &clamp);
    fr_value_range x = fr_input_range(call, 0);
    fr_value_range y =
        fr_range_between(fmin(fmax(x.low, clamp.alpha), clamp.beta), fmin(fmax(x.high, clamp.alpha), clamp.beta));
    if (clamp.alpha <= 0 && clamp.beta >= 0) y.norm = x.norm;
    if (clamp.beta >= x.high) y.tie = tie_from_below(call, 0, x);
    return y;
}

// ---- Functions of one value ----

static fr_value_range cast_rule(fr_range_call *call) {
    fr_value_range x = fr_input_range(call, 0);
    x.tie = kept_tie(call, 0, x);
    return x;
}

static fr_value_range negate_rule(fr_range_call *call) {
    fr_value_range x = fr_input_range(call, 0);
    return (fr_value_range){-x.high, -x.low, .norm = x.norm};
}

static fr_value_range absolute_rule(fr_range_call *call) {
    fr_value_range x = fr_input_range(call, 0);
    return (fr_value_range){least_magnitude(x), fr_range_largest(x), .norm = x.norm};
}

// x times a gate that is between 0 and 1.
static fr_value_range gated_rule(fr_range_call *call) {
    fr_value_range x = fr_input_range(call, 0);
    if (!isfinite(ferrule_node_float(call->node, "alpha", 0)))
        return fr_range_fault(call, "has a factor that is not finite");
    return (fr_value_range){fmin(x.low, 0), fmax(x.high, 0), .norm = x.norm};
}

// Activations that multiply a negative x by no more than their slope.
static fr_value_range leaky_rule(fr_range_call *call) {
    const fr_node *node = call->node;
    fr_value_range x = fr_input_range(call, 0);
    double slope =
        fr_node_is(node, OP_PRelu) ? fr_range_largest(fr_input_range(call, 1)) : fr_node_number(node, "alpha");
    double gain = fr_node_is(node, OP_Selu) ? fabsf(fr_node_number(node, "gamma")) : 1;
    if (!isfinite(slope * gain)) return fr_range_fault(call, "has a factor that is not finite");
    gain *= fmax(1, fabs(slope));
    return fr_range_within(fr_range_largest(x) * gain, x.norm * gain);
}

static fr_value_range unit_rule(fr_range_call *call) {
    const fr_node *node = call->node;
    fr_input_range(call, 0); // for its fault
    if (!fr_node_is(node, OP_HardSigmoid)) return fr_range_between(-1, 1);
    if (isfinite(fr_node_number(node, "alpha") + fr_node_number(node, "beta"))) return fr_range_between(0, 1);
    return fr_range_fault(call, "has a factor that is not finite");
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static double (*const increasing[OP_COUNT])(double) = {
    [OP_Exp] = exp,   [OP_Expm1] = expm1, [OP_Log] = log,         [OP_Log1p] = log1p,       [OP_Tanh] = tanh,
    [OP_Erf] = erf,   [OP_Atan] = atan,   [OP_Sinh] = sinh,       [OP_Asinh] = asinh,       [OP_Floor] = floor,
    [OP_Ceil] = ceil, [OP_Round] = rint,  [OP_Sigmoid] = sigmoid, [OP_Softplus] = softplus,
};

static fr_value_range increasing_rule(fr_range_call *call) {
    double (*function)(double) = increasing[call->node->opcode];
    fr_value_range x = fr_input_range(call, 0), y = fr_range_between(function(x.low), function(x.high));
    if ((function == log || function == log1p) && !isfinite(y.low))
        return fr_range_fault(call, "may take the logarithm of a number that is not positive");
    return y;
}

// ---- The table ----

static fr_value_range any_integer_rule(fr_range_call *call) {
    return fr_integer_range(call->node->outputs[0]->type.dtype);
}

static const fr_range_rule rules[OP_COUNT] = {
    [OP_Add] = sum_rule,
    [OP_Sub] = sum_rule,
    [OP_Sum] = sum_rule,
    [OP_Mean] = sum_rule,
    [OP_Mul] = multiply_rule,
    [OP_Div] = divide_rule,
    [OP_Reciprocal] = reciprocal_rule,
    [OP_Pow] = power_rule,
    [OP_Sqrt] = power_rule,
    [OP_Max] = choice_rule,
    [OP_Min] = choice_rule,
    [OP_Where] = choice_rule,
    [OP_Relu] = clamp_rule,
    [OP_Clip] = clamp_rule,
    [OP_Cast] = cast_rule,
    [OP_Neg] = negate_rule,
    [OP_Abs] = absolute_rule,
    [OP_Gelu] = gated_rule,
    [OP_Swish] = gated_rule,
    [OP_HardSwish] = gated_rule,
    [OP_Mish] = gated_rule,
    [OP_ThresholdedRelu] = gated_rule,
    [OP_LeakyRelu] = leaky_rule,
    [OP_PRelu] = leaky_rule,
    [OP_Elu] = leaky_rule,
    [OP_Selu] = leaky_rule,
    [OP_Sin] = unit_rule,
    [OP_Cos] = unit_rule,
    [OP_Sign] = unit_rule,
    [OP_Softsign] = unit_rule,
    [OP_HardSigmoid] = unit_rule,
};

fr_range_rule fr_elementwise_range_rule(const fr_node *node) {
    ferrule_dtype dtype = node->outputs[0]->type.dtype;
    if (fr_node_is(node, OP_Clip) && !fr_activation_of(node, &(fr_activation){0})) return NULL;
    if (fr_dtype_is_float(dtype)) return increasing[node->opcode] ? increasing_rule : rules[node->opcode];
    // An integer division by 0 is an error, which a dead token must still cause.
    bool divides = fr_node_is(node, OP_Div) || fr_node_is(node, OP_Mod) || fr_node_is(node, OP_Pow);
    if (divides) return node->inputs[1]->weight && !fr_node_is(node, OP_Pow) ? any_integer_rule : NULL;
    return dtype != FERRULE_BOOL && rules[node->opcode] ? rules[node->opcode] : any_integer_rule;
}

// Range rules for operators that mix or move the elements of a row, and for quantisation.
#include "ops/nn/nbits.h"
#include "ops/parameters.h"
#include "padding/ranges.h"

// With a smaller epsilon, the squares that round to 0 could matter.
#define LEAST_EPSILON 1e-30

static double input_width(const fr_range_call *call, int input) {
    return fr_row_width(call, call->node->inputs[input]);
}

static double output_width(const fr_range_call *call) {
    return fr_row_width(call, call->node->outputs[0]);
}

// ---- Moving elements ----

static fr_value_range reshape_rule(fr_range_call *call) {
    return fr_stored_range(call, 0);
}

// Each element is taken at most once.
static fr_value_range selection_rule(fr_range_call *call) {
    fr_value_range x = fr_stored_range(call, 0);
    x.tie = (fr_length_tie){0};
    return x;
}

// Each element is taken equally often.
static fr_value_range repeat_rule(fr_range_call *call) {
    fr_value_range x = selection_rule(call);
    x.norm *= sqrt(output_width(call) / input_width(call, 0));
    return x;
}

static fr_value_range gather_rule(fr_range_call *call) {
    fr_value_range x = selection_rule(call);
    x.norm *= sqrt((double)fr_shape_count(&call->node->inputs[1]->shape));
    return x;
}

static fr_value_range gather_elements_rule(fr_range_call *call) {
    fr_value_range x = selection_rule(call);
    x.norm *= sqrt(output_width(call));
    return x;
}

static fr_value_range concat_rule(fr_range_call *call) {
    fr_value_range y = {INFINITY, -INFINITY};
    for (int i = 0; i < call->node->input_count; i++) {
        if (!fr_shape_count(&call->node->inputs[i]->shape)) continue;
        fr_value_range x = fr_input_range(call, i);
        y = (fr_value_range){fmin(y.low, x.low), fmax(y.high, x.high), .norm = hypot(y.norm, x.norm)};
    }
    return y;
}

// ---- Products ----

// By the Cauchy-Schwarz inequality, which also bounds every partial sum.
static fr_value_range product_of(double row_norm, fr_weight_summary matrix) {
    return fr_range_within(row_norm * matrix.column_norm, row_norm * matrix.norm);
}

static fr_value_range plus_bias(fr_range_call *call, fr_value_range y, int input, double factor) {
    fr_value_range bias = fr_broadcast_range(call, input);
    return fr_range_within(y.high + factor * fr_range_largest(bias), y.norm + factor * bias.norm);
}

// The right operand of a product, less the zero points. Anything but a constant matrix may be broadcast, so only its
// columns are bounded.
static fr_weight_summary right_operand(fr_range_call *call, bool is_transposed, fr_value_range zeros) {
    const fr_edge *edge = call->node->inputs[1];
    if (!edge->weight || edge->shape.rank != 2) {
        double norm = fr_norm_about(fr_stored_range(call, 1), zeros, input_width(call, 1));
        return (fr_weight_summary){.column_norm = norm, .norm = norm > 0 ? INFINITY : 0};
    }
    int64_t columns = edge->shape.dims[!is_transposed], rows = edge->shape.dims[is_transposed];
    fr_weight_summary matrix = fr_input_matrix(call, 1, columns, is_transposed);
    double offset = fr_range_reach(zeros, fr_summary_centre(edge->type.dtype)) * sqrt((double)rows);
    matrix.column_norm += offset;
    matrix.norm += offset * sqrt((double)columns);
    return matrix;
}

// MatMul has no zero points, which therefore count as 0.
static fr_value_range matmul_rule(fr_range_call *call) {
    double norm = fr_norm_about(fr_stored_range(call, 0), fr_input_range(call, 2), input_width(call, 0));
    return product_of(norm, right_operand(call, false, fr_input_range(call, 3)));
}

static fr_value_range gemm_rule(fr_range_call *call) {
    const fr_node *node = call->node;
    double alpha = fabsf(ferrule_node_float(node, "alpha", 1)), beta = fabsf(ferrule_node_float(node, "beta", 1));
    fr_weight_summary matrix = right_operand(call, ferrule_node_int(node, "transB", 0), (fr_value_range){0});
    fr_value_range y = product_of(fr_input_range(call, 0).norm, matrix);
    if (!(y.high <= FLT_MAX)) return y;
    return plus_bias(call, fr_range_within(y.high * alpha, y.norm * alpha), 2, beta);
}

// Only the scales are read: each weight is at most so many steps from its zero point.
static fr_value_range lowbit_rule(fr_range_call *call) {
    const fr_node *node = call->node;
    fr_nbits w = {0};
    call->status = fr_nbits_of(node, &w);
    if (call->status) return (fr_value_range){0};
    const fr_edge *zero_points = fr_node_input(node, FR_NBITS_ZERO_POINTS);
    double steps = zero_points ? (1 << w.bits) - 1 : 1 << (w.bits - 1);
    if (zero_points && fr_dtype_is_float(zero_points->type.dtype))
        steps += fr_range_largest(fr_input_range(call, FR_NBITS_ZERO_POINTS));
    double per_scale = (double)(fr_node_input(node, FR_NBITS_GROUPS) ? w.k : w.block);
    // Rounding the input moves each element of a block by at most 1/254 of the block's largest.
    double rounding = w.rounds_input ? 1 + sqrt((double)w.block) / 254 : 1;
    double norm = fr_input_range(call, FR_NBITS_A).norm * rounding * steps * sqrt(per_scale);
    return plus_bias(call, product_of(norm, fr_input_matrix(call, FR_NBITS_SCALES, w.n, true)), FR_NBITS_BIAS, 1);
}

// ---- Norms and reductions ----

static fr_value_range layer_norm_rule(fr_range_call *call) {
    const fr_node *node = call->node;
    const fr_shape *shape = &node->inputs[0]->shape;
    int64_t axis = ferrule_node_int(node, "axis", -1);
    double slice = (double)fr_shape_span(shape, (int)(axis < 0 ? axis + shape->rank : axis), shape->rank);
    double deviation = 2 * fr_range_largest(fr_input_range(call, 0));
    if (!(ferrule_node_float(node, "epsilon", 1e-5f) >= LEAST_EPSILON))
        return fr_range_fault(call, "has no epsilon, so it may divide by 0");
    if (!(deviation * deviation * slice < FLT_MAX)) return fr_range_fault(call, "may overflow");
    double scale = fr_range_largest(fr_input_range(call, 1));
    return plus_bias(call, fr_range_within(sqrt(slice) * scale, sqrt(output_width(call)) * scale), 2, 1);
}

static fr_value_range softmax_rule(fr_range_call *call) {
    double spread = 2 * fr_range_largest(fr_input_range(call, 0));
    if (!fr_node_is(call->node, OP_LogSoftmax)) return fr_range_between(0, 1);
    return fr_range_between(-spread - log(output_width(call)), 0);
}

// What the edge holds the squares of, or NULL.
static const fr_edge *squared(const fr_edge *edge) {
    const fr_node *node = edge->producer;
    double exponent;
    bool is_square = fr_node_is(node, OP_Pow) ? fr_edge_scalar(node->inputs[1], &exponent) && exponent == 2
                                              : fr_node_is(node, OP_Mul) && node->inputs[0] == node->inputs[1];
    if (!is_square || !fr_shape_equal(&node->inputs[0]->shape, &edge->shape)) return NULL;
    return fr_node_is(node->inputs[0]->producer, OP_Abs) ? node->inputs[0]->producer->inputs[0] : node->inputs[0];
}

static fr_length_tie tie_of_reduction(fr_range_call *call, const fr_edge *of, double factor, double power) {
    fr_length_tie tie = {of, 0, factor, power};
    ferrule_dtype dtype = call->node->outputs[0]->type.dtype;
    if (!of || (dtype != FERRULE_FLOAT32 && dtype != FERRULE_FLOAT64)) return (fr_length_tie){0};
    fr_edge_call edges;
    if (!call->status) call->status = fr_reduced_axes_of(fr_call_from_edges(&edges, call->node), &tie.axes);
    return tie;
}

static fr_value_range reduce_rule(fr_range_call *call) {
    const fr_node *node = call->node;
    const fr_edge *in = node->inputs[0];
    fr_value_range x = fr_input_range(call, 0), y = fr_range_between(x.low, x.high);
    double terms = input_width(call, 0) / output_width(call);
    double sum = fmin(x.norm * sqrt(terms), fr_range_largest(x) * terms);
    double length = fmin(x.norm, fr_range_largest(x) * sqrt(terms));
    switch (node->opcode) {
    case OP_ReduceMean:
        if (!(sum <= FLT_MAX)) return fr_range_fault(call, "may overflow");
        if (!fr_dtype_is_float(in->type.dtype)) return fr_integer_range(in->type.dtype); // its sum may wrap round
        y.norm = x.norm / sqrt(terms);
        y.tie = tie_of_reduction(call, squared(in), 1 / terms, 2);
        return y;
    case OP_ReduceSum:
        y = (fr_value_range){fmax(x.low * terms, -sum), fmin(x.high * terms, sum), .norm = x.norm * sqrt(terms)};
        y.tie = tie_of_reduction(call, squared(in), 1, 2);
        return y;
    case OP_ReduceL1: return (fr_value_range){0, sum, .norm = INFINITY, .tie = tie_of_reduction(call, in, 1, 1)};
    case OP_ReduceL2:
        if (!(length * length <= FLT_MAX)) return fr_range_fault(call, "may overflow");
        return (fr_value_range){0, length, .norm = x.norm, .tie = tie_of_reduction(call, in, 1, 1)};
    case OP_ReduceSumSquare:
        return (fr_value_range){0, length * length, .norm = INFINITY, .tie = tie_of_reduction(call, in, 1, 2)};
    default: return y;
    }
}

static fr_value_range index_rule(fr_range_call *call) {
    return fr_range_between(0, input_width(call, 0));
}

// ---- Quantisation ----

// Saturation moves a value towards the zero point, so it only shortens the row.
static fr_value_range quantise_rule(fr_range_call *call) {
    fr_value_range x = fr_input_range(call, 0), scale = fr_input_range(call, 1), zero = fr_input_range(call, 2);
    fr_value_range y = fr_integer_range(call->node->outputs[0]->type.dtype);
    if (scale.low <= 0 || zero.low != zero.high) return y;
    y.centre = zero.low;
    y.norm = 1.02 * x.norm / scale.low + 0.5 * sqrt(output_width(call)); // the quotient may be a bfloat16
    return y;
}

static fr_value_range dequantise_rule(fr_range_call *call) {
    fr_value_range x = fr_stored_range(call, 0), zero = fr_input_range(call, 2);
    double scale = fr_range_largest(fr_input_range(call, 1));
    double steps = fmax(fr_range_reach(x, zero.low), fr_range_reach(x, zero.high));
    return fr_range_within(steps * scale, fr_norm_about(x, zero, input_width(call, 0)) * scale);
}

// ---- The table ----

static const fr_range_rule rules[OP_COUNT] = {
    [OP_Transpose] = selection_rule,
    [OP_Slice] = selection_rule,
    [OP_Split] = selection_rule,
    [OP_Expand] = repeat_rule,
    [OP_Gather] = gather_rule,
    [OP_GatherElements] = gather_elements_rule,
    [OP_Concat] = concat_rule,
    [OP_MatMul] = matmul_rule,
    [OP_MatMulInteger] = matmul_rule,
    [OP_Gemm] = gemm_rule,
    [OP_MS_MatMulNBits] = lowbit_rule,
    [OP_LayerNormalization] = layer_norm_rule,
    [OP_RMSNormalization] = layer_norm_rule,
    [OP_Softmax] = softmax_rule,
    [OP_LogSoftmax] = softmax_rule,
    [OP_ReduceMean] = reduce_rule,
    [OP_ReduceSum] = reduce_rule,
    [OP_ReduceL1] = reduce_rule,
    [OP_ReduceL2] = reduce_rule,
    [OP_ReduceSumSquare] = reduce_rule,
    [OP_ReduceMax] = reduce_rule,
    [OP_ReduceMin] = reduce_rule,
    [OP_ArgMax] = index_rule,
    [OP_ArgMin] = index_rule,
    [OP_QuantizeLinear] = quantise_rule,
    [OP_MS_QuantizeLinear] = quantise_rule,
    [OP_DequantizeLinear] = dequantise_rule,
    [OP_MS_DequantizeLinear] = dequantise_rule,
};

fr_range_rule fr_row_range_rule(const fr_node *node) {
    if (node->op->flags & FR_OP_RESHAPE) return reshape_rule;
    // A bad index is an error, which a dead token must still cause.
    if (fr_node_is(node, OP_Gather) && !node->inputs[1]->weight) return NULL;
    if (fr_node_is(node, OP_MS_MatMulNBits) &&
        (!node->inputs[FR_NBITS_SCALES]->weight || !fr_shape_count(&node->inputs[FR_NBITS_B]->shape)))
        return NULL;
    for (int i = 1; i < node->output_count && !fr_node_is(node, OP_Split); i++)
        if (node->outputs[i] && fr_edge_is_read(node->outputs[i])) return NULL;
    return rules[node->opcode];
}

// Every spelling of an 8-bit matmul or convolution becomes one form:
//
//     MatMulInteger or ConvInteger -> Add (int32 bias) -> Cast -> Mul (scales) -> Add (float bias) or QuantizeLinear
#include <float.h>
#include <math.h>

#include "graph/element.h"
#include "rewrites/patterns.h"
#include "rewrites/quantised.h"

// The longest dot product of bytes that cannot overflow int32.
#define MAX_INTEGER_K 32768
// The longest that is exact in float32.
#define MAX_FLOAT_K 256

typedef struct quantised {
    fr_edge *values, *scale, *zero;
} quantised;

static bool is_one_constant(const fr_edge *edge) {
    return edge->weight && edge->shape.rank <= 1 && fr_shape_count(&edge->shape) == 1;
}

static bool is_per_tensor(quantised operand) {
    return fr_edge_is_bytes(operand.values) && is_one_constant(operand.scale) &&
           operand.scale->type.dtype == FERRULE_FLOAT32 && (!operand.zero || is_one_constant(operand.zero));
}

// Gives a vector with one value for each channel the axes to broadcast over `rank` dimensions from `axis`.
static fr_edge *along_axis(fr_builder *builder, fr_edge *vector, int axis, int rank) {
    int64_t shape[FR_MAX_RANK] = {-1};
    for (int i = 1; i < rank - axis; i++) shape[i] = 1;
    return FR_EMIT(builder, OP_Reshape, vector, fr_emit_ints(builder, shape, rank - axis));
}

static void with_attributes_of(fr_builder *builder, const fr_node *node) {
    for (int i = 0; i < node->attribute_count; i++) fr_with_attribute(builder, &node->attributes[i]);
}

static fr_edge *centred_floats(fr_builder *builder, quantised operand, int rank) {
    fr_edge *floats = fr_emit_cast(builder, operand.values, FERRULE_FLOAT32);
    return operand.zero ? FR_EMIT(builder, OP_Sub, floats,
                                  along_axis(builder, fr_emit_cast(builder, operand.zero, FERRULE_FLOAT32), 0, rank))
                        : floats;
}

// Whether it is a depthwise convolution that integer kernels do not take: one in three dimensions, or with several
// filters for a channel or a computed zero point for them.
static bool is_unusual_depthwise(const fr_node *conv, quantised w) {
    const fr_shape *shape = &w.values->shape;
    return shape->dims[1] == 1 && ferrule_node_int(conv, "group", 1) > 1 &&
           (shape->rank > 4 || shape->dims[0] != ferrule_node_int(conv, "group", 1) || (w.zero && !w.zero->weight));
}

static bool is_exact_in_floats(const fr_node *conv, quantised w) {
    return is_unusual_depthwise(conv, w) && fr_shape_span(&w.values->shape, 2, w.values->shape.rank) <= MAX_FLOAT_K;
}

// An integer GEMM sums along the input channels, and a depthwise filter has only one. Its sums are short enough to be
// exact in float32, so an unusual one becomes a float Conv.
static fr_edge *emit_conv_sums(fr_builder *builder, const fr_node *conv, quantised x, quantised w) {
    if (!is_exact_in_floats(conv, w)) {
        with_attributes_of(builder, conv);
        return FR_EMIT(builder, OP_ConvInteger, x.values, w.values, x.zero, w.zero);
    }
    fr_edge *image = centred_floats(builder, x, 1), *filters = centred_floats(builder, w, w.values->shape.rank);
    with_attributes_of(builder, conv);
    builder->choice = (fr_layer_choice){FR_PRECISION_F32, .layer = builder->choice.layer}; // or they would not be exact
    return fr_emit_cast(builder, FR_EMIT(builder, OP_Conv, image, filters), FERRULE_INT32);
}

static bool has_rank(const fr_edge *weights, bool is_conv) {
    return weights->weight && (is_conv ? weights->shape.rank >= 3 : weights->shape.rank == 2);
}

// The rewrites broadcast these parameters, so a wrong length is left for the operator itself to refuse.
static bool has_length(const fr_edge *vector, int64_t length) {
    return !vector || (vector->shape.rank == 1 && vector->shape.dims[0] == length);
}

static bool suits_channels(const fr_edge *parameter, int64_t channels) {
    return has_length(parameter, channels) || has_length(parameter, 1) || parameter->shape.rank == 0;
}

static bool rewrite_qlinear(fr_builder *builder, fr_node *node, bool is_conv) {
    fr_edge **in = node->inputs;
    quantised x = {in[0], in[1], in[2]}, w = {in[3], in[4], in[5]}, y = {node->outputs[0], in[6], in[7]};
    if (!is_per_tensor(x) || !is_per_tensor(y) || !fr_edge_is_bytes(w.values) || !has_rank(w.values, is_conv))
        return false;
    int64_t channels = w.values->shape.dims[is_conv ? 0 : 1];
    if (!w.scale->weight || !suits_channels(w.scale, channels) || !suits_channels(w.zero, channels) ||
        !has_length(fr_node_input(node, 8), channels))
        return false;
    int rank = w.values->shape.rank;
    fr_edge *sums = is_conv ? emit_conv_sums(builder, node, x, w)
                            : FR_EMIT(builder, OP_MatMulInteger, x.values, w.values, x.zero, w.zero);
    if (fr_node_input(node, 8)) sums = FR_EMIT(builder, OP_Add, sums, along_axis(builder, in[8], 1, rank));
    fr_edge *factor = FR_EMIT(builder, OP_Div, FR_EMIT(builder, OP_Mul, x.scale, w.scale), y.scale);
    fr_edge *floats =
        FR_EMIT(builder, OP_Mul, fr_emit_cast(builder, sums, FERRULE_FLOAT32), along_axis(builder, factor, 1, rank));
    fr_emit_result(builder, node, 0,
                   FR_EMIT(builder, OP_QuantizeLinear, floats, fr_emit_scalar(builder, FERRULE_FLOAT32, 1), y.zero));
    return true;
}

static quantised operand_of(const fr_node *dequantise) {
    return (quantised){dequantise->inputs[0], dequantise->inputs[1], fr_node_input(dequantise, 2)};
}

// Whether each output channel, which runs along `axis` of the weights, has one scale.
static bool scales_channels(const fr_node *dequantise, int axis) {
    const fr_edge *scale = dequantise->inputs[1];
    fr_quantisation layout;
    fr_status status = fr_quantisation_of(dequantise, &dequantise->inputs[0]->shape, &scale->shape, &layout);
    bool fits =
        !status && (layout.granularity == FR_PER_TENSOR || (layout.granularity == FR_PER_AXIS && layout.axis == axis));
    ferrule_status_free(status);
    return fits && scale->type.dtype == FERRULE_FLOAT32;
}

static bool is_plain_gemm(const fr_node *node) {
    return fr_node_is(node, OP_Gemm) && !ferrule_node_int(node, "transA", 0) &&
           ferrule_node_float(node, "alpha", 1) == 1 && ferrule_node_float(node, "beta", 1) == 1;
}

// Whether the two scales can be multiplied together first, with no product leaving the normal range.
static bool scales_combine(fr_builder *builder, quantised x, quantised w) {
    ferrule_value *scales;
    if (builder->status || (builder->status = ferrule_weight_load(w.scale->weight, &scales))) return false;
    bool fits = true;
    for (int64_t i = 0; i < fr_shape_count(&scales->tensor.shape); i++) {
        double product = fabs(fr_get_real(fr_edge_tensor(x.scale), 0) * fr_get_real(&scales->tensor, i));
        fits &= product == 0 || (product >= FLT_MIN && product <= FLT_MAX);
    }
    ferrule_value_release(scales);
    return fits;
}

static bool rewrite_dequantised(fr_builder *builder, fr_node *node, bool is_conv) {
    const fr_node *left = fr_dequantised_by(node->inputs[0]), *right = fr_dequantised_by(node->inputs[1]);
    if (!left || !right) return false;
    quantised x = operand_of(left), w = operand_of(right);
    int channel_axis = is_conv || ferrule_node_int(node, "transB", 0) ? 0 : 1, rank = w.values->shape.rank;
    if (!is_per_tensor(x) || !fr_edge_is_bytes(w.values) || !has_rank(w.values, is_conv) ||
        !scales_channels(right, channel_axis))
        return false;
    if (fr_shape_count(&w.values->shape) > MAX_INTEGER_K * w.values->shape.dims[channel_axis]) return false;
    if (w.zero && !fr_shape_equal(&w.zero->shape, &w.scale->shape) &&
        !(is_one_constant(w.zero) && is_one_constant(w.scale)))
        return false;
    if (is_conv && (is_unusual_depthwise(node, w) || !has_length(fr_node_input(node, 2), w.values->shape.dims[0])))
        return false;
    if (!scales_combine(builder, x, w)) return false;

    if (!is_conv && channel_axis == 0) w.values = FR_EMIT(builder, OP_Transpose, w.values);
    fr_edge *sums = is_conv ? emit_conv_sums(builder, node, x, w)
                            : FR_EMIT(builder, OP_MatMulInteger, x.values, w.values, x.zero, w.zero);
    fr_edge *factor = along_axis(builder, FR_EMIT(builder, OP_Mul, x.scale, w.scale), 1, rank);
    fr_edge *result = FR_EMIT(builder, OP_Mul, fr_emit_cast(builder, sums, FERRULE_FLOAT32), factor),
            *bias = fr_node_input(node, 2);
    if (bias) result = FR_EMIT(builder, OP_Add, result, is_conv ? along_axis(builder, bias, 1, rank) : bias);
    fr_emit_result(builder, node, 0, result);
    return true;
}

static bool rewrite_depthwise_sums(fr_builder *builder, fr_node *node) {
    quantised x = {node->inputs[0], NULL, fr_node_input(node, 2)}, w = {node->inputs[1], NULL, fr_node_input(node, 3)};
    if (!has_rank(w.values, true) || !is_exact_in_floats(node, w)) return false;
    if (!suits_channels(x.zero, 1) || !suits_channels(w.zero, w.values->shape.dims[0])) return false;
    fr_emit_result(builder, node, 0, emit_conv_sums(builder, node, x, w));
    return true;
}

bool fr_rewrite_integer_matmul(fr_builder *builder, fr_node *node) {
    if (fr_node_is(node, OP_QLinearConv)) return rewrite_qlinear(builder, node, true);
    if (fr_node_is(node, OP_QLinearMatMul)) return rewrite_qlinear(builder, node, false);
    if (fr_node_is(node, OP_ConvInteger)) return rewrite_depthwise_sums(builder, node);
    if (fr_node_is(node, OP_Conv)) return rewrite_dequantised(builder, node, true);
    return (fr_node_is(node, OP_MatMul) || is_plain_gemm(node)) && rewrite_dequantised(builder, node, false);
}

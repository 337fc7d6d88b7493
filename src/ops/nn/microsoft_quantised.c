// com.microsoft's quantised operators, expanded into ONNX's own: integer matmuls, or a float operator between
// DequantizeLinear and QuantizeLinear.
#include <string.h>

#include "ops/nn/checks.h"
#include "ops/nn/emit.h"
#include "ops/nn/recurrent.h"
#include "ops/window.h"

#define FLOAT32S FERRULE_BIT(FERRULE_FLOAT32)

static fr_status require_inputs(const fr_node *node, uint32_t inputs) {
    for (int i = 0; inputs >> i; i++)
        FR_CHECK_MODEL(!(inputs >> i & 1) || fr_node_input(node, i), "input %d is left out, but is not optional", i);
    return NULL;
}

// ---- Matmuls ----

static fr_status dynamic_matmul_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    return fr_inputs_among(node, FR_INPUT(0) | FR_INPUT(2) | FR_INPUT(4), FLOAT32S);
}

static fr_status dynamic_matmul_expand(fr_builder *b, fr_node *node) {
    enum { A, B, B_SCALE, B_ZERO, BIAS };
    fr_node *quantise = fr_emit_node(b, OP_DynamicQuantizeLinear, node->inputs, 1, 3);
    if (!quantise) return NULL;
    fr_edge *scale = FR_EMIT(b, OP_Mul, quantise->outputs[1], node->inputs[B_SCALE]);
    fr_edge *y = fr_emit_integer_matmul(b, quantise->outputs[0], quantise->outputs[2], node->inputs[B],
                                        fr_node_input(node, B_ZERO), scale);
    fr_emit_result(b, node, 0, fr_emit_add_optional(b, y, fr_node_input(node, BIAS)));
    return NULL;
}

static fr_status matmul_to_float_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 2));
    return fr_inputs_alike(node, FR_INPUT(2) | FR_INPUT(3) | FR_INPUT(6), FR_FLOATS);
}

static fr_status matmul_to_float_expand(fr_builder *b, fr_node *node) {
    enum { A, B, A_SCALE, B_SCALE, A_ZERO, B_ZERO, BIAS };
    fr_edge *const *in = node->inputs;
    fr_edge *scale = FR_EMIT(b, OP_Mul, fr_emit_cast(b, in[A_SCALE], FERRULE_FLOAT32),
                             fr_emit_cast(b, in[B_SCALE], FERRULE_FLOAT32));
    fr_edge *y =
        fr_emit_integer_matmul(b, in[A], fr_node_input(node, A_ZERO), in[B], fr_node_input(node, B_ZERO), scale);
    y = fr_emit_add_optional(b, y, fr_emit_cast(b, fr_node_input(node, BIAS), FERRULE_FLOAT32));
    fr_emit_result(b, node, 0, fr_emit_cast(b, y, fr_input_dtype(node, A_SCALE)));
    return NULL;
}

enum { G_A, G_A_SCALE, G_A_ZERO, G_B, G_B_SCALE, G_B_ZERO, G_C, G_Y_SCALE, G_Y_ZERO };

static fr_status gemm_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_CHECK_MODEL(!fr_node_input(node, G_Y_SCALE) == !fr_node_input(node, G_Y_ZERO),
                   "it needs both 'y_scale' and 'y_zero_point', or neither");
    fr_set_output_dtype(node, 0, fr_node_input(node, G_Y_ZERO) ? fr_input_dtype(node, G_Y_ZERO) : FERRULE_FLOAT32);
    return fr_inputs_among(node, FR_INPUT(G_A_SCALE) | FR_INPUT(G_B_SCALE) | FR_INPUT(G_Y_SCALE), FLOAT32S);
}

static fr_status gemm_expand(fr_builder *b, fr_node *node) {
    fr_edge *const *in = node->inputs;
    fr_edge *left = ferrule_node_int(node, "transA", 0) ? FR_TRANSPOSE(b, in[G_A], 1, 0) : in[G_A];
    fr_edge *right = ferrule_node_int(node, "transB", 0) ? FR_TRANSPOSE(b, in[G_B], 1, 0) : in[G_B];
    fr_edge *sums = fr_emit_add_optional(b, FR_EMIT(b, OP_MatMulInteger, left, right, in[G_A_ZERO], in[G_B_ZERO]),
                                         fr_node_input(node, G_C));
    fr_edge *alpha = fr_emit_scalar(b, FERRULE_FLOAT32, ferrule_node_float(node, "alpha", 1));
    fr_edge *scale = FR_EMIT(b, OP_Mul, FR_EMIT(b, OP_Mul, alpha, in[G_A_SCALE]), in[G_B_SCALE]);
    bool quantises = fr_node_input(node, G_Y_SCALE);
    if (quantises) scale = FR_EMIT(b, OP_Div, scale, in[G_Y_SCALE]);
    fr_edge *y = FR_EMIT(b, OP_Mul, fr_emit_cast(b, sums, FERRULE_FLOAT32), scale);
    if (quantises) y = FR_EMIT(b, OP_QuantizeLinear, y, fr_emit_scalar(b, FERRULE_FLOAT32, 1), in[G_Y_ZERO]);
    fr_emit_result(b, node, 0, y);
    return NULL;
}

enum { L_W = 1, L_R, L_FLOAT_INPUTS = 8, L_W_SCALE = 8, L_W_ZERO, L_R_SCALE, L_R_ZERO };

static fr_status lstm_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(require_inputs(node, FR_INPUT(L_W_SCALE) | FR_INPUT(L_W_ZERO) | FR_INPUT(L_R_SCALE) | FR_INPUT(L_R_ZERO)));
    FR_TRY(fr_inputs_among(node, FR_INPUT(L_W) | FR_INPUT(L_R) | FR_INPUT(L_W_ZERO) | FR_INPUT(L_R_ZERO), FR_BYTES));
    return fr_inputs_among(node, FR_INPUT(0) | FR_INPUT(L_W_SCALE) | FR_INPUT(L_R_SCALE), FLOAT32S);
}

// From [directions, inputs, gates * hidden], with parameters for each direction or column, to LSTM's layout.
static fr_edge *lstm_weights(fr_builder *b, fr_edge *quantised, fr_edge *scale, fr_edge *zero_point) {
    fr_edge *shape = FR_CONCAT(b, 0, fr_emit_size(b, quantised, 0), FR_INTS(b, 1, -1));
    fr_edge *zero = fr_emit_reshape(b, fr_emit_cast(b, zero_point, FERRULE_FLOAT32), shape);
    fr_edge *centred = FR_EMIT(b, OP_Sub, fr_emit_cast(b, quantised, FERRULE_FLOAT32), zero);
    return FR_TRANSPOSE(b, FR_EMIT(b, OP_Mul, centred, fr_emit_reshape(b, scale, shape)), 0, 2, 1);
}

// The operator rounds its inputs and states to 8 bits at each step, so products of 16 bits are more than it asks for.
static fr_status lstm_expand(fr_builder *b, fr_node *node) {
    fr_edge *const *in = node->inputs;
    fr_edge *operands[L_FLOAT_INPUTS];
    for (int i = 0; i < L_FLOAT_INPUTS; i++) operands[i] = in[i];
    operands[L_W] = lstm_weights(b, in[L_W], in[L_W_SCALE], in[L_W_ZERO]);
    operands[L_R] = lstm_weights(b, in[L_R], in[L_R_SCALE], in[L_R_ZERO]);
    FR_WITH_ATTRIBUTES_OF(b, node, "activation_alpha", "activation_beta", "activations", "clip", "direction",
                          "hidden_size", "input_forget");
    fr_node *lstm = fr_emit_node(b, OP_LSTM, operands, L_FLOAT_INPUTS, 3);
    if (lstm && lstm->choice.precision < FR_PRECISION_F16) lstm->choice.precision = FR_PRECISION_F16;
    for (int i = 0; lstm && i < 3; i++) fr_emit_result(b, node, i, lstm->outputs[i]);
    return NULL;
}

// ---- The QLinear family ----

// An operand is three inputs, from `first` on: its quantised values, its scale and its zero point.
static fr_edge *dequantised(fr_builder *b, const fr_node *node, int first) {
    return FR_EMIT(b, OP_DequantizeLinear, node->inputs[first], node->inputs[first + 1],
                   fr_node_input(node, first + 2));
}

// Input `scale` is followed by the zero point.
static fr_status emit_quantised(fr_builder *b, fr_node *node, fr_edge *y, int scale, ferrule_dtype dtype) {
    FR_TRY(require_inputs(node, FR_INPUT(scale)));
    FR_TRY(fr_expect_dtype(node, scale + 1, FERRULE_BIT(dtype)));
    fr_edge *zero_point = fr_node_input(node, scale + 1) ? node->inputs[scale + 1] : fr_emit_scalar(b, dtype, 0);
    fr_emit_result(b, node, 0, FR_EMIT(b, OP_QuantizeLinear, y, node->inputs[scale], zero_point));
    return NULL;
}

// In this family, `variant` is the input whose type the output gets. By default that is the first.
#define TYPED_BY_INPUT(index) (index)

static fr_status linear_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, node->op->variant));
    return fr_expect_dtype(node, node->op->variant, FR_BYTES);
}

static fr_status binary_expand(fr_builder *b, fr_node *node) {
    FR_TRY(require_inputs(node, FR_INPUT(3) | FR_INPUT(4)));
    fr_edge *left = dequantised(b, node, 0), *right = dequantised(b, node, 3);
    return emit_quantised(b, node, FR_EMIT(b, fr_node_is(node, OP_MS_QLinearAdd) ? OP_Add : OP_Mul, left, right), 6,
                          fr_input_dtype(node, 0));
}

static fr_status unary_expand(fr_builder *b, fr_node *node) {
    fr_edge *x = dequantised(b, node, 0);
    FR_WITH_ATTRIBUTES_OF(b, node, "alpha");
    return emit_quantised(b, node, FR_EMIT(b, fr_node_is(node, OP_MS_QLinearSigmoid) ? OP_Sigmoid : OP_LeakyRelu, x), 3,
                          fr_input_dtype(node, 0));
}

static fr_status softmax_expand(fr_builder *b, fr_node *node) {
    bool flattens = ferrule_node_int(node, "opset", 13) < 13;
    fr_edge *x = dequantised(b, node, 0);
    fr_with_int(b, "axis", ferrule_node_int(node, "axis", -1));
    fr_edge *y = FR_EMIT(b, flattens ? OP_Flatten : OP_Softmax, x);
    if (flattens) y = fr_emit_reshape(b, FR_EMIT(b, OP_Softmax, y), FR_EMIT(b, OP_Shape, x));
    return emit_quantised(b, node, y, 3, fr_input_dtype(node, 0));
}

static fr_status where_expand(fr_builder *b, fr_node *node) {
    fr_edge *chosen = dequantised(b, node, 1), *other = dequantised(b, node, 4);
    return emit_quantised(b, node, FR_EMIT(b, OP_Where, node->inputs[0], chosen, other), 7, fr_input_dtype(node, 1));
}

static fr_status concat_expand(fr_builder *b, fr_node *node) {
    int count = (node->input_count - 2) / 3;
    FR_CHECK_MODEL(node->input_count == 2 + 3 * count, "each part needs a scale and a zero point");
    fr_edge **parts = fr_arena_alloc(&b->graph->arena, count, sizeof *parts);
    FR_NEED(parts);
    for (int i = 0; i < count; i++) parts[i] = dequantised(b, node, 2 + 3 * i);
    FR_WITH_ATTRIBUTES_OF(b, node, "axis");
    return emit_quantised(b, node, fr_emit_edge(b, OP_Concat, parts, count), 0, fr_input_dtype(node, 1));
}

// Swaps axes 1 to `cut` - 1 with the axes after them. A `cut` of -1 turns NHWC into NCHW, and one of 2 turns it back.
static fr_edge *move_channels(fr_builder *b, fr_edge *x, int cut) {
    fr_edge *batch = fr_emit_size(b, x, 0);
    fr_edge *moved = FR_TRANSPOSE(
        b, FR_RESHAPE(b, x, batch, fr_emit_span(b, x, 1, cut), fr_emit_span(b, x, cut, FR_TO_END)), 0, 2, 1);
    return FR_RESHAPE(b, moved, batch, fr_emit_dims(b, x, cut, FR_TO_END), fr_emit_dims(b, x, 1, cut));
}

// Applies an operator over windows, with the node's geometry, to operands of which the first may have channels last.
static fr_edge *emit_windowed(fr_builder *b, const fr_node *node, fr_opcode op, fr_edge **operands, int count,
                              bool channels_last) {
    if (channels_last) operands[0] = move_channels(b, operands[0], -1);
    FR_WITH_ATTRIBUTES_OF(b, node, FR_WINDOW_ATTRIBUTE_NAMES);
    fr_edge *y = fr_emit_edge(b, op, operands, count);
    return channels_last ? move_channels(b, y, 2) : y;
}

// With ceil_mode, a last window may reach past the padding. ONNX's AveragePool does not count that part even with
// count_include_pad, but this operator does, so the input is extended with zeros.
static fr_edge *average_whole_windows(fr_builder *b, const fr_node *node, fr_edge *x, const int64_t *strides,
                                      size_t rank) {
    fr_edge *count = FR_INTS(b, (int64_t)rank), *zeros = FR_EMIT(b, OP_Expand, FR_INTS(b, 0), count);
    fr_edge *axes = FR_EMIT(b, OP_Add, fr_emit_range(b, count), FR_INTS(b, 2));
    fr_edge *extended = FR_EMIT(b, OP_Pad, x, FR_CONCAT(b, 0, zeros, fr_emit_ints(b, strides, rank)), NULL, axes);
    fr_edge *sizes = fr_emit_dims(b, emit_windowed(b, node, OP_AveragePool, &x, 1, false), 2, FR_TO_END);
    return FR_EMIT(b, OP_Slice, emit_windowed(b, node, OP_AveragePool, &extended, 1, false), zeros, sizes, axes);
}

static fr_status average_expand(fr_builder *b, fr_node *node) {
    size_t rank = 0;
    const int64_t *strides = ferrule_node_ints(node, "strides", &rank);
    bool channels_last = ferrule_node_int(node, "channels_last", 0);
    bool overhangs = rank && ferrule_node_int(node, "ceil_mode", 0) && ferrule_node_int(node, "count_include_pad", 0) &&
                     strncmp(ferrule_node_string(node, "auto_pad", ""), "SAME", 4) != 0;
    // The bytes are moved, and not their values, so that a backend can pool straight from them.
    fr_edge *bytes = channels_last ? move_channels(b, node->inputs[0], -1) : node->inputs[0];
    fr_edge *x = FR_EMIT(b, OP_DequantizeLinear, bytes, node->inputs[1], fr_node_input(node, 2));
    fr_opcode pool = fr_node_is(node, OP_MS_QLinearAveragePool) ? OP_AveragePool : OP_GlobalAveragePool;
    fr_edge *y =
        overhangs ? average_whole_windows(b, node, x, strides, rank) : emit_windowed(b, node, pool, &x, 1, false);
    return emit_quantised(b, node, channels_last ? move_channels(b, y, 2) : y, 3, fr_input_dtype(node, 0));
}

static fr_status max_pool_expand(fr_builder *b, fr_node *node) {
    fr_edge *x = node->inputs[0];
    fr_emit_result(b, node, 0, emit_windowed(b, node, OP_MaxPool, &x, 1, true));
    return NULL;
}

static fr_status conv_expand(fr_builder *b, fr_node *node) {
    fr_edge *operands[9];
    for (int i = 0; i < 9; i++) operands[i] = fr_node_input(node, i);
    fr_emit_result(b, node, 0,
                   emit_windowed(b, node, OP_QLinearConv, operands, 9, ferrule_node_int(node, "channels_last", 0)));
    return NULL;
}

FR_OPERATOR(MS_DynamicQuantizeMatMul, 1, FR_INPUTS(3, 5), .types = dynamic_matmul_types,
            .expand = dynamic_matmul_expand, .flags = FR_OP_HEAVY);
FR_OPERATOR(MS_MatMulIntegerToFloat, 1, FR_INPUTS(4, 7), .types = matmul_to_float_types,
            .expand = matmul_to_float_expand, .flags = FR_OP_HEAVY);
FR_OPERATOR(MS_QGemm, 1, FR_INPUTS(6, 9), .types = gemm_types, .expand = gemm_expand, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT}, {"transA", ATTR_INT}, {"transB", ATTR_INT}));
FR_OPERATOR(MS_DynamicQuantizeLSTM, 1, FR_INPUTS(3, 12), .max_outputs = 3, .types = lstm_types, .expand = lstm_expand,
            .flags = FR_OP_HEAVY, FR_ATTRIBUTES(FR_RECURRENT_ATTRIBUTES, {"input_forget", ATTR_SWITCH}));
FR_OPERATOR(MS_QLinearAdd, 1, FR_INPUTS(2, 8), .types = linear_types, .expand = binary_expand);
FR_OPERATOR(MS_QLinearMul, 1, FR_INPUTS(2, 8), .types = linear_types, .expand = binary_expand);
FR_OPERATOR(MS_QLinearSigmoid, 1, FR_INPUTS(2, 5), .types = linear_types, .expand = unary_expand);
FR_OPERATOR(MS_QLinearLeakyRelu, 1, FR_INPUTS(2, 5), .types = linear_types, .expand = unary_expand,
            FR_ATTRIBUTES({"alpha", ATTR_FLOAT}));
FR_OPERATOR(MS_QLinearSoftmax, 1, FR_INPUTS(2, 5), .types = linear_types, .expand = softmax_expand,
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"opset", ATTR_INT}));
FR_OPERATOR(MS_QLinearWhere, 1, FR_INPUTS(9, 9), .variant = TYPED_BY_INPUT(1), .types = linear_types,
            .expand = where_expand);
FR_OPERATOR(MS_QLinearConcat, 1, FR_INPUTS(5, FR_ANY_COUNT), .variant = TYPED_BY_INPUT(1), .types = linear_types,
            .expand = concat_expand, FR_ATTRIBUTES({"axis", ATTR_INT}));
FR_OPERATOR(MS_QLinearAveragePool, 1, FR_INPUTS(2, 5), .types = linear_types, .expand = average_expand,
            FR_ATTRIBUTES(FR_WINDOW_ATTRIBUTES, {"ceil_mode", ATTR_SWITCH}, {"channels_last", ATTR_INT},
                          {"count_include_pad", ATTR_SWITCH}));
FR_OPERATOR(MS_QLinearGlobalAveragePool, 1, FR_INPUTS(5, 5), .types = linear_types, .expand = average_expand,
            FR_ATTRIBUTES({"channels_last", ATTR_INT}));
FR_OPERATOR(MS_QLinearConv, 1, FR_INPUTS(8, 9), .variant = TYPED_BY_INPUT(7), .types = linear_types,
            .expand = conv_expand, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES(FR_CONV_ATTRIBUTES, {"channels_last", ATTR_INT}));
FR_OPERATOR(MS_NhwcMaxPool, 1, FR_INPUTS(1, 1), .types = linear_types, .expand = max_pool_expand,
            FR_ATTRIBUTES(FR_WINDOW_ATTRIBUTES, {"ceil_mode", ATTR_SWITCH}, {"dilations", ATTR_INTS}));

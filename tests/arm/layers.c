// Convolutions, matrix products, attention and recurrent layers.
#include <math.h>

#include "examples.h"
#include "ops/nn/inner_attention.h"

static fr_edge *convolved(fr_builder *b, fr_edge *x, int64_t kernel, int64_t stride, int64_t groups) {
    fr_edge *w = WEIGHT(b, CHANNELS, CHANNELS / groups, kernel, kernel), *bias = WEIGHT(b, CHANNELS);
    fr_with_int(b, "group", groups);
    WITH_INTS(b, "strides", stride, stride);
    WITH_INTS(b, "pads", kernel / 2, kernel / 2, kernel / 2, kernel / 2);
    return FR_EMIT(b, OP_Conv, x, w, bias);
}

fr_edge *pointwise(fr_builder *b, fr_edge *x) {
    return convolved(b, x, 1, 1, 1);
}

static fr_edge *direct(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_HardSwish, convolved(b, x, 3, 2, 1));
}

static fr_edge *winograd(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_Relu, convolved(b, x, 3, 1, 1));
}

fr_edge *with_special_values(fr_builder *b, fr_edge *x) {
    fr_edge *high = FR_EMIT(b, OP_Greater, x, number(b, 0.999)), *low = FR_EMIT(b, OP_Less, x, number(b, -0.9995));
    return FR_EMIT(b, OP_Where, high, number(b, 1e30), FR_EMIT(b, OP_Where, low, number(b, NAN), x));
}

static fr_edge *outliers_2d(fr_builder *b, fr_edge *x) {
    return convolved(b, with_special_values(b, x), 3, 1, 1);
}

static fr_edge *outliers_1d(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_Conv, with_special_values(b, x), WEIGHT(b, 96, CHANNELS, 1, 6));
}

static fr_edge *depthwise(fr_builder *b, fr_edge *x) {
    return convolved(b, convolved(b, x, 3, 1, CHANNELS), 5, 2, CHANNELS);
}

static fr_edge *first_layer(fr_builder *b, fr_edge *x) {
    fr_edge *planes = FR_EMIT(b, OP_Slice, x, FR_INTS(b, 0), FR_INTS(b, 3), FR_INTS(b, 1));
    fr_edge *w = WEIGHT(b, CHANNELS, 3, 3, 3);
    WITH_INTS(b, "strides", 2, 1);
    return FR_EMIT(b, OP_HardSwish, FR_EMIT(b, OP_Conv, planes, w));
}

static fr_edge *squeeze_and_excitation(fr_builder *b, fr_edge *x) {
    fr_edge *image = convolved(b, pointwise(b, x), 3, 1, CHANNELS);
    fr_edge *gate = FR_EMIT(b, OP_Sigmoid, FR_EMIT(b, OP_GlobalAveragePool, image));
    return pointwise(b, FR_EMIT(b, OP_Mul, image, gate));
}

static fr_edge *row_conv(fr_builder *b, fr_edge *x) {
    fr_edge *planes = FR_EMIT(b, OP_Reshape, x, FR_INTS(b, 1, 2, CHANNELS, -1)), *w = WEIGHT(b, 2, 2, 3, 3);
    WITH_INTS(b, "pads", 1, 1, 1, 1);
    WITH_INTS(b, "strides", 1, 2);
    return FR_EMIT(b, OP_Conv, planes, w);
}

static fr_edge *dot_conv(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_Conv, pointwise(b, FR_EMIT(b, OP_Tile, x, FR_INTS(b, 1, 1, 1, 2))),
                   WEIGHT(b, 2, CHANNELS, 3, 3));
}

static fr_edge *transposed_conv(fr_builder *b, fr_edge *x) {
    fr_edge *w = WEIGHT(b, CHANNELS, 7, 3, 3);
    WITH_INTS(b, "strides", 2, 2);
    return FR_EMIT(b, OP_ConvTranspose, x, w);
}

static fr_edge *dense(fr_builder *b, fr_edge *x) {
    fr_edge *narrow = cast(b, typed_weight(b, FERRULE_FLOAT16, SHAPE(71, 23)), FERRULE_FLOAT32);
    return FR_EMIT(b, OP_MatMul, FR_EMIT(b, OP_Gelu, FR_EMIT(b, OP_MatMul, x, WEIGHT(b, SIDE, 71))), narrow);
}

static fr_edge *special_dense(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_MatMul, with_special_values(b, x), WEIGHT(b, SIDE, 71));
}

fr_edge *batched(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_MatMul, x, x);
}

static fr_edge *attention(fr_builder *b, fr_edge *x) {
    WITH_INTS(b, "perm", 0, 1, 3, 2);
    fr_edge *keys = FR_EMIT(b, OP_Transpose, x);
    fr_edge *scores = FR_EMIT(b, OP_Add, FR_EMIT(b, OP_MatMul, x, keys), WEIGHT(b, SIDE, SIDE));
    return FR_EMIT(b, OP_MatMul, FR_EMIT(b, OP_Softmax, scores), x);
}

// Causal attention with rotation and a past, in which three query heads share each key head.
static fr_edge *cached_attention(fr_builder *b, fr_edge *x, int64_t queries) {
    const int64_t key_heads = CHANNELS * SIDE / queries / 5, past = 70;
    fr_attention_parameters parameters = {3 * key_heads, key_heads, .packed = true, .causal = true};
    fr_attention_fill_all(&parameters, -INFINITY, false);
    fr_edge *in[FR_ATTENTION_INPUTS] = {FR_EMIT(b, OP_Reshape, x, FR_INTS(b, 2, queries, -1))};
    for (int i = 0; i < 2; i++) {
        in[FR_ATTENTION_PAST_K + i] = WEIGHT(b, 2, key_heads, past, SIDE);
        in[FR_ATTENTION_COS + i] = WEIGHT(b, past + queries, SIDE / 2);
    }
    fr_node *node = fr_emit_inner_attention(b, &parameters, in);
    require(b->status);
    return node->outputs[FR_ATTENTION_Y];
}

static fr_edge *prompt(fr_builder *b, fr_edge *x) {
    return cached_attention(b, x, SIDE);
}

static fr_edge *decoding(fr_builder *b, fr_edge *x) {
    return cached_attention(b, x, 1);
}

static fr_edge *integer_matmul(fr_builder *b, fr_edge *x) {
    fr_node *quantised = fr_emit_node(b, OP_DynamicQuantizeLinear, &x, 1, 3);
    require(b->status);
    return FR_EMIT(b, OP_MatMulInteger, quantised->outputs[0], typed_weight(b, FERRULE_INT8, SHAPE(SIDE, 37)),
                   quantised->outputs[2]);
}

// A convolution of bytes with a residual, and its global average. The scales are powers of 2, so nothing is rounded
// before QuantizeLinear.
static fr_edge *convolved_bytes(fr_builder *b, fr_edge *x, int64_t groups) {
    fr_edge *scale = number(b, 0x1p-7), *zero = fr_emit_scalar(b, FERRULE_UINT8, 120);
    fr_edge *bytes = FR_EMIT(b, OP_QuantizeLinear, x, scale, zero);
    fr_edge *w = typed_weight(b, FERRULE_INT8, SHAPE(CHANNELS, CHANNELS / groups, 5, 3));
    fr_with_int(b, "group", groups);
    WITH_INTS(b, "pads", 2, 1, 2, 1);
    fr_edge *sums = cast(b, FR_EMIT(b, OP_ConvInteger, bytes, w, zero), FERRULE_FLOAT32);
    fr_edge *scaled = FR_EMIT(b, OP_Mul, sums, number(b, 0x1p-16));
    fr_edge *sum = FR_EMIT(b, OP_Add, scaled, FR_EMIT(b, OP_DequantizeLinear, bytes, scale, zero));
    fr_edge *result = FR_EMIT(b, OP_QuantizeLinear, FR_EMIT(b, OP_Relu, sum), scale, zero);
    fr_edge *floats = FR_EMIT(b, OP_DequantizeLinear, result, scale, zero);
    return FR_EMIT(b, OP_Sub, floats, FR_EMIT(b, OP_GlobalAveragePool, floats));
}

static fr_edge *byte_conv(fr_builder *b, fr_edge *x) {
    return convolved_bytes(b, x, 1);
}

static fr_edge *byte_depthwise(fr_builder *b, fr_edge *x) {
    return convolved_bytes(b, x, CHANNELS);
}

static fr_edge *four_bit_matmul(fr_builder *b, fr_edge *x) {
    fr_edge *wide = FR_EMIT(b, OP_MatMul, x, WEIGHT(b, SIDE, 64)), *scales = WEIGHT(b, 21 * 2);
    fr_edge *quantised = typed_weight(b, FERRULE_UINT8, SHAPE(21, 2, 16));
    fr_with_int(b, "K", 64);
    fr_with_int(b, "N", 21);
    fr_with_int(b, "bits", 4);
    fr_with_int(b, "block_size", 32);
    return FR_EMIT(b, OP_MS_MatMulNBits, wide, quantised, scales);
}

// The input is exact, since a last bit that differed could be rounded the other way.
static fr_edge *rounded_matmul(fr_builder *b, fr_edge *x, int bits, int64_t block) {
    enum { K = 2 * SIDE * SIDE, N = 21 };
    const int64_t blocks = (K + block - 1) / block;
    fr_edge *rows = FR_EMIT(b, OP_Reshape, x, FR_INTS(b, -1, K)), *scales = WEIGHT(b, N * blocks);
    fr_edge *quantised = typed_weight(b, FERRULE_UINT8, SHAPE(N, blocks, block * bits / 8));
    fr_edge *zeros = block == 32 ? NULL : typed_weight(b, FERRULE_UINT8, SHAPE(N, (blocks * bits + 7) / 8));
    fr_with_int(b, "K", K);
    fr_with_int(b, "N", N);
    fr_with_int(b, "bits", bits);
    fr_with_int(b, "block_size", block);
    fr_with_int(b, "accuracy_level", 4);
    return FR_EMIT(b, OP_MS_MatMulNBits, rows, quantised, scales, zeros);
}

static fr_edge *rounded_matmuls(fr_builder *b, fr_edge *x) {
    fr_edge *all[6];
    for (int i = 0; i < 6; i++) all[i] = rounded_matmul(b, x, i % 2 ? 4 : 8, 16 << i / 2);
    fr_with_int(b, "axis", 0);
    return fr_emit_edge(b, OP_Concat, all, FR_COUNT_OF(all));
}

static fr_edge *recurrent(fr_builder *b, fr_edge *x, fr_opcode op, int64_t gates, int64_t batch) {
    fr_edge *steps = FR_EMIT(b, OP_Reshape, x, FR_INTS(b, -1, batch, SIDE * SIDE));
    fr_edge *w = FR_EMIT(b, OP_Mul, WEIGHT(b, 2, gates * 21, SIDE * SIDE), number(b, 0.1));
    fr_edge *r = FR_EMIT(b, OP_Mul, WEIGHT(b, 2, gates * 21, 21), number(b, 0.2));
    fr_with_string(b, "direction", "bidirectional");
    return FR_EMIT(b, op, steps, w, r);
}

static fr_edge *lstm(fr_builder *b, fr_edge *x) {
    return recurrent(b, x, OP_LSTM, 4, 1);
}

static fr_edge *gru(fr_builder *b, fr_edge *x) {
    return recurrent(b, x, OP_GRU, 3, 7);
}

const example layer_examples[] = {
    EXAMPLE(pointwise, "pointwise"),
    EXAMPLE(direct, "conv"),
    EXAMPLE(winograd, "winograd"),
    EXAMPLE(outliers_2d, "winograd 4x4"),
    EXAMPLE(outliers_1d, "winograd 1x4"),
    EXAMPLE(depthwise, "depthwise"),
    EXAMPLE(first_layer, "planar conv"),
    EXAMPLE(squeeze_and_excitation, "gate pointwise"),
    EXAMPLE(transposed_conv, "conv_transpose"),
    EXAMPLE(dense, "dense"),
    EXAMPLE(batched, "matmul"),
    EXAMPLE(attention, "attention"),
    EXAMPLE(prompt, "attention"),
    EXAMPLE(decoding, "attention"),
    EXAMPLE(integer_matmul, "int8"),
    EXAMPLE(byte_conv, "int8 average"),
    EXAMPLE(byte_depthwise, "int8 depthwise"),
    EXAMPLE(four_bit_matmul, "low-bit"),
    EXAMPLE(rounded_matmuls, "low-bit dense int8"),
    EXAMPLE(row_conv, "row conv"),
    EXAMPLE(dot_conv, "dot conv"),
    EXAMPLE(lstm, "recurrent"),
    EXAMPLE(gru, "recurrent"),
    {"dense f16", dense, "dense", FR_PRECISION_F16},
    {"special values f16", special_dense, "dense", FR_PRECISION_F16},
    {"batched f16", batched, "matmul", FR_PRECISION_F16},
    {"conv f16", direct, "", FR_PRECISION_F16},
    {"attention f16", attention, "attention", FR_PRECISION_F16},
    {"lstm f16", lstm, "recurrent", FR_PRECISION_F16},
    {"dense int8", dense, "dense", FR_PRECISION_INT8},
    {0},
};

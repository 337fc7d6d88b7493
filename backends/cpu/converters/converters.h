// The cpu backend's converters. Each `convert` takes the cpu_lowering as its builder.
#ifndef CPU_CONVERTERS_CONVERTERS_H
#define CPU_CONVERTERS_CONVERTERS_H

#include "cpu/lowering.h"

// A converter that declares these sees only float32, since the rewrites widen 16-bit operators.
#define CPU_FLOATS (FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT16) | FERRULE_BIT(FERRULE_BFLOAT16))
#define CPU_BYTES (FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8))
#define CPU_NOT_STRINGS \
    ((FERRULE_BIT(FR_DTYPE_COUNT) - 1) & ~FERRULE_BIT(FERRULE_STRING) & ~FERRULE_BIT(FERRULE_UNDEFINED))
// Defines fr_cpu_NAME_converter. Other members of ferrule_converter may follow the function.
#define CPU_CONVERTER(name, operators, types, ...)        \
    const ferrule_converter fr_cpu_##name##_converter = { \
        .size = sizeof(ferrule_converter), .ops = (operators), .dtypes = (types), .convert = __VA_ARGS__}

// clang-format off
#define CPU_CONVERTERS(X)                                                                                             \
    X(reshape) X(transpose) X(expand) X(slice) X(split) X(concat) X(pad) X(tile) X(block_move) X(fill)                \
    X(matmul) X(gemm) X(einsum) X(dense_conv) X(depthwise_conv) X(conv_transpose) X(recurrent)                        \
    X(regions) X(grid_sample) X(affine_grid) X(deform_conv) X(unpool) X(col2im)                                       \
    X(dft) X(stft)                                                                                                    \
    X(typed_matmul) X(centred_matmul) X(determinant) X(loss)                                                          \
    X(integer_gemm) X(qlinear) X(lowbit) X(dynamic_quantise)                                                          \
    X(elementwise)                                                                                                    \
    X(forest) X(distances) X(one_against_one) X(encoders) X(hashes)                                                   \
    X(softmax) X(layer_norm) X(group_norm) X(lrn) X(reduce) X(pool) X(resize) X(top_k) X(cumsum)                      \
    X(gather) X(quantised_gather) X(gather_elements) X(gather_nd) X(scatter) X(range) X(trilu) X(attention)       \
    X(non_zero) X(compress) X(unique) X(suppression) X(one_hot)                                                       \
    X(tensor_scatter) X(live_tokens) X(pack) X(packed_attention)
// clang-format on
#define CPU_DECLARE_CONVERTER(name) extern const ferrule_converter fr_cpu_##name##_converter;
CPU_CONVERTERS(CPU_DECLARE_CONVERTER)

#endif

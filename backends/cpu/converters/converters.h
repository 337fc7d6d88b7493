// The cpu backend's converters. Each `convert` takes the cpu_lowering as its builder.
#ifndef CPU_CONVERTERS_CONVERTERS_H
#define CPU_CONVERTERS_CONVERTERS_H

#include "cpu/lowering.h"

// A converter that declares these sees only float32, since `prepare` widens float16 operators.
#define CPU_FLOATS (FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT16))
#define CPU_BYTES (FERRULE_BIT(FERRULE_INT8) | FERRULE_BIT(FERRULE_UINT8))
#define CPU_NOT_STRINGS \
    ((FERRULE_BIT(FR_DTYPE_COUNT) - 1) & ~FERRULE_BIT(FERRULE_STRING) & ~FERRULE_BIT(FERRULE_UNDEFINED))
#define CPU_CONVERTER(names, types, function) \
    { .size = sizeof(ferrule_converter), .ops = (names), .dtypes = (types), .convert = (function) }

extern const ferrule_converter *const fr_cpu_converters[];

extern const ferrule_converter fr_cpu_reshape, fr_cpu_transpose, fr_cpu_expand, fr_cpu_slice, fr_cpu_split;
extern const ferrule_converter fr_cpu_matmul, fr_cpu_gemm;
extern const ferrule_converter fr_cpu_integer_product, fr_cpu_quantised_product, fr_cpu_lowbit;
extern const ferrule_converter fr_cpu_dense_conv, fr_cpu_depthwise_conv;
extern const ferrule_converter fr_cpu_real_elementwise, fr_cpu_integer_elementwise, fr_cpu_arithmetic, fr_cpu_selection;
extern const ferrule_converter fr_cpu_softmax, fr_cpu_layer_norm, fr_cpu_group_norm, fr_cpu_reduce, fr_cpu_einsum,
    fr_cpu_pool, fr_cpu_concat;
extern const ferrule_converter fr_cpu_gather, fr_cpu_gather_elements, fr_cpu_gather_nd, fr_cpu_scatter,
    fr_cpu_recurrent;
extern const ferrule_converter fr_cpu_pad, fr_cpu_tile, fr_cpu_block_move, fr_cpu_fill, fr_cpu_resize,
    fr_cpu_conv_transpose, fr_cpu_lrn;
extern const ferrule_converter fr_cpu_top_k, fr_cpu_running_sum, fr_cpu_range, fr_cpu_triangle;
extern const ferrule_converter fr_cpu_quantiser, fr_cpu_dynamic_quantise;

#endif

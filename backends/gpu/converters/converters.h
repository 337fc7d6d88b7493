// The GPU backends' converters, and what they share.
#ifndef GPU_CONVERTERS_CONVERTERS_H
#define GPU_CONVERTERS_CONVERTERS_H

#include "base/numbers.h"
#include "gpu/lowering.h"
#include "ops/arithmetic.h"
#include "ops/loops.h"
#include "ops/nn/checks.h"
#include "ops/parameters.h"
#include "ops/rules.h"

// Operators on float16 are widened to float32 before they are converted, unless they only move data.
#define GPU_FLOATS (FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT16))
#define GPU_NUMBERS (GPU_FLOATS | FR_INTEGERS)
#define GPU_DTYPES (GPU_NUMBERS | FR_BOOLS)

// A converter's check that kernels have a type for each of the node's edges.
const char *fr_gpu_check_types(const ferrule_device *device, const fr_node *node);
#define GPU_CONVERTER(types, function) \
    .size = sizeof(ferrule_converter), .dtypes = (types), .check = fr_gpu_check_types, .convert = (function)

// A C expression in `a` and `b` of this type.
const char *fr_gpu_operation_code(fr_operation operation, ferrule_dtype dtype);
// The operation on two expressions of one type. It is not a comparison.
gpu_expression *fr_gpu_combine(fr_operation operation, gpu_expression *a, gpu_expression *b);
gpu_expression *fr_gpu_cast(gpu_expression *value, ferrule_dtype to);

// clang-format off
extern const ferrule_converter
    fr_gpu_real_function, fr_gpu_number_function, fr_gpu_binary, fr_gpu_power, fr_gpu_selection, fr_gpu_cast_converter,
    fr_gpu_batch_norm,
    fr_gpu_shape, fr_gpu_reshape, fr_gpu_transpose, fr_gpu_expand, fr_gpu_slice, fr_gpu_split, fr_gpu_block_move,
    fr_gpu_concat, fr_gpu_pad, fr_gpu_generate, fr_gpu_triangle,
    fr_gpu_gather, fr_gpu_gather_places, fr_gpu_scatter_places,
    fr_gpu_reduce_reals, fr_gpu_reduce_numbers, fr_gpu_arg_extreme, fr_gpu_global_pool, fr_gpu_einsum,
    fr_gpu_running_total,
    fr_gpu_softmax, fr_gpu_layer_norm, fr_gpu_group_norm, fr_gpu_lrn,
    fr_gpu_matmul, fr_gpu_gemm, fr_gpu_convolution, fr_gpu_pool, fr_gpu_resize;
// clang-format on

#endif

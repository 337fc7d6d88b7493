#include "cpu/converters/converters.h"

// clang-format off
const ferrule_converter *const fr_cpu_converters[] = {
    &fr_cpu_reshape,
    &fr_cpu_transpose,
    &fr_cpu_expand,
    &fr_cpu_slice,
    &fr_cpu_split,
    &fr_cpu_matmul,
    &fr_cpu_gemm,
    &fr_cpu_dense_conv,
    &fr_cpu_depthwise_conv,
    &fr_cpu_real_elementwise,
    &fr_cpu_integer_elementwise,
    &fr_cpu_arithmetic,
    &fr_cpu_selection,
    &fr_cpu_softmax,
    &fr_cpu_layer_norm,
    &fr_cpu_group_norm,
    &fr_cpu_reduce,
    &fr_cpu_einsum,
    &fr_cpu_pool,
    &fr_cpu_concat,
    &fr_cpu_gather,
    &fr_cpu_gather_elements,
    &fr_cpu_gather_nd,
    &fr_cpu_scatter,
    &fr_cpu_recurrent,

    NULL,
};
// clang-format on

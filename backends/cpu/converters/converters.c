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

    NULL,
};
// clang-format on

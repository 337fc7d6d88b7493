// The cpu backend's converters. Each `convert` takes the cpu_lowering as its builder.
#ifndef CPU_CONVERTERS_CONVERTERS_H
#define CPU_CONVERTERS_CONVERTERS_H

#include "cpu/lowering.h"

#define CPU_FLOAT32 FERRULE_BIT(FERRULE_FLOAT32)
#define CPU_NOT_STRINGS \
    ((FERRULE_BIT(FR_DTYPE_COUNT) - 1) & ~FERRULE_BIT(FERRULE_STRING) & ~FERRULE_BIT(FERRULE_UNDEFINED))

extern const ferrule_converter *const fr_cpu_converters[];

extern const ferrule_converter fr_cpu_reshape, fr_cpu_transpose, fr_cpu_expand, fr_cpu_slice, fr_cpu_split;
extern const ferrule_converter fr_cpu_matmul, fr_cpu_gemm;
extern const ferrule_converter fr_cpu_dense_conv, fr_cpu_depthwise_conv;

#endif

// The constant filters of a ConvTranspose, in the form that its step multiplies by.
#ifndef CPU_CONVERTERS_TRANSPOSED_FILTERS_H
#define CPU_CONVERTERS_TRANSPOSED_FILTERS_H

#include "cpu/scaled_matrix.h"

typedef struct cpu_transposed_filters {
    cpu_matrix matrix; // of the first group, as [inputs, taps * outputs]; the others follow it
    // If one of these two is not NULL, it takes the place of the matrix's panels. With one channel in each group there
    // is no GEMM, and the filters are [taps, channels].
    const float *depthwise;
    const cpu_scaled_matrix *scaled; // for each group
} cpu_transposed_filters;

// `scale` multiplies each output channel, unless it is NULL.
fr_status fr_cpu_prepare_transposed_filters(cpu_lowering *lowering, const fr_node *node, const float *scale,
                                            cpu_transposed_filters *filters);

#endif

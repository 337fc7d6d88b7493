// Winograd's F(4, 3) along one axis, for the convolutions that the square form does not fit: those of any rank, filter
// size, stride or dilation.
//
// The taps along that axis are cut into groups of up to three, which are a stride apart. Each group is then a 3-tap
// convolution with a stride of 1. For example, 7 taps with a stride of 2 become:
//
//   tap     0  1  2  3  4  5  6
//   group   A  B  A  B  A  B  C
//
// A part is one group at one tap of the other axes. Each part's inputs are transformed, and at each of the six
// positions one GEMM sums over the parts and their channels:
//
//   [position][tile][part][C_in]  x  [position][part][C_in][C_out]  ->  [position][tile][C_out]
#ifndef CPU_CONVERTERS_WINOGRAD_1D_FILTERS_H
#define CPU_CONVERTERS_WINOGRAD_1D_FILTERS_H

#include "cpu/converters/conv.h"
#include "cpu/kernels/winograd.h"
#include "cpu/matrix.h"

typedef struct cpu_filter_part {
    int64_t offset[FR_MAX_SPATIAL]; // its first input is at the tile's first output times the stride, plus this
    int64_t taps[3];                // in the filter; -1 for none
} cpu_filter_part;

// The parts are taken in chunks that fit the cache. The transform of a short group is 0 at the last position, or at
// both ends. Those parts are listed last, so that the GEMMs at these positions can stop before them.
typedef struct cpu_winograd_1d_filters {
    const cpu_filter_part *parts;
    int64_t part_count, chunk_parts, chunks;
    // One for each chunk and position, consecutive in memory. K is the channels of all the parts that are not 0 there.
    const cpu_matrix *matrices;
    int64_t bytes;
} cpu_winograd_1d_filters;

// The multiplications for each tile, input channel and output channel.
int64_t fr_cpu_winograd_1d_multiplies(const cpu_conv *conv, int axis);
int64_t fr_cpu_filter_part_count(const cpu_conv *conv, int axis);
// See fr_cpu_may_prepare.
bool fr_cpu_may_prepare_winograd_1d(const cpu_lowering *lowering, const cpu_conv *conv, int axis);
fr_status fr_cpu_prepare_winograd_1d(cpu_lowering *lowering, const cpu_conv *conv, int axis,
                                     cpu_winograd_1d_filters *filters);

#endif

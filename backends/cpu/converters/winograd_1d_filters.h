// Winograd's F(4, 3) along one axis, for the convolutions that its square form does not fit: those of any rank, filter
// size, stride or dilation.
//
// The taps along that axis are cut into groups of up to three, a stride apart. A group at one tap of the other axes is
// a part. Each part's inputs are transformed, and at each position the products of all parts are summed.
#ifndef CPU_CONVERTERS_WINOGRAD_1D_FILTERS_H
#define CPU_CONVERTERS_WINOGRAD_1D_FILTERS_H

#include "cpu/converters/conv.h"
#include "cpu/kernels/winograd.h"
#include "cpu/matrix.h"

typedef struct cpu_filter_part {
    int64_t offset[FR_MAX_SPATIAL]; // its first input is at the tile's first output times the stride, plus this
    int64_t taps[3];                // in the filter; -1 for none
} cpu_filter_part;

// Parts come in chunks that fit the cache. Short groups come last, since they are 0 at the first or last position.
typedef struct cpu_winograd_1d_filters {
    const cpu_filter_part *parts;
    int64_t part_count, chunk_parts, chunks;
    // For each chunk and position, one after the other in memory. The depth is the channels of each part that is not 0.
    const cpu_matrix *matrices;
    int64_t bytes;
} cpu_winograd_1d_filters;

// The multiplications for each tile, input channel and output channel.
int64_t fr_cpu_winograd_1d_multiplies(const cpu_conv *conv, int axis);
int64_t fr_cpu_filter_part_count(const cpu_conv *conv, int axis);
fr_status fr_cpu_prepare_winograd_1d(cpu_lowering *lowering, const cpu_conv *conv, int axis,
                                     cpu_winograd_1d_filters *filters);

#endif

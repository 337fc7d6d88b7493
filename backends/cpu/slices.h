// Steps that work along lines of a tensor (softmax, normalisation, running sums), in whatever layout it has.
#ifndef CPU_SLICES_H
#define CPU_SLICES_H

#include "cpu/loop_nest.h"
#include "cpu/lowering.h"

// The lines are the columns of the tiling, a tile's worth at a time.
typedef struct cpu_slices {
    cpu_tiling tiling;
    cpu_loop along;
    bool interleaved; // neighbouring lines are contiguous, rather than each line
} cpu_slices;

// Plans the walk along axes `from` to `to - 1` of views of one shape. False unless in all of them the lines are
// contiguous, or in all of them they lie side by side. Row-major views always do.
bool fr_cpu_slices_plan(const cpu_lowering *lowering, cpu_slices *slices, const fr_view *views, int count, int from,
                        int to);
// Gives an input and an output of one shape as views[0] and views[1], and plans the walk over
// them. The input's layout is kept if it suits; otherwise it is copied to row-major.
fr_status fr_cpu_slices_views(cpu_lowering *lowering, const fr_edge *input, const fr_edge *output, int from, int to,
                              bool allow_interleaved, fr_view views[2], cpu_slices *slices);
// Runs `range` over the tiles.
void fr_cpu_slices_run(const cpu_slices *slices, const cpu_context *context, int64_t element_cost, cpu_range_fn range,
                       const void *params);

#endif

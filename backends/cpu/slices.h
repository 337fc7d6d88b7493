// Steps that work on one-dimensional slices of a tensor, such as softmax and layer normalisation. The kernels take
// slices a, b and c in either of two layouts:
//
//   contiguous    a0 a1 a2 a3   b0 b1 b2 b3   c0 c1 c2 c3         a vector runs along one slice
//   interleaved   a0 b0 c0   a1 b1 c1   a2 b2 c2   a3 b3 c3       each lane of a vector has a slice of its own
#ifndef CPU_SLICES_H
#define CPU_SLICES_H

#include "cpu/loop_nest.h"
#include "cpu/lowering.h"

// Each column of the tiling is one slice, and `along` is the loop within it.
typedef struct cpu_slices {
    cpu_tiling tiling;
    cpu_loop along;
    bool interleaved; // see above
} cpu_slices;

// Plans slices that span axes `from` to `to - 1`, in views of one shape. Returns false unless the slices are contiguous
// in all the views, or interleaved in all of them. Row-major views always pass.
bool fr_cpu_slices_plan(const cpu_lowering *lowering, cpu_slices *slices, const fr_view *views, int count, int from,
                        int to);
// Gives an input and an output of one shape as views[0] and views[1], and plans their slices. The input's layout is
// kept if it suits; otherwise the input is copied to an order that does.
fr_status fr_cpu_slices_views(cpu_lowering *lowering, const fr_edge *input, const fr_edge *output, int from, int to,
                              bool allow_interleaved, fr_view views[2], cpu_slices *slices);
// Runs `range` over the tiles.
void fr_cpu_slices_run(const cpu_slices *slices, const cpu_context *context, int64_t element_cost, cpu_range_fn range,
                       const void *params);

#endif

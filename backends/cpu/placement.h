// Placing values inside the results of the Concats that read them, so that a Concat has nothing to copy.
//
// A Concat's own result is placed in turn, where Concats grow as in DenseNet. Both of these share one buffer:
//
//     b = Concat(x, y), c = Concat(b, z)        b = Concat(x, y), c = Concat(x, y, z)
#ifndef CPU_PLACEMENT_H
#define CPU_PLACEMENT_H

#include "cpu/lowering.h"

// Places the edge, as rows along `axis`, inside a Concat's result. Clears `placed` if no reader allows that.
fr_status fr_cpu_place_rows(cpu_lowering *lowering, const fr_edge *edge, int axis, fr_view *view, int64_t *row_stride,
                            bool *placed);
// The memory already set aside for a Concat's result, if a producer has been placed in it.
bool fr_cpu_placed_view(const cpu_lowering *lowering, const fr_edge *edge, fr_view *view);
// How many of the Concat's first inputs an earlier Concat has written into its result. Call it once for each Concat
// that is lowered, after its result has been bound.
int fr_cpu_inputs_in_place(cpu_lowering *lowering, const fr_node *concat);

#endif

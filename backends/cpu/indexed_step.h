// The step of every gather and scatter. It moves slices between `data`, where indices place them, and a dense tensor.
#ifndef CPU_INDEXED_STEP_H
#define CPU_INDEXED_STEP_H

#include "cpu/embedding_tables.h"
#include "cpu/kernels/indexed.h"
#include "cpu/lowering.h"

// How an operator addresses its data. Each tuple of `depth` indices selects along the axes from `axis` on, and moves
// one slice, which spans the axes from `slice_axis` on.
typedef struct cpu_indexing {
    int axis, depth, slice_axis;
    int repeat_rank; // the data's leading axes over which the same tuples are repeated, as in Gather
    int tuple_rank;  // the indices' leading axes, which enumerate the tuples; a tuple runs along the next
    uint32_t shared; // a bit for each of those that is also an axis of the data, as a batch axis is
    fr_view indices; // with any strides

    cpu_slices_fn *scatter; // NULL for a gather
    cpu_table *table;       // whose rows a gather's slices are, or NULL
    const fr_weight *table_weight;
} cpu_indexing;

// The slices are contiguous in `data`, and `dense` has [repeats, tuples] of them.
fr_status fr_cpu_indexed_step(cpu_lowering *lowering, const fr_node *node, const fr_view *data, const fr_view *dense,
                              const cpu_indexing *how);

#endif

// The step that reduces a view over any axes. `axes` has a bit for each axis that is reduced.
#ifndef CPU_REDUCTION_H
#define CPU_REDUCTION_H

#include "cpu/kernels/reduce.h"
#include "cpu/lowering.h"

typedef struct cpu_reduction_settings {
    cpu_reduction kind;
    int64_t divisor;              // of a mean, or 0
    bool wants_index, takes_last; // as ArgMax and ArgMin do, for one axis
} cpu_reduction_settings;

// A buffer for the totals, with the source's rank and order.
fr_status fr_cpu_new_totals(cpu_lowering *lowering, const fr_view *source, uint32_t axes, ferrule_dtype dtype,
                            fr_view *totals);
// Replaces the view with a dense copy if the kernels cannot walk it.
fr_status fr_cpu_make_reducible(cpu_lowering *lowering, const fr_node *node, uint32_t axes, fr_view *view);
// Makes the totals from a source that the kernels can walk.
fr_status fr_cpu_add_reduction(cpu_lowering *lowering, const fr_node *node, const fr_view *source, uint32_t axes,
                               const cpu_reduction_settings *settings, fr_view *totals);

#endif

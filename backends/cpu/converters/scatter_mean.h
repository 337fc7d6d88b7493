// A scatter whose reduction is "mean". The updates are scattered into a sum and a count for each element of the data.
#ifndef CPU_CONVERTERS_SCATTER_MEAN_H
#define CPU_CONVERTERS_SCATTER_MEAN_H

#include "cpu/indexed_step.h"

// The scatter that adds updates of this type to the sums, or NULL if there is none.
cpu_slices_fn *fr_cpu_sum_kernel(ferrule_dtype dtype);
// `result` is dense and holds the data already, and `how` has that kernel.
fr_status fr_cpu_scatter_mean(cpu_lowering *lowering, const fr_node *node, const fr_view *result,
                              const fr_view *updates, const cpu_indexing *how);

#endif

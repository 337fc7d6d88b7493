// GatherElements along the last axis, as where relative positions pick from each query's products. Its indices are read
// in place, since they are usually the same for every head and sequence.
#ifndef CPU_CONVERTERS_GATHER_IN_ROWS_H
#define CPU_CONVERTERS_GATHER_IN_ROWS_H

#include "cpu/lowering.h"

// Sets `is_lowered` if the node is such a one, with float32 data and rows of some length.
fr_status fr_cpu_lower_gather_in_rows(cpu_lowering *lowering, const fr_node *node, int axis, bool *is_lowered);

#endif

// Looking up rows of a table that has to be decoded. Where a language model ties its embeddings to its output layer,
// the rows come from that layer's packed weights, so that the table is held only once.
#ifndef CPU_CONVERTERS_LOOKUP_H
#define CPU_CONVERTERS_LOOKUP_H

#include "cpu/lowering.h"

// Lowers a Gather along axis 0 if its table is the transpose of a matmul's weights, or can be held in half the bytes.
// Sets `lowered` if so.
fr_status fr_cpu_lower_lookup(cpu_lowering *lowering, const fr_node *gather, bool *lowered);

#endif

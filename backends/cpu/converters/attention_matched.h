// Spelled-out attention, which runs the same kernel as ferrule.Attention.
#ifndef CPU_CONVERTERS_ATTENTION_MATCHED_H
#define CPU_CONVERTERS_ATTENTION_MATCHED_H

#include "cpu/lowering.h"

// Finds each attention in the graph, absorbs its nodes, and defers its lowering to its second matmul.
fr_status fr_cpu_find_attention(cpu_lowering *lowering);

#endif

// Attention, recognised by its meaning in a graph whose shapes are exact:
//     softmax(adjust(Q * K')) * V
// where the adjustments are scalings, added masks and selections, in any order. It serves what the shared
// rewrites have not raised to ferrule.Attention, such as an encoder, and runs the same kernel.
#ifndef CPU_CONVERTERS_ATTENTION_PATTERN_H
#define CPU_CONVERTERS_ATTENTION_PATTERN_H

#include "cpu/kernels/attention.h"
#include "cpu/lowering.h"

#define CPU_MAX_MATCHED_ADJUSTMENTS (CPU_MAX_ADJUSTMENTS - 1) // the scale may need one too

typedef struct cpu_attention {
    const fr_edge *queries, *keys, *values; // the keys are transposed, as the first matmul reads them
    const fr_edge *scores;                  // the first matmul's result
    float scale;                            // applied to it before the adjustments
    int adjustment_count;
    cpu_adjustment adjustments[CPU_MAX_MATCHED_ADJUSTMENTS];
    const fr_edge *masks[CPU_MAX_MATCHED_ADJUSTMENTS];  // each adjustment's operand, if it has one,
    const fr_edge *masked[CPU_MAX_MATCHED_ADJUSTMENTS]; // and its result, to whose shape that is broadcast
    bool zero_nan_rows;                                 // the weights pass through Where(IsNaN(p), 0, p)
} cpu_attention;

// Finds each attention in the graph, absorbs its nodes, and defers its lowering to its second matmul.
fr_status fr_cpu_find_attention(cpu_lowering *lowering);
// A cpu_group_fn for a cpu_attention.
fr_status fr_cpu_lower_attention(cpu_lowering *lowering, const fr_node *last, const void *group);

#endif

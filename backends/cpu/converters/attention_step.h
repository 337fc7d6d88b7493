// The step for ferrule.Attention. It reads the shapes of the cache and the masks when it runs, so one plan serves every
// length.
#ifndef CPU_CONVERTERS_ATTENTION_STEP_H
#define CPU_CONVERTERS_ATTENTION_STEP_H

#include "cpu/converters/attention_tasks.h"
#include "cpu/embedding_tables.h"
#include "cpu/operand.h"

enum { CPU_KEYS, CPU_VALUES, CPU_CACHES };

// Queries, new keys, new values or results, as [batch, head, position, size].
typedef struct cpu_head_rows {
    cpu_ref first;
    int64_t batch_stride, head_stride, position_stride;
} cpu_head_rows;

typedef struct cpu_attention_step {
    const fr_node *node;
    fr_attention_parameters parameters;
    cpu_attention_plan plan;
    // Q, K and V without their data, or zeroed if left out. Reading them from the graph would miss the cache.
    fr_tensor shapes[FR_ATTENTION_PAST_K];
    cpu_head_rows queries, added[CPU_CACHES], result;
    cpu_operand inputs[FR_ATTENTION_INPUTS], presents[CPU_CACHES]; // from the past on
    bool is_f16[CPU_CACHES];                                       // the type of a dense cache
    cpu_ref scratch[CPU_CACHES]; // takes the new rows if they change on their way into a present that nothing reads
    cpu_ref rows, angles;        // fr_attention_row [B], and int64 [B, skipped + S]
    cpu_table *rotations[2];     // for COS and SIN, if their rows are read from the file as they are needed
} cpu_attention_step;

// A cpu_step_fn for a cpu_attention_step.
fr_status fr_cpu_run_attention(const void *params, const cpu_context *context);

#endif

// Sharing attention out among threads. A task takes one block of one key head's rows (see kernels/attention.h). Where
// there are too few of those to keep the threads busy, as in decoding, each one's keys are cut into parts.
#ifndef CPU_CONVERTERS_ATTENTION_TASKS_H
#define CPU_CONVERTERS_ATTENTION_TASKS_H

#include "cpu/kernels/attention.h"
#include "cpu/lowering.h"

// The methods that a layer may use, and that the processor runs faster than float32; each may be CPU_ATTEND_FLOAT32.
typedef struct cpu_attention_choice {
    cpu_attention_method int16, bf16;
    fr_precision precision; // the least among them, for cpu_step_info
    bool is_forced;         // the roughest applies at every size, and not only where it pays
} cpu_attention_choice;

// `rows` is the most that a key head has. `scoring` may be NULL; one that rounds its own scores or weights is left to
// float32.
cpu_attention_choice fr_cpu_choose_attention(const cpu_lowering *lowering, fr_layer_choice layer, int64_t rows,
                                             int64_t key_size, const fr_scoring *scoring);
// The fastest of those methods for one task.
cpu_attention_method fr_cpu_task_method(const cpu_target *target, cpu_attention_choice choice,
                                        const cpu_attention_task *task);

// What is known when a plan is made. Nothing here depends on the number of keys.
typedef struct cpu_attention_plan {
    int64_t heads, rows; // the key heads of the whole batch, and the rows of each
    int64_t key_size, value_size;
    bool keeps_keys_whole; // tasks may not share out the keys of a row
    cpu_attention_choice choice;

    bool by_panels;
    int64_t row_blocks, max_parts;
    int64_t thread_bytes, partial_floats; // for each thread, and for each task
    cpu_ref workspace, partials;
} cpu_attention_plan;

// Given the first six members, fills in the rest for the step that was added last.
fr_status fr_cpu_plan_attention(cpu_lowering *lowering, cpu_attention_plan *plan);

typedef struct cpu_attention_job {
    // Describes one key head. It is called from any thread.
    void (*describe)(const void *call, int64_t index, cpu_attention_head *head);
    const void *call;
    int64_t keys;   // the most that a row block reads
    bool is_ragged; // some read far fewer
    // The positions of each head's cache that have to be written, and the most of them that attention does not also
    // read.
    int64_t written, unread;
} cpu_attention_job;

void fr_cpu_attend(const cpu_attention_plan *plan, const cpu_context *context, const cpu_attention_job *job);

// Call it before adding adjustments. The queries take the scale, unless it could make them overflow.
static inline void cpu_set_scale(cpu_attention_head *head, float scale) {
    bool shrinks = scale >= -1 && scale <= 1;
    head->scale = shrinks ? scale : 1;
    if (!shrinks) head->adjustments[head->adjustment_count++] = (cpu_adjustment){FR_SCALE_SCORES, scale};
}

// The same for a scoring, whose roundings it also sets. Scores are rounded after the whole scale.
static inline void cpu_start_scoring(cpu_attention_head *head, const fr_scoring *scoring) {
    head->score_rounding = scoring->score_rounding;
    head->weight_rounding = scoring->weight_rounding;
    head->zeroes_ruled_out = scoring->zeroes_ruled_out;
    if (cpu_is_altered(head))
        head->scale = scoring->scale;
    else
        cpu_set_scale(head, scoring->scale);
}

#endif

// An fr_scoring as the attention kernel takes it, for the steps of packed tokens.
#ifndef CPU_CONVERTERS_SCORING_H
#define CPU_CONVERTERS_SCORING_H

#include "cpu/kernels/attention.h"
#include "cpu/lowering.h"
#include "ops/nn/packed_tokens.h"

// Mask i is masks[i % 2] of adjustment i / 2.
#define CPU_MAX_MASKS (2 * CPU_MAX_ADJUSTMENTS)

typedef struct cpu_scoring {
    cpu_attention_head head;      // for a whole sequence and a group of 1, without addresses
    cpu_ref masks[CPU_MAX_MASKS]; // zero where there is none
    int64_t batch_strides[CPU_MAX_MASKS];
    int64_t heads;       // 1 if the masks are the same for all
    bool masks_by_query; // some mask differs between queries
    int64_t dense_queries;
} cpu_scoring;

// Call the first before fr_cpu_add_step, and the second after it.
fr_status fr_cpu_plan_scoring(cpu_lowering *lowering, const fr_scoring *scoring, int64_t length, cpu_scoring *planned);
void fr_cpu_use_scoring(cpu_lowering *lowering, const cpu_scoring *planned);

static inline cpu_score_mask *cpu_mask_of(cpu_attention_head *head, int index) {
    return &head->adjustments[index / 2].masks[index % 2];
}

static inline const void *cpu_mask_at(const cpu_score_mask *mask, int64_t offset) {
    return (const char *)mask->data + offset * (mask->dtype == FERRULE_BOOL ? 1 : (int64_t)sizeof(float));
}

// Describes the first head of one sequence, with all its tokens.
void fr_cpu_describe_scoring(const cpu_context *context, const cpu_scoring *planned, int64_t sequence,
                             cpu_attention_head *head);

#endif

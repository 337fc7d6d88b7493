// Attention's masks at the live tokens of one sequence. The kernel numbers those tokens from 0 without gaps. If they
// are consecutive, a mask is read where it lies. If there are holes, it is gathered for one task at a time.
#ifndef CPU_CONVERTERS_LIVE_MASKS_H
#define CPU_CONVERTERS_LIVE_MASKS_H

#include "cpu/converters/scoring.h"

// The most rows in a task that gathers a mask which differs between queries.
#define CPU_MAX_GATHERED_ROWS 96

static inline bool cpu_has_holes(const int64_t *positions, int64_t length) {
    return positions[length - 1] - positions[0] >= length;
}

typedef struct cpu_live_masks {
    const int64_t *positions; // of the live tokens
    int64_t length;
    bool has_holes, has_dense_queries;
    // Numbered as the narrowed head's masks are, and as the graph has them for the sequence's first head.
    cpu_score_mask masks[CPU_MAX_MASKS];
} cpu_live_masks;

// Narrows a head from fr_cpu_describe_scoring to the live tokens, of which there is at least one. It drops the masks
// that change no score among them, which for plain padding is all.
void fr_cpu_narrow_masks(const cpu_scoring *scoring, const int64_t *positions, int64_t length, cpu_attention_head *head,
                         cpu_live_masks *live);

// Some queries of one group of heads. A task may leave out some heads of the first query and of the last.
typedef struct cpu_query_block {
    int64_t first_head, first_query, queries;
} cpu_query_block;

// The memory that fr_cpu_point_masks needs. It is a multiple of FR_ALIGNMENT.
int64_t fr_cpu_gathered_mask_bytes(const cpu_scoring *scoring, int64_t group);
// Makes the narrowed head's masks those of the block, whose first query becomes query 0.
void fr_cpu_point_masks(const cpu_live_masks *live, cpu_query_block block, char *room, cpu_attention_head *head);

#endif

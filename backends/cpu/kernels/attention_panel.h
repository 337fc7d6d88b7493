// What the files of attend_panel share. Like them, it is compiled once for each instruction set.
#ifndef CPU_KERNELS_ATTENTION_PANEL_H
#define CPU_KERNELS_ATTENTION_PANEL_H

#include "cpu/kernels/attention_parts.h"
#include "cpu/vector/across.h"

#define pack_chunk CPU_KERNELS(attention_pack_chunk)
#define score_band CPU_KERNELS(attention_score_band)
#define raise_greatest CPU_KERNELS(attention_raise_greatest)
#define weigh_band CPU_KERNELS(attention_weigh_band)
#define raise_band CPU_KERNELS(attention_raise_band)
#define keep_raised CPU_KERNELS(attention_keep_raised)
#define lower_band CPU_KERNELS(attention_lower_band)
#define sum_band CPU_KERNELS(attention_sum_band)
#define first_needed_run CPU_KERNELS(attention_first_needed_run)
#define trim_keys CPU_KERNELS(attention_trim_keys)
#define trial_holds CPU_KERNELS(attention_trial_holds)

// The columns of a tile, and so of a panel of packed values.
#define PANEL_WIDTH (ATTENTION_PANEL_VECTORS * VEC_LANES)

// ---- Chunks ----

// Some keys and values as float32, padded to whole vectors. The last panel of values may be narrower.
//
//   keys [key size, CHUNK_STRIDE]     values [panels, ATTENTION_CHUNK_KEYS, PANEL_WIDTH]
typedef struct chunk {
    cpu_key_range range;
    float *keys, *values;
} chunk;

// Gives the chunk its place in the task's workspace, and returns that of the rows' sums.
VEC_INLINE float *place_chunk(const cpu_attention_task *task, chunk *into) {
    const int64_t key_size = task->head->keys.size, value_size = task->head->values.size;
    into->keys = task->workspace + cpu_few_rows_floats(key_size, value_size);
    into->values = into->keys + CHUNK_STRIDE * cpu_padded_size(key_size);
    return into->values + ATTENTION_CHUNK_KEYS * cpu_padded_size(value_size);
}

void pack_chunk(const cpu_attention_head *head, const chunk *into);

// The columns of the panel of values that starts at `column`.
VEC_INLINE int64_t panel_width_at(int64_t column, int64_t size) {
    return fr_min(PANEL_WIDTH, fr_round_up(size, VEC_LANES) - column);
}

// ---- Bands ----

// Cache lines for a band's products to prefetch, one in each step. A burst of prefetches would stall the arithmetic.
#define MAX_PREFETCHES 768
typedef struct prefetch_list {
    uintptr_t lines[MAX_PREFETCHES];
    int64_t count, done;
} prefetch_list;

typedef struct band {
    row_list rows;
    const chunk *chunk;
    prefetch_list *prefetch;
    cpu_key_range keys;    // those of the chunk that it computes; the first is a whole number of vectors into the chunk
    float *queries, *sums; // [rows, padded size]
    float *scores;         // [rows, CHUNK_STRIDE]
    float *greatest, *totals;           // the running softmax of each row, with room for whole vectors
    float factors[ATTENTION_BAND_ROWS]; // by which weigh_band has rescaled it
} band;

VEC_INLINE score_block scores_of_band(const band *b) {
    return (score_block){&b->rows, b->keys.first, b->keys.end - b->keys.first, b->scores, CHUNK_STRIDE};
}

// Lane i of the result is the sum of the lanes of lanes[i], or their maximum.
VEC_INLINE vec reduce_rows(const vec *lanes, bool is_max) {
    vec x[VEC_LANES];
    VEC_UNROLL
    for (int i = 0; i < VEC_LANES; i++) x[i] = lanes[i];
    return vec_reduce_each(x, is_max);
}

void score_band(const band *b);
// Brings each row's greatest score up to date, and sets `factors`. The lanes after the last key become -infinity.
void raise_greatest(band *b);
// Does that, and turns the scores into weights.
void weigh_band(band *b);
// Adds the weighted values to the rescaled sums, or if `is_first` overwrites those.
void sum_band(const band *b, bool is_first);

// Most scores are moderate, and their softmax needs no maximum. A *raised* weight is 2^VEC_RAISED_BITS e^score, as if
// the row's greatest score were RAISED_ORIGIN. It serves while the row's total is at least LARGEST_WEIGHT and far from
// overflow: then it keeps every weight that the running softmax keeps.
#define RAISED_ORIGIN ((24 - VEC_RAISED_BITS) * VEC_LN2)
// Does the work of score_band and weigh_band, for queries that are also multiplied by VEC_LOG2E. The band's earlier
// weights must be raised too. Returns false if some row's total is out of range, and then leaves the softmax as it was.
bool raise_band(band *b);
// The end of raise_band, given the sum of each row's new weights.
bool keep_raised(band *b, const vec *added);
// Turns the totals and sums of raised weights into those of a running softmax.
void lower_band(const band *b);

// ---- Leaving masked keys out ----

// The keys that a task has left out so far, in the hope that its rows' other scores will make their weights 0.
typedef struct skip_trial {
    const cpu_attention_task *task;
    float query_bound; // on the sum of the magnitudes of a query's elements; negative until it is needed
    float left_out;    // a bound on the scores of those keys; -infinity at first
} skip_trial;

// For a head that treats its rows alike: the first keys of the block that have to be computed, up to a long gap. The
// trial notes the keys before them. The result is empty if that is all of them.
cpu_key_range first_needed_run(skip_trial *trial, const score_block *block);
// The block's keys without those at either end that none of its rows needs, which the trial notes.
cpu_key_range trim_keys(skip_trial *trial, const score_block *block);
// Whether all the weights that were left out are 0, given the greatest score of each of some rows.
bool trial_holds(const skip_trial *trial, const float *greatest, int64_t rows);

#endif

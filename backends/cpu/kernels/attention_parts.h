// What the files of the attention kernel share. Like them, it is compiled once for each instruction set.
#ifndef CPU_KERNELS_ATTENTION_PARTS_H
#define CPU_KERNELS_ATTENTION_PARTS_H

#include <float.h>
#include <math.h>

#include "cpu/kernels/attention.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/formats.h"
#include "cpu/vector/functions.h"

// Functions that the files share get a name for each instruction set.
#define attend_rows CPU_KERNELS(attend_rows)
#define attend_panel CPU_KERNELS(attend_panel)
#define attend_altered CPU_KERNELS(attend_altered)
#define sum_rows CPU_KERNELS(attention_sum_rows)
#define merge_partials CPU_KERNELS(attention_merge)
#define repair_row CPU_KERNELS(attention_repair)
#define update_cache CPU_KERNELS(attention_update)
#define stream_bytes CPU_KERNELS(attention_stream)
#define transform_row CPU_KERNELS(attention_transform)
#define list_rows CPU_KERNELS(attention_list_rows)
#define adjust_scores CPU_KERNELS(attention_adjust)
#define adjusts_nothing CPU_KERNELS(attention_adjusts_nothing)
#define bound_scores CPU_KERNELS(attention_bound)
#define rank_keys CPU_KERNELS(attention_rank_keys)
#define treats_rows_alike CPU_KERNELS(attention_treats_rows_alike)

#define CHUNK_STRIDE CPU_CHUNK_STRIDE(ATTENTION_CHUNK_KEYS)
#define LARGEST_WEIGHT 0x1p24f

// ---- Rows ----

typedef struct row_list {
    const cpu_attention_head *head;
    int64_t count;
    struct {
        int64_t query, member; // `member` is the query head, counted within the group
        cpu_key_range visible;
    } at[CPU_MAX_ATTENTION_ROWS];
} row_list;

void list_rows(const cpu_attention_task *task, row_list *rows);
// Writes `scale` times the normalised and rotated row, and then zeros up to a whole vector.
void transform_row(const cpu_head_transform *transform, int64_t query, const float *source, int64_t size, float scale,
                   float *target);

VEC_INLINE const float *query_of(const row_list *rows, int64_t row) {
    const cpu_attention_head *head = rows->head;
    return head->queries + rows->at[row].query * head->query_stride + rows->at[row].member * head->query_head_stride;
}

VEC_INLINE bool changes_nothing(const cpu_head_transform *transform) {
    return !transform->weights && !transform->pairs;
}

VEC_INLINE float *result_of(const cpu_attention_head *head, int64_t query, int64_t member) {
    return head->result + query * head->result_stride + member * head->result_head_stride;
}

// A row's running softmax before its first key. The greatest score starts finite, so that a score of -infinity gets a
// weight of 0.
VEC_INLINE void start_softmax(const cpu_attention_task *task, int64_t member, float *greatest, float *total) {
    const cpu_attention_head *head = task->head;
    float sink = head->sinks && task->takes_sinks ? head->sinks[member * head->sink_stride] : -INFINITY;
    *greatest = isfinite(sink) ? sink : -FLT_MAX;
    *total = isfinite(sink) ? LARGEST_WEIGHT : sink < 0 ? 0 : NAN;
}

// What a row's sums must be multiplied by when its greatest score rises from `before` to `after`.
VEC_INLINE vec rescaling(vec before, vec after) {
    return vec_exp2_gradual((before - after) * VEC_LOG2E);
}

// The factor that normalises a row's sums. Where the result is then not finite, repair_row has the last word.
VEC_INLINE vec final_factor(const cpu_attention_head *head, vec total) {
    vec factor = 1 / total;
    return head->masked_rows == FR_NAN_WEIGHTS_ZERO ? vec_select(vec_equal(total, vec_zero()), total, factor) : factor;
}

// ---- Blocks of keys and values ----

// Up to CPU_KEY_BLOCK positions of a store, which lie evenly spaced.
typedef struct strip {
    char *data;
    int64_t position_stride, element_stride;
    bool is_f16;
} strip;

typedef struct key_block {
    int64_t first, count;
    strip keys, values;
} key_block;

VEC_INLINE int64_t element_bytes(bool is_f16) {
    return is_f16 ? sizeof(uint16_t) : sizeof(float);
}

// Also cuts `count` down to the positions that are left in the page.
VEC_INLINE strip strip_at(const cpu_head_store *store, int64_t position, int64_t *count) {
    int64_t index = position - store->origin;
    char *data = store->data;
    if (store->pages) {
        data = store->pages[index / FR_PAGE_POSITIONS] + store->offset;
        index %= FR_PAGE_POSITIONS;
        *count = fr_min(*count, FR_PAGE_POSITIONS - index);
    }
    return (strip){data + index * store->position_stride * element_bytes(store->is_f16), store->position_stride,
                   store->element_stride, store->is_f16};
}

// The longest block that starts at `first`. It is all zeros if `first` is not below `end`.
VEC_INLINE key_block block_at(const cpu_attention_head *head, int64_t first, int64_t end) {
    if (first >= end) return (key_block){0};
    int64_t new_end = head->row.write_at + head->row.added;
    bool is_new = first >= head->row.write_at && first < new_end;
    if (!head->in_place && first < new_end) end = fr_min(end, is_new ? new_end : head->row.write_at);
    key_block block = {first, fr_min(end - first, CPU_KEY_BLOCK)};
    block.keys = strip_at(is_new ? &head->keys.recent : &head->keys.past, first, &block.count);
    block.values = strip_at(is_new ? &head->values.recent : &head->values.past, first, &block.count);
    return block;
}

// Whether a whole block in this layout is one run of memory.
VEC_INLINE bool is_gapless(const strip *layout, int64_t size) {
    return layout->element_stride == 1 ? layout->position_stride == size : layout->element_stride == CPU_KEY_BLOCK;
}

// The contiguous runs of a strip.
typedef struct runs {
    const char *data;
    int64_t count, length, step; // `length` is in elements, and `step` in bytes
    bool is_f16;
} runs;

VEC_INLINE runs runs_of(strip from, int64_t positions, int64_t size) {
    int64_t bytes = element_bytes(from.is_f16);
    if (from.element_stride == 1) return (runs){from.data, positions, size, from.position_stride * bytes, from.is_f16};
    return (runs){from.data, positions ? size : 0, positions, from.element_stride * bytes, from.is_f16};
}

VEC_INLINE void prefetch_runs(const runs *parts, int64_t first, int64_t end) {
    const int64_t bytes = parts->length * element_bytes(parts->is_f16);
    for (int64_t run = first; run < fr_min(end, parts->count); run++)
        for (int64_t at = 0; at < bytes; at += LINE_BYTES)
            vec_prefetch((uintptr_t)parts->data + run * parts->step + at);
}

VEC_INLINE void prefetch_floats(const float *data, int64_t count) {
    prefetch_runs(&(runs){(const char *)data, 1, count}, 0, 1);
}

VEC_INLINE vec load_stored(const char *data, int64_t index, bool is_f16, int64_t left) {
    return is_f16 ? vec_load_f16_upto((const uint16_t *)data + index, left)
                  : vec_load_upto((const float *)data + index, left);
}

// ---- Scores ----

typedef struct score_block {
    const row_list *rows;
    int64_t first_key, keys;
    float *scores;  // with room for whole vectors
    int64_t stride; // between its rows
} score_block;

VEC_INLINE float greater_or_nan(float a, float b) {
    return isnan(a) || a > b ? a : b;
}

// Applies the head's adjustments. What it leaves past the last key is undefined.
void adjust_scores(const score_block *block);
// Whether the adjustments leave every score of the block as it is. Neither this nor bound_scores reads the scores.
bool adjusts_nothing(const score_block *block);
// An upper bound on the adjusted scores, given one on their magnitude before. It is NaN if any of them may be.
float bound_scores(const score_block *block, float magnitude);
// Whether a key is adjusted in the same way for every row of the head, as by a mask of padding.
bool treats_rows_alike(const cpu_attention_head *head);

// ---- Kernels ----

// Leaves the partial of each row at `partials`. With a `factor`, it starts from the greatest scores that are there
// already, and multiplies the weights by the factor; a factor of 0 makes them 0 even if they are NaN.
void sum_rows(const cpu_attention_task *task, float *partials, const float *factor);
void attend_rows(const cpu_attention_task *task);
void attend_panel(const cpu_attention_task *task);
// Both of those hand a head for which cpu_is_altered holds to this.
void attend_altered(const cpu_attention_task *task);
void merge_partials(const cpu_attention_task *task, int64_t parts, int64_t stride);
// Gives the right result to a row whose first result was not finite, and whose weights summed to `total`. It overwrites
// the workspace up to where attend_rows keeps its partials.
void repair_row(const cpu_attention_task *failed, int64_t row, float total);
void update_cache(const cpu_attention_head *head, cpu_key_range positions, float *workspace);
float rank_keys(const cpu_attention_task *task, bool is_relative, float *ranks, float *room);
// Copies memory that will not be read again soon. Call vec_stream_fence before another thread reads it.
void stream_bytes(char *target, const char *source, int64_t bytes, const char *prefetch);

// The workspace starts with these parts, each with room for CPU_MAX_ATTENTION_ROWS rows. attend_panel keeps its packed
// keys, its packed values and its sums after them.
//
//   | scores | queries | spare: rotated rows | partials 0: repair_row's | partials 1: attend_rows' |
VEC_INLINE float *workspace_queries(float *workspace) {
    return workspace + CPU_MAX_ATTENTION_ROWS * CHUNK_STRIDE;
}

VEC_INLINE float *workspace_spare(const cpu_attention_head *head, float *workspace) {
    return workspace_queries(workspace) + CPU_MAX_ATTENTION_ROWS * cpu_padded_size(head->keys.size);
}

VEC_INLINE float *workspace_partials(const cpu_attention_head *head, float *workspace, int which) {
    return workspace_queries(workspace) + CPU_MAX_ATTENTION_ROWS * (2 * cpu_padded_size(head->keys.size) +
                                                                    which * cpu_partial_floats(head->values.size));
}

#endif

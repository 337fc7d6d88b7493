// Attention over the keys and values of one head, for all the query heads that share them. Every size is a run-time
// number, and the workspace does not depend on the number of keys.
//
// A *row* is one query of one query head: row r is query r / group of head r % group. A task takes some rows through
// the keys, a piece at a time, with a running softmax:
//
//     scores [rows, keys]  = Q [rows, size] x K^T
//     sums   [rows, size] += weights x V
//
// There are two kernels. attend_rows is for decoding, and reads CPU_KEY_BLOCK keys and values at a time where they lie.
// attend_panel is for prompts and encoders. It packs a *chunk* of a few hundred keys and values, and then takes its
// rows through that chunk in *bands*, whose scores stay in L1. Its products may take 16-bit operands; see
// cpu_attention_method.
//
// A row's weights sum to at least 2^24. The weights that would be subnormal are then normal numbers, which multiply
// at full speed. A row whose result is not finite is computed again with weights that sum to 1.
#ifndef CPU_KERNELS_ATTENTION_H
#define CPU_KERNELS_ATTENTION_H

#include "graph/paged_cache.h"
#include "ops/nn/scoring.h"

#define CPU_KEY_BLOCK FR_PAGE_POSITIONS
#define CPU_MAX_CHUNK_KEYS 512
// The stride of rows that are as long as a chunk. It is an odd number of cache lines, so they use different sets of L1.
#define CPU_CHUNK_STRIDE(keys) ((keys) + 16)
#define CPU_MAX_ATTENTION_ROWS 24                    // in a task of attend_rows, or in a band
#define CPU_MAX_PANEL_ROWS 768                       // in a task of attend_panel
#define CPU_MAX_ADJUSTMENTS (FR_MAX_ADJUSTMENTS + 1) // the scale may need one too

// How attend_panel multiplies. attend_rows is memory-bound, and always takes float32.
typedef enum cpu_attention_method {
    CPU_ATTEND_FLOAT32,
    CPU_ATTEND_INT16,          // see attention_int16.h
    CPU_ATTEND_INT16_VNNI,     // the same answers, with CPU_HAS_AVX512_VNNI or on AVX2 with CPU_HAS_AVX_VNNI
    CPU_ATTEND_INT16_WINOGRAD, // the same again, with fewer multiplications; it needs CPU_HAS_AVX512_VNNI
    CPU_ATTEND_BF16,           // see attention_bf16.h; it needs CPU_HAS_AVX512_BF16
    CPU_ATTEND_AS_BF16, // float32 products of operands that are rounded alike, to measure that error on any processor
} cpu_attention_method;

static inline bool cpu_is_int16(cpu_attention_method method) {
    return method >= CPU_ATTEND_INT16 && method <= CPU_ATTEND_INT16_WINOGRAD;
}

// For the 16-bit methods. Their chunk is the same on every instruction set, because int16's rounding depends on it.
#define CPU_WORD_CHUNK_KEYS 256
#define CPU_MAX_WORD_KEY_SIZE 512 // longer keys take float32
#define CPU_WORD_ROW_GROUP 4      // a band's rows are padded to a multiple of this

// ---- What happens to the scores before the softmax ----

typedef struct cpu_score_mask {
    const void *data;                              // at the group's first head; NULL if there is no mask
    ferrule_dtype dtype;                           // float32, float16 or bool
    int64_t head_stride, query_stride, key_stride; // `key_stride` is 0 or 1
    int64_t keys;                                  // from this key on, every element counts as `beyond`
    float beyond;
} cpu_score_mask;

// An fr_adjustment whose masks are in memory.
typedef struct cpu_adjustment {
    fr_adjustment_kind kind;
    float value;
    cpu_score_mask masks[2];
    fr_attention_fill fills[FR_FILL_CASES];
} cpu_adjustment;

// ---- Keys and values ----

// Where one head's keys or values lie. Strides count elements, and one of the two is 1; for values it is the second.
typedef struct cpu_head_store {
    char *data;         // if it is dense
    char *const *pages; // if it is paged,
    int64_t offset;     // with the head at this many bytes into each page
    int64_t origin;     // the position of the first key that it holds
    int64_t position_stride, element_stride;
    bool is_f16;
} cpu_head_store;

typedef struct cpu_head_cache {
    int64_t size;          // of a key or value
    cpu_head_store recent; // holds the new positions
    cpu_head_store past;   // holds the others
    const float *source;   // the new rows, if `update` has to store them in `recent`
    int64_t source_stride;
    char *copy; // a dense present that `update` has to fill in from `past`, or NULL
} cpu_head_cache;

// The norm and the rotation of a query or a new key. Either may be left out.
typedef struct cpu_head_transform {
    const float *weights;
    float epsilon;
    const float *cosines, *sines; // [any, pairs]
    const int64_t *angles;        // their row for each query
    int64_t pairs;
    bool interleaved;
} cpu_head_transform;

typedef struct cpu_attention_head {
    int64_t group;
    const float *queries;
    int64_t query_stride, query_head_stride;
    float *result;
    int64_t result_stride, result_head_stride;
    cpu_head_transform query_transform, key_transform;

    cpu_head_cache keys, values;
    bool in_place;     // in both caches, `recent` and `past` are the same
    int64_t first_key; // the keys before this are absent, as are those from `row.length` on
    fr_attention_row row;
    int64_t present;      // the positions of a `copy`,
    bool zeroes_the_rest; // in which those after the new ones are zeros, and not the past's

    // Their positions rule out the keys after a query's plus `lookahead`, and those at or before it minus `window`.
    bool causal;
    int64_t lookahead, window;
    int64_t causal_queries; // `causal` binds only this many
    bool may_skip;          // such keys need not be read

    float scale; // the queries are multiplied by it
    int adjustment_count;
    cpu_adjustment adjustments[CPU_MAX_ADJUSTMENTS];
    const float *sinks; // for the group's first head, or NULL
    int64_t sink_stride;
    fr_masked_rows masked_rows;
    fr_rounding score_rounding, weight_rounding; // these three as in fr_scoring
    bool zeroes_ruled_out;
} cpu_attention_head;

// Such a head has no cache and no sinks, and each of its tasks has all the keys.
static inline bool cpu_is_altered(const cpu_attention_head *head) {
    return head->score_rounding.step != 0 || head->weight_rounding.step != 0 || head->zeroes_ruled_out;
}

typedef struct cpu_key_range {
    int64_t first, end;
} cpu_key_range;

// The keys that their position does not rule out for a query. Neither end falls as the query advances.
static inline cpu_key_range cpu_visible_keys(const cpu_attention_head *head, int64_t query) {
    int64_t position = fr_min(head->row.first_query + query, head->row.last_query), length = head->row.length;
    bool is_bound = head->causal && query < head->causal_queries;
    int64_t end = is_bound ? fr_clamp(position + head->lookahead + 1, head->first_key, length) : length;
    return (cpu_key_range){head->window ? fr_clamp(position - head->window + 1, head->first_key, end) : head->first_key,
                           end};
}

// The keys that some of these rows must read.
static inline cpu_key_range cpu_needed_keys(const cpu_attention_head *head, int64_t first_row, int64_t rows) {
    if (!head->may_skip) return (cpu_key_range){head->first_key, head->row.length};
    return (cpu_key_range){cpu_visible_keys(head, first_row / head->group).first,
                           cpu_visible_keys(head, (first_row + rows - 1) / head->group).end};
}

// ---- Tasks ----

// What a thread has found out about one head: no element of the keys in `range` is larger in magnitude than `bound`,
// which is NaN if a key or value there is not finite. Zero it before the thread's first task of each head.
typedef struct cpu_key_survey {
    cpu_key_range range;
    float bound;
} cpu_key_survey;

typedef struct cpu_attention_task {
    const cpu_attention_head *head;
    int64_t first_row, rows;
    cpu_key_range keys;
    // Tasks may share out the keys of the same rows. Each then leaves cpu_partial_floats for each row here, for
    // `merge`. If this is NULL, the task has all the keys and writes the result.
    float *partial;
    bool takes_sinks; // exactly one of those tasks does
    // The task also does `update` for these positions, which are none or include its keys. No other task reads them.
    cpu_key_range updates;
    cpu_key_survey *survey;
    float *workspace; // of cpu_attention_floats, aligned
    // The task that this thread will probably do next, or NULL. attend_panel prefetches its first rows and keys.
    const struct cpu_attention_task *next;
    cpu_attention_method method;
} cpu_attention_task;

static inline int64_t cpu_padded_size(int64_t size) {
    return fr_round_up(size, FR_ALIGNMENT / sizeof(float));
}

// The weighted sum of the values, and after its padding the greatest score and the sum of the weights.
static inline int64_t cpu_partial_floats(int64_t value_size) {
    return cpu_padded_size(value_size) + cpu_padded_size(2);
}

// attention_parts.h draws the workspace. This much of it serves a few rows, and the rest is attend_panel's own.
static inline int64_t cpu_few_rows_floats(int64_t key_size, int64_t value_size) {
    return CPU_MAX_ATTENTION_ROWS *
           (CPU_CHUNK_STRIDE(CPU_MAX_CHUNK_KEYS) + 2 * (cpu_padded_size(key_size) + cpu_partial_floats(value_size)));
}

// The room for one rounded query.
static inline int64_t cpu_query_words(int64_t key_size) {
    return cpu_padded_size(fr_max(fr_ceil_div(key_size, 2), 1));
}

// For the rounded queries of a task. More than half of each stride is used, except in the last bands.
static inline int64_t cpu_task_query_words(int64_t key_size, int64_t rows) {
    return 2 * cpu_query_words(key_size) * (rows + CPU_MAX_ATTENTION_ROWS) +
           CPU_MAX_ATTENTION_ROWS * CPU_CHUNK_STRIDE(CPU_MAX_CHUNK_KEYS);
}

// Those, a rounded chunk with its scales, and the sums of a band's extra rows.
static inline int64_t cpu_word_floats(int64_t key_size, int64_t value_size, int64_t rows) {
    const int64_t sizes = cpu_padded_size(key_size) + cpu_padded_size(value_size);
    return cpu_task_query_words(key_size, fr_min(rows, CPU_MAX_PANEL_ROWS)) +
           CPU_CHUNK_STRIDE(CPU_WORD_CHUNK_KEYS) * (sizes / 2 + 12) + (2 + CPU_WORD_ROW_GROUP) * sizes;
}

// `rows` is the most that a task has if it may pack its keys, and else 0. `has_words` is for the 16-bit methods.
static inline int64_t cpu_attention_floats(int64_t key_size, int64_t value_size, int64_t rows, bool has_words) {
    if (!rows) return cpu_few_rows_floats(key_size, value_size);
    return cpu_few_rows_floats(key_size, value_size) + (has_words ? cpu_word_floats(key_size, value_size, rows) : 0) +
           CPU_CHUNK_STRIDE(CPU_MAX_CHUNK_KEYS) * cpu_padded_size(key_size) +
           (CPU_MAX_CHUNK_KEYS + fr_min(rows, CPU_MAX_PANEL_ROWS)) * cpu_padded_size(value_size);
}

typedef struct cpu_attention_kernels {
    void (*attend_rows)(const cpu_attention_task *task);
    void (*attend_panel)(const cpu_attention_task *task);
    // Writes the result from the partials of `parts` tasks, which are `stride` floats apart from `task->partial` on.
    void (*merge)(const cpu_attention_task *task, int64_t parts, int64_t stride);
    // Stores the new keys and values among these positions, and fills in each `copy` there.
    void (*update)(const cpu_attention_head *head, cpu_key_range positions, float *workspace);
    // A *bias* is what the adjustments make of a score of 0. Returns the least of the rows' greatest biases, or NaN if
    // any bias is NaN or +infinity. Unless `ranks` is NULL, it raises each key's rank to the key's bias in each row,
    // less the row's greatest if `is_relative`. `ranks` has cpu_padded_size(keys) floats, and `room` as many for each
    // row. It reads no query, key or value.
    float (*rank_keys)(const cpu_attention_task *task, bool is_relative, float *ranks, float *room);
} cpu_attention_kernels;

#endif

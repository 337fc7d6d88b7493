// attend_panel's arithmetic by the task's cpu_attention_method, falling back to float32 where that is needed.
#ifndef CPU_KERNELS_ATTENTION_METHOD_H
#define CPU_KERNELS_ATTENTION_METHOD_H

#include "cpu/kernels/attention_int16.h"

#define start_arithmetic CPU_KERNELS(attention_start_arithmetic)
#define load_chunk CPU_KERNELS(attention_load_chunk)
#define add_keys CPU_KERNELS(attention_add_keys)

#define MAX_BANDS (CPU_MAX_PANEL_ROWS / ATTENTION_BAND_ROWS)

// What a band keeps from one chunk to the next, besides its softmax and its sums.
typedef struct band_notes {
    bool is_raised; // it has had raised weights, and no others
    int16_queries queries;
} band_notes;

typedef struct arithmetic {
    const cpu_attention_head *head;
    cpu_attention_method method;
    int64_t chunk_keys; // at most
    chunk chunk;
    int16_chunk rounded; // bfloat16 uses only its words
    bool is_first;       // chunk
    bool is_only;        // chunk, so that the bands can take turns with one place in the workspace
    bool may_raise;      // cleared when raised weights have failed, since the head's other rows are probably alike
    uint32_t *query_words;
    band_notes bands[MAX_BANDS];
} arithmetic;

// Lays out the task's workspace, and returns the place of the rows' sums.
float *start_arithmetic(const cpu_attention_task *task, arithmetic *a);
// Packs the keys and values of a chunk.
void load_chunk(arithmetic *a, cpu_key_range keys, bool is_first, bool is_last);

// Call it for each band at the first chunk.
VEC_INLINE void start_band_notes(band_notes *notes) {
    notes->is_raised = false;
    notes->queries.state = NOT_ROUNDED;
}

// Adds the keys of the task's band number `index` to its softmax and its sums. `adjusts` says whether their scores need
// adjusting.
void add_keys(arithmetic *a, band *b, int64_t index, bool adjusts);

#endif

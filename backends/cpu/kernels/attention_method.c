#include "cpu/kernels/attention_method.h"

#include "cpu/kernels/attention_bf16.h"

float *start_arithmetic(const cpu_attention_task *task, arithmetic *a) {
    const cpu_attention_head *head = a->head = task->head;
    a->method = task->method;
    a->chunk_keys = task->method ? CPU_WORD_CHUNK_KEYS : ATTENTION_CHUNK_KEYS;
    a->may_raise = !head->sinks;
    a->rounded.has_keys = a->rounded.has_values = false;
    a->rounded.words.method = task->method;
    float *room = place_chunk(task, &a->chunk);
    if (!task->method) return room;
    a->query_words = (uint32_t *)place_int16_chunk(head, room, &a->rounded);
    return (float *)a->query_words + cpu_task_query_words(head->keys.size, task->rows);
}

// For CPU_ATTEND_AS_BF16.
static void round_rows(float *rows, int64_t stride, int64_t count, int64_t size) {
    for (int64_t row = 0; row < count; row++, rows += stride)
        for (int64_t i = 0; i < size; i += VEC_LANES) vec_store(rows + i, vec_round_to_bf16(vec_load(rows + i)));
}

void load_chunk(arithmetic *a, cpu_key_range keys, bool is_first, bool is_last) {
    const cpu_attention_head *head = a->head;
    a->chunk.range = keys;
    a->is_first = is_first;
    a->is_only = is_first && is_last;
#if VEC_HAS_BF16
    if (a->method == CPU_ATTEND_BF16) {
        pack_bf16_chunk(head, keys, &a->rounded.words);
        return;
    }
#endif
    pack_chunk(head, &a->chunk);
    if (cpu_is_int16(a->method)) round_chunk(head, &a->chunk, &a->rounded);
    if (a->method != CPU_ATTEND_AS_BF16) return;
    round_rows(a->chunk.keys, CHUNK_STRIDE, head->keys.size, keys.end - keys.first);
    for (int64_t column = 0; column < head->values.size; column += PANEL_WIDTH)
        round_rows(a->chunk.values + column * ATTENTION_CHUNK_KEYS, 0, 1,
                   (keys.end - keys.first) * panel_width_at(column, head->values.size));
}

// ---- Queries ----

// Whether the band's queries can be read where they lie, as evenly spaced rows of whole vectors.
VEC_INLINE bool has_plain_queries(const cpu_attention_head *head) {
    return head->group == 1 && changes_nothing(&head->query_transform) && head->keys.size % VEC_LANES == 0;
}

static void load_queries(const band *b, float scale) {
    const cpu_attention_head *head = b->rows.head;
    const int64_t size = head->keys.size, padded = cpu_padded_size(size), count = b->rows.count;
    if (!has_plain_queries(head)) {
        for (int64_t row = 0; row < count; row++)
            transform_row(&head->query_transform, b->rows.at[row].query, query_of(&b->rows, row), size, scale,
                          b->queries + row * padded);
        return;
    }
    const float *first = query_of(&b->rows, 0);
    for (int64_t i = 0, stride = head->query_stride; i < size; i += VEC_LANES) {
        float *target = b->queries + i;
        for (int64_t row = 0, at = i; row < count; row++, at += stride, target += padded)
            vec_store(target, vec_load(first + at) * scale);
    }
}

// The band's queries without their scale, padded to whole vectors.
static const float *find_queries(const band *b, int64_t *stride) {
    const cpu_attention_head *head = b->rows.head;
    *stride = has_plain_queries(head) ? head->query_stride : cpu_padded_size(head->keys.size);
    if (has_plain_queries(head)) return query_of(&b->rows, 0);
    load_queries(b, 1);
    return b->queries;
}

// The band's queries in int16, or NULL if they or the chunk's keys do not suit it.
static const int16_queries *int16_queries_of(arithmetic *a, const band *b, int64_t index) {
    int16_queries *queries = &a->bands[index].queries;
    if (!a->rounded.has_keys) return NULL;
    if (queries->state == NOT_ROUNDED) {
        int64_t stride;
        const float *rows = find_queries(b, &stride);
        queries->words = place_queries(a->query_words, a->head->keys.size, a->is_only ? 0 : index);
        round_queries(b, rows, stride, a->method, queries);
    }
    return queries->state == ROUNDED && queries_suit(b, queries, &a->rounded) ? queries : NULL;
}

#if VEC_HAS_BF16
static const uint32_t *bf16_queries_of(const arithmetic *a, const band *b, float scale) {
    int64_t stride;
    const float *rows = find_queries(b, &stride);
    narrow_queries(b, rows, stride, scale, a->query_words);
    return a->query_words;
}
#endif

// ---- Bands ----

// Adds the band's keys with raised weights, if it can. Those need both products in int16, or neither.
static bool add_raised_keys(arithmetic *a, band *b, const int16_queries *queries) {
    bool succeeds;
    if (queries && a->rounded.has_values && may_raise_int16_band(b, queries, &a->rounded)) {
        succeeds = raise_int16_band(b, queries, &a->rounded, a->is_first);
    } else if (queries || a->rounded.has_values || a->method == CPU_ATTEND_AS_BF16) {
        return false;
#if VEC_HAS_BF16
    } else if (a->method == CPU_ATTEND_BF16) {
        succeeds =
            raise_bf16_band(b, bf16_queries_of(a, b, a->head->scale * CODE_OF_E), &a->rounded.words, a->is_first);
#endif
    } else {
        load_queries(b, a->head->scale * VEC_LOG2E);
        succeeds = raise_band(b);
        if (succeeds) sum_band(b, a->is_first);
    }
    a->may_raise &= succeeds;
    return succeeds;
}

static void find_scores(const arithmetic *a, const band *b, const int16_queries *queries) {
    const int64_t size = a->head->keys.size;
    if (queries) {
        score_int16_band(b, queries, &a->rounded);
#if VEC_HAS_BF16
    } else if (a->method == CPU_ATTEND_BF16) {
        score_bf16_band(b, bf16_queries_of(a, b, a->head->scale), &a->rounded.words);
#endif
    } else {
        load_queries(b, a->head->scale);
        if (a->method == CPU_ATTEND_AS_BF16) round_rows(b->queries, cpu_padded_size(size), b->rows.count, size);
        score_band(b);
    }
}

static void add_scores(const arithmetic *a, band *b) {
    if (a->rounded.has_values) {
        sum_int16_band(b, &a->rounded, a->is_first);
        return;
    }
    weigh_band(b);
#if VEC_HAS_BF16
    if (a->method == CPU_ATTEND_BF16) {
        sum_bf16_band(b, &a->rounded.words, a->is_first);
        return;
    }
#endif
    if (a->method == CPU_ATTEND_AS_BF16)
        round_rows(b->scores, CHUNK_STRIDE, b->rows.count, b->keys.end - b->keys.first);
    sum_band(b, a->is_first);
}

void add_keys(arithmetic *a, band *b, int64_t index, bool adjusts) {
    const int16_queries *queries = int16_queries_of(a, b, index);
    bool *is_raised = &a->bands[index].is_raised;
    if (!adjusts && (a->is_first ? a->may_raise : *is_raised) && add_raised_keys(a, b, queries)) {
        *is_raised = true;
        return;
    }
    if (*is_raised) lower_band(b);
    *is_raised = false;
    find_scores(a, b, queries);
    const score_block block = scores_of_band(b);
    if (adjusts) adjust_scores(&block);
    add_scores(a, b);
}

// Attention that alters its scores or weights in ways that a running softmax cannot: by rounding them to 8 bits, as
// static quantisation does, or by zeroing the weights of masked keys.
//
// A weight is known only once its row's total is. With one chunk of keys that is at once. With more, a first pass finds
// each row's greatest score and total, and a second scores the keys again.
#include "cpu/kernels/attention_panel.h"

typedef struct altered_task {
    const cpu_attention_task *task;
    chunk chunk;
    prefetch_list no_prefetch;
    float *sums;
    float greatest[CPU_MAX_PANEL_ROWS], totals[CPU_MAX_PANEL_ROWS];
} altered_task;

// Multiplies a row by `factor`, and rounds it unless the step is 0.
static void scale_and_round(float *x, int64_t count, float factor, fr_rounding rounding) {
    const vec low = vec_splat(rounding.low), high = vec_splat(rounding.high);
    for (int64_t i = 0; i < count; i += VEC_LANES) {
        vec y = vec_load(x + i) * factor;
        if (rounding.step != 0) y = vec_min(vec_max(vec_round(y / rounding.step), low), high) * rounding.step;
        vec_store(x + i, y);
    }
}

// Leaves the weights of the band that starts at `row` in its scores, and adds them to `totals`.
static void weigh(altered_task *r, int64_t row, float *totals, band *b) {
    const cpu_attention_task *task = r->task;
    const cpu_attention_head *head = task->head;
    list_rows(&(cpu_attention_task){head, task->first_row + row, fr_min(ATTENTION_BAND_ROWS, task->rows - row)},
              &b->rows);
    b->chunk = &r->chunk;
    b->prefetch = &r->no_prefetch;
    b->keys = r->chunk.range;
    b->scores = task->workspace;
    b->queries = workspace_queries(task->workspace);
    b->sums = r->sums + row * cpu_padded_size(head->values.size);
    b->greatest = r->greatest + row;
    b->totals = totals;
    const int64_t keys = b->keys.end - b->keys.first;
    for (int64_t i = 0; i < b->rows.count; i++)
        transform_row(&head->query_transform, b->rows.at[i].query, query_of(&b->rows, i), head->keys.size, 1,
                      b->queries + i * cpu_padded_size(head->keys.size));
    score_band(b);
    for (int64_t i = 0; i < b->rows.count; i++)
        scale_and_round(b->scores + i * CHUNK_STRIDE, keys, head->scale, head->score_rounding);
    adjust_scores(&(score_block){&b->rows, b->keys.first, keys, b->scores, CHUNK_STRIDE});
    weigh_band(b);
}

static void zero_ruled_out(band *b) {
    const cpu_attention_head *head = b->rows.head;
    cpu_attention_head zeroing = *head;
    zeroing.adjustment_count = 0;
    for (int i = 0; i < head->adjustment_count; i++) {
        if (head->adjustments[i].kind != FR_RULE_OUT) continue;
        zeroing.adjustments[zeroing.adjustment_count] = head->adjustments[i];
        zeroing.adjustments[zeroing.adjustment_count++].fills[FR_BY_FLAG] = (fr_attention_fill){0, true};
    }
    b->rows.head = &zeroing;
    adjust_scores(&(score_block){&b->rows, b->keys.first, b->keys.end - b->keys.first, b->scores, CHUNK_STRIDE});
    b->rows.head = head;
}

static void add_values(const altered_task *r, int64_t row, band *b) {
    const cpu_attention_head *head = r->task->head;
    const int64_t keys = b->keys.end - b->keys.first;
    for (int64_t i = 0; i < b->rows.count; i++) {
        float *weights = b->scores + i * CHUNK_STRIDE;
        const float total = r->totals[row + i];
        if (total > 0 || head->masked_rows == FR_MASKED_ROWS_PLAIN)
            scale_and_round(weights, keys, total > 0 ? 1 / total : NAN, head->weight_rounding);
        else
            memset(weights, 0, (size_t)keys * sizeof *weights);
        b->factors[i] = 1;
    }
    if (head->zeroes_ruled_out) zero_ruled_out(b);
    sum_band(b, b->keys.first == r->task->keys.first);
    for (int64_t i = 0; b->keys.end == r->task->keys.end && i < b->rows.count; i++)
        memcpy(result_of(head, b->rows.at[i].query, b->rows.at[i].member),
               b->sums + i * cpu_padded_size(head->values.size), (size_t)head->values.size * sizeof(float));
}

static void pass_over_keys(altered_task *r, bool finds_totals, bool adds_values) {
    const cpu_attention_task *task = r->task;
    for (int64_t first = task->keys.first; first < task->keys.end; first += ATTENTION_CHUNK_KEYS) {
        r->chunk.range = (cpu_key_range){first, fr_min(first + ATTENTION_CHUNK_KEYS, task->keys.end)};
        pack_chunk(task->head, &r->chunk);
        for (int64_t row = 0; row < task->rows; row += ATTENTION_BAND_ROWS) {
            band b;
            float unused[ATTENTION_BAND_ROWS] = {0};
            weigh(r, row, finds_totals ? r->totals + row : unused, &b);
            if (adds_values) add_values(r, row, &b);
        }
    }
}

void attend_altered(const cpu_attention_task *task) {
    altered_task r; // not zeroed, because it is large
    r.task = task;
    r.no_prefetch.count = r.no_prefetch.done = 0;
    r.sums = place_chunk(task, &r.chunk);
    for (int64_t row = 0; row < task->rows; row += VEC_LANES) {
        vec_store(r.greatest + row, vec_splat(-FLT_MAX));
        vec_store(r.totals + row, vec_zero());
    }
    const bool has_one_chunk = task->keys.end - task->keys.first <= ATTENTION_CHUNK_KEYS;
    if (!has_one_chunk) pass_over_keys(&r, true, false);
    pass_over_keys(&r, has_one_chunk, true);
}

// Leaving masked keys out of attention.
//
// A mask does not make a key harmless: a NaN in the key or an infinity in the value still reaches the result, and a row
// that is masked throughout averages all its values. So keys are left out only if they and their values are finite, and
// a bound on their scores proves in the end that all their weights are 0. Otherwise the rows are computed again in
// full.
#include "cpu/kernels/attention_panel.h"

// A key whose scores are all below this is probably masked, and is left out on trial.
#define MASKED_SCORE (-5000.0f)
// A score this far below the row's greatest has a weight of exactly 0.
#define VANISHING_GAP 110.0f
// It costs less to compute than to leave out fewer scores than this at the end of some rows, or a shorter hole.
#define MIN_TRIMMED_SCORES 128
#define MIN_HOLE_KEYS 32

// The greatest magnitude in each lane, as bits. They compare as magnitudes do, with NaN above infinity.
VEC_INLINE ivec greater_magnitudes(ivec greatest, vec x) {
    return vec_int_max(greatest, (ivec)vec_abs(x));
}

// The greatest magnitude, or NaN if an element is not finite.
static float magnitude_of(runs parts) {
    ivec greatest = {0};
    const int64_t even = parts.is_f16 ? 0 : parts.length / VEC_LANES * VEC_LANES;
    for (int64_t run = 0; run < parts.count; run++) {
        const char *data = parts.data + run * parts.step;
        int64_t i = 0;
        for (; i < even; i += VEC_LANES) greatest = greater_magnitudes(greatest, vec_load((const float *)data + i));
        for (; i < parts.length; i += VEC_LANES)
            greatest = greater_magnitudes(greatest, load_stored(data, i, parts.is_f16, parts.length - i));
    }
    return vec_any_nonzero((vec)greatest * 0) ? NAN : vec_reduce_max((vec)greatest);
}

static void survey_keys(const cpu_attention_head *head, int64_t first, int64_t end, cpu_key_survey *survey) {
    for (key_block block; (block = block_at(head, first, end)).count; first += block.count) {
        float bound = magnitude_of(runs_of(block.keys, block.count, head->keys.size)) +
                      0 * magnitude_of(runs_of(block.values, block.count, head->values.size));
        survey->bound = greater_or_nan(bound, survey->bound);
    }
}

// The greatest magnitude among the task's queries, once they are transformed and scaled.
static float query_magnitude(const cpu_attention_task *task) {
    const cpu_attention_head *head = task->head;
    const int64_t size = head->keys.size;
    if (head->group == 1 && changes_nothing(&head->query_transform)) {
        const float *first = head->queries + task->first_row * head->query_stride;
        return fabsf(head->scale) *
               magnitude_of((runs){(const char *)first, task->rows, size, head->query_stride * (int64_t)sizeof *first});
    }
    float *room = workspace_spare(head, task->workspace), greatest = 0;
    for (int64_t first = 0; first < task->rows; first += CPU_MAX_ATTENTION_ROWS) {
        row_list rows;
        list_rows(
            &(cpu_attention_task){head, task->first_row + first, fr_min(CPU_MAX_ATTENTION_ROWS, task->rows - first)},
            &rows);
        const int64_t padded = cpu_padded_size(size);
        for (int64_t row = 0; row < rows.count; row++)
            transform_row(&head->query_transform, rows.at[row].query, query_of(&rows, row), size, head->scale,
                          room + row * padded);
        greatest = greater_or_nan(
            greatest, magnitude_of((runs){(const char *)room, rows.count, size, padded * (int64_t)sizeof *room}));
    }
    return greatest;
}

// A bound on the magnitude of the scores of these keys before their adjustments, or NaN if there is none.
static float score_magnitude(skip_trial *trial, int64_t first, int64_t end) {
    const cpu_attention_head *head = trial->task->head;
    cpu_key_survey *survey = trial->task->survey;
    if (survey->range.first == survey->range.end) survey->range = (cpu_key_range){first, first};
    survey_keys(head, first, survey->range.first, survey);
    survey_keys(head, survey->range.end, end, survey);
    survey->range = (cpu_key_range){fr_min(first, survey->range.first), fr_max(end, survey->range.end)};
    if (trial->query_bound < 0) trial->query_bound = query_magnitude(trial->task) * (float)head->keys.size;
    float magnitude = trial->query_bound * survey->bound;
    return magnitude < FLT_MAX / 2 ? magnitude * 1.01f : NAN; // the margin covers the rounding of the sums
}

static bool leaves_out(skip_trial *trial, const row_list *rows, int64_t first, int64_t end) {
    float magnitude = score_magnitude(trial, first, end);
    float bound = isnan(magnitude) ? NAN : bound_scores(&(score_block){rows, first, end - first}, magnitude);
    if (!(bound < MASKED_SCORE)) return false;
    trial->left_out = fmaxf(trial->left_out, bound);
    return true;
}

// Puts what the adjustments make of scores of 0, for one row of the block, in `scores`. That is only a guess at which
// keys are masked. The result runs from the first that seems not to be to the last, counted within the block.
static cpu_key_range probe(const score_block *block, int64_t row, float scores[ATTENTION_CHUNK_KEYS]) {
    row_list one;
    one.head = block->rows->head;
    one.count = 1;
    one.at[0] = block->rows->at[row];
    for (int64_t k = 0; k < block->keys; k += VEC_LANES) vec_store(scores + k, vec_zero());
    adjust_scores(&(score_block){&one, block->first_key, block->keys, scores, ATTENTION_CHUNK_KEYS});
    int64_t first = 0, end = block->keys;
    while (end >= VEC_LANES && vec_reduce_max(vec_load(scores + end - VEC_LANES)) < MASKED_SCORE) end -= VEC_LANES;
    while (end && scores[end - 1] < MASKED_SCORE) end--;
    while (first < end && scores[first] < MASKED_SCORE) first++;
    return (cpu_key_range){end ? first : block->keys, end};
}

cpu_key_range first_needed_run(skip_trial *trial, const score_block *block) {
    const int64_t origin = block->first_key;
    const cpu_key_range all = {origin, origin + block->keys};
    if (adjusts_nothing(block)) return all;
    float scores[ATTENTION_CHUNK_KEYS];
    cpu_key_range run = probe(block, 0, scores);
    if (run.first && !leaves_out(trial, block->rows, origin, origin + run.first)) return all;
    if (!run.end) return (cpu_key_range){all.end, all.end};
    // A long hole covers one of these keys, so the others need not be looked at.
    for (int64_t key = run.first + MIN_HOLE_KEYS; key < run.end; key += MIN_HOLE_KEYS) {
        int64_t first = key, end = key;
        while (scores[end] < MASKED_SCORE) end++;
        while (first < end && scores[first - 1] < MASKED_SCORE) first--;
        if (end - first >= MIN_HOLE_KEYS) return (cpu_key_range){origin + run.first, origin + first};
    }
    const bool is_worth_it = (block->keys - run.end) * trial->task->rows >= MIN_TRIMMED_SCORES;
    return (cpu_key_range){origin + run.first, is_worth_it ? origin + run.end : all.end};
}

cpu_key_range trim_keys(skip_trial *trial, const score_block *block) {
    const int64_t origin = block->first_key;
    cpu_key_range keys = {origin, origin + block->keys};
    float scores[ATTENTION_CHUNK_KEYS];
    // Under a causal mask or a window, the last row sees the latest keys and the first row the earliest.
    cpu_key_range seen = probe(block, block->rows->count - 1, scores);
    if (seen.first) {
        const cpu_key_range early = probe(block, 0, scores);
        seen = (cpu_key_range){fr_min(seen.first, early.first), fr_max(seen.end, early.end)};
    }
    if ((block->keys - seen.end) * block->rows->count >= MIN_TRIMMED_SCORES &&
        leaves_out(trial, block->rows, origin + seen.end, keys.end))
        keys.end = origin + seen.end;
    if (seen.end && seen.first >= VEC_LANES && leaves_out(trial, block->rows, origin, origin + seen.first))
        keys.first = origin + seen.first;
    return keys;
}

bool trial_holds(const skip_trial *trial, const float *greatest, int64_t rows) {
    for (int64_t row = 0; trial->left_out != -INFINITY && row < rows; row++)
        if (!(trial->left_out < greatest[row] - VANISHING_GAP)) return false;
    return true;
}

// Leaving masked blocks of attention out.
//
// A mask does not make a key harmless: a NaN in the key or an infinity in the value still reaches the result, and a row
// that is masked throughout averages all its values. So a block is left out only if its keys and values are finite, and
// a bound on its scores proves in the end that all its weights are 0. Otherwise the panel is computed again in full.
#include "cpu/kernels/attention_parts.h"

// A block whose scores are all below this is probably masked, and is left out on trial.
#define MASKED_SCORE (-5000.0f)
// A score this far below the row's greatest has a weight of exactly 0.
#define VANISHING_GAP 110.0f
// The end of a block is tried for leaving out in steps of this many keys.
#define TRIM_KEYS 16

// The greatest magnitude, or NaN if an element is not finite.
static float magnitude_of(runs parts) {
    vec greatest = vec_zero(), zeros = vec_zero();
    for (int64_t run = 0; run < parts.count; run++) {
        vec own = vec_zero(), own_zeros = vec_zero();
        for (int64_t i = 0; i < parts.length; i += VEC_LANES) {
            vec x = load_stored(parts.data + run * parts.step, i, parts.is_f16, parts.length - i);
            own = vec_max(vec_abs(x), own);
            own_zeros = vec_fma(x, vec_zero(), own_zeros);
        }
        greatest = vec_max(own, greatest);
        zeros += own_zeros;
    }
    return vec_reduce_max(greatest) + vec_reduce_add(zeros);
}

static void survey_keys(const cpu_attention_head *head, int64_t first, int64_t end, cpu_key_survey *survey) {
    for (key_block block; (block = block_at(head, first, end)).count; first += block.count) {
        float bound = magnitude_of(runs_of(block.keys, block.count, head->keys.size)) +
                      0 * magnitude_of(runs_of(block.values, block.count, head->values.size));
        if (isnan(bound) || bound > survey->bound) survey->bound = bound;
    }
}

// A bound on the magnitude of the scores of these keys before their adjustments, or NaN if there is none.
static float score_magnitude(skip_trial *trial, int64_t first, int64_t end) {
    const cpu_attention_head *head = trial->rows->head;
    cpu_key_survey *survey = trial->survey;
    if (survey->range.first == survey->range.end) survey->range = (cpu_key_range){first, first};
    survey_keys(head, first, survey->range.first, survey);
    survey_keys(head, survey->range.end, end, survey);
    survey->range = (cpu_key_range){fr_min(first, survey->range.first), fr_max(end, survey->range.end)};
    if (trial->query_bound < 0) {
        runs queries = {(const char *)trial->queries, 1, trial->query_floats};
        trial->query_bound = magnitude_of(queries) * (float)head->keys.size;
    }
    float magnitude = trial->query_bound * survey->bound;
    return magnitude < FLT_MAX / 2 ? magnitude * 1.01f : NAN; // the margin covers the rounding of the sums
}

static bool leaves_out(skip_trial *trial, int64_t first, int64_t end) {
    const score_block block = {trial->rows, first, end - first};
    if (!(bound_scores(&block, 0, true) < MASKED_SCORE)) return false;
    float magnitude = score_magnitude(trial, first, end);
    float bound = isnan(magnitude) ? NAN : bound_scores(&block, magnitude, false);
    if (!(bound < MASKED_SCORE)) return false;
    trial->left_out = fmaxf(trial->left_out, bound);
    return true;
}

int64_t keys_to_compute(skip_trial *trial, const key_block *block) {
    int64_t count = block->count;
    if (leaves_out(trial, block->first, block->first + count)) return 0;
    for (int64_t kept; count > TRIM_KEYS; count = kept) {
        kept = (count - 1) / TRIM_KEYS * TRIM_KEYS;
        if (!leaves_out(trial, block->first + kept, block->first + count)) break;
    }
    return count;
}

bool trial_holds(const skip_trial *trial, const float *greatest) {
    for (int64_t row = 0; trial->left_out != -INFINITY && row < trial->rows->count; row++)
        if (!(trial->left_out < greatest[row] - VANISHING_GAP)) return false;
    return true;
}

// The arithmetic of attend_panel in int16: the two products and the softmax, for one band of rows and one chunk of
// keys.
#include "cpu/kernels/attention_int16.h"

// The vectors whose exponentials are interleaved.
#define BATCH (2 * ATTENTION_PANEL_VECTORS)
// Up to this magnitude, a score plus a value's power has a code.
#define MAX_RAISED_SCORE 60.0f

// ---- Scores ----

static void multiply_keys(const band *b, const int16_queries *queries, const int16_chunk *keys, const float *steps) {
    word_product product = key_product(b, queries->words, &keys->words);
    product.row_corrections = queries->corrections;
    product.column_corrections = keys->key_corrections + first_key_of(b);
    product.row_steps = steps;
    product.column_steps = keys->key_steps + first_key_of(b);
    multiply_words(&product);
}

VEC_INLINE void scale_steps(const band *b, const int16_queries *queries, float factor, float *steps) {
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES)
        vec_store(steps + row, vec_load(queries->steps + row) * (b->rows.head->scale * factor));
}

void score_int16_band(const band *b, const int16_queries *queries, const int16_chunk *keys) {
    float steps[ATTENTION_BAND_ROWS];
    scale_steps(b, queries, 1, steps);
    multiply_keys(b, queries, keys, steps);
}

// ---- Weights ----

// The state of one row while its scores become weights.
typedef struct row_weights {
    float *scores;
    const float *powers, *scales; // of the values
    vec given;                    // the greatest score; or for raised weights, what a score of 1 adds to a code
    vec totals[2], squares[2];
} row_weights;

// Takes `n` vectors of keys from `k` on. For raised weights, `is_key` says which lanes are keys, unless it is NULL.
VEC_INLINE void exponentiate_vectors(row_weights *w, int64_t k, int n, bool is_raised, const vec_mask *is_key) {
    const vec least = vec_splat(LEAST_CODE);
    vec x[BATCH];
    VEC_FOR (i, BATCH, n) {
        const vec score = vec_load(w->scores + k + i * VEC_LANES), power = vec_load(w->powers + k + i * VEC_LANES);
        x[i] = is_raised ? vec_fma(score, w->given, power)
                         : vec_max(least, vec_fma(score - w->given, vec_splat(CODE_OF_E), power));
        if (is_key) x[i] = vec_select(*is_key, x[i], least);
    }
    exp2_of_codes(x, n);
    VEC_FOR (i, BATCH, n) {
        vec_store(w->scores + k + i * VEC_LANES, x[i]);
        w->totals[i % 2] = vec_fma(x[i], vec_load(w->scales + k + i * VEC_LANES), w->totals[i % 2]);
        w->squares[i % 2] = vec_fma(x[i], x[i], w->squares[i % 2]);
    }
}

// For each row, the sum of its weights, and that of the squares of what exponentiate has stored.
typedef struct weight_sums {
    vec totals[ATTENTION_BAND_ROWS / VEC_LANES], squares[ATTENTION_BAND_ROWS / VEC_LANES];
} weight_sums;

// Replaces the scores by their weights, each times its value's norm. `given` has a number for each row.
VEC_INLINE void exponentiate(const band *b, const int16_chunk *values, const float *given, bool is_raised,
                             weight_sums *sums) {
    const int64_t rows = b->rows.count, count = b->keys.end - b->keys.first;
    // Unless the weights are raised, the scores after the last key are -infinity, and need no care.
    const int64_t whole = (is_raised ? count : count + VEC_LANES - 1) / VEC_LANES * VEC_LANES;
    const vec_mask is_key = vec_first_lanes(count - whole);
    row_weights w = {b->scores, values->value_powers + first_key_of(b), values->value_scales + first_key_of(b)};
    vec totals[ATTENTION_BAND_ROWS], squares[ATTENTION_BAND_ROWS];
    int64_t row = 0;
    for (; row < rows; row++, w.scores += CHUNK_STRIDE) {
        w.given = vec_splat(given[row]);
        w.totals[0] = w.totals[1] = vec_zero();
        w.squares[0] = w.squares[1] = vec_splat(FLT_MIN); // so that these are never 0 or subnormal
        int64_t k = 0;
        for (; k + BATCH * VEC_LANES <= whole; k += BATCH * VEC_LANES)
            exponentiate_vectors(&w, k, BATCH, is_raised, NULL);
        for (; k < whole; k += VEC_LANES) exponentiate_vectors(&w, k, 1, is_raised, NULL);
        if (is_raised && k < count) exponentiate_vectors(&w, k, 1, true, &is_key);
        totals[row] = w.totals[0] + w.totals[1];
        squares[row] = w.squares[0] + w.squares[1];
    }
    for (; row % VEC_LANES; row++) totals[row] = squares[row] = vec_splat(1);
    for (row = 0; row < rows; row += VEC_LANES) {
        sums->totals[row / VEC_LANES] = reduce_rows(totals + row, false);
        sums->squares[row / VEC_LANES] = reduce_rows(squares + row, false);
    }
}

// Rounding to nearest would lose all of a long tail of small weights, and move equal weights all the same way. So each
// key's weights first get an offset, which leaves them right on average. The offsets lie evenly between -1/2 and 1/2,
// in bit-reversed order, so a weight of 0 stays 0.
#define OFFSETS_2(at) (at), (at) + 0x1p-1f
#define OFFSETS_8(at) \
    OFFSETS_2(at), OFFSETS_2((at) + 0x1p-2f), OFFSETS_2((at) + 0x1p-3f), OFFSETS_2((at) + 0x1p-3f + 0x1p-2f)
#define OFFSETS_32(at) \
    OFFSETS_8(at), OFFSETS_8((at) + 0x1p-4f), OFFSETS_8((at) + 0x1p-5f), OFFSETS_8((at) + 0x1p-5f + 0x1p-4f)
#define OFFSETS_128(at) \
    OFFSETS_32(at), OFFSETS_32((at) + 0x1p-6f), OFFSETS_32((at) + 0x1p-7f), OFFSETS_32((at) + 0x1p-7f + 0x1p-6f)
static _Alignas(FR_ALIGNMENT) const
    float offsets[CPU_WORD_CHUNK_KEYS] = {OFFSETS_128(0x1p-9f - 0.5f), OFFSETS_128(0x3p-9f - 0.5f)};

// Each row's words replace the first half of its floats.
VEC_INLINE void round_weights(const band *b, const float *scales, uint16_t shift) {
    const int64_t count = b->keys.end - b->keys.first, rows = b->rows.count;
    const float *offset = offsets + first_key_of(b);
    for (int64_t k = 0; k < count; k += 2 * VEC_LANES) {
        const bool is_whole = k + VEC_LANES < count;
        const int64_t second = is_whole ? k + VEC_LANES : k; // what lies after the last key's vector is never read
        const vec first_offsets = vec_load(offset + k), second_offsets = vec_load(offset + second);
        float *weights = b->scores;
#pragma GCC unroll 4
        for (int64_t row = 0; row < rows; row++, weights += CHUNK_STRIDE) {
            const vec scale = vec_splat(scales[row]);
            const uvec words = round_to_words(vec_fma(vec_load(weights + k), scale, first_offsets),
                                              vec_fma(vec_load(weights + second), scale, second_offsets));
            uvec_store(weights + k / 2, (uvec)((u16_vec)words - shift));
        }
    }
}

// ---- Sums ----

// Rounds the weights, and adds their products with the values, times `unit`, to the band's sums.
static void add_values(const band *b, const int16_chunk *values, const weight_sums *sums, float unit, bool is_first) {
    float scales[ATTENTION_BAND_ROWS], steps[ATTENTION_BAND_ROWS];
    uint32_t corrections[ATTENTION_BAND_ROWS];
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES) {
        const vec norms = vec_sqrt(sums->squares[row / VEC_LANES]);
        vec_store(scales + row, SHORT_NORM / norms);
        vec_store(steps + row, norms * (unit / SHORT_NORM));
    }
    word_product product = value_product(b, &values->words, is_first);
    product.row_corrections = corrections;
    product.column_corrections = values->value_corrections;
    product.row_steps = steps;
    product.column_steps = values->column_steps;
    // The corrections of the columns hold only for the whole chunk.
    if (product.method == CPU_ATTEND_INT16_WINOGRAD && (first_key_of(b) || b->keys.end < b->chunk->range.end))
        product.method = CPU_ATTEND_INT16_VNNI;
    if (product.method == CPU_ATTEND_INT16_WINOGRAD) {
        round_weights(b, scales, WEIGHT_SHIFT);
        correct_rows(product.a, product.rows, product.depth, corrections);
    } else {
        round_weights(b, scales, 0);
    }
    multiply_words(&product);
}

void sum_int16_band(band *b, const int16_chunk *values, bool is_first) {
    const float unit = LARGEST_WEIGHT / (1 << WEIGHT_BITS);
    weight_sums sums;
    raise_greatest(b);
    exponentiate(b, values, b->greatest, false, &sums);
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES)
        vec_store(b->totals + row,
                  vec_fma(vec_load(b->totals + row), vec_load(b->factors + row), sums.totals[row / VEC_LANES] * unit));
    add_values(b, values, &sums, unit, is_first);
}

// ---- Raised weights ----

bool may_raise_int16_band(const band *b, const int16_queries *queries, const int16_chunk *keys) {
    const float scale = b->rows.head->scale, factor = keys->most_squares * scale * scale;
    ivec misfits = {0};
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES)
        misfits |= vec_load(queries->squares + row) * factor > MAX_RAISED_SCORE * MAX_RAISED_SCORE;
    return !vec_any(misfits);
}

bool raise_int16_band(band *b, const int16_queries *queries, const int16_chunk *rounded, bool is_first) {
    const float unit = (float)(1ULL << (VEC_RAISED_BITS - WEIGHT_BITS));
    float steps[ATTENTION_BAND_ROWS];
    weight_sums sums;
    scale_steps(b, queries, CODE_OF_E, steps);
    multiply_keys(b, queries, rounded, NULL);
    exponentiate(b, rounded, steps, true, &sums);
    for (int64_t i = 0; i * VEC_LANES < b->rows.count; i++) // squares that have overflowed make the total NaN
        sums.totals[i] = sums.totals[i] * unit + sums.squares[i] * 0;
    if (!keep_raised(b, sums.totals)) return false;
    add_values(b, rounded, &sums, unit, is_first);
    return true;
}

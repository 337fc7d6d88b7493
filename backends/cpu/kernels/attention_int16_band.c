// The arithmetic of attend_panel in int16: the two products and the softmax, for one band of rows and one chunk of
// keys.
#include "cpu/kernels/attention_int16.h"

#define ROW_GROUP CPU_INT16_ROW_GROUP
// Up to this magnitude, a score plus a value's power has a code.
#define MAX_RAISED_SCORE 60.0f

VEC_INLINE int64_t first_key_of(const band *b) {
    return b->keys.first - b->chunk->range.first;
}

// ---- Scores ----

static void multiply_keys(const band *b, const int16_queries *queries, const int16_chunk *keys, const float *steps) {
    const int64_t first = first_key_of(b);
    multiply_words(&(word_product){
        .a = queries->words,
        .b = keys->keys + first,
        .c = b->scores,
        .b_stride = INT16_KEY_STRIDE,
        .c_stride = CHUNK_STRIDE,
        .rows = b->rows.count,
        .columns = b->keys.end - b->keys.first,
        .depth = fr_ceil_div(b->rows.head->keys.size, 2),
        .prefetch = b->prefetch,
        .method = keys->method,
        .row_corrections = queries->corrections,
        .column_corrections = keys->key_corrections + first,
        .column_steps = keys->key_steps + first,
        .row_steps = steps,
    });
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

typedef struct row_group {
    float *scores[ROW_GROUP];
    vec given[ROW_GROUP]; // the greatest score; or for raised weights, the change in a code for a score of 1
    vec totals[ROW_GROUP], squares[ROW_GROUP];
} row_group;

// One vector of keys. For raised weights, `is_key` may be NULL if all its lanes are keys.
VEC_INLINE void exponentiate_vector(row_group *g, int64_t k, vec power, vec scale, bool is_raised,
                                    const vec_mask *is_key) {
    vec codes[ROW_GROUP];
    VEC_UNROLL
    for (int r = 0; r < ROW_GROUP; r++) {
        const vec x = vec_load(g->scores[r] + k), least = vec_splat(LEAST_CODE);
        codes[r] = is_raised ? vec_fma(x, g->given[r], power)
                             : vec_max(least, vec_fma(x - g->given[r], vec_splat(CODE_STEP * VEC_LOG2E), power));
        if (is_key) codes[r] = vec_select(*is_key, codes[r], least);
    }
    VEC_UNROLL
    for (int r = 0; r < ROW_GROUP; r++) {
        const vec weight = vec_exp2_coded(codes[r]);
        vec_store(g->scores[r] + k, weight);
        g->totals[r] = vec_fma(weight, scale, g->totals[r]);
        g->squares[r] = vec_fma(weight, weight, g->squares[r]);
    }
}

// For each row, the sum of its weights, and that of the squares of what exponentiate has stored.
typedef struct weight_sums {
    vec totals[ATTENTION_BAND_ROWS / VEC_LANES], squares[ATTENTION_BAND_ROWS / VEC_LANES];
} weight_sums;

// Replaces the scores by their weights, each times its value's norm. `given` has a number for each row; see row_group.
VEC_INLINE void exponentiate(const band *b, const int16_chunk *values, const float *given, bool is_raised,
                             weight_sums *sums) {
    const int64_t rows = b->rows.count, count = b->keys.end - b->keys.first;
    const float *powers = values->value_powers + first_key_of(b), *scales = values->value_scales + first_key_of(b);
    vec totals[ATTENTION_BAND_ROWS], squares[ATTENTION_BAND_ROWS];
    int64_t row = 0;
    for (; row < rows; row += ROW_GROUP) {
        row_group g;
        VEC_UNROLL
        for (int r = 0; r < ROW_GROUP; r++) {
            const int64_t own = fr_min(row + r, rows - 1); // the last row stands in for any after it
            g.scores[r] = b->scores + own * CHUNK_STRIDE;
            g.given[r] = vec_splat(given[own]);
            g.totals[r] = vec_zero();
            g.squares[r] = vec_splat(FLT_MIN); // so that the sum is never 0 or subnormal
        }
        int64_t k = 0;
        for (; k + (is_raised ? VEC_LANES - 1 : 0) < count; k += VEC_LANES)
            exponentiate_vector(&g, k, vec_load(powers + k), vec_load(scales + k), is_raised, NULL);
        if (is_raised && k < count) {
            const vec_mask is_key = vec_first_lanes(count - k);
            exponentiate_vector(&g, k, vec_load(powers + k), vec_load(scales + k), true, &is_key);
        }
        VEC_UNROLL
        for (int r = 0; r < ROW_GROUP; r++) {
            totals[row + r] = g.totals[r];
            squares[row + r] = g.squares[r];
        }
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
    float offsets[CPU_INT16_CHUNK_KEYS] = {OFFSETS_128(0x1p-9f - 0.5f), OFFSETS_128(0x3p-9f - 0.5f)};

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
    const int64_t size = b->rows.head->values.size, depth = fr_ceil_div(b->keys.end - b->keys.first, 2);
    float scales[ATTENTION_BAND_ROWS], steps[ATTENTION_BAND_ROWS];
    uint32_t corrections[ATTENTION_BAND_ROWS];
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES) {
        const vec norms = vec_sqrt(sums->squares[row / VEC_LANES]);
        vec_store(scales + row, SHORT_NORM / norms);
        vec_store(steps + row, norms * (unit / SHORT_NORM));
    }
    word_product product = {
        .a = (const uint32_t *)b->scores,
        .b_stride = INT16_PANEL_WIDTH,
        .c_stride = cpu_padded_size(size),
        .rows = b->rows.count,
        .depth = depth,
        .prefetch = b->prefetch,
        .method = values->method,
        .row_corrections = corrections,
        .row_steps = steps,
        .factors = is_first ? NULL : b->factors,
    };
    // The corrections of the columns hold only for the whole chunk.
    if (product.method == CPU_ATTEND_INT16_WINOGRAD && (first_key_of(b) || b->keys.end < b->chunk->range.end))
        product.method = CPU_ATTEND_INT16_VNNI;
    if (product.method == CPU_ATTEND_INT16_WINOGRAD) {
        round_weights(b, scales, WEIGHT_SHIFT);
        correct_rows(product.a, product.rows, depth, corrections);
    } else {
        round_weights(b, scales, 0);
    }
    for (int64_t column = 0; column < size; column += INT16_PANEL_WIDTH) {
        product.b = values->values + column * (CPU_INT16_CHUNK_KEYS / 2) + first_key_of(b) / 2 * INT16_PANEL_WIDTH;
        product.c = b->sums + column;
        product.columns = fr_min(INT16_PANEL_WIDTH, size - column);
        product.column_corrections = values->value_corrections + column;
        product.column_steps = values->column_steps + column;
        multiply_words(&product);
    }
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
    scale_steps(b, queries, CODE_STEP * VEC_LOG2E, steps);
    multiply_keys(b, queries, rounded, NULL);
    exponentiate(b, rounded, steps, true, &sums);
    for (int64_t i = 0; i * VEC_LANES < b->rows.count; i++) // squares that have overflowed make the total NaN
        sums.totals[i] = sums.totals[i] * unit + sums.squares[i] * 0;
    if (!keep_raised(b, sums.totals)) return false;
    add_values(b, rounded, &sums, unit, is_first);
    return true;
}

// Rounding attention's queries to int16, and deciding whether they suit a chunk of keys.
#include "cpu/kernels/attention_int16.h"

// Rounding q and k to float16 moves their score by about this times the root of the sum of (q[i] k[i])^2.
#define FLOAT16_ERROR 3e-4f
// An error of this size in a score is half of what rounding its weight to float16 would add.
#define HARMLESS_ERROR 1e-4f
// A larger error is never accepted. Scores that are so large may tie exactly in float16, and then lose nothing.
#define MAX_ERROR 4e-3f

// The last row stands in for any that a vector of rows lacks.
VEC_INLINE void measure_queries(const float *queries, int64_t stride, int64_t rows, int64_t size, vec *squares,
                                vec *greatest) {
    vec sums[VEC_LANES], most[VEC_LANES];
    VEC_UNROLL
    for (int r = 0; r < VEC_LANES; r++) {
        vec x = vec_load_once(queries);
        sums[r] = x * x;
        most[r] = vec_abs(x);
        for (int64_t i = VEC_LANES; i < size; i += VEC_LANES) {
            x = vec_load_once(queries + i);
            sums[r] = vec_fma(x, x, sums[r]);
            most[r] = vec_max(vec_abs(x), most[r]);
        }
        queries += r + 1 < rows ? stride : 0;
    }
    *squares = vec_sum_each(sums);
    *greatest = vec_reduce_each(most, true);
}

void round_queries(const band *b, const float *queries, int64_t stride, cpu_attention_method method,
                   int16_queries *into) {
    const int64_t size = b->rows.head->keys.size, rows = b->rows.count;
    float scales[ATTENTION_BAND_ROWS];
    into->state = UNSUITED;
    for (int64_t row = 0; row < rows; row += VEC_LANES) {
        vec squares, greatest;
        measure_queries(queries + row * stride, stride, rows - row, size, &squares, &greatest);
        if (vec_any(exceeds_range(squares))) return;
        const vec scale = scale_to(SHORT_NORM, squares, greatest);
        vec_store(scales + row, scale);
        vec_store(into->steps + row, 1 / scale);
        vec_store(into->squares + row, vec_max(vec_splat(1 / MAX_SQUARES), squares));
    }
    into->state = ROUNDED;
    for (int64_t i = 0; i < size; i += 2 * VEC_LANES) {
        const float *source = queries + i;
        uint32_t *target = into->words + i / 2;
        const bool is_whole = i + VEC_LANES < size;
        for (int64_t row = 0; row < rows; row++, source += stride, target += CHUNK_STRIDE) {
            const vec second = is_whole ? vec_load(source + VEC_LANES) : vec_zero();
            uvec_store(target, round_to_words(vec_load(source) * scales[row], second * scales[row]));
        }
    }
    if (method == CPU_ATTEND_INT16_WINOGRAD) correct_rows(into->words, rows, fr_ceil_div(size, 2), into->corrections);
}

// How much the scale and the adjustments magnify an error in a product of a query and a key.
static float magnification(const cpu_attention_head *head) {
    float factor = head->scale;
    for (int i = 0; i < head->adjustment_count; i++)
        if (head->adjustments[i].kind == FR_SCALE_SCORES) factor *= head->adjustments[i].value;
    return factor;
}

// For a vector of rows, the sum of words[i]^2 * weights[i].
static vec weighted_squares(const uint32_t *words, int64_t rows, int64_t size, const float *weights) {
    vec sums[VEC_LANES] = {0};
    for (int64_t i = 0; i < size; i += VEC_LANES) {
        const int16_t *row = (const int16_t *)words + i;
        const vec weight = vec_load(weights + i);
        VEC_UNROLL
        for (int r = 0; r < VEC_LANES; r++) {
            const vec x = vec_load_i16(row);
            sums[r] = vec_fma(x * x, weight, sums[r]);
            row += r + 1 < rows ? 2 * CHUNK_STRIDE : 0;
        }
    }
    return vec_sum_each(sums);
}

// It compares variances: that of the error with the worst of the keys, and float16's with an average one. With 64
// normal elements the first is a seventh of the second. It is the larger where a huge element meets a small one.
bool queries_suit(const band *b, const int16_queries *queries, const int16_chunk *keys) {
    const float harmless = HARMLESS_ERROR / magnification(b->rows.head), most = harmless * (MAX_ERROR / HARMLESS_ERROR);
    for (int64_t row = 0; row < b->rows.count; row += VEC_LANES) {
        const vec steps = vec_load(queries->steps + row), step_squares = steps * steps;
        const vec variance = (step_squares * keys->most_squares +
                              vec_load(queries->squares + row) * (keys->longest_step * keys->longest_step)) *
                             (1 / 12.0f);
        if (!vec_any(~(variance < harmless * harmless))) continue;
        if (vec_any(variance > most * most)) return false;
        const vec terms = step_squares * weighted_squares(queries->words + row * CHUNK_STRIDE, b->rows.count - row,
                                                          b->rows.head->keys.size, keys->element_squares);
        if (vec_any(~(variance < terms * (FLOAT16_ERROR * FLOAT16_ERROR) + harmless * harmless))) return false;
    }
    return true;
}

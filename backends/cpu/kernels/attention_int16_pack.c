// Rounding attention's keys, values and queries to int16, and deciding whether they suit it.
#include "cpu/kernels/attention_int16.h"

// The squares of a row's norm must be at most this. A row whose squares are under its reciprocal is scaled as if they
// were that. So scales, and their products with each other and with the weights, are all normal numbers.
#define MAX_SQUARES 0x1p60f

// Rounding q and k to int16 moves their score by about 1.1e-5 |q| |k|, and rounding them to float16 moves it by about
// 3e-4 sqrt(sum of (q[i] k[i])^2). The second is the larger while the ratio of those two measures is under this. With
// normal elements the ratio is the square root of their number. It is large if a huge element meets a small one.
#define MAX_NORM_RATIO 27.0f
// Where |q| |k| is under this, the score's error is in any case less than that of rounding its weight to float16.
#define HARMLESS_NORMS 8.0f

// A column's elements must be about this large on average, or a few have taken the digits of the rest. With normal
// elements the mean is over 3000.
#define MIN_MEAN_VALUE 2560.0f

// The word of the two numbers, each times its scale and rounded.
VEC_INLINE uvec round_to_word(vec first, vec first_scale, vec second, vec second_scale) {
    const vec rounder = vec_splat(0x1.8p23f); // adding it leaves the rounded number in the lowest bits
    return join_pairs((ivec)vec_fma(first, first_scale, rounder), (ivec)vec_fma(second, second_scale, rounder));
}

// The scale for the right operand of a product, given its sum of squares and its greatest magnitude.
VEC_INLINE vec long_scale(vec squares, vec greatest) {
    return LONG_NORM / vec_max(vec_sqrt(vec_max(vec_splat(1 / MAX_SQUARES), squares)), 2 * greatest);
}

// Has bits set where the sum is too large or NaN.
VEC_INLINE ivec exceeds_range(vec squares) {
    return (ivec)vec_abs(squares) > (ivec)vec_splat(MAX_SQUARES);
}

// ---- Keys ----

// Finds each key's sum of squares and greatest magnitude, and the sum of squares of each element over the keys.
static void measure_keys(const float *keys, int64_t count, int64_t size, vec *squares, vec *greatest,
                         float *element_squares) {
    for (int64_t first = 0; first < size; first += VEC_LANES) {
        vec sums[VEC_LANES] = {0};
        for (int64_t k = 0; k * VEC_LANES < count; k++) {
            vec own[2] = {first ? squares[k] : vec_zero()}, most[2] = {first ? greatest[k] : vec_zero()};
            VEC_UNROLL
            for (int i = 0; i < VEC_LANES; i++) {
                const vec x = vec_load_once(keys + (first + i) * CHUNK_STRIDE + k * VEC_LANES);
                sums[i] = vec_fma(x, x, sums[i]);
                own[i % 2] = vec_fma(x, x, own[i % 2]);
                most[i % 2] = vec_max(vec_abs(x), most[i % 2]);
            }
            squares[k] = own[0] + own[1];
            greatest[k] = vec_max(most[0], most[1]);
        }
        vec_store(element_squares + first, vec_sum_each(sums));
    }
}

// Makes the packed keys whole vectors in both directions, with zeros.
static void pad_keys(float *keys, int64_t count, int64_t size) {
    const int64_t whole = count / VEC_LANES * VEC_LANES;
    const vec_mask is_key = vec_first_lanes(count - whole);
    for (int64_t d = 0; whole < count && d < size; d++) {
        float *last = keys + d * CHUNK_STRIDE + whole;
        vec_store(last, vec_select(is_key, vec_load(last), vec_zero()));
    }
    for (int64_t d = size; d % VEC_LANES; d++)
        for (int64_t k = 0; k < count; k += VEC_LANES) vec_store(keys + d * CHUNK_STRIDE + k, vec_zero());
}

// How much the adjustments magnify an error in a score.
static float magnification(const cpu_attention_head *head) {
    float factor = 1;
    for (int i = 0; i < head->adjustment_count; i++)
        if (head->adjustments[i].kind == FR_SCALE_SCORES) factor *= fabsf(head->adjustments[i].value);
    return factor;
}

// A query suits the keys if its error with the longest of them is at most float16's with an average one, or harmless.
// That is so if `allowance` plus the sum of margins[i] * q[i]^2 is not negative.
bool round_keys(const cpu_attention_head *head, const chunk *from, int16_chunk *into) {
    const int64_t count = from->range.end - from->range.first, size = head->keys.size;
    vec squares[CPU_INT16_CHUNK_KEYS / VEC_LANES], greatest[CPU_INT16_CHUNK_KEYS / VEC_LANES];
    if (!count || !size) return false;
    pad_keys(from->keys, count, size);
    measure_keys(from->keys, count, size, squares, greatest, into->margins);
    vec longest = vec_splat(1 / MAX_SQUARES);
    for (int64_t k = 0; k < count; k += VEC_LANES) {
        if (vec_any(exceeds_range(squares[k / VEC_LANES]))) return false;
        longest = vec_max(squares[k / VEC_LANES], longest);
        const vec scale = long_scale(squares[k / VEC_LANES], greatest[k / VEC_LANES]);
        vec_store(into->key_steps + k, 1 / scale);
        const float *source = from->keys + k;
        uint32_t *target = into->keys + k;
        for (int64_t d = 0; d < size; d += 2, source += 2 * CHUNK_STRIDE, target += INT16_KEY_STRIDE)
            uvec_store(target, round_to_word(vec_load(source), scale, vec_load(source + CHUNK_STRIDE), scale));
    }
    const float worst = vec_reduce_max(longest), weight = MAX_NORM_RATIO * MAX_NORM_RATIO / ((float)count * worst);
    for (int64_t d = 0; d < size; d += VEC_LANES)
        vec_store(into->margins + d, vec_load(into->margins + d) * weight - 1);
    const float harmless = HARMLESS_NORMS / magnification(head);
    into->allowance = harmless * harmless / worst;
    return true;
}

// ---- Queries ----

bool round_queries(const int16_chunk *keys, const float *queries, int64_t stride, int64_t rows, int64_t size,
                   float scale, int16_queries *into) {
    const int64_t words = cpu_padded_size(size) / 2;
    for (int64_t first = 0; first < rows; first += VEC_LANES) {
        const int64_t count = fr_min(VEC_LANES, rows - first);
        vec lanes[VEC_LANES], tests[VEC_LANES];
        for (int64_t row = 0; row < VEC_LANES; row++) {
            vec sum = vec_zero(), test = vec_zero();
            for (int64_t i = 0; row < count && i < size; i += VEC_LANES) {
                const vec x = vec_load(queries + (first + row) * stride + i), square = x * x;
                sum += square;
                test = vec_fma(square, vec_load(keys->margins + i), test);
            }
            lanes[row] = sum;
            tests[row] = test;
        }
        const vec squares = vec_sum_each(lanes), kept = vec_max(vec_splat(1 / MAX_SQUARES), squares);
        const vec margin = (vec_sum_each(tests) - (kept - squares)) * (scale * scale) + keys->allowance;
        if (vec_any(exceeds_range(squares) | (ivec) ~(margin >= 0))) return false;
        const vec norms = vec_sqrt(kept);
        float scales[VEC_LANES];
        vec_store(scales, SHORT_NORM / norms);
        vec_store(into->steps + first, norms * (scale / SHORT_NORM));
        for (int64_t row = 0; row < count; row++) {
            const float *source = queries + (first + row) * stride;
            int16_t *target = (int16_t *)(into->words + (first + row) * words);
            for (int64_t i = 0; i < size; i += 2 * VEC_LANES) {
                const vec second = i + VEC_LANES < size ? vec_load(source + i + VEC_LANES) : vec_zero();
                store_int16(target + i, vec_load(source + i) * scales[row], second * scales[row]);
            }
        }
    }
    return true;
}

// ---- Values ----

// Scales each value to a norm near 1. The last one stands in for any that a vector lacks.
static bool scale_values(const float *values, int64_t count, int64_t size, int16_chunk *into) {
    for (int64_t first = 0; first < count; first += VEC_LANES) {
        vec sums[VEC_LANES] = {0};
        for (int64_t column = 0; column < size; column += VEC_LANES) {
            const int64_t panel = column / PANEL_WIDTH * PANEL_WIDTH, width = panel_width_at(panel, size);
            const float *source = values + panel * ATTENTION_CHUNK_KEYS + first * width + column - panel;
            VEC_UNROLL
            for (int i = 0; i < VEC_LANES; i++) {
                const vec x = vec_load_once(source);
                sums[i] = vec_fma(x, x, sums[i]);
                source += first + i + 1 < count ? width : 0;
            }
        }
        const vec squares = vec_max(vec_splat(1 / MAX_SQUARES), vec_sum_each(sums));
        if (vec_any(exceeds_range(squares))) return false;
        // A float's bits are nearly its logarithm, and any power near the norm will do if it is the one that is used.
        const vec power = vec_from_int(((ivec)squares - (ivec)vec_splat(1)) >> 16) * 0x1p-8f;
        vec_store(into->value_powers + first, (power + 24) * CODE_STEP + CODE_OF_0); // see LARGEST_WEIGHT
        vec_store(into->value_scales + first, vec_exp2(-power));
    }
    return true;
}

// One panel of `vectors` columns.
VEC_INLINE bool round_panel(const float *values, const float *scales, int64_t count, int vectors, uint32_t *words,
                            float *steps) {
    const int64_t width = vectors * VEC_LANES;
    vec squares[ATTENTION_PANEL_VECTORS] = {0}, sizes[ATTENTION_PANEL_VECTORS] = {0};
    vec greatest[ATTENTION_PANEL_VECTORS] = {0}, column_scales[ATTENTION_PANEL_VECTORS];
    for (int64_t k = 0; k < count; k++) {
        VEC_FOR (v, ATTENTION_PANEL_VECTORS, vectors) {
            const vec x = vec_abs(vec_load(values + k * width + v * VEC_LANES) * scales[k]);
            squares[v] = vec_fma(x, x, squares[v]);
            sizes[v] += x;
            greatest[v] = vec_max(x, greatest[v]);
        }
    }
    ivec misfits = {0};
    VEC_FOR (v, ATTENTION_PANEL_VECTORS, vectors) {
        column_scales[v] = long_scale(squares[v], greatest[v]);
        vec_store(steps + v * VEC_LANES, 1 / column_scales[v]);
        // With fewer keys, there are more digits to spare and the mean is less certain.
        const float least = MIN_MEAN_VALUE * (float)((count - 1) * fr_min(count, 64)) / 64;
        misfits |= ((sizes[v] - greatest[v]) * column_scales[v] < least) & (greatest[v] > 0);
    }
    if (vec_any(misfits)) return false;
    for (int64_t k = 0; k < count; k += 2, words += width) {
        const int64_t next = fr_min(k + 1, count - 1);
        const float second = k + 1 < count ? scales[next] : 0;
        VEC_FOR (v, ATTENTION_PANEL_VECTORS, vectors) {
            const vec a = vec_load(values + k * width + v * VEC_LANES) * scales[k];
            const vec b = vec_load(values + next * width + v * VEC_LANES) * second;
            uvec_store(words + v * VEC_LANES, round_to_word(a, column_scales[v], b, column_scales[v]));
        }
    }
    return true;
}

bool round_values(const cpu_attention_head *head, const chunk *from, int16_chunk *into) {
    const int64_t count = from->range.end - from->range.first, size = head->values.size;
    bool suits = count && scale_values(from->values, count, size, into);
    for (int64_t column = 0; suits && column < size; column += PANEL_WIDTH) {
        const float *values = from->values + column * ATTENTION_CHUNK_KEYS;
        uint32_t *words = into->values + column * (CPU_INT16_CHUNK_KEYS / 2);
        VEC_UNROLL
        for (int vectors = 1; vectors <= ATTENTION_PANEL_VECTORS; vectors++)
            if (panel_width_at(column, size) == vectors * VEC_LANES)
                suits = round_panel(values, into->value_scales, count, vectors, words, into->column_steps + column);
    }
    return suits;
}

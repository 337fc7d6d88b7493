// Rounding attention's keys and values to int16.
#include "cpu/kernels/attention_int16.h"

// In a column of values, a few elements must not take the digits of the rest. The error that rounding the weights adds
// follows the column's norm, so the mean magnitude must be at least the first of these when that norm is LONG_NORM. The
// error of the values themselves needs the second. With normal elements, both means are over 3000.
#define MIN_MEAN_AT_FULL_NORM 2560.0f
#define MIN_MEAN 1536.0f
// A value that is this many times longer than the others must have at least this mean in its own elements.
#define LONG_VALUE 2.5f
#define MIN_MEAN_IN_VALUE 640.0f

// The word of the two numbers, each times `scale` and rounded.
VEC_INLINE uvec round_to_pairs(vec first, vec second, vec scale) {
    const vec rounder = vec_splat(0x1.8p23f); // adding it leaves the rounded number in the lowest bits
    return join_pairs((ivec)vec_fma(first, scale, rounder), (ivec)vec_fma(second, scale, rounder));
}

// ---- Keys ----

// Finds each key's sum of squares and greatest magnitude, and the mean square of each element over the keys.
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
        vec_store(element_squares + first, vec_sum_each(sums) * (1 / (float)count));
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

// An element that is the same in every key would move all of a row's scores alike if it were rounded to float16, and
// the softmax would not notice. So it excuses no error. Three keys are enough to tell.
static void ignore_constant_elements(const float *keys, int64_t count, int64_t size, float *element_squares) {
    for (int64_t d = 0; d < size; d++, keys += CHUNK_STRIDE)
        if (fabsf(keys[count / 2] - keys[0]) + fabsf(keys[count - 1] - keys[0]) < fabsf(keys[0]) * 0x1p-10f)
            element_squares[d] = 0;
}

static bool round_keys(float *keys, int64_t count, int64_t size, int16_chunk *into) {
    vec squares[CPU_WORD_CHUNK_KEYS / VEC_LANES], greatest[CPU_WORD_CHUNK_KEYS / VEC_LANES];
    pad_keys(keys, count, size);
    measure_keys(keys, count, size, squares, greatest, into->element_squares);
    ignore_constant_elements(keys, count, size, into->element_squares);
    vec most_squares = vec_splat(1 / MAX_SQUARES), longest_step = vec_zero();
    for (int64_t k = 0; k < count; k += VEC_LANES) {
        if (vec_any(exceeds_range(squares[k / VEC_LANES]))) return false;
        const vec scale = scale_to(LONG_NORM, squares[k / VEC_LANES], greatest[k / VEC_LANES]), step = 1 / scale;
        most_squares = vec_max(squares[k / VEC_LANES], most_squares);
        longest_step = vec_max(step, longest_step);
        vec_store(into->key_steps + k, step);
        const float *source = keys + k;
        uint32_t *target = into->words.keys + k;
        for (int64_t d = 0; d < size; d += 2, source += 2 * CHUNK_STRIDE, target += WORD_KEY_STRIDE)
            uvec_store(target, round_to_pairs(vec_load(source), vec_load(source + CHUNK_STRIDE), scale));
    }
    into->most_squares = vec_reduce_max(most_squares);
    into->longest_step = vec_reduce_max(longest_step);
    if (into->words.method == CPU_ATTEND_INT16_WINOGRAD)
        correct_columns(into->words.keys, WORD_KEY_STRIDE, count, fr_ceil_div(size, 2), 0, into->key_corrections);
    return true;
}

// ---- Values ----

// The packed values from this column on, and the stride of their rows.
VEC_INLINE const float *values_at(const float *values, int64_t column, int64_t size, int64_t *stride) {
    const int64_t panel = column / PANEL_WIDTH * PANEL_WIDTH;
    *stride = panel_width_at(panel, size);
    return values + panel * ATTENTION_CHUNK_KEYS + column - panel;
}

// Scales each value to a norm near 1, or returns false if one is out of range. The last one stands in for any that a
// vector lacks.
static bool scale_values(const float *values, int64_t count, int64_t size, int16_chunk *into) {
    for (int64_t first = 0; first < count; first += VEC_LANES) {
        vec sums[VEC_LANES] = {0};
        for (int64_t column = 0, stride; column < size; column += VEC_LANES) {
            const float *source = values_at(values, column, size, &stride);
            source += first * stride;
            VEC_UNROLL
            for (int i = 0; i < VEC_LANES; i++) {
                const vec x = vec_load_once(source);
                sums[i] = vec_fma(x, x, sums[i]);
                source += first + i + 1 < count ? stride : 0;
            }
        }
        const vec squares = vec_sum_each(sums);
        if (vec_any(exceeds_range(squares) | (squares < 1 / MAX_SQUARES))) return false;
        // A float's bits are nearly its logarithm, and any power near the norm will do if it is the one that is used.
        const vec power = vec_from_int(((ivec)squares - (ivec)vec_splat(1)) >> 16) * 0x1p-8f;
        vec_store(into->value_powers + first, (power + WEIGHT_BITS) * CODE_STEP + CODE_OF_0);
        vec_store(into->value_scales + first, vec_exp2(-power));
    }
    return true;
}

typedef struct column_sizes {
    vec squares, total, greatest;
} column_sizes;

VEC_INLINE void add_to_sizes(column_sizes *sizes, vec x) {
    x = vec_abs(x);
    *sizes = (column_sizes){vec_fma(x, x, sizes->squares), sizes->total + x, vec_max(x, sizes->greatest)};
}

// Finds the scales of a vector of columns, and returns whether they suit.
VEC_INLINE bool scale_columns(const float *values, int64_t stride, const float *scales, int64_t count, vec *scale) {
    enum { WAYS = 4 }; // so that the sums do not wait for each other
    column_sizes ways[WAYS] = {0};
    int64_t k = 0;
    for (; k + WAYS <= count; k += WAYS) {
        VEC_UNROLL
        for (int i = 0; i < WAYS; i++) add_to_sizes(&ways[i], vec_load(values + (k + i) * stride) * scales[k + i]);
    }
    for (; k < count; k++) add_to_sizes(&ways[0], vec_load(values + k * stride) * scales[k]);
    column_sizes all = ways[0];
    VEC_UNROLL
    for (int i = 1; i < WAYS; i++)
        all = (column_sizes){all.squares + ways[i].squares, all.total + ways[i].total,
                             vec_max(all.greatest, ways[i].greatest)};
    *scale = scale_to(LONG_NORM, all.squares, all.greatest);
    // The mean leaves out the greatest element. With few keys it is uncertain, and there are digits to spare.
    const vec rest = all.total - all.greatest;
    const float others = (float)((count - 1) * fr_min(count, 64)) / 64;
    const ivec is_faint = (rest * *scale < MIN_MEAN * others) |
                          (rest * LONG_NORM < vec_sqrt(all.squares) * (MIN_MEAN_AT_FULL_NORM * others));
    return !vec_any(is_faint & (all.greatest > 0));
}

// A long value takes digits from the weights of the other keys. That is harmless if it makes every column of the result
// large, but not if its length comes from one element, such as a sentinel.
static bool has_spike(const float *values, int64_t count, int64_t size, const int16_chunk *rounded) {
    const float *scales = rounded->value_scales;
    vec sum = vec_zero();
    for (int64_t k = 0; k < count; k += VEC_LANES) sum += vec_load_upto(scales + k, count - k);
    const vec limit = vec_splat(vec_reduce_add(sum) / ((float)count * LONG_VALUE));
    for (int64_t first = 0; first < count; first += VEC_LANES) {
        const vec own = vec_load_upto(scales + first, count - first);
        for (unsigned bits = vec_nonzero_bits(vec_select(vec_less(own, limit), own, vec_zero())); bits;
             bits &= bits - 1) {
            const int64_t k = first + __builtin_ctz(bits);
            column_sizes sizes = {0};
            for (int64_t column = 0, stride; column < size; column += VEC_LANES) {
                const float *source = values_at(values, column, size, &stride);
                add_to_sizes(&sizes,
                             vec_load(source + k * stride) * scales[k] / vec_load(rounded->column_steps + column));
            }
            const float rest = vec_reduce_add(sizes.total) - vec_reduce_max(sizes.greatest);
            if (rest < MIN_MEAN_IN_VALUE * (float)(size - 1)) return true;
        }
    }
    return false;
}

static bool round_values(const float *values, int64_t count, int64_t size, int16_chunk *into) {
    if (!scale_values(values, count, size, into)) return false;
    const float *scales = into->value_scales;
    for (int64_t column = 0, stride; column < size; column += VEC_LANES) {
        const float *source = values_at(values, column, size, &stride);
        uint32_t *const words = into->words.values + value_words_at(column), *target = words;
        vec scale;
        if (!scale_columns(source, stride, scales, count, &scale)) return false;
        vec_store(into->column_steps + column, 1 / scale);
        int64_t k = 0;
        for (; k + 1 < count; k += 2, source += 2 * stride, target += WORD_PANEL_WIDTH)
            uvec_store(target,
                       round_to_pairs(vec_load(source) * scales[k], vec_load(source + stride) * scales[k + 1], scale));
        if (k < count) uvec_store(target, round_to_pairs(vec_load(source) * scales[k], vec_zero(), scale));
        if (into->words.method == CPU_ATTEND_INT16_WINOGRAD)
            correct_columns(words, WORD_PANEL_WIDTH, VEC_LANES, fr_ceil_div(count, 2), WEIGHT_SHIFT,
                            into->value_corrections + column);
    }
    return !has_spike(values, count, size, into);
}

void round_chunk(const cpu_attention_head *head, const chunk *from, int16_chunk *into) {
    const int64_t count = from->range.end - from->range.first, size = head->keys.size;
    into->has_keys = count && size && round_keys(from->keys, count, size, into);
    into->has_values = count && round_values(from->values, count, head->values.size, into);
}

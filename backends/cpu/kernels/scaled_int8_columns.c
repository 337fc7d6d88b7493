// Rotating B's columns and rounding them to int8, and the way back. Each lane of a vector is a column.
#include <math.h>

#include "cpu/kernels/scaled_blocks.h"
#include "cpu/kernels/scaled_int8.h"

// A larger weight could make a scaled sum overflow where the true one does not.
#define MAX_WEIGHT 1e25f
// The largest rotated weight counts as at least this, which keeps its scale a normal number.
#define MIN_LARGEST 1e-32f

// The three stages of a Walsh-Hadamard transform that combine vectors 1, 2 and 4 times `distance` apart.
VEC_INLINE void transform_eight(vec *x, int distance) {
    vec y[8];
    VEC_FOR (i, 8, 8) y[i] = x[i * distance];
    VEC_FOR (stage, 3, 3) {
        VEC_FOR (i, 8, 8) {
            if (i & 1 << stage) continue;
            const vec first = y[i], second = y[i | 1 << stage];
            y[i] = first + second;
            y[i | 1 << stage] = first - second;
        }
    }
    VEC_FOR (i, 8, 8) x[i * distance] = y[i];
}

static void transform(vec *x, int64_t length) {
    for (int64_t i = 0; i < length; i += 8) transform_eight(x + i, 1);
    for (int64_t half = 0; half < length; half += INT8_HALF)
        for (int i = 0; i < 8; i++) transform_eight(x + half + i, 8);
    for (int64_t i = INT8_HALF; i < length; i++) {
        const vec first = x[i - INT8_HALF], second = x[i];
        x[i - INT8_HALF] = first + second;
        x[i] = first - second;
    }
}

// The largest factor that keeps each column within the format's limits.
static vec find_multiplier(const vec *x, int64_t length) {
    vec largest = vec_splat(MIN_LARGEST), pairs = vec_zero(), sets = vec_zero();
    for (int64_t k = 0; k < length; k += 2) {
        largest = vec_max(largest, vec_max(vec_abs(x[k]), vec_abs(x[k + 1])));
        pairs = vec_max(pairs, vec_abs(x[k] + x[k + 1]));
    }
    const vec inverse = 1 / largest;
    for (int64_t word = 0; word < length / 4; word += SET_WORDS) {
        vec squares[2] = {0};
        VEC_FOR (i, 4 * SET_WORDS, 4 * SET_WORDS) {
            const vec share = x[4 * int8_word_source(word + i / 4) + i % 4] * inverse;
            squares[i % 4 / 2] += share * share;
        }
        sets = vec_max(sets, vec_max(squares[0], squares[1]));
    }
    const vec step = vec_max(pairs * inverse * (1 / MAX_PAIR_SUM), vec_sqrt(sets) * (1 / MAX_SET_OF_B));
    return inverse / shorten_scale(vec_max(step, vec_splat(1 / MAX_BYTE)));
}

// Outliers are rounded with the rest, since the rotation spreads them.
unsigned round_int8_columns(const cpu_column_block *block) {
    const int64_t length = int8_padded_length(block->length), width = block->width;
    vec x[INT8_BLOCK], total = vec_zero(), smallest = vec_splat(1);
    for (int64_t k = 0; k < block->length; k++) {
        x[k] = vec_load(block->values + k * VEC_LANES);
        total += vec_abs(x[k]);
        smallest = vec_min(smallest, vec_abs(x[k]));
    }
    if (vec_any_nonzero(vec_select(vec_less(total, vec_splat(MAX_WEIGHT)), vec_zero(), vec_splat(1))))
        return CPU_UNSUITED;
    for (int64_t k = block->length; k < length; k++) x[k] = vec_zero();
    transform(x, length);

    const vec multiplier = find_multiplier(x, length);
    ivec sums = {0};
    for (int64_t word = 0; word < length / 4; word++) {
        uvec bytes = {0};
        VEC_FOR (i, 4, 4) {
            const ivec rounded = vec_to_int(x[4 * int8_word_source(word) + i] * multiplier);
            sums += rounded;
            bytes |= ((uvec)rounded & 0xff) << 8 * i;
        }
        uvec_store(block->target + (CPU_PANEL_HEADERS + word) * width, bytes);
    }
    vec_store((float *)block->target,
              vec_select(vec_less(vec_zero(), total), 1 / (float)length / multiplier, vec_zero()));
    uvec_store(block->target + width, (uvec)(sums * -A_OFFSET));
    if (!vec_any_nonzero(vec_select(vec_less(vec_zero(), smallest), vec_zero(), total))) return 0;
    mark_zero_rows(block, total);
    return CPU_HAS_ZEROS;
}

// The weights are rotated back, and come out with noise. Where B has zeros, what is within ten standard deviations of
// that noise counts as 0. Elsewhere nothing does, so that an infinity does not become NaN.
void add_int8_remainder(cpu_block_header header, int64_t length, const uint32_t *b, int64_t width, float *sums) {
    const int64_t padded = int8_padded_length(length);
    const vec noise = vec_splat(header.correction ? 3 * (float)padded / sqrtf((float)length) : 0.5f);
    const vec faint = vec_splat(header.correction ? 0 : 0.25f);
    for (int64_t n = 0; n < width; n += VEC_LANES) {
        vec x[INT8_BLOCK], sum = vec_load(sums + n);
        for (int64_t word = 0; word < padded / 4; word++) {
            const uvec bytes = uvec_load(b + (CPU_PANEL_HEADERS + word) * width + n);
            VEC_FOR (i, 4, 4) x[4 * int8_word_source(word) + i] = vec_from_int((ivec)(bytes << (24 - 8 * i)) >> 24);
        }
        transform(x, padded);
        for (int64_t k = 0; k < length; k++) {
            if (header.remainder[k] == 0) continue;
            const vec weights = vec_select(vec_less(vec_abs(x[k]), noise), faint, x[k]);
            sum = vec_fma(weights * (vec)uvec_load(b + n), vec_splat(header.remainder[k]), sum);
        }
        vec_store(sums + n, sum);
    }
}

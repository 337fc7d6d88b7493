// Scaling rows of A to int16.
#include <math.h>

#include "cpu/kernels/scaled_blocks.h"
#include "cpu/kernels/scaled_int16.h"
#include "cpu/vector/across.h"

// An element drowns the rest if a quarter of those that are not 0 are under this share of it. For normally distributed
// ones, that is where their error passes float16's.
#define DROWNED_SHARE 0.012f

VEC_INLINE void measure(const row_block *b, int64_t length, vec *largest, vec *squares) {
    vec most[2] = {0}, sums[2] = {0};
#pragma GCC unroll 4
    for (int64_t i = 0; i < length; i += 2 * VEC_LANES) {
        VEC_UNROLL
        for (int half = 0; half < 2; half++) {
            vec x = load_balanced(b, i + half * VEC_LANES, length);
            most[half] = vec_max(most[half], vec_abs(x));
            sums[half] = vec_fma(x, x, sums[half]);
        }
    }
    *largest = vec_max(most[0], most[1]);
    *squares = sums[0] + sums[1];
}

// Stores the block's words. Returns lanes that add up to minus its correction.
VEC_INLINE uvec round_block(const row_block *b, int64_t length, float multiplier) {
    const int64_t words = (length + 1) / 2;
    uvec products = {0};
#pragma GCC unroll 4
    for (int64_t word = 0; word < words; word += VEC_LANES) {
        uvec q = narrow_to_i16(vec_to_int(load_balanced(b, 2 * word, length) * multiplier),
                               vec_to_int(load_balanced(b, 2 * word + VEC_LANES, length) * multiplier));
        vec_store_upto((float *)b->target + CPU_HEADER_WORDS + word, (vec)q, words - word);
#if defined(SCALED_WINOGRAD_TILE_ROWS)
        typedef uint64_t word_pairs __attribute__((vector_size(sizeof(uvec))));
        const ivec lanes = (ivec)uvec_load((const int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
        ivec is_first = ((lanes & 1) == 0) & ((lanes & (GROUP_WORDS - 1)) < PAIRED_WORDS) &
                        (lanes < (int32_t)(words / GROUP_WORDS * GROUP_WORDS - word));
        products += dot_i16_pairs((i16_vec)((ivec)q & is_first), (i16_vec)((word_pairs)q >> 32));
#endif
    }
    return products;
}

VEC_INLINE void store_header(const row_block *b, float scale, uvec products, const float *remainder) {
    const cpu_block_header header = {scale, (int32_t)-uvec_reduce_add(products), remainder};
    memcpy(b->target, &header, sizeof header);
}

// For a block that has extreme values, or drowned ones.
static void scale_unusual_block(row_block b, const float *ones) {
    float values[INT16_BLOCK];
    for (int64_t i = 0; i < b.length; i += VEC_LANES) vec_store(values + i, load_balanced(&b, i, b.length));
    b.source = values;
    b.factors = ones;
    const float largest = split_off_remainder(&b, values, DROWNED_SHARE, 0);
    vec squares = vec_zero();
    const float inverse = largest > 0 ? 1 / largest : 1;
    for (int64_t i = 0; i < b.length; i += VEC_LANES) {
        vec x = vec_load(values + i) * inverse;
        squares += x * x;
    }
    float multiplier = block_multiplier(vec_splat(1), vec_splat(vec_reduce_add(squares)), MAX_A)[0] * inverse;
    store_header(&b, 1 / multiplier, round_block(&b, b.length, multiplier), has_remainder(&b) ? b.remainder : NULL);
}

static void scale_blocks(const row_block *blocks, int count, const float *ones) {
    vec most[VEC_LANES], sums[VEC_LANES];
    for (int i = 0; i < VEC_LANES; i++) {
        if (i >= count)
            most[i] = sums[i] = vec_zero();
        else if (blocks[i].length == INT16_BLOCK)
            measure(&blocks[i], INT16_BLOCK, &most[i], &sums[i]);
        else
            measure(&blocks[i], blocks[i].length, &most[i], &sums[i]);
    }
    const vec largest = vec_reduce_each(most, true), squares = vec_sum_each(sums);
    const vec multipliers = block_multiplier(vec_max(largest, vec_splat(MIN_ORDINARY)), squares, MAX_A);
    const vec scales = 1 / multipliers;
    for (int i = 0; i < count; i++) {
        const row_block b = blocks[i];
        bool is_ordinary =
            squares[i] <= MAX_ORDINARY * MAX_ORDINARY && // which a NaN is not
            (largest[i] >= MIN_ORDINARY ? !b.meets_zeros || drowning_size(&b, DROWNED_SHARE, 0) == 0 : largest[i] == 0);
        if (!is_ordinary)
            scale_unusual_block(b, ones);
        else if (b.length == INT16_BLOCK)
            store_header(&b, scales[i], round_block(&b, INT16_BLOCK, multipliers[i]), NULL);
        else
            store_header(&b, scales[i], round_block(&b, b.length, multipliers[i]), NULL);
    }
}

void scale_int16_rows(const cpu_scaling *scaling) {
    scale_in_batches(scaling, INT16_BLOCK, 2, scale_blocks);
}

// Scaling rows of A to int16.
#include <stddef.h>

#include "cpu/kernels/scaled_blocks.h"
#include "cpu/kernels/scaled_int16.h"
#include "cpu/vector/across.h"

// An element drowns the rest if a quarter of those that are not 0 are under this share of it. For normally distributed
// ones, that is where their error passes float16's.
#define DROWNED_SHARE 0.012f
// An element dominates its run if the magnitudes of the run, each limited to DOMINATED_SHARE of it, add up to less than
// DOMINANT_COUNT such limits. That allows for a few more like it. Some that are not 0 must lie under the limit, since a
// sparse row has nothing to drown.
#define DOMINATED_SHARE (1 / 64.0f)
#define DOMINANT_COUNT 6
#define MIN_DOMINATED 3

// A block is taken in steps of two vectors of floats, which make one of words.
enum { STEP = 2 * VEC_LANES };

VEC_INLINE void measure_step(const row_block *b, int64_t i, int64_t length, vec most[2], vec sums[2]) {
    VEC_UNROLL
    for (int half = 0; half < 2; half++) {
        const vec x = load_balanced(b, i + half * VEC_LANES, length);
        most[half] = vec_max(most[half], vec_abs(x));
        sums[half] = vec_fma(x, x, sums[half]);
    }
}

VEC_INLINE void measure(const row_block *b, int64_t length, vec *largest, vec *squares) {
    vec most[2] = {0}, sums[2] = {0};
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i + STEP <= length; i += STEP) measure_step(b, i, i + STEP, most, sums);
    if (i < length) measure_step(b, i, length, most, sums);
    *largest = vec_max(most[0], most[1]);
    *squares = sums[0] + sums[1];
}

// Stores the words of `count` elements from i on. Returns lanes that add up to minus their part of the correction.
VEC_INLINE uvec round_step(const row_block *b, int64_t i, int64_t count, float multiplier) {
    VEC_UNROLL
    for (int n = 0; n < STEP; n += LINE_FLOATS) vec_prefetch_l1(b->ahead + (uintptr_t)(i + n) * sizeof(float));
    const int64_t words = (count + 1) / 2;
    const uvec q = narrow_to_i16(vec_to_int(load_balanced(b, i, i + count) * multiplier),
                                 vec_to_int(load_balanced(b, i + VEC_LANES, i + count) * multiplier));
    vec_store_upto((float *)b->target + CPU_HEADER_WORDS + (uint64_t)i / 2, (vec)q, words);
#if defined(SCALED_WINOGRAD_TILE_ROWS)
    typedef uint64_t word_pairs __attribute__((vector_size(sizeof(uvec))));
    const ivec lanes = (ivec)uvec_load((const int32_t[]){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
    const ivec is_first =
        ((lanes & 1) == 0) & ((lanes & (GROUP_WORDS - 1)) < PAIRED_WORDS) & (lanes < (int32_t)(words & -GROUP_WORDS));
    return dot_i16_pairs((i16_vec)((ivec)q & is_first), (i16_vec)((word_pairs)q >> 32));
#else
    return (uvec){0};
#endif
}

VEC_INLINE uvec round_block(const row_block *block, int64_t length, float multiplier) {
    const row_block b = {block->source, block->factors, block->target, .ahead = block->ahead}; // no store aliases it
    uvec products = {0};
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i + STEP <= length; i += STEP) products += round_step(&b, i, STEP, multiplier);
    return i < length ? products + round_step(&b, i, length - i, multiplier) : products;
}

// Whether an element of this size dominates the run that the block is in. `ones` covers only one block.
static bool dominates_run(const row_block *b, float size, const float *ones) {
    const float limit = size * DOMINATED_SHARE;
    vec total = vec_zero(), dominated = vec_zero();
    for (int64_t k = -b->first, end = b->run_length - b->first; k < end; k += INT16_BLOCK) {
        const row_block part = {b->source + k, b->factors == ones ? ones : b->factors + k};
        const int64_t length = fr_min(INT16_BLOCK, end - k);
        for (int64_t i = 0; i < length; i += VEC_LANES) {
            const vec x = vec_abs(load_balanced(&part, i, length));
            const vec is_nonzero = vec_select(vec_less(vec_zero(), x), vec_splat(1), vec_zero());
            total += vec_min(x, vec_splat(limit));
            dominated += vec_select(vec_less(x, vec_splat(limit)), is_nonzero, vec_zero());
        }
        if (!(vec_reduce_add(total) < DOMINANT_COUNT * limit)) return false;
    }
    return vec_reduce_add(dominated) >= MIN_DOMINATED;
}

// `most` has the largest magnitude in each lane of the block, which nearly always settles it.
VEC_INLINE bool has_dominant(const row_block *b, vec most, float largest, const float *ones) {
    const vec large = vec_select(vec_less(most, vec_splat(largest * DOMINATED_SHARE)), vec_zero(), vec_splat(1));
    return __builtin_popcount(vec_nonzero_bits(large)) < DOMINANT_COUNT && dominates_run(b, largest, ones);
}

// For a block that has extreme values, or drowned ones. It fills in `header`, apart from the correction.
static uvec scale_unusual_block(const row_block *block, const float *ones, cpu_block_header *header) {
    row_block b = *block;
    float values[INT16_BLOCK];
    for (int64_t i = 0; i < b.length; i += VEC_LANES) vec_store(values + i, load_balanced(&b, i, b.length));
    b.source = values;
    b.factors = ones;
    float largest = split_off_remainder(&b, values, DROWNED_SHARE, 0);
    while (largest > 0 && dominates_run(block, largest, ones)) {
        largest = move_to_remainder(&b, values, largest * DOMINATED_SHARE, false);
        if (largest < MIN_SCALED) largest = move_to_remainder(&b, values, FLT_TRUE_MIN, false);
    }
    vec squares = vec_zero();
    const float inverse = largest > 0 ? 1 / largest : 1;
    for (int64_t i = 0; i < b.length; i += VEC_LANES) {
        vec x = vec_load(values + i) * inverse;
        squares += x * x;
    }
    float multiplier = block_multiplier(vec_splat(1), vec_splat(vec_reduce_add(squares)), MAX_A)[0] * inverse;
    *header = (cpu_block_header){1 / multiplier, 0, has_remainder(&b) ? b.remainder : NULL};
    return round_block(&b, b.length, multiplier);
}

// Sums across lanes are made for all the blocks at once, since each alone is a long chain of dependent instructions.
static void scale_blocks(const row_block *blocks, int count, const float *ones) {
    vec most[VEC_LANES], sums[VEC_LANES], lanes[VEC_LANES];
    for (int i = 0; i < count; i++) {
        if (blocks[i].length == INT16_BLOCK)
            measure(&blocks[i], INT16_BLOCK, &most[i], &sums[i]);
        else
            measure(&blocks[i], blocks[i].length, &most[i], &sums[i]);
        lanes[i] = most[i];
    }
    for (int i = count; i < VEC_LANES; i++) most[i] = sums[i] = vec_zero();
    const vec largest = vec_reduce_each(most, true), squares = vec_sum_each(sums);
    const vec multipliers = block_multiplier(vec_max(largest, vec_splat(MIN_ORDINARY)), squares, MAX_A);
    const vec scales = 1 / multipliers;
    const unsigned extreme = vec_nonzero_bits( // a NaN is not less than anything
        vec_select(vec_less(squares, vec_splat(MAX_ORDINARY * MAX_ORDINARY)),
                   vec_select(vec_less(largest, vec_splat(MIN_ORDINARY)), largest, vec_zero()), vec_splat(1)));
    const unsigned peaked = // only these can have a dominant element
        vec_nonzero_bits(vec_select(vec_less(squares, largest * largest * DOMINANT_COUNT), largest, vec_zero()));
    vec products[VEC_LANES];
    for (int i = 0; i < count; i++) {
        const row_block *b = &blocks[i];
        cpu_block_header *header = &(cpu_block_header){scales[i]};
        if (extreme >> i & 1 || (peaked >> i & 1 && has_dominant(b, lanes[i], largest[i], ones)) ||
            (b->meets_zeros && drowning_size(b, DROWNED_SHARE, 0) > 0))
            products[i] = (vec)scale_unusual_block(b, ones, header);
        else if (b->length == INT16_BLOCK)
            products[i] = (vec)round_block(b, INT16_BLOCK, multipliers[i]);
        else
            products[i] = (vec)round_block(b, b->length, multipliers[i]);
        memcpy(b->target, &header->scale, sizeof header->scale);
        memcpy((char *)b->target + offsetof(cpu_block_header, remainder), (const void *)&header->remainder,
               sizeof header->remainder);
    }
    for (int i = count; i < VEC_LANES; i++) products[i] = vec_zero();
    const uvec corrections = -(uvec)vec_fold_each(products, VEC_ADD_INTEGERS);
    for (int i = 0; i < count; i++)
        blocks[i].target[offsetof(cpu_block_header, correction) / sizeof(uint32_t)] = corrections[i];
}

void scale_int16_rows(const cpu_scaling *scaling) {
    float ones[INT16_BLOCK];
    for (block_cursor cursor = first_block(scaling, INT16_BLOCK, 2, ones); cursor.left;) {
        row_block blocks[VEC_LANES]; // so many, that their scales can be worked out in one vector
        const int count = (int)fr_min(cursor.left, VEC_LANES);
        for (int i = 0; i < count; i++) blocks[i] = next_block(&cursor);
        scale_blocks(blocks, count, ones);
    }
}

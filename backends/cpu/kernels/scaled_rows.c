// Scaling rows of A to int16. Blocks are taken VEC_LANES at a time, so that their scales are worked out in one vector.
#include <float.h>
#include <math.h>

#include "cpu/kernels/scaled_int16.h"
#include "cpu/vector/across.h"

// Between these, a block's squares neither overflow nor vanish.
#define MIN_ORDINARY 1e-15f
#define MAX_ORDINARY 1e15f
// Outside these, its scale could make a sum do so.
#define MIN_SCALED 1e-30f
#define MAX_SCALED 1e30f
// An element drowns the rest if a quarter of those that are not 0 are under this share of it. For normally distributed
// ones, that is where their error passes float16's.
#define DROWNED_SHARE 0.012f
// With it, all that are over this share of it go to the remainder, if they too meet zeros.
#define MOVED_SHARE 0.25f

typedef struct block {
    const float *source, *factors;
    uint32_t *target;
    float *remainder;
    int64_t length;
    bool meets_zeros;
    const uint8_t *element_meets_zeros; // NULL for all
} block;

VEC_INLINE vec load_balanced(const block *b, int64_t i, int64_t length) {
    if (i >= length) return vec_zero();
    return vec_load_upto(b->source + i, length - i) * vec_load_upto(b->factors + i, length - i);
}

VEC_INLINE void measure(const block *b, int64_t length, vec *largest, vec *squares) {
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
VEC_INLINE uvec round_block(const block *b, int64_t length, float multiplier) {
    const int64_t words = (length + 1) / 2;
    uvec products = {0};
#pragma GCC unroll 4
    for (int64_t word = 0; word < words; word += VEC_LANES) {
        uvec q = narrow_to_i16(vec_to_int(load_balanced(b, 2 * word, length) * multiplier),
                               vec_to_int(load_balanced(b, 2 * word + VEC_LANES, length) * multiplier));
        vec_store_upto((float *)b->target + CPU_HEADER_WORDS + word, (vec)q, words - word);
#if defined(SCALED_WINOGRAD_TILE_ROWS)
        const ivec lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        ivec is_first = ((lanes & 1) == 0) & ((lanes & (GROUP_WORDS - 1)) < PAIRED_WORDS) &
                        (lanes < (int32_t)(words / GROUP_WORDS * GROUP_WORDS - word));
        products += dot_i16_pairs((i16_vec)((ivec)q & is_first), (i16_vec)_mm512_srli_epi64((__m512i)q, 32));
#endif
    }
    return products;
}

VEC_INLINE void store_header(const block *b, float scale, uvec products, const float *remainder) {
    cpu_block_header header = {scale, 0, remainder};
#if defined(SCALED_WINOGRAD_TILE_ROWS)
    header.correction = -_mm512_reduce_add_epi32((__m512i)products);
#else
    (void)products;
#endif
    memcpy(b->target, &header, sizeof header);
}

// The magnitudes of the elements that meet zeros, and 0 for the others. Only those can drown a result that does not
// depend on them.
VEC_INLINE vec exposed_sizes(const block *b, int64_t i, vec x) {
    if (!b->element_meets_zeros) return vec_abs(x);
    vec is_exposed = vec_load_bytes_upto(b->element_meets_zeros + i, false, b->length - i);
    return vec_select(vec_less(vec_zero(), is_exposed), vec_abs(x), vec_zero());
}

// The magnitude of the element that drowns the rest, or 0 if none does.
static float drowning_size(const block *b) {
    const vec one = vec_splat(1), zero = vec_zero();
    vec sizes[INT16_BLOCK / VEC_LANES], most = zero, balance = zero;
    for (int64_t i = 0; i < b->length; i += VEC_LANES) {
        sizes[i / VEC_LANES] = vec_abs(load_balanced(b, i, b->length));
        most = vec_max(most, exposed_sizes(b, i, sizes[i / VEC_LANES]));
    }
    const float largest = vec_reduce_max(most);
    const vec limit = vec_splat(largest * DROWNED_SHARE);
    for (int64_t i = 0; i * VEC_LANES < b->length; i++)
        balance += vec_select(vec_less(zero, sizes[i]), vec_select(vec_less(sizes[i], limit), 3 * one, -one), zero);
    return vec_reduce_add(balance) >= 0 ? largest : 0;
}

// Moves to the remainder each value whose magnitude is not under `limit`. Returns the largest magnitude that is left.
static float move_to_remainder(const block *b, float *values, float limit, bool only_exposed) {
    vec largest = vec_zero();
    for (int64_t i = 0; i < b->length; i += VEC_LANES) {
        vec x = vec_load(values + i), moved = vec_load_upto(b->remainder + i, b->length - i);
        vec_mask stays = vec_less(only_exposed ? exposed_sizes(b, i, x) : vec_abs(x), vec_splat(limit));
        vec_store_upto(b->remainder + i, vec_select(stays, moved, x), b->length - i);
        x = vec_select(stays, x, vec_zero());
        vec_store(values + i, x);
        largest = vec_max(largest, vec_abs(x));
    }
    return vec_reduce_max(largest);
}

// For a block that has extreme values, or drowned ones.
static void scale_unusual_block(block b, const float *ones) {
    float values[INT16_BLOCK];
    for (int64_t i = 0; i < b.length; i += VEC_LANES) vec_store(values + i, load_balanced(&b, i, b.length));
    b.source = values;
    b.factors = ones;
    memset(b.remainder, 0, (size_t)b.length * sizeof(float));
    float largest = move_to_remainder(&b, values, MAX_SCALED, false);
    for (float size; b.meets_zeros && (size = drowning_size(&b)) >= MIN_SCALED;)
        largest = move_to_remainder(&b, values, size * MOVED_SHARE, true);
    if (largest < MIN_SCALED) largest = move_to_remainder(&b, values, FLT_TRUE_MIN, false);
    vec squares = vec_zero();
    bool has_remainder = false;
    const float inverse = largest > 0 ? 1 / largest : 1;
    for (int64_t i = 0; i < b.length; i += VEC_LANES) {
        vec x = vec_load(values + i) * inverse;
        squares += x * x;
        has_remainder |= vec_any_nonzero(vec_load_upto(b.remainder + i, b.length - i));
    }
    float multiplier = block_multiplier(vec_splat(1), vec_splat(vec_reduce_add(squares)), MAX_A)[0] * inverse;
    store_header(&b, 1 / multiplier, round_block(&b, b.length, multiplier), has_remainder ? b.remainder : NULL);
}

static void scale_blocks(const block *blocks, int count, const float *ones) {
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
        const block b = blocks[i];
        bool is_ordinary = squares[i] <= MAX_ORDINARY * MAX_ORDINARY && // which a NaN is not
                           (largest[i] >= MIN_ORDINARY ? !b.meets_zeros || drowning_size(&b) == 0 : largest[i] == 0);
        if (!is_ordinary)
            scale_unusual_block(b, ones);
        else if (b.length == INT16_BLOCK)
            store_header(&b, scales[i], round_block(&b, INT16_BLOCK, multipliers[i]), NULL);
        else
            store_header(&b, scales[i], round_block(&b, b.length, multipliers[i]), NULL);
    }
}

void scale_int16_rows(const cpu_scaling *scaling) {
    const cpu_scaling p = *scaling;
    float ones[INT16_BLOCK];
    for (int i = 0; i < INT16_BLOCK; i += VEC_LANES) vec_store(ones + i, vec_splat(1));
    block blocks[VEC_LANES];
    int count = 0;
    for (int64_t run = 0; run < p.count; run++) {
        const float *source = p.source + (p.source_offsets ? p.source_offsets[run] : run * p.source_stride);
        uint32_t *target = p.target + run * p.target_stride;
        for (int64_t k = 0; k < p.length; k += INT16_BLOCK, target += CPU_HEADER_WORDS + INT16_BLOCK / 2) {
            blocks[count++] = (block){
                .source = source + k,
                .factors = p.factors ? p.factors + k : ones,
                .target = target,
                .remainder = p.remainders + run * p.remainder_stride + k,
                .length = fr_min(INT16_BLOCK, p.length - k),
                .meets_zeros = !p.meets_zeros || p.meets_zeros[k / INT16_BLOCK],
                .element_meets_zeros = p.element_meets_zeros ? p.element_meets_zeros + k : NULL,
            };
            if (count < VEC_LANES) continue;
            scale_blocks(blocks, count, ones);
            count = 0;
        }
    }
    if (count) scale_blocks(blocks, count, ones);
}

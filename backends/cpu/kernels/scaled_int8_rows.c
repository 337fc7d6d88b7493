// Rotating rows of A and rounding them to int8.
#include <math.h>

#include "cpu/kernels/scaled_blocks.h"
#include "cpu/kernels/scaled_int8.h"
#include "cpu/vector/across.h"

// See drowning_size. The rotation also spreads noise to the elements that are 0, which matters if nearly all are.
#define DROWNED_SHARE (1.0f / 1024)
#define LONE_ELEMENTS 2

enum {
    HALF_VECTORS = INT8_HALF / VEC_LANES,
    BLOCK_VECTORS = INT8_BLOCK / VEC_LANES,
    LINE_VECTORS = 16 / VEC_LANES, // the elements of a set are 16 apart
    // The transform is a long chain of dependent instructions, so it takes as many elements at once as the registers
    // hold.
    BLOCKS_AT_ONCE = VEC_LANES == 16 ? 2 : 1,
    HALVES_AT_ONCE = VEC_LANES == 16 ? 4 : 1,
    MAX_VECTORS = BLOCKS_AT_ONCE * BLOCK_VECTORS,
};

// Lane i of the result is lane i ^ distance.
VEC_INLINE vec exchange(vec v, int distance) {
#define FOUR_FROM(i, d) (i) ^ (d), ((i) + 1) ^ (d), ((i) + 2) ^ (d), ((i) + 3) ^ (d)
#if VEC_LANES == 16
#define EXCHANGED(d) FOUR_FROM(0, d), FOUR_FROM(4, d), FOUR_FROM(8, d), FOUR_FROM(12, d)
#elif VEC_LANES == 8
#define EXCHANGED(d) FOUR_FROM(0, d), FOUR_FROM(4, d)
#else
#define EXCHANGED(d) FOUR_FROM(0, d)
#endif
    switch (distance) {
    case 1: return __builtin_shufflevector(v, v, EXCHANGED(1));
    case 2: return __builtin_shufflevector(v, v, EXCHANGED(2));
    case 4: return __builtin_shufflevector(v, v, EXCHANGED(4 % VEC_LANES));
    default: return __builtin_shufflevector(v, v, EXCHANGED(8 % VEC_LANES));
    }
}

VEC_INLINE void butterfly(vec *first, vec *second) {
    const vec sum = *first + *second;
    *second = *first - *second;
    *first = sum;
}

// The Walsh-Hadamard transform of each 64 elements in `count` vectors.
VEC_INLINE void transform_halves(vec *x, int count) {
    static const float signs[4][16] = {{1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1, 1, -1},
                                       {1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1, 1, 1, -1, -1},
                                       {1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1},
                                       {1, 1, 1, 1, 1, 1, 1, 1, -1, -1, -1, -1, -1, -1, -1, -1}};
    VEC_FOR (stage, 6, 6) {
        const int distance = 32 >> stage;
        VEC_FOR (i, MAX_VECTORS, count) {
            if (distance < VEC_LANES)
                x[i] = vec_fma(x[i], vec_load(signs[(5 - stage) % 4]), exchange(x[i], distance));
            else if (!(i & distance / VEC_LANES))
                butterfly(&x[i], &x[i | distance / VEC_LANES]);
        }
    }
}

VEC_INLINE vec max_magnitude(vec a, vec b) {
#if defined(CPU_BUILD_AVX512)
    return _mm512_range_ps(a, b, 11);
#else
    return vec_max(vec_abs(a), vec_abs(b));
#endif
}

// The largest lanes of these are a rotated block's largest magnitude, and the largest squared norm of a set. An element
// that is not finite spreads to every lane of `sets`.
typedef struct block_sizes {
    vec largest, sets;
} block_sizes;

VEC_INLINE block_sizes store_half(const vec *x, vec *rotated) {
    block_sizes sizes;
    VEC_FOR (part, LINE_VECTORS, LINE_VECTORS) {
        vec y[4];
        VEC_FOR (line, 4, 4) y[line] = rotated[line * LINE_VECTORS + part] = x[line * LINE_VECTORS + part];
        const vec largest = vec_max(max_magnitude(y[0], y[1]), max_magnitude(y[2], y[3]));
        const vec squares = vec_fma(y[0], y[0], y[1] * y[1]) + vec_fma(y[2], y[2], y[3] * y[3]);
        const vec sets = squares + exchange(squares, 1);
        sizes = part ? (block_sizes){vec_max(sizes.largest, largest), vec_max(sizes.sets, sets)}
                     : (block_sizes){largest, sets};
    }
    return sizes;
}

VEC_INLINE vec load_vector(const row_block *b, int i, int64_t length) {
    if (i % LINE_VECTORS == 0) vec_prefetch_l1(b->ahead + i * sizeof(vec));
    return load_balanced(b, i * VEC_LANES, length);
}

// Rotates `count` blocks of this length. Several must each have two halves.
VEC_INLINE void rotate(const row_block *blocks, int count, int64_t length, int halves, vec *rotated, vec *largest,
                       vec *sets) {
    vec x[MAX_VECTORS];
    VEC_FOR (i, BLOCKS_AT_ONCE, count) {
        VEC_FOR (j, HALF_VECTORS, HALF_VECTORS) {
            vec *first = &x[i * BLOCK_VECTORS + j];
            *first = load_vector(&blocks[i], j, length);
            if (halves == 1) continue;
            first[HALF_VECTORS] = load_vector(&blocks[i], HALF_VECTORS + j, length);
            butterfly(first, first + HALF_VECTORS);
        }
    }
    VEC_FOR (half, 2 * BLOCKS_AT_ONCE, count * halves) {
        if (half % HALVES_AT_ONCE == 0)
            transform_halves(x + half * HALF_VECTORS, (HALVES_AT_ONCE > 1 ? count * halves : 1) * HALF_VECTORS);
        const block_sizes sizes = store_half(x + half * HALF_VECTORS, rotated + half * HALF_VECTORS);
        largest[half / 2] = half % 2 ? vec_max(largest[half / 2], sizes.largest) : sizes.largest;
        sets[half / 2] = half % 2 ? vec_max(sets[half / 2], sizes.sets) : sizes.sets;
    }
}

static void rotate_block(const row_block *b, vec *rotated, vec *largest, vec *sets) {
    if (b->length == INT8_BLOCK)
        rotate(b, 1, INT8_BLOCK, 2, rotated, largest, sets);
    else if (b->length == INT8_HALF)
        rotate(b, 1, INT8_HALF, 1, rotated, largest, sets);
    else if (b->length > INT8_HALF)
        rotate(b, 1, b->length, 2, rotated, largest, sets);
    else
        rotate(b, 1, b->length, 1, rotated, largest, sets);
}

VEC_INLINE vec find_scale(vec largest, vec sets) {
    return shorten_scale(vec_max(largest * (1 / MAX_BYTE), vec_sqrt(sets) * (1 / MAX_SET_OF_A)));
}

// Each group of four lanes becomes four words, one from each of the vectors.
VEC_INLINE uvec narrow_to_bytes(const ivec q[4]) {
#if defined(CPU_BUILD_AVX512)
    return (uvec)_mm512_packs_epi16(_mm512_packs_epi32((__m512i)q[0], (__m512i)q[1]),
                                    _mm512_packs_epi32((__m512i)q[2], (__m512i)q[3]));
#elif defined(CPU_BUILD_AVX2)
    return (uvec)_mm256_packs_epi16(_mm256_packs_epi32((__m256i)q[0], (__m256i)q[1]),
                                    _mm256_packs_epi32((__m256i)q[2], (__m256i)q[3]));
#else
    typedef int8_t bytes __attribute__((vector_size(sizeof(uvec))));
    return (uvec)__builtin_shufflevector((bytes)narrow_to_i16(q[0], q[1]), (bytes)narrow_to_i16(q[2], q[3]), 0, 2, 4, 6,
                                         8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
#endif
}

VEC_INLINE void store_block(const row_block *b, const vec *rotated, float multiplier, cpu_block_header header) {
    memcpy(b->target, &header, sizeof header);
    uint32_t *words = b->target + CPU_HEADER_WORDS;
    VEC_FOR (half, 2, b->length > INT8_HALF ? 2 : 1) {
        VEC_FOR (part, LINE_VECTORS, LINE_VECTORS) {
            ivec q[4];
            VEC_FOR (line, 4, 4)
                q[line] = vec_to_int(rotated[half * HALF_VECTORS + line * LINE_VECTORS + part] * multiplier);
            uvec_store(words + (half * LINE_VECTORS + part) * VEC_LANES, narrow_to_bytes(q) ^ A_OFFSET * 0x01010101u);
        }
    }
}

// For a block that has extreme values, or drowned ones. A NaN needs no remainder, since it makes every sum NaN.
static __attribute__((noinline)) void scale_unusual_block(row_block b, const float *ones) {
    float values[INT8_BLOCK];
    vec rotated[BLOCK_VECTORS] = {0}, most, sets;
    bool has_nan = false;
    for (int64_t i = 0; i < b.length; i += VEC_LANES) {
        const vec x = load_balanced(&b, i, b.length);
        has_nan |= vec_any_nonzero(vec_select(vec_equal(x, x), vec_zero(), x));
        vec_store(values + i, x);
    }
    if (has_nan) {
        store_block(&b, rotated, 0, (cpu_block_header){NAN});
        return;
    }
    b.source = values;
    b.factors = ones;
    const float largest = split_off_remainder(&b, values, DROWNED_SHARE, LONE_ELEMENTS);
    cpu_block_header header = {0, b.meets_zeros, has_remainder(&b) ? b.remainder : NULL};
    float multiplier = 0;
    if (largest > 0) {
        for (int64_t i = 0; i < b.length; i += VEC_LANES) vec_store(values + i, vec_load(values + i) / largest);
        rotate_block(&b, rotated, &most, &sets);
        const float scale = vec_reduce_max(find_scale(most, sets));
        header.scale = scale * largest;
        multiplier = 1 / scale;
    }
    store_block(&b, rotated, multiplier, header);
}

// ---- Batches ----

// VEC_LANES blocks, whose scales are worked out in one vector.
typedef struct batch {
    row_block blocks[VEC_LANES];
    vec rotated[VEC_LANES * BLOCK_VECTORS], most[VEC_LANES], norms[VEC_LANES];
    vec scales, multipliers;
    unsigned extreme, empty; // a bit for each block
} batch;

VEC_INLINE unsigned bits_of(vec_mask mask) {
    return vec_nonzero_bits(vec_select(mask, vec_splat(1), vec_zero()));
}

VEC_INLINE void find_scales(batch *all, int count) {
    for (int i = count; i < VEC_LANES; i++) all->most[i] = all->norms[i] = vec_zero();
    const vec largest = vec_reduce_each(all->most, true), sets = vec_reduce_each(all->norms, true);
    all->scales = find_scale(vec_max(largest, vec_splat(MIN_ORDINARY)), sets);
    all->multipliers = 1 / all->scales;
    all->empty = ~vec_nonzero_bits(largest);
    all->extreme = ~bits_of(vec_less(sets, vec_splat(MAX_ORDINARY * MAX_ORDINARY))) | // as a NaN is
                   (bits_of(vec_less(largest, vec_splat(MIN_ORDINARY))) & ~all->empty);
}

VEC_INLINE void finish_block(const batch *all, int i, const float *ones) {
    const row_block *b = &all->blocks[i];
    if (all->extreme >> i & 1 ||
        (b->meets_zeros && !(all->empty >> i & 1) && drowning_size(b, DROWNED_SHARE, LONE_ELEMENTS) != 0))
        scale_unusual_block(*b, ones);
    else
        store_block(b, all->rotated + i * BLOCK_VECTORS, all->multipliers[i], (cpu_block_header){all->scales[i]});
}

// Each block is stored just before another takes its place in the batch. Storing and rotating use different units of
// the processor, and so overlap.
void scale_int8_rows(const cpu_scaling *scaling) {
    float ones[INT8_BLOCK];
    block_cursor cursor = first_block(scaling, INT8_BLOCK, 4, ones);
    batch all;
    for (int waiting = 0; cursor.left || waiting;) {
        const int count = (int)fr_min(cursor.left, VEC_LANES);
        for (int i = 0; i < count || i < waiting; i += BLOCKS_AT_ONCE) {
            VEC_FOR (j, BLOCKS_AT_ONCE, BLOCKS_AT_ONCE) {
                if (i + j < waiting) finish_block(&all, i + j, ones);
                if (i + j < count) all.blocks[i + j] = next_block(&cursor);
            }
            const row_block *b = &all.blocks[i];
            vec *rotated = all.rotated + i * BLOCK_VECTORS;
            if (BLOCKS_AT_ONCE > 1 && i + 1 < count && b[0].length + b[1].length == 2 * INT8_BLOCK) {
                rotate(b, BLOCKS_AT_ONCE, INT8_BLOCK, 2, rotated, &all.most[i], &all.norms[i]);
                continue;
            }
            for (int j = 0; j < BLOCKS_AT_ONCE && i + j < count; j++)
                rotate_block(b + j, rotated + j * BLOCK_VECTORS, &all.most[i + j], &all.norms[i + j]);
        }
        if (count) find_scales(&all, count);
        waiting = count;
    }
}

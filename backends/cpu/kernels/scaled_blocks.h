// Blocks on their way to integers: what the int16 and int8 formats share.
#ifndef CPU_KERNELS_SCALED_BLOCKS_H
#define CPU_KERNELS_SCALED_BLOCKS_H

#include <float.h>

#include "cpu/kernels/scaled.h"
#include "cpu/vector/formats.h"

// Between these, a block's squares neither overflow nor vanish.
#define MIN_ORDINARY 1e-15f
#define MAX_ORDINARY 1e15f
// Outside these, its scale could make a sum do so.
#define MIN_SCALED 1e-30f
#define MAX_SCALED 1e30f
// With an element that drowns the rest, all that are over this share of it go to the remainder, if they too meet zeros.
#define MOVED_SHARE 0.25f
// A result may ignore most of a block. So an element also drowns the rest if a few are this much smaller again.
#define DEEP_SHARE 0.125f
#define FEW_DROWNED 4

typedef struct row_block {
    const float *source, *factors;
    uint32_t *target;
    float *remainder;
    int64_t length;
    int64_t first, run_length; // where the block lies in its run
    uintptr_t ahead;           // the source of a block that comes later, to prefetch
    bool meets_zeros;
    const uint8_t *element_meets_zeros; // NULL for all
} row_block;

VEC_INLINE vec load_balanced(const row_block *b, int64_t i, int64_t length) {
    if (length - i >= VEC_LANES) return vec_load(b->source + i) * vec_load(b->factors + i);
    if (i >= length) return vec_zero();
    return vec_load_part(b->source + i, (int)(length - i)) * vec_load_part(b->factors + i, (int)(length - i));
}

// The magnitudes of the elements that meet zeros, and 0 for the others. Only those can drown a result that does not
// depend on them.
VEC_INLINE vec exposed_sizes(const row_block *b, int64_t i, vec x) {
    if (!b->element_meets_zeros) return vec_abs(x);
    vec is_exposed = vec_load_bytes_upto(b->element_meets_zeros + i, false, b->length - i);
    return vec_select(vec_less(vec_zero(), is_exposed), vec_abs(x), vec_zero());
}

// The magnitude of the element that drowns the rest, or 0 if none does. It does so if a quarter of those that are not 0
// are under `share` of it, if it is the largest and a few are far under that, or if at most `lone` are not 0.
static inline float drowning_size(const row_block *b, float share, float lone) {
    const vec one = vec_splat(1), zero = vec_zero();
    vec sizes[CPU_MAX_SCALED_BLOCK / VEC_LANES], most = zero, most_exposed = zero, nonzero = zero, small = zero;
    for (int64_t i = 0; i < b->length; i += VEC_LANES) {
        sizes[i / VEC_LANES] = vec_abs(load_balanced(b, i, b->length));
        most = vec_max(most, sizes[i / VEC_LANES]);
        most_exposed = vec_max(most_exposed, exposed_sizes(b, i, sizes[i / VEC_LANES]));
    }
    if (!vec_any_nonzero(most_exposed)) return 0;
    const float largest = vec_reduce_max(most_exposed);
    const vec limit = vec_splat(largest * share);
    for (int64_t i = 0; i * VEC_LANES < b->length; i++) {
        const vec is_nonzero = vec_select(vec_less(zero, sizes[i]), one, zero);
        nonzero += is_nonzero;
        small += vec_select(vec_less(sizes[i], limit), is_nonzero, zero);
    }
    if (!vec_any(most > largest)) {
        vec deep = zero;
        for (int64_t i = 0; i * VEC_LANES < b->length; i++)
            deep += vec_select(vec_less(sizes[i], limit * DEEP_SHARE), vec_select(vec_less(zero, sizes[i]), one, zero),
                               zero);
        if (vec_reduce_add(deep) >= FEW_DROWNED) return largest;
    }
    return vec_reduce_add(4 * small - nonzero) >= 0 || (lone > 0 && vec_reduce_add(nonzero) <= lone) ? largest : 0;
}

// Moves to the remainder each value whose magnitude is not under `limit`. Returns the largest magnitude that is left.
static inline float move_to_remainder(const row_block *b, float *values, float limit, bool only_exposed) {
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

// Fills the remainder of a block whose source is `values`, with its extreme elements and with those that drown the
// rest. Returns the largest magnitude that is left.
static inline float split_off_remainder(const row_block *b, float *values, float share, float lone) {
    memset(b->remainder, 0, (size_t)b->length * sizeof(float));
    float largest = move_to_remainder(b, values, MAX_SCALED, false);
    for (float size; b->meets_zeros && (size = drowning_size(b, share, lone)) >= MIN_SCALED;)
        largest = move_to_remainder(b, values, size * MOVED_SHARE, true);
    return largest < MIN_SCALED ? move_to_remainder(b, values, FLT_TRUE_MIN, false) : largest;
}

static inline bool has_remainder(const row_block *b) {
    for (int64_t i = 0; i < b->length; i += VEC_LANES)
        if (vec_any_nonzero(vec_load_upto(b->remainder + i, b->length - i))) return true;
    return false;
}

// Fills in B's `row_has_zeros`. `is_used` is 0 for the columns that have nothing else in this block.
static inline void mark_zero_rows(const cpu_column_block *block, vec is_used) {
    for (int64_t k = 0; k < block->length; k++) {
        const vec_mask is_zero = vec_equal(vec_load(block->values + k * VEC_LANES), vec_zero());
        if (!__atomic_load_n(&block->row_has_zeros[k], __ATOMIC_RELAXED) &&
            vec_any_nonzero(vec_select(is_zero, is_used, vec_zero())))
            __atomic_store_n(&block->row_has_zeros[k], 1, __ATOMIC_RELAXED);
    }
}

// ---- Going through the blocks of all runs ----

typedef struct block_cursor {
    cpu_scaling p;
    int block, depth;
    const float *ones;
    int64_t left, runs_ahead; // how many blocks, and how far to prefetch
    int64_t run, k;
    const float *source; // of this run, as the next two are
    uintptr_t ahead;
    uint32_t *target;
} block_cursor;

VEC_INLINE const float *run_source(const cpu_scaling *p, int64_t run) {
    return p->source + (p->source_offsets ? p->source_offsets[run] : run * p->source_stride);
}

// Fills `ones` with factors of 1 for a whole block.
VEC_INLINE block_cursor first_block(const cpu_scaling *scaling, int block, int depth, float *ones) {
    for (int i = 0; i < block; i += VEC_LANES) vec_store(ones + i, vec_splat(1));
    const int64_t length = scaling->length;
    return (block_cursor){*scaling,
                          block,
                          depth,
                          ones,
                          .left = scaling->count * fr_ceil_div(length, block),
                          .runs_ahead = fr_ceil_div(VEC_LANES * fr_min(block, length), length),
                          .run = -1,
                          .k = length};
}

// One must be left.
VEC_INLINE row_block next_block(block_cursor *at) {
    const cpu_scaling *p = &at->p;
    if (at->k >= p->length) {
        at->k = 0;
        at->run++;
        at->source = run_source(p, at->run);
        at->ahead = (uintptr_t)run_source(p, fr_min(at->run + at->runs_ahead, p->count - 1));
        at->target = p->target + at->run * p->target_stride;
    }
    const int64_t k = at->k;
    const uint64_t index = (uint64_t)k / (unsigned)at->block;
    at->k += at->block;
    at->left--;
    return (row_block){
        .source = at->source + k,
        .factors = p->factors ? p->factors + k : at->ones,
        .target = at->target + index * (CPU_HEADER_WORDS + at->block / at->depth),
        .remainder = p->remainders + at->run * p->remainder_stride + k,
        .length = fr_min(at->block, p->length - k),
        .first = k,
        .run_length = p->length,
        .ahead = at->ahead + (uintptr_t)k * sizeof(float),
        .meets_zeros = !p->meets_zeros || p->meets_zeros[index],
        .element_meets_zeros = p->element_meets_zeros ? p->element_meets_zeros + k : NULL,
    };
}

#endif

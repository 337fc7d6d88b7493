// The faintest weights of an int16 block, in more digits.
//
// A weight's rounding error follows its block, so a small weight keeps few digits. That shows only where it meets an
// activation that is far larger than the others, such as a sentinel for a missing value. Such an activation is in a
// remainder, and remainders are multiplied by these entries where there is one.
//
// Each block of a column has FAINTEST_COUNT entries, which lie apart from the panels. An entry is a byte in each of
// three rows. One holds the weight's index in the block, and its sign. Two hold its magnitude before it is rounded to
// an integer, as a float's exponent and 8 bits of its fraction. An unused entry is infinite.
#ifndef CPU_KERNELS_SCALED_FAINTEST_H
#define CPU_KERNELS_SCALED_FAINTEST_H

#include <math.h>

#include "cpu/kernels/scaled_int16.h"

enum { ENTRY_BYTES = 3, FAINTEST_COUNT = CPU_FAINTEST_ROWS / ENTRY_BYTES, DROPPED_BITS = 15 };
#define MIN_FAINTEST 1e-30f // keeps a magnitude a normal number
#define MAX_FAINTEST 256.0f // from here on, the integer has as many digits

typedef uint8_t byte_lanes __attribute__((vector_size(VEC_LANES)));

// For row k of a block: the magnitudes, with the byte for the index and the sign as their lowest.
VEC_INLINE vec faintest_keys(vec weights, int64_t k) {
    const uvec sizes = (uvec)vec_max(vec_abs(weights), vec_splat(MIN_FAINTEST));
    const uvec keys = (sizes & ~0xffU) | (uint32_t)(2 * k) | (uvec)weights >> 31;
    return vec_select(vec_equal(weights, vec_zero()), vec_splat(INFINITY), (vec)keys);
}

VEC_INLINE void store_entries(uint8_t *rows, int64_t width, vec keys) {
    const uvec bits = (uvec)vec_select(vec_less(keys, vec_splat(MAX_FAINTEST)), keys, vec_splat(INFINITY));
    const uvec entries = (bits + (1U << (DROPPED_BITS - 1))) >> DROPPED_BITS << 8 | (bits & 0xff);
    for (int i = 0; i < ENTRY_BYTES; i++) {
        const byte_lanes bytes = __builtin_convertvector(entries >> 8 * i, byte_lanes);
        memcpy(rows + i * width, &bytes, sizeof bytes);
    }
}

VEC_INLINE uvec load_entry_bytes(const uint8_t *row) {
    return (uvec)vec_to_int(vec_load_bytes(row, false));
}

// `weights` is row k of a block. Returns it with the entries that are for that row put in.
VEC_INLINE vec with_entries(vec weights, int64_t k, const uint8_t *rows, int64_t width) {
    const uvec tags = load_entry_bytes(rows);
    if (!vec_any(tags >> 1 == (uint32_t)k)) return weights;
    const uvec sizes = (load_entry_bytes(rows + width) | load_entry_bytes(rows + 2 * width) << 8) << DROPPED_BITS;
    const uvec is_here = (uvec)((tags >> 1 == (uint32_t)k) & ((vec)sizes < INFINITY));
    return (vec)(((sizes | tags << 31) & is_here) | ((uvec)weights & ~is_here));
}

#endif

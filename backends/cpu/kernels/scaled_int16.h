// What the int16 kernels and the rounding of their operands agree on.
#ifndef CPU_KERNELS_SCALED_INT16_H
#define CPU_KERNELS_SCALED_INT16_H

#include "cpu/kernels/scaled.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/words.h"

#define INT16_BLOCK 128
// Under 2^15.5 by more than rounding can add to the norm of a block.
#define MAX_NORM 46300.0f

// Winograd's inner product (see gemm_winograd.h) multiplies two words with one instruction and two additions:
//
//   a0 . b0 + a1 . b1 = (a0 + b1) . (a1 + b0) - a0 . a1 - b0 . b1
//
// That is exact in wrapping integers, provided that an element of A plus one of B fits in 16 bits. These limits hold on
// every instruction set, so that all of them round alike. A gets more of the range, since it has more outliers.
#define MAX_A 20480.0f
#define MAX_B 12287.0f

// The kernel takes the words of a block in groups, and the first PAIRED_WORDS of each whole group in this way. A
// block's correction is minus the sum of a0 . a1, or of b0 . b1, over those.
#define GROUP_WORDS 4
#if defined(CPU_BUILD_AVX2)
#define PAIRED_WORDS 4 // without VNNI, the ordinary way takes as many instructions, and more of them multiply
#else
#define PAIRED_WORDS 2
#endif

// What to multiply a block by, given its largest magnitude and its sum of squares. Only 8 bits of it are kept, so that
// it hardly ever depends on the order of that sum.
VEC_INLINE vec block_multiplier(vec largest, vec squares, float limit) {
    return (vec)((ivec)(MAX_NORM / vec_max(largest * (MAX_NORM / limit), vec_sqrt(squares))) & ~0xffff);
}

#define scale_int16_rows CPU_KERNELS(scale_int16_rows)
void scale_int16_rows(const cpu_scaling *scaling);

#endif

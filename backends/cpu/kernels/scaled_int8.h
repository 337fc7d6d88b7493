// The int8 format of the block-scaled GEMM (see scaled.h).
//
// Eight bits are too few for a block in which one element is much larger than the rest, as in every row of a trained
// transformer. So each block of both operands is first *rotated*: balancing gives its elements fixed signs, and they
// then go through a Walsh-Hadamard transform. That keeps the dot product, apart from a factor of the block's length,
// and leaves elements that are about normally distributed. The error of a sum is then about 1.2% of the product of the
// two blocks' norms, over the root of their length, whatever the blocks hold. A short last block is padded with zeros
// to 64 or 128.
//
// The scales leave room for processors that add bytes' products in 16 bits, so that every kernel gets exact sums:
//   - Two neighbouring weights add up to at most 128, so vpmaddubsw does not saturate.
//   - The first two bytes of four consecutive words are a *set*, and so are the last two. The norms of a set of A and
//     of one of B multiply to less than 2^15, so by the Cauchy-Schwarz inequality their dot product fits in 16 bits.
//
// x86 multiplies unsigned by signed bytes, so there A has 128 added, and a column's correction takes that out again.
#ifndef CPU_KERNELS_SCALED_INT8_H
#define CPU_KERNELS_SCALED_INT8_H

#include "cpu/kernels/scaled.h"
#include "cpu/vector/words.h"

enum {
    INT8_BLOCK = 128,
    INT8_HALF = INT8_BLOCK / 2,
    SET_WORDS = 4,
    A_OFFSET = VEC_IS_X86 ? 128 : 0,
};

// The limits before rounding, which adds up to 1 to a pair's sum and up to 1.5 to a set's norm.
#define MAX_BYTE 127.0f
#define MAX_PAIR_SUM 126.9f
#define MAX_SET_OF_A 203.0f
#define MAX_SET_OF_B 158.0f

// Word i of a block holds the four rotated elements from 4 * int8_word_source(i) on. That is the order in which x86
// narrows vectors to bytes.
VEC_INLINE int64_t int8_word_source(int64_t word) {
    return (word & 16) | (word & 3) << 2 | (word >> 2 & 3);
}

VEC_INLINE int64_t int8_padded_length(int64_t length) {
    return length > INT8_HALF ? INT8_BLOCK : INT8_HALF;
}

// Rounds a positive scale up to 12 bits, so that it hardly ever depends on how a sum of squares was rounded.
VEC_INLINE vec shorten_scale(vec scale) {
    return (vec)((ivec)scale | 0xfff);
}

#if VEC_IS_X86
// Stays in the order in which it is written, as the loads of words.h do.
VEC_INLINE uvec add_dot_vnni_in_order(uvec sum, uvec unsigned_bytes, uvec signed_bytes) {
    sum = add_dot_vnni(sum, unsigned_bytes, signed_bytes);
    __asm__ volatile("" : "+v"(sum));
    return sum;
}

#endif

#define scale_int8_rows CPU_KERNELS(scale_int8_rows)
void scale_int8_rows(const cpu_scaling *scaling);
#define round_int8_columns CPU_KERNELS(round_int8_columns)
unsigned round_int8_columns(const cpu_column_block *block);

// Adds the products of a block's remainder to the `width` sums of its row. `b` is the block in the panel. In the
// header, `correction` says whether B has zeros in this block.
#define add_int8_remainder CPU_KERNELS(add_int8_remainder)
void add_int8_remainder(cpu_block_header header, int64_t length, const uint32_t *b, int64_t width, float *sums);

#endif

// The exact uint8 x int8 GEMM, whose epilogue is in requantise.h.
//
// A panel of B is made of 32-bit words, each of which holds one column's weights for four consecutive k. That is the
// operand of a dot-product instruction such as VNNI's vpdpbusd, which meets it with four bytes of A in every lane:
//
//                  column 0        column 1
//   word row 0   [ k0 k1 k2 k3 ] [ k0 k1 k2 k3 ] . . .      a few vectors wide
//   word row 1   [ k4 k5 k6 k7 ] [ k4 k5 k6 k7 ] . . .
//   row of A       a0 a1 a2 a3   a4 a5 a6 a7   . . .        read in place, and broadcast a word at a time
//
// The micro-kernels all read that layout and give the same sums. They differ in how they multiply:
//
//   gemm_u8_dot     One instruction multiplies four bytes and adds them to the sum: vpdpbusd, or NEON's sdot.
//                   With AVX-512 it skips the words of A that are 0 in all of a tile's rows, if there are many.
//   gemm_u8_pairs   vpmaddubsw adds pairs of products in 16 bits, where they could saturate. So packing takes the
//                   weights that would cause that out of the panel, and the kernel adds these outliers one by one.
//                   Where weights are small enough, the pairs of two words are added in 16 bits too. These *quads*
//                   take three multiply instructions in place of four.
//   gemm_u16        A has been widened to 16 bits, as a plane of its even bytes and a plane of its odd bytes.
//   gemm_u8_widen   Both operands are widened to 16 bits in registers.
#ifndef CPU_KERNELS_INTEGER_H
#define CPU_KERNELS_INTEGER_H

#include "cpu/kernels/requantise.h"

// The consecutive k in one word.
#define CPU_WORD_BYTES 4
// A pair or a quad of weights is safe from saturation if neither its positive nor its negative ones add up to more than
// this. Nearly all the pairs of a trained model are.
#define CPU_SAFE_PAIR_SUM 128

// A weight that was replaced by 0 in its panel to make its pair safe. The kernel multiplies it separately.
typedef struct cpu_outlier {
    uint16_t run, word;
    uint8_t byte; // within the vector of words
    int8_t weight;
} cpu_outlier;

// A row may have this many words to be listed, and needs the least for that to pay.
#define CPU_MAX_LISTED_WORDS 2048
#define CPU_MIN_LISTED_WORDS 64

// For each tile of one block of rows, the words of A that are not 0 in all of its rows. The first panel to meet the
// block lists them, and the other panels use the same lists.
typedef struct cpu_word_lists {
    int64_t row;   // the block's first; the caller sets it to -1 whenever A has changed
    int64_t count; // of the entries in all the lists, or -1 if listing did not pay
    // Each list is its length and then its entries, which have the word's offset in a row of A in their upper half, and
    // its row of the panel in the lower. A tile needs room for one more value than a row has words.
    uint32_t values[];
} cpu_word_lists;

// The arguments of a micro-kernel, for any number of rows and one panel. The arrays that have an entry for each column
// are padded to whole vectors.
typedef struct cpu_integer_gemm {
    int64_t M, N;
    const uint8_t *a;
    int64_t odd_plane;                        // for CPU_U16_S8: the bytes from `a` to the plane of odd bytes
    const int64_t *row_offsets, *run_offsets; // as in cpu_gemm, but never NULL; run offsets ascend
    int64_t runs, words;                      // a run's last word may read past its end, where the panel has zeros
    const int8_t *b;
    const void *prefetch; // the next panel
    int64_t prefetch_bytes;
    // For CPU_U8_S8_SAFE_PAIRS: the panel's outliers, sorted by vector, and the number in each vector.
    const cpu_outlier *outliers;
    int32_t outlier_counts[CPU_MAX_PANEL_VECTORS];
    bool has_safe_quads;   // then `words` is even
    cpu_word_lists *lists; // or NULL; only for gemm_u8_dot, and a row whose words are within the limits above

    // sum = A * B + int_bias - a_zero * column_sums - row_sums * b_zeros, modulo 2^32
    int32_t a_zero;
    const int32_t *column_sums, *int_bias; // `int_bias` may be NULL
    const int32_t *row_sums, *b_zeros;     // both NULL, or neither

    const cpu_requantise *output; // for the whole result, in which this part starts at `row` and `column`
    int64_t row, column;
} cpu_integer_gemm;

typedef void cpu_integer_gemm_fn(const cpu_integer_gemm *gemm);

// Bytes that take the place of a GEMM's sums. Row i of the result comes from the `summed` rows from i * summed on, less
// their zero point.
typedef struct cpu_byte_rows {
    const uint8_t *bytes;
    int64_t stride, first, count, columns, summed; // `first` and `count` are rows of the result
    bool is_signed;
    int32_t zero;
} cpu_byte_rows;

typedef struct cpu_integer_kernels {
    void (*rescale)(const cpu_byte_rows *rows, const cpu_requantise *output);
    // Widens the first byte of each pair into `even`, and the second into `odd`.
    void (*widen_bytes)(const uint8_t *source, uint16_t *even, uint16_t *odd, int64_t pairs);
    int32_t (*sum_bytes)(const uint8_t *bytes, int64_t count);
    void (*xor_bytes)(const uint8_t *source, uint8_t *target, int64_t count, uint8_t mask);
} cpu_integer_kernels;

#endif

// The GEMM for float64 and integers, and for the float32 products that are too small or thin for gemm.h's tiles.
#ifndef CPU_KERNELS_TYPED_GEMM_H
#define CPU_KERNELS_TYPED_GEMM_H

#include <stdbool.h>
#include <stdint.h>

#include "ferrule/ferrule.h"

// Every tile's height divides this.
#define CPU_TYPED_TILE_ROWS 12
// Up to this K, the kernel for small matrices keeps B in registers.
#define CPU_SMALL_K 4

// Element (row, column) is at `first` + row * row_bytes + column * column_bytes.
typedef struct cpu_typed_matrix {
    char *first;
    int64_t row_bytes, column_bytes;
    int64_t matrix_bytes; // from one matrix to the next, where a kernel takes several
} cpu_typed_matrix;

// Where C is int32, an element of A or B may be a word that holds several consecutive k.
typedef enum cpu_word_form {
    CPU_PLAIN_WORDS,
    CPU_PAIRS, // of int16
    CPU_QUADS, // of uint8 in A and int8 in B, for x86 with VNNI
} cpu_word_form;

// C = alpha * A * B + beta * addend. Integers wrap, and their alpha and beta are 1.
typedef struct cpu_typed_gemm {
    ferrule_dtype dtype;
    cpu_word_form words;
    int64_t M, N, K;
    cpu_typed_matrix a, b, c;
    cpu_typed_matrix addend; // it may be C itself, or have a `first` of NULL
    double alpha, beta;
} cpu_typed_gemm;

// Making words of bytes. Row r of the source, whose columns are k, has the zero point zeros[r * zero_step].
//
// Pairs are the bytes less their zero points. Quads cannot hold those, so they are followed by CPU_ZERO_TERMS plain
// words, whose products take the zero points' share out of the sum:
//
//   A   quads ...   sum of the row     its zero point
//   B   quads ...   minus zero point   K * zero point - sum of the column
#define CPU_ZERO_TERMS 2
typedef struct cpu_centred_bytes {
    cpu_typed_matrix source, target; // in one of the two directions, the target is contiguous
    const uint8_t *zeros;
    int64_t zero_step, rows, K; // an odd K is padded with 0 for pairs; for quads it is a multiple of 4
    cpu_word_form words;        // for quads, the source is contiguous in the target's direction
    bool is_signed, is_right;
} cpu_centred_bytes;

typedef struct cpu_typed_gemm_kernels {
    // The most columns in a panel.
    int64_t (*panel_width)(ferrule_dtype dtype);
    // Multiplies by one panel, whose rows are contiguous and can be read in whole vectors. The rows of C are
    // contiguous, and those of the addend are contiguous or repeat one element.
    void (*panel)(const cpu_typed_gemm *gemm);
    // Copies K x N elements of `size` bytes to rows that are `row_bytes` apart, and pads those with 0 to whole vectors.
    void (*pack)(int64_t size, cpu_typed_matrix source, int64_t K, int64_t N, char *panel, int64_t row_bytes);
    // Row i of C, which has one column, is the dot product of row i of A and row i of B. Those are contiguous.
    void (*dots)(const cpu_typed_gemm *gemm);
    // Multiplies `count` small matrices of floats with no packing. N is at most a vector's lanes, and B's rows are
    // contiguous. The addend is one contiguous row for all, and alpha and beta are 1.
    void (*small)(const cpu_typed_gemm *gemm, int64_t count);
    void (*centre)(const cpu_centred_bytes *bytes);
} cpu_typed_gemm_kernels;

#endif

// The block-scaled int16 GEMM of scaled.h for an A that is largely zeros. As in sparse.h, a block of B stays in L1
// while many rows go through it. A word of A is skipped if both its elements are 0, so the integer sums are the dense
// kernel's. Remainders and outliers are left to the caller.
#ifndef CPU_KERNELS_SPARSE_INT16_H
#define CPU_KERNELS_SPARSE_INT16_H

#include "cpu/kernels/scaled.h"

#define CPU_SPARSE_MAX_WORDS 64 // each has a bit in a 64-bit integer

// Some words of one block of K, across several whole panels.
typedef struct cpu_sparse_words {
    int64_t M, first_word, words;
    int panels;
    const uint32_t *a;
    const int64_t *row_offsets; // row i's block starts at a + row_offsets[i]
    const uint32_t *b;          // the block in the first panel
    int64_t panel_stride;
    const uint32_t *prefetch; // what `b` will be next
    float *c;
    int64_t c_stride;
    bool accumulate;       // the initial value is C itself
    const float *bias;     // otherwise it is this; NULL means 0
    cpu_epilogue epilogue; // only a clamp, and a residual before it
} cpu_sparse_words;

typedef void cpu_sparse_words_fn(const cpu_sparse_words *block);

typedef struct cpu_sparse_int16_kernels {
    int panel_vectors;
    // Across a block. The most is 0 if this instruction set has too few loads for each multiplication to gain.
    int min_panels, max_panels;
    // How many of up to CPU_SPARSE_MAX_WORDS words are not 0.
    int (*count_nonzero)(const uint32_t *words, int64_t count);
    cpu_sparse_words_fn *multiply, *multiply_vnni;
} cpu_sparse_int16_kernels;

#endif

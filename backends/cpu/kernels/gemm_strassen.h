// The float32 GEMM by one level of Strassen's method, which takes seven products of quarters instead of eight.
//
// A's even and odd rows are its halves, and B's are two neighbouring panels, which the ordinary kernel reads too:
//
//                first half of K   second half            left panel   right panel
//   even rows  [      A11              A12     ]        [    B11          B12     ]  first half of K
//   odd rows   [      A21              A22     ]    x   [    B21          B22     ]  second half
//
//   P0 = (A21 + A22) B11             P4 = (A11 + A22)(B22 - B11)        C11 = P6 + P1 + P2 - P4
//   P1 =  A22 (B21 - B11)            P5 = (A21 - A11)(B12 - B11)        C12 = P3 + P2
//   P2 = (A11 + A12) B22             P6 = (A12 - A22)(B21 - B22)        C21 = P1 + P0
//   P3 =  A11 (B12 - B22)                                               C22 = P5 + P0 + P3 + P4
//
// A's seven operands are made once for a block of rows. Each of B's is made during the product before it.
//
// An output's rounding error follows products that cancel later: those of either row of its pair with either column of
// its pair, in either half of K. Let the *size* of a row or column be its mean magnitude. Checks keep those products
// near the output's own terms:
//   - The root mean square of each row, and of each column, is at most 4 times the smaller size of its pair. By the
//     Cauchy-Schwarz inequality, one row times one column then sums to at most 16 K times those two sizes, wherever
//     their outliers lie. The sizes are finite and moderate.
//   - At most K / 8 of a column's weights are below a 16th of its size, and none is above 32 times the smaller size.
//   - A row's magnitudes, each capped at its size, add up to at least a quarter of what they do uncapped.
// Rows and panels that fail take the ordinary kernel.
#ifndef CPU_KERNELS_GEMM_STRASSEN_H
#define CPU_KERNELS_GEMM_STRASSEN_H

#include "cpu/kernels/gemm.h"

#define CPU_STRASSEN_CHUNK 16
#define CPU_STRASSEN_K_MULTIPLE (2 * CPU_STRASSEN_CHUNK) // every K below is a multiple of this
#define CPU_STRASSEN_PRODUCTS 7
#define CPU_STRASSEN_KEPT 5 // the products that later ones add to their own

// The pairs of rows of a block that passed their checks. Each operand is stored as
// [tile][chunk][row][CPU_STRASSEN_CHUNK], in tiles of the ordinary kernel's height, so that it is read as one stream.
typedef struct cpu_strassen_rows {
    float *operands;
    int64_t operand_floats;
    int *rows; // the number in C of each pair's first row
    int64_t count;
    const float *upcoming; // rows of A that a later block will read, which `multiply` prefetches
    int64_t upcoming_floats;
} cpu_strassen_rows;

typedef struct cpu_gemm_strassen_kernels {
    // Whether `K` rows of two panels of full width pass their checks. NULL if this instruction set does not have the
    // method.
    bool (*check_panels)(const float *left, const float *right, int64_t K);
    // Appends the row at `a` and the one after it. Returns false, and appends nothing, if they fail their checks.
    bool (*add_pair)(cpu_strassen_rows *pairs, int row, const float *a, int64_t a_stride, int64_t K);
    // As the ordinary micro-kernel, but for `gemm->b` and the panel after it, `right`; and for these rows of A and C.
    // The prefetch should name the next call's left panel. `scratch` holds K + CPU_STRASSEN_KEPT * pairs->count rows of
    // a panel.
    void (*multiply)(const cpu_gemm *gemm, const float *right, const cpu_strassen_rows *pairs, float *scratch);
} cpu_gemm_strassen_kernels;

#endif

// The block-scaled integer GEMM: float32 operands are rounded to integers, with one float scale for each block of K.
//
// The unit of both operands is a 32-bit *word*, which holds `depth` consecutive elements of K: two for int16 and four
// for int8. As in gemm.h, a row of A is one or more runs. Each run is cut into blocks of `block` elements. Its last
// block may be shorter, and is padded with zeros. A micro-kernel sums a block in integers, and then adds the sum, times
// the two scales, to a float.
//
//   a run of a row:    | header | words of block 0 | header | words of block 1 | ...
//
//   a panel:           scales       one float for each column    |
//                      corrections  one int32 for each column    |  for each block
//                      word 0       one word for each column     |  of each run
//                      word 1 ...                                |
//
// Everything about a run lies at its address, so A may be indirect, and a run that is all zero bytes stands for zeros.
//
// In int16, each block is scaled to a Euclidean norm under 2^15.5. By the Cauchy-Schwarz inequality, its sum then fits
// in 32 bits. The error of a sum follows the norms of its two blocks, rather than its terms, and is about a third of
// float16's where the elements are of like size. Three things keep it near that where they are not:
//   - Balancing. Row k of B is divided by its typical size, and element k of A is multiplied by it. A large element of
//     A then always comes with large terms.
//   - Outliers of B are kept in a list, and are multiplied in float32.
//   - A block of A may have a *remainder*, which is multiplied in float32. That takes the elements that are not finite.
//     It also takes any that would drown the rest, since some results do not depend on those, or hardly do. That is
//     judged strictly where B has zeros. scaled_faintest.h describes what keeps the small weights that they meet.
//
// scaled_int8.h describes int8, which has balancing and remainders too.
#ifndef CPU_KERNELS_SCALED_H
#define CPU_KERNELS_SCALED_H

#include <string.h>

#include "base/numbers.h"
#include "cpu/kernels/gemm.h"

#define CPU_MAX_SCALED_BLOCK 512 // elements

// Element i of the block is scale * integer i + remainder[i].
typedef struct cpu_block_header {
    float scale;
    int32_t correction;     // some kernels start their sums from this plus the column's correction
    const float *remainder; // usually NULL
} cpu_block_header;

static inline cpu_block_header header_at(const uint32_t *block) {
    cpu_block_header header;
    memcpy(&header, block, sizeof header);
    return header;
}

#define CPU_HEADER_WORDS 4  // in a cpu_block_header
#define CPU_PANEL_HEADERS 2 // the rows of a panel that come before the words of a block
#define CPU_FAINTEST_ROWS 6 // of bytes, for an int16 block; see scaled_faintest.h

// What is left of element (k, n) of the balanced B after rounding, where that is large.
typedef struct cpu_scaled_outlier {
    int32_t n, k;
    float value;
} cpu_scaled_outlier;

// ---- Rounding ----

// Runs of floats to be scaled. Run i is read at source + i * source_stride, or at source + source_offsets[i].
typedef struct cpu_scaling {
    int64_t count, length;
    const float *source;
    int64_t source_stride;
    const int64_t *source_offsets; // or NULL
    const float *factors;          // for each element of a run, from balancing; or NULL
    // For each block of a run, and for each element, whether B has zeros there. NULL means that it may have anywhere.
    const uint8_t *meets_zeros, *element_meets_zeros;

    uint32_t *target; // run i goes to target + i * target_stride
    int64_t target_stride;
    // Room for the remainders of run i, at remainders + i * remainder_stride. It is rarely touched.
    float *remainders;
    int64_t remainder_stride; // at least `length`
} cpu_scaling;

// One block of one vector of B's columns, to be rounded.
typedef struct cpu_column_block {
    float *values; // `length` rows of a vector each, already balanced; it is overwritten
    int64_t length;
    uint32_t *target;  // the block's scales in the panel
    uint8_t *faintest; // for int16: the block's first entries; see scaled_faintest.h
    int64_t width;     // of the panel, and of the rows of those entries
    // Called for each outlier, with its place in `values`.
    void (*add_outlier)(void *context, cpu_scaled_outlier outlier);
    void *context;
    uint8_t *row_has_zeros; // set to 1 for each row that has what CPU_HAS_ZEROS means, by any thread
} cpu_column_block;

enum cpu_column_findings {
    CPU_HAS_ZEROS = 1 << 0, // or several that are nearly 0, in a column that also has other values
    CPU_UNSUITED = 1 << 1,  // a value is not finite or is extreme
};

typedef struct cpu_scaled_format {
    int depth;   // elements in a word
    int block;   // elements in a full block
    int padding; // a run is padded to a multiple of this many
    void (*scale_rows)(const cpu_scaling *scaling);
    unsigned (*round_columns)(const cpu_column_block *block); // returns a set of cpu_column_findings
    bool is_rotated;                                          // see scaled_int8.h
} cpu_scaled_format;

typedef struct cpu_scaled_kernels {
    cpu_scaled_format int16, int8;
    // For balancing: adds the square roots of the magnitudes of `count` values to `roots`, and 1 to `counts` for each
    // that is not 0.
    void (*add_roots)(const float *values, int64_t count, float *roots, float *counts);
    // The sum of those square roots. `nonzero` gets the sum of the counts.
    float (*sum_roots)(const float *values, int64_t count, float *nonzero);
    // Multiplies each of `count` vectors by its own factor.
    void (*multiply_vectors)(float *vectors, const float *factors, int64_t count);
    // The `length` values that one column of a panel's block stands for, apart from its outliers.
    void (*read_int16_column)(const uint32_t *block, int64_t width, int64_t column, int64_t length, float *values);
} cpu_scaled_kernels;

// The words of a scaled run of `length` elements.
static inline int64_t cpu_run_words(const cpu_scaled_format *format, int64_t length) {
    return fr_round_up(length, format->padding) / format->depth + CPU_HEADER_WORDS * fr_ceil_div(length, format->block);
}

// The rows that such a run takes in a panel.
static inline int64_t cpu_run_panel_rows(const cpu_scaled_format *format, int64_t length) {
    return fr_round_up(length, format->padding) / format->depth +
           CPU_PANEL_HEADERS * fr_ceil_div(length, format->block);
}

// ---- Multiplying ----

// The outliers in one panel, in the order of their columns. Any outside the GEMM's range of K are ignored.
typedef struct cpu_panel_outliers {
    const cpu_scaled_outlier *items;
    int64_t count;
    int64_t first_n, first_k; // where the GEMM starts in the matrix
    const uint8_t *faintest;  // for int16: the panel's entries, by block; see scaled_faintest.h
    int64_t first_block;      // of the GEMM, among those
} cpu_panel_outliers;

// A micro-kernel. `gemm->a` points to scaled rows, so its stride and offsets count words. K still counts elements.
typedef void cpu_scaled_gemm_fn(const cpu_gemm *gemm, const cpu_panel_outliers *outliers);

#endif

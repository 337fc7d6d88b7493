// Exact products of unsigned bytes by signed bytes, with the steps that follow one in a quantised model.
#ifndef CPU_KERNELS_INTEGER_H
#define CPU_KERNELS_INTEGER_H

#include "cpu/kernels/gemm.h"

// A panel holds each column's weights in words of this many consecutive depths.
#define CPU_WORD_BYTES 4
// Flipping it adds 128 to an int8, or takes 128 from a uint8.
#define CPU_SIGN_BIT 0x80
// Without VNNI, the fastest instruction adds each pair of products in 16 bits, and saturates. It is exact while the
// pair's weights add up to no more than this, either way, as nearly all pairs of a trained model do.
#define CPU_SAFE_PAIR_SUM 128

// A weight that was taken out of its panel to make its pair safe, and is multiplied by itself.
typedef struct cpu_outlier {
    uint16_t run, word;
    uint8_t byte; // within the vector of words
    int8_t weight;
} cpu_outlier;

typedef enum cpu_integer_output {
    CPU_OUT_INT32,
    CPU_OUT_FLOAT,
    CPU_OUT_QUANTISED,
    CPU_OUT_QUANTISED_SUM
} cpu_integer_output;

// level = round(real / scale) + zero, clamped
typedef struct cpu_quantiser {
    float scale, zero, lowest, highest;
    float inverse; // if not 0, the real is multiplied by this instead, which is faster
} cpu_quantiser;

// A quantised residual connection: level * own_scale + (addend - zero) * scale is quantised again.
// Each operation is rounded as in the graph, since sums of levels often land on ties.
typedef struct cpu_quantised_add {
    const uint8_t *addend; // laid out as the result, with its own stride
    int64_t stride;
    bool is_signed;
    float own_scale, zero, scale;
    cpu_quantiser quantiser;
} cpu_quantised_add;

// For some rows and one panel. The arrays with an entry for each column can be read in whole vectors.
typedef struct cpu_integer_gemm {
    int64_t M, N;
    const uint8_t *a;
    int64_t odd_plane;                        // for multiply_split: how far after `a` the second plane is
    const int64_t *row_offsets, *run_offsets; // as in cpu_gemm, but never NULL
    int64_t runs, words;                      // the last word of a run may reach past it, where the panel has zeros
    const int8_t *b;
    const void *prefetch; // a panel of the same size, wanted next
    // For multiply_safe_pairs: those of each vector of the panel in turn, and how many each has.
    const cpu_outlier *outliers;
    int32_t outlier_counts[CPU_MAX_PANEL_VECTORS];

    // sum = A * B + starts - a_zero * column_sums - row_sums * b_zeros, wrapping round
    int32_t a_zero;
    const int32_t *column_sums, *starts; // `starts` may be NULL
    const int32_t *row_sums, *b_zeros;   // both NULL, or neither

    // real = finish(sum * scale + bias), and `result` says how far beyond the sum to go
    cpu_integer_output result;
    const float *scale, *bias;
    cpu_epilogue epilogue;
    cpu_quantiser quantiser;
    cpu_quantised_add addition;
    void *c; // int32, float32 or bytes
    int64_t c_stride;
} cpu_integer_gemm;

// `floats` applies the epilogue.
typedef void cpu_integer_gemm_fn(const cpu_integer_gemm *gemm, const cpu_gemm_kernels *floats);

typedef struct cpu_integer_kernels {
    // Widens the first byte of each pair into `even`, and the second into `odd`.
    void (*split_bytes)(const uint8_t *source, uint16_t *even, uint16_t *odd, int64_t pairs);
    int32_t (*sum_bytes)(const uint8_t *bytes, int64_t count);
    void (*xor_bytes)(const uint8_t *source, uint8_t *target, int64_t count, uint8_t mask);
} cpu_integer_kernels;

#endif

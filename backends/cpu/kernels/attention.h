// The part of attention between its two GEMMs. It works in place on the scores of a block of queries, which stay in the
// cache:
//
//      Q block        K^T, packed           scores            V, packed        output block
//   [rows, head]  x  [head, keys]  ->  [rows, keys | pad]  x  [keys, head]  ->  [rows, head]
//                                      <---- stride ---->
//                                      softmax: scale, mask,                    scale_rows: multiply row i
//                                      subtract the maximum, exp                by factors[i]
//
// Dividing by each row's sum is left until after the second GEMM, where the rows are usually shorter.
#ifndef CPU_KERNELS_ATTENTION_H
#define CPU_KERNELS_ATTENTION_H

#include <stdbool.h>
#include <stdint.h>

#define CPU_MAX_ADJUSTMENTS 4

typedef enum cpu_adjustment_kind {
    CPU_SCALE_SCORES,    // by `value`
    CPU_ADD_MASK,        // of floats
    CPU_FILL_WHERE_TRUE, // `value` replaces the scores that a mask of bools picks
    CPU_FILL_WHERE_FALSE,
} cpu_adjustment_kind;

typedef struct cpu_adjustment {
    cpu_adjustment_kind kind;
    float value;
    const void *mask;               // at the block's first row
    int64_t row_stride, key_stride; // `key_stride` is 0 or 1
} cpu_adjustment;

typedef struct cpu_score_block {
    float *scores; // each row has room for whole vectors
    int64_t stride, rows, keys;
    int64_t group_rows; // go through each pass together
    float scale;        // applied first
    const cpu_adjustment *adjustments;
    int adjustment_count;
    bool zero_nan_rows;
    float *factors; // for each row, what its weights must be multiplied by to sum to 1
} cpu_score_block;

typedef struct cpu_attention_kernels {
    // Replaces the scores by their unnormalised softmax, and fills in `factors`. A row's largest weight is 2^24 and not
    // 1. The weights that would be subnormal are then normal numbers, which the next GEMM multiplies at full speed.
    void (*softmax)(const cpu_score_block *block);
    // Multiplies each row by its factor. Returns whether all the elements were finite, ignoring rows whose factor is
    // NaN.
    bool (*scale_rows)(float *rows, int64_t stride, int64_t count, int64_t length, const float *factors);
} cpu_attention_kernels;

#endif

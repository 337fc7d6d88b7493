// Kernels that reduce rows: reductions, softmax, normalisation and GEMV. The threads of a group that share a row are
// its lanes. They are placed so that neighbouring threads read neighbouring elements. With 2 rows of 4 lanes:
//
//     thread              0     1     2     3     4     5     6     7
//     contiguous rows     r0,l0 r0,l1 r0,l2 r0,l3 r1,l0 r1,l1 r1,l2 r1,l3
//     interleaved rows    r0,l0 r1,l0 r0,l1 r1,l1 r0,l2 r1,l2 r0,l3 r1,l3
#ifndef GPU_CONVERTERS_ROWS_H
#define GPU_CONVERTERS_ROWS_H

#include "gpu/converters/converters.h"

typedef struct gpu_rows {
    int64_t count, length;
    bool are_contiguous; // a row's terms are side by side in memory; else neighbouring rows are
} gpu_rows;

// Starts the code of a kernel on rows. A lane takes every `lanes`th term of `row` from `lane` up to `end`, which is 0
// for threads that are past the last row.
#define GPU_START_ROWS \
    GPU_CODE(SHARED T partial[GROUP];                                                    \
             const int lane = THREAD >> lane_shift & (lanes - 1);                        \
             const int first_lane = THREAD - (lane << lane_shift);                       \
             const int row = GROUP_INDEX * per_group + (THREAD >> row_shift & (per_group - 1)); \
             const int end = row < rows ? row_length : 0;)

// An all-reduce of `total` over the row's lanes, by the function `join`. Two rounds need fewer barriers than a tree.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are text
#define GPU_JOIN_LANES(total, join) \
    GPU_CODE(partial[THREAD] = total;                                                      \
             BARRIER;                                                                      \
             if (lane < 16) {                                                              \
                 for (int l = lane + 16; l < lanes; l += 16)                               \
                     total = join(total, partial[first_lane + (l << lane_shift)]);         \
                 partial[THREAD] = total;                                                  \
             }                                                                             \
             BARRIER;                                                                      \
             total = partial[first_lane];                                                  \
             for (int l = 1; l < lanes && l < 16; l++)                                     \
                 total = join(total, partial[first_lane + (l << lane_shift)]);             \
             BARRIER;)
// NOLINTEND(bugprone-macro-parentheses)

// An anchor whose code begins with GPU_START_ROWS, and that gives `count` elements.
gpu_expression *fr_gpu_rows_anchor(gpu_lowering *lowering, const char *label, ferrule_dtype dtype, int64_t count,
                                   gpu_rows rows, const char *code);
// Whether one group for each row would leave most of the device idle for long.
bool fr_gpu_rows_are_too_long(const gpu_lowering *lowering, gpu_rows rows);
// Reduces each row, by FR_ADD, FR_MUL, FR_MAX or FR_MIN. `terms` is a function of (row, j).
gpu_expression *fr_gpu_join_rows(const char *label, fr_operation operation, gpu_expression *terms, gpu_rows rows);
// The same along the middle axis of an expression.
gpu_expression *fr_gpu_reduce(fr_operation operation, gpu_expression *x, fr_around around);

#endif

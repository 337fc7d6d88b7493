// Kernels that apply one tap of a sliding window to a run of results, for Col2Im and the less usual pools.
#ifndef CPU_KERNELS_WINDOW_H
#define CPU_KERNELS_WINDOW_H

#include "base/numbers.h"
#include "graph/tensor.h"

// How many of the `count` places from `start` on, which are `step` apart, lie before `limit`. The usual steps take no
// division.
static inline int64_t cpu_places_before(int64_t start, int64_t step, int64_t count, int64_t limit) {
    const int64_t room = fr_max(limit - start, 0);
    return fr_min(count, step == 1 ? room : step == 2 ? (room + 1) >> 1 : fr_ceil_div(room, step));
}

// Result i meets source[i * stride], whose index is index + i * index_step.
typedef struct cpu_tap_run {
    const void *source;
    int64_t count, stride;
    void *results;
    int64_t *indices; // of each result so far, or -1 before its first tap; may be NULL
    int64_t index, index_step;
    double power; // 0 for a plain sum
} cpu_tap_run;

typedef void cpu_tap_fn(const cpu_tap_run *run);

// Adds element i of each row of the source to element i * stride of the target's, in float32 or float64. Up to a vector
// after each row of the target is rewritten.
typedef struct cpu_tap_rows {
    bool is_double;
    const void *source;
    void *target;
    int64_t rows, count, target_row, stride;
} cpu_tap_rows;

typedef struct cpu_window_kernels {
    // For floats and bytes. Keeps the first greatest element, where a NaN is greatest.
    cpu_tap_fn *keep_greatest[FR_DTYPE_COUNT];
    // For floats. Adds the power of each magnitude to results in float64, where it seldom overflows.
    cpu_tap_fn *add_powers[FR_DTYPE_COUNT];
    void (*add_rows)(const cpu_tap_rows *rows);
} cpu_window_kernels;

#endif

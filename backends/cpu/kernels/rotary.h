// Rotary position embedding. Each pair (a, b) of a row becomes (a cos - b sin, a sin + b cos).
#ifndef CPU_KERNELS_ROTARY_H
#define CPU_KERNELS_ROTARY_H

#include <stdbool.h>
#include <stdint.h>

typedef struct cpu_rotated_rows {
    const char *x;
    char *y;
    const float *cos, *sin; // a number for each pair
    int64_t rows;
    int64_t x_stride, y_stride, cos_stride, sin_stride; // from row to row, in elements
    int64_t pairs, length;                              // the elements after the pairs are copied
    bool is_interleaved;                                // a pair is two neighbours, and not elements i and i + pairs
    bool is_float16;                                    // x and y are; otherwise they are float32
} cpu_rotated_rows;

typedef struct cpu_rotary_kernels {
    void (*rotate)(const cpu_rotated_rows *rows);
} cpu_rotary_kernels;

#endif

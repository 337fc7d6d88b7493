// Moving elements between layouts.
#ifndef CPU_KERNELS_COPY_H
#define CPU_KERNELS_COPY_H

#include <stdint.h>

// A matrix of elements that is copied from one pair of strides to another. Strides are in elements.
typedef struct cpu_plane {
    int64_t rows, columns;
    int64_t element_size; // 1, 2, 4, 8 or 16
    const char *source;
    int64_t source_row, source_column;
    char *target;
    int64_t target_row, target_column;
} cpu_plane;

typedef struct cpu_copy_kernels {
    void (*plane)(const cpu_plane *plane);
} cpu_copy_kernels;

#endif

// Determinants, by elimination with partial pivoting in float64.
#ifndef CPU_KERNELS_DETERMINANT_H
#define CPU_KERNELS_DETERMINANT_H

#include <stdint.h>

#include "ferrule/ferrule.h"

// Up to this size, each lane of a vector eliminates a matrix of its own.
#define CPU_SMALL_MATRIX 8
// A larger one is taken in blocks of this many columns.
#define CPU_ELIMINATED_COLUMNS 16

typedef struct cpu_determinant_kernels {
    // Takes `count` dense n x n matrices of float32 or float64. `scratch` has room for one of float64, whose rows are
    // padded to whole blocks.
    void (*determinants)(ferrule_dtype dtype, const void *matrices, int64_t count, int64_t n, void *results,
                         double *scratch);
} cpu_determinant_kernels;

#endif

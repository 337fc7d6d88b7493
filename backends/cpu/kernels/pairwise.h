// Kernels on pairs: distances between rows, and the one-against-one operators of ops/ml/pairwise.h.
#ifndef CPU_KERNELS_PAIRWISE_H
#define CPU_KERNELS_PAIRWISE_H

#include <stdbool.h>
#include <stdint.h>

// The kernel for distances takes columns in panels of this many vectors.
#define CPU_DISTANCE_VECTORS 2

// result[i][j] is the sum over k of (a[i][k] - b[k][j])^2, or its root. Each difference is taken, since expanding the
// square into a matrix product would lose small distances between large points. `panel` holds `columns` columns of b,
// in rows of CPU_DISTANCE_VECTORS whole vectors.
typedef struct cpu_distances {
    int64_t rows, columns, features;
    const void *a, *panel;
    int64_t a_stride;
    void *result;
    int64_t result_stride;
    bool takes_root;
} cpu_distances;

// `pairs` has a row for each sample. `scratch` has a vector for each class, or classes + 2 of them for `couple`.
typedef struct cpu_pairs {
    int64_t rows, classes;
    const float *pairs;
    void *result, *scratch;
} cpu_pairs;

typedef struct cpu_pairwise_kernels {
    void (*distances_f32)(const cpu_distances *distances);
    void (*distances_f64)(const cpu_distances *distances);
    void (*vote)(const cpu_pairs *pairs);
    void (*couple)(const cpu_pairs *pairs);
} cpu_pairwise_kernels;

#endif

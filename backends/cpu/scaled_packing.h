// The stages of packing B for the block-scaled GEMM, for a source that comes in parts.
#ifndef CPU_SCALED_PACKING_H
#define CPU_SCALED_PACKING_H

#include <stdatomic.h>

#include "cpu/scaled_matrix.h"

// The packed form starts with this. The factors follow, then where there are zeros, the panels, their faintest weights
// and the outliers.
typedef struct cpu_form_header {
    _Atomic int64_t outlier_count;
    atomic_bool is_unsuited;
} cpu_form_header;

typedef struct cpu_form_parts {
    cpu_form_header *header;
    float *factors;
    uint8_t *element_meets_zeros;
    atomic_uchar *meets_zeros;
    uint32_t *panels;
    uint8_t *faintest;
    cpu_scaled_outlier *outliers;
} cpu_form_parts;

typedef struct cpu_scaled_packing {
    const cpu_scaled_matrix *layout;
    cpu_form_parts form;
    // For each element of a run: the inverse of its factor, and the sums that the factor is made from.
    float *inverses, *roots, *counts;
    atomic_bool *is_seen; // a row that had only zeros in the sample has another value
} cpu_scaled_packing;

// Some columns of some elements of every run. `source` starts at the first of each, which begin a block and a vector.
typedef struct cpu_matrix_part {
    cpu_float_matrix source;
    int64_t first_k, K, first_n, N;
} cpu_matrix_part;

// The size of a row of B is judged from about this many groups of adjacent columns, which are evenly spread.
#define CPU_SAMPLE_GROUPS 8
#define CPU_SAMPLE_COLUMNS 32

// The distance from one such group to the next.
static inline int64_t cpu_sample_period(const cpu_scaled_packing *job) {
    return fr_max(CPU_SAMPLE_COLUMNS, job->layout->words.N / CPU_SAMPLE_GROUPS);
}

int64_t fr_cpu_packing_scratch_bytes(const cpu_scaled_matrix *layout);
// The form and the scratch memory start zeroed.
cpu_scaled_packing fr_cpu_start_packing(const cpu_scaled_matrix *layout, void *form, void *scratch);
// Each block of K goes through these three in turn. Threads may work on different blocks at once, and may also pack
// different columns.
void fr_cpu_measure_part(const cpu_scaled_packing *job, const cpu_matrix_part *p);
void fr_cpu_set_factors(const cpu_scaled_packing *job, int64_t first, int64_t count);
void fr_cpu_pack_part(const cpu_scaled_packing *job, const cpu_matrix_part *p);
void fr_cpu_finish_packing(const cpu_scaled_packing *job);

#endif

// B packed for the block-scaled GEMM of kernels/scaled.h, and that GEMM's loops around the micro-kernel.
#ifndef CPU_SCALED_MATRIX_H
#define CPU_SCALED_MATRIX_H

#include "cpu/matrix.h"

typedef struct cpu_scaled_matrix {
    // The panels, as a matrix of words. Its K counts their rows, so the functions of matrix.h give their sizes.
    cpu_matrix words;
    const cpu_scaled_format *format;
    int64_t runs, run_length; // the true K is their product
    // For scaling A; see cpu_scaling. All runs share them.
    const float *factors;
    const uint8_t *meets_zeros, *element_meets_zeros;
    const uint8_t *faintest;            // see kernels/scaled_faintest.h
    const cpu_scaled_outlier *outliers; // in the order of their columns
    int64_t outlier_count;
    // Or NULL. If it is set before a rotated matrix is packed, balancing also evens out these typical sizes of a run.
    const fr_calibration *calibration;
    bool skips_zeros; // see scaled_sparse.h
} cpu_scaled_matrix;

// ---- Packing ----

// The layout for the fastest kernel that takes any of `types`, with no panels yet.
cpu_scaled_matrix fr_cpu_scaled_layout(const cpu_target *target, unsigned types, const cpu_scaled_format *format,
                                       int64_t runs, int64_t run_length, int64_t N);
cpu_scaled_matrix fr_cpu_int16_layout(const cpu_target *target, int64_t runs, int64_t run_length, int64_t N);
cpu_scaled_matrix fr_cpu_int8_layout(const cpu_target *target, int64_t runs, int64_t run_length, int64_t N);

// Packs a weight in the layout that `matrix` has, or finds it packed. Each tap of the source is a run. If the weight
// does not suit the format, `matrix->words.panels` stays NULL.
fr_status fr_cpu_pack_scaled_weight(cpu_lowering *lowering, const cpu_matrix_source *source, cpu_scaled_matrix *matrix);

// A matrix in memory. Element i of run r of column n is at values[r * run_stride + i * k_stride + n * n_stride].
typedef struct cpu_float_matrix {
    const float *values;
    int64_t run_stride, k_stride, n_stride;
    const float *scale; // multiplies each column, or NULL
} cpu_float_matrix;

// The same in three parts, for a matrix in memory. The packed form holds no pointers, and starts zeroed.
int64_t fr_cpu_scaled_form_bytes(const cpu_scaled_matrix *layout);
fr_status fr_cpu_fill_scaled_form(const cpu_scaled_matrix *layout, const cpu_float_matrix *source, void *form);
// Points `matrix` into the form. Returns false, and leaves it, if the values did not suit the format.
bool fr_cpu_open_scaled_form(cpu_scaled_matrix *matrix, const void *form);

// The same for a B that is computed during the run. It allocates nothing, and `room` need not be zeroed.
int64_t fr_cpu_scaled_room_bytes(const cpu_scaled_matrix *layout);
bool fr_cpu_pack_scaled_in_room(cpu_scaled_matrix *matrix, const cpu_float_matrix *source, void *room);

// How precise its products are, for cpu_step_info.
static inline fr_precision cpu_scaled_precision(const cpu_scaled_matrix *matrix) {
    if (!matrix->words.panels) return FR_PRECISION_UNSET;
    return matrix->words.kernel->types == CPU_S8_S8 ? FR_PRECISION_INT8 : FR_PRECISION_F16;
}

// ---- On one thread ----

// Whether the matrix's kernel multiplies and adds a word in one instruction.
static inline bool cpu_scaled_has_vnni(const cpu_scaled_matrix *matrix) {
    return matrix->words.kernel->needs & (CPU_HAS_AVX512_VNNI | CPU_HAS_AVX_VNNI);
}

static inline int64_t cpu_scaled_run_words(const cpu_scaled_matrix *matrix) {
    return cpu_run_words(matrix->format, matrix->run_length);
}

static inline int64_t cpu_scaled_run_blocks(const cpu_scaled_matrix *matrix) {
    return fr_ceil_div(matrix->run_length, matrix->format->block);
}

// The bytes that each column has for its faintest weights.
static inline int64_t cpu_faintest_in_column(const cpu_scaled_matrix *matrix) {
    return matrix->format->is_rotated ? 0 : matrix->runs * cpu_scaled_run_blocks(matrix) * CPU_FAINTEST_ROWS;
}

// Whether any block of a scaled run has a remainder.
static inline bool cpu_run_has_remainder(const cpu_scaled_matrix *matrix, const uint32_t *run) {
    const cpu_scaled_format *format = matrix->format;
    const int64_t block_words = CPU_HEADER_WORDS + (uint32_t)format->block / (uint32_t)format->depth;
    for (int64_t k = 0, at = 0; k < matrix->run_length; k += format->block, at += block_words)
        if (header_at(run + at).remainder) return true;
    return false;
}

// Scales runs of A for this matrix. The members of `scaling` that follow from the matrix need not be set, and nor need
// the strides of a target or of remainders that have no gaps.
void fr_cpu_scale_rows(const cpu_scaled_matrix *matrix, cpu_scaling scaling);
// The outliers in these columns.
cpu_panel_outliers fr_cpu_find_outliers(const cpu_scaled_matrix *matrix, int64_t first, int64_t columns);
// As fr_cpu_gemm_panels, where `whole->a` is scaled, and so its stride and offsets count words. K and the number of
// runs are the matrix's. A matrix with several runs needs `whole->run_offsets`.
void fr_cpu_scaled_panels(const cpu_gemm *whole, const cpu_scaled_matrix *matrix, int64_t begin, int64_t end);

// ---- On all threads ----

// As fr_cpu_gemm_indirect, for an A that is scaled already. `rows` may be NULL.
void fr_cpu_prescaled_gemm(const cpu_context *context, const cpu_gemm *whole, const cpu_scaled_matrix *matrix,
                           const fr_view *rows);
// The same for a float32 A of one run. Each thread scales a block of rows at a time, into its part of `workspace`.
void fr_cpu_scaled_gemm(const cpu_context *context, const cpu_gemm *whole, const cpu_scaled_matrix *matrix,
                        const fr_view *rows, void *workspace);
// The size of that workspace, for up to this many rows.
int64_t fr_cpu_scaled_workspace_bytes(const cpu_scaled_matrix *matrix, int64_t rows, int threads);

#endif

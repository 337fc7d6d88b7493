// B, the right operand of a GEMM, packed into panels; and the GEMM's loops around the micro-kernel.
#ifndef CPU_MATRIX_H
#define CPU_MATRIX_H

#include "base/numbers.h"
#include "cpu/lowering.h"

// Panel p holds the columns from p * panel_width on, as K contiguous rows. The last panel may be narrower, and is
// padded with zeros to whole vectors. The layout does not depend on M, so one packed copy serves every signature.
//
//          B[K, N]                          in memory
//   +-------+-------+---+
//   | panel | panel | 2 |0        panel 0: row 0, row 1, ... row K - 1
//   |   0   |   1   |   |0   ->   panel 1: row 0, row 1, ... row K - 1
//   |       |       |   |0        panel 2: row 0, row 1, ... row K - 1
//   +-------+-------+---+
typedef struct cpu_matrix {
    const cpu_target *target;
    const cpu_microkernel *kernel;
    const void *panels;
    int64_t K, N, panel_width;
} cpu_matrix;

// The layout for the fastest kernel that takes any of `types` (see fr_cpu_find_microkernel), with no panels yet.
cpu_matrix fr_cpu_typed_layout(const cpu_target *target, unsigned types, int64_t K, int64_t N);
// The same for float32.
cpu_matrix fr_cpu_matrix_layout(const cpu_target *target, int64_t K, int64_t N);
// The type of the elements of a matrix of floats.
static inline ferrule_dtype cpu_matrix_dtype(const cpu_matrix *matrix) {
    cpu_gemm_types types = matrix->kernel->types;
    return types == CPU_F32_F16 ? FERRULE_FLOAT16 : types == CPU_F32_BF16 ? FERRULE_BFLOAT16 : FERRULE_FLOAT32;
}
int64_t fr_cpu_matrix_bytes(const cpu_matrix *matrix);
int64_t fr_cpu_panel_count(const cpu_matrix *matrix);
// The cost of multiplying this many rows by float32 panels of this size, as fr_cpu_parallel counts it.
static inline int64_t cpu_gemm_cost(int64_t rows, int64_t bytes) {
    return rows * bytes / ((int64_t)sizeof(float) * CPU_MULTIPLIES_PER_COST);
}

// A stride for rows of this many floats that is an odd number of cache lines, which spreads the rows over all the
// cache's sets.
static inline int64_t cpu_odd_stride(int64_t floats) {
    return fr_round_up(floats, CPU_MAX_LANES) | CPU_MAX_LANES;
}

typedef struct cpu_panel {
    int64_t first, N; // its first column in the matrix, and its number of columns
    int64_t width;    // with its padding
    int64_t offset;   // in elements, from the first panel
} cpu_panel;

cpu_panel fr_cpu_panel(const cpu_matrix *matrix, int64_t index);
// Packs one panel of a float32 matrix into `panels`. See `pack` in gemm.h; `scale` has one entry for each column.
void fr_cpu_pack_panel(const cpu_matrix *matrix, int64_t index, const float *source, int64_t k_stride, int64_t n_stride,
                       const float *scale, void *panels);

// A [K, N] matrix within a weight, and how to pack it.
typedef struct cpu_matrix_source {
    const fr_weight *weight;
    int64_t first; // the matrix's first element in the weight
    int64_t K, N;
    bool transposed; // it is stored as [N, K]
    // If above 1, K is stored as [channels, taps], as a convolution's filters are. Packing puts the taps outermost,
    // which is the order of a channels-last input.
    int64_t taps;
    const float *scale; // multiplies each column, or NULL
} cpu_matrix_source;

// The source for a constant edge whose last two axes are the matrix, or its transpose, and whose others are 1.
// It looks through a folded Transpose or Cast to the stored weight.
cpu_matrix_source fr_cpu_matrix_source(const fr_edge *edge, int64_t K, int64_t N, bool transposed);
// As fr_cpu_recipe, for a packed form of this source.
fr_key fr_cpu_matrix_recipe(const char *kind, int64_t variant, const cpu_matrix_source *source);
// Packs a weight, or finds it packed.
fr_status fr_cpu_pack_weight(cpu_lowering *lowering, const cpu_matrix_source *source, cpu_matrix *matrix);

// Moves C, the bias and the residual on by this many columns.
static inline void cpu_gemm_skip_columns(cpu_gemm *gemm, int64_t columns) {
    gemm->c += columns;
    if (gemm->bias) gemm->bias += columns;
    if (gemm->epilogue.residual) gemm->epilogue.residual += columns;
}
// The micro-kernel's arguments for one panel. `whole` describes A, C, the bias and the epilogue at column 0.
cpu_gemm fr_cpu_panel_gemm(const cpu_gemm *whole, const cpu_matrix *matrix, int64_t index);
// Calls the matrix's micro-kernel, once it has filled in the members of `gemm` that follow from the matrix's target.
static inline void cpu_run_microkernel(const cpu_matrix *matrix, cpu_gemm *gemm) {
    gemm->gemv_splits_k = matrix->target->tuning->gemv_splits_k;
    matrix->kernel->gemm(gemm);
}
// Multiplies by panels `begin` to `end - 1` on the calling thread. Each panel is prefetched during the one before, and
// `whole->prefetch` during the last. If `whole` has no run offsets, its K is taken from the matrix.
void fr_cpu_gemm_panels(const cpu_gemm *whole, const cpu_matrix *matrix, int64_t begin, int64_t end);
// The whole GEMM, blocked for the caches and spread over the threads.
void fr_cpu_gemm_parallel(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix);
// The same for an indirect A. Row i starts at whole->a plus the offset of element i of the view `rows`.
void fr_cpu_gemm_indirect(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                          const fr_view *rows);
// The offsets of `count` elements of such a view, from its element number `first` on.
void fr_cpu_locate_rows(const fr_view *rows, int64_t first, int64_t count, int64_t *offsets);
// The GEMM for `count` of its rows, from `first` on. If the view `rows` is not NULL, their offsets go in `offsets`.
cpu_gemm fr_cpu_gemm_rows(const cpu_gemm *whole, const fr_view *rows, int64_t first, int64_t count, int64_t *offsets);
// How many threads are worth waking for a GEMM of this many rows.
int fr_cpu_gemm_threads(const cpu_context *context, int64_t rows, const cpu_matrix *matrix);

// What a thread will probably do after `task`, which it should prefetch for. Each thread works through a contiguous
// share of a loop's `count` tasks. After its last one it starts on the same share of the next loop.
typedef struct cpu_next_task {
    int64_t task;
    bool in_next_loop;
} cpu_next_task;

cpu_next_task fr_cpu_next_task(int64_t task, int64_t count, int threads);
// Moves the start of the GEMM's prefetch to the `part`th of `parts` equal parts of it.
void fr_cpu_prefetch_share(cpu_gemm *gemm, int64_t part, int64_t parts);
// Points the prefetch at the next task's panels, where tasks are numbered by block of rows and then by group of panels.
// In the next loop, that is a share of what the GEMM prefetches already.
void fr_cpu_prefetch_next_task(cpu_gemm *gemm, const cpu_matrix *matrix, cpu_next_task next, int64_t groups,
                               int64_t group_panels);

// The weights that a later step starts with, for a step to prefetch as it ends.
typedef struct cpu_next_weights {
    const void *weights;
    int64_t bytes;
} cpu_next_weights;

// Chains the steps that have weights, so that each prefetches the next one's. The previous caller's `next_weights` is
// set to `weights`. This caller's, which is part of its step's parameters, will be set by the next call.
void fr_cpu_link_prefetch(cpu_lowering *lowering, const void *weights, int64_t bytes, cpu_next_weights *next_weights);

#endif

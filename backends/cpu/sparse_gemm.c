#include "cpu/sparse_gemm.h"

#include <math.h>

#include "cpu/epilogue.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/sparse.h"
#include "cpu/weight_pieces.h"
#include "ops/op.h"

#define LOOK_BACK 4 // nodes between a ReLU and the GEMM
#define SAMPLED_ROWS 12
#define SAMPLED_FLOATS 256 // of each

static bool follows_relu(const fr_edge *edge, int depth) {
    const fr_node *node = edge->producer;
    fr_activation activation;
    if (!node) return false;
    if (fr_activation_of(node, &activation)) return activation.kind == FR_ACT_CLAMP && activation.alpha == 0;
    if (depth == 0) return false;
    if (fr_node_is(node, OP_Mul) && follows_relu(node->inputs[1], depth - 1)) return true;
    bool keeps_zeros = node->op->flags & FR_OP_RESHAPE || fr_node_is(node, OP_Concat) || fr_node_is(node, OP_Mul) ||
                       fr_node_is(node, OP_Transpose) || fr_node_is(node, OP_Slice);
    return keeps_zeros && follows_relu(node->inputs[0], depth - 1);
}

bool fr_cpu_follows_relu(const fr_edge *edge) {
    return follows_relu(edge, LOOK_BACK);
}

bool fr_cpu_expects_zeros(const cpu_lowering *lowering, const fr_edge *a, int64_t rows, const cpu_matrix *matrix) {
    const cpu_target *target = lowering->target;
    const int lanes = target->isa.lanes;
    return matrix->kernel->types == CPU_F32_F32 && matrix->panel_width == target->isa.sparse->panel_vectors * lanes &&
           matrix->N % lanes == 0 && matrix->N >= target->blocking->sparse.min_vectors * lanes &&
           matrix->K >= target->blocking->sparse.min_k && rows >= target->blocking->sparse.min_rows &&
           fr_cpu_follows_relu(a);
}

// A sum that overflows counts as not finite, which only costs speed.
static fr_status check_finite(const void *context, void *bytes) {
    const cpu_matrix *matrix = context;
    cpu_reduced_slices all = {CPU_SUM, FERRULE_FLOAT32, matrix->panels, 1,
                              fr_cpu_matrix_bytes(matrix) / (int64_t)sizeof(float)};
    float sum;
    matrix->target->isa.reduce->reduce(&all, false, &sum);
    *(bool *)bytes = isfinite(sum);
    return NULL;
}

fr_status fr_cpu_can_skip_zeros(cpu_lowering *lowering, const fr_edge *a, int64_t rows, const cpu_matrix_source *source,
                                const cpu_matrix *matrix, bool *can) {
    *can = false;
    if (!fr_cpu_expects_zeros(lowering, a, rows, matrix)) return NULL;
    const void *bytes;
    FR_TRY(fr_cpu_prepare(lowering, source->weight, fr_cpu_matrix_recipe("finite", 0, source), sizeof *can,
                          check_finite, matrix, &bytes));
    *can = *(const bool *)bytes;
    return NULL;
}

// A task is one block of rows and one group of panels.
typedef struct sparse_job {
    cpu_gemm whole; // with its runs filled in
    const cpu_matrix *matrix;
    const fr_view *rows;
    int64_t row_blocks, panels, groups;
    int64_t l1_floats; // for a block of B
} sparse_job;

static void locate_rows(const sparse_job *job, int64_t first, int64_t count, int64_t *offsets) {
    if (job->rows)
        fr_cpu_locate_rows(job->rows, first, count, offsets);
    else
        for (int64_t i = 0; i < count; i++) offsets[i] = (first + i) * job->whole.a_stride;
}

static double sample_density(const sparse_job *job) {
    const cpu_gemm *whole = &job->whole;
    const cpu_target *target = job->matrix->target;
    int64_t length = fr_min(whole->K, SAMPLED_FLOATS), pieces = whole->K / length, nonzero = 0;
    for (int64_t i = 0; i < SAMPLED_ROWS; i++) {
        int64_t offset;
        locate_rows(job, (2 * i + 1) * whole->M / (2 * SAMPLED_ROWS + 1), 1, &offset);
        offset += whole->run_offsets[i % whole->runs] + i % pieces * length;
        nonzero += target->isa.sparse->count_nonzero(whole->a + offset, length);
    }
    return (double)nonzero / (double)(SAMPLED_ROWS * length);
}

// Takes a block, whose rows and columns are set, through all of K. `next_panels` is prefetched at the end.
static void multiply_along_k(const sparse_job *job, cpu_sparse_block block, int64_t first_panel,
                             const cpu_epilogue *epilogue, const float *next_panels) {
    const cpu_gemm *whole = &job->whole;
    const cpu_matrix *matrix = job->matrix;
    const int64_t lanes = matrix->target->isa.lanes, columns = block.vectors * lanes;
    const int64_t depth = fr_clamp(job->l1_floats / columns / lanes * lanes, lanes, CPU_SPARSE_MAX_K);
    const int64_t panels = fr_ceil_div(columns, matrix->panel_width);
    for (int64_t i = 0; i < panels; i++)
        block.b[i] = (const float *)matrix->panels + fr_cpu_panel(matrix, first_panel + i).offset;
    for (int64_t run = 0; run < whole->runs; run++) {
        for (int64_t k = 0; k < whole->K; k += depth) {
            block.a = whole->a + whole->run_offsets[run] + k;
            block.K = fr_min(depth, whole->K - k);
            block.next_b = block.K * matrix->panel_width;
            if (run + 1 == whole->runs && k + block.K == whole->K) {
                block.epilogue = *epilogue;
                block.next_b = ((intptr_t)next_panels - (intptr_t)block.b[0]) / (int64_t)sizeof(float);
            }
            matrix->target->isa.sparse->multiply(&block);
            block.accumulate = true;
            for (int64_t i = 0; i < panels; i++)
                block.b[i] += block.K * fr_min(matrix->panel_width, columns - i * matrix->panel_width);
        }
    }
}

static void multiply_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const sparse_job *job = context;
    const cpu_gemm *whole = &job->whole;
    const cpu_matrix *matrix = job->matrix;
    const int64_t row_block = task / job->groups, group = task % job->groups;
    const int64_t row = whole->M * row_block / job->row_blocks,
                  rows = whole->M * (row_block + 1) / job->row_blocks - row;
    const int64_t first_panel = job->panels * group / job->groups, end_panel = job->panels * (group + 1) / job->groups;
    const int64_t column = first_panel * matrix->panel_width;
    const int64_t columns = fr_min(end_panel * matrix->panel_width, matrix->N) - column;

    int64_t offsets[CPU_MAX_BLOCK_ROWS + CPU_SPARSE_LOOK_AHEAD];
    locate_rows(job, row, rows, offsets);
    for (int64_t i = 0; i < CPU_SPARSE_LOOK_AHEAD; i++) offsets[rows + i] = offsets[i] + CPU_SPARSE_MAX_K;
    cpu_sparse_block block = {.M = rows,
                              .vectors = (int)(columns / matrix->target->isa.lanes),
                              .row_offsets = offsets,
                              .c = whole->c + row * whole->c_stride + column,
                              .c_stride = whole->c_stride,
                              .bias = whole->bias ? whole->bias + column : NULL};
    const float *next_panels = matrix->panels;
    if (group + 1 < job->groups)
        next_panels += fr_cpu_panel(matrix, end_panel).offset;
    else if (row_block + 1 == job->row_blocks && whole->prefetch)
        next_panels = whole->prefetch;
    cpu_epilogue epilogue = cpu_epilogue_from(whole->epilogue, row, column), none = {0};
    fr_activation_kind kind = epilogue.activation.kind;
    bool is_applied = kind == FR_ACT_IDENTITY || (kind == FR_ACT_CLAMP && !epilogue.residual_last);
    multiply_along_k(job, block, first_panel, is_applied ? &epilogue : &none, next_panels);
    if (!is_applied) matrix->target->isa.gemm->epilogue(&epilogue, block.c, block.c_stride, rows, columns);
}

// A group has two panels, which fit in L1 at about the full depth. An odd one joins a group if there are registers for
// it, and is otherwise the first group.
static int64_t count_groups(const sparse_job *job) {
    const cpu_sparse_kernels *kernels = job->matrix->target->isa.sparse;
    return fr_max(job->panels / 2, fr_ceil_div(job->panels, kernels->max_vectors / kernels->panel_vectors));
}

bool fr_cpu_gemm_sparse(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                        const fr_view *rows, bool beside_winograd) {
    static const int64_t one_run[] = {0};
    const cpu_blocking *blocking = matrix->target->blocking;
    sparse_job job = {*whole, matrix, rows, .panels = fr_cpu_panel_count(matrix)};
    if (!whole->run_offsets) {
        job.whole.run_offsets = one_run;
        job.whole.runs = 1;
        job.whole.K = matrix->K;
    }
    double max_density = beside_winograd ? blocking->sparse.max_density_beside_winograd : blocking->sparse.max_density;
    if (whole->M < blocking->sparse.min_rows || sample_density(&job) > max_density) return false;
    job.l1_floats =
        (int64_t)(blocking->sparse.l1_share * (double)matrix->target->processor.l1_bytes) / (int64_t)sizeof(float);
    job.groups = count_groups(&job);
    int64_t worth = whole->M * matrix->K / 2 * matrix->N / blocking->gemm.cost_per_thread;
    int threads = (int)fr_clamp(worth, 1, context->threads);
    job.row_blocks = fr_ceil_div(whole->M, blocking->sparse.rows);
    while (job.row_blocks * job.groups % threads &&
           job.row_blocks * job.groups < blocking->gemm.tasks_per_thread * threads &&
           whole->M / (job.row_blocks + 1) >= blocking->sparse.min_rows)
        job.row_blocks++;
    fr_pool_for(context->pool, threads, job.row_blocks * job.groups, multiply_task, &job);
    return true;
}

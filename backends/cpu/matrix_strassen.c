// The loops around Strassen's method. K is cut into blocks, and each block is one parallel loop. A task is one block of
// rows times two panels. A thread makes the operands of a block of rows when it first needs them, and keeps them for
// its next tasks.
#include "cpu/matrix_strassen.h"

#include "cpu/kernels/gemm_strassen.h"
#include "cpu/weight_pieces.h"

static int64_t block_k(const cpu_matrix *matrix) {
    int64_t parts = fr_ceil_div(matrix->K, matrix->target->blocking->strassen.k);
    return fr_round_up(fr_ceil_div(matrix->K, parts), CPU_STRASSEN_K_MULTIPLE);
}

static int64_t count_groups(const cpu_matrix *matrix) {
    return fr_ceil_div(fr_cpu_panel_count(matrix), 2);
}

static const float *panel_from(const cpu_matrix *matrix, int64_t panel, int64_t k) {
    return (const float *)matrix->panels + (panel * matrix->K + k) * matrix->panel_width;
}

// ---- A thread's block of rows ----

// The workspace starts with this. The operands follow, and then the kernel's scratch memory.
typedef struct row_block {
    int64_t number; // of the block that is held, or -1
    cpu_strassen_rows pairs;
    int rows[CPU_MAX_BLOCK_ROWS / 2];
} row_block;

enum { HEADER_FLOATS = (sizeof(row_block) / FR_ALIGNMENT + 1) * FR_ALIGNMENT / sizeof(float) };

static int64_t operand_floats(const cpu_matrix *matrix, int64_t block_rows) {
    return cpu_odd_stride(fr_round_up(block_rows / 2, matrix->kernel->tile_rows) * block_k(matrix) / 2);
}

static int64_t workspace_floats(const cpu_matrix *matrix, int64_t block_rows) {
    int64_t scratch = (block_k(matrix) + CPU_STRASSEN_KEPT * (block_rows / 2)) * matrix->panel_width;
    return HEADER_FLOATS + CPU_STRASSEN_PRODUCTS * operand_floats(matrix, block_rows) + cpu_odd_stride(scratch);
}

typedef struct gemm_job {
    const cpu_gemm *whole;
    const cpu_matrix *matrix;
    const bool *passed;
    float *workspace;
    int64_t thread_floats, groups;
    int threads;
    int64_t block_rows, row_blocks;
    int64_t first_k, K; // of the current loop
} gemm_job;

static row_block *block_of(const gemm_job *job, int thread) {
    return (row_block *)(job->workspace + thread * job->thread_floats);
}

static void pair_rows(const gemm_job *job, const cpu_gemm *part, row_block *block) {
    block->pairs =
        (cpu_strassen_rows){(float *)block + HEADER_FLOATS, operand_floats(job->matrix, job->block_rows), block->rows};
    for (int row = 0; row + 1 < part->M; row += 2)
        job->matrix->target->isa.gemm_strassen->add_pair(&block->pairs, row, part->a + row * part->a_stride,
                                                         part->a_stride, job->K);
}

// ---- Running ----

// The micro-kernel's arguments for the current block of K of one panel.
static cpu_gemm panel_gemm(const gemm_job *job, const cpu_gemm *part, int64_t panel) {
    cpu_gemm gemm = fr_cpu_panel_gemm(part, job->matrix, panel);
    gemm.K = job->K;
    gemm.a += job->first_k;
    gemm.b = panel_from(job->matrix, panel, job->first_k);
    if (job->first_k) gemm.accumulate = true;
    if (job->first_k + job->K < job->matrix->K) gemm.epilogue = (cpu_epilogue){0};
    return gemm;
}

// Each run of rows between the pairs takes the ordinary kernel.
static void multiply_unpaired_rows(const gemm_job *job, cpu_gemm gemm, const cpu_strassen_rows *pairs) {
    gemm.prefetch = (const float *)gemm.b + job->matrix->K * job->matrix->panel_width;
    gemm.prefetch_bytes = pairs->count ? 0 : job->K * job->matrix->panel_width * (int64_t)sizeof(float);
    for (int64_t i = 0, first = 0; i <= pairs->count; i++) {
        int64_t end = i < pairs->count ? pairs->rows[i] : gemm.M;
        if (end > first) {
            cpu_gemm run = fr_cpu_gemm_rows(&gemm, NULL, first, end - first, NULL);
            cpu_run_microkernel(job->matrix, &run);
        }
        first = end + 2;
    }
}

static void multiply_task(const void *context, int64_t task, int thread) {
    const gemm_job *job = context;
    const cpu_matrix *matrix = job->matrix;
    int64_t number = task / job->groups, group = task % job->groups, row = number * job->block_rows;
    cpu_gemm part = fr_cpu_gemm_rows(job->whole, NULL, row, fr_min(job->block_rows, job->whole->M - row), NULL);
    if (!job->passed[group]) { // the first loop covers all of K
        if (!job->first_k)
            fr_cpu_gemm_panels(&part, matrix, 2 * group, fr_min(2 * group + 2, fr_cpu_panel_count(matrix)));
        return;
    }
    cpu_gemm left = panel_gemm(job, &part, 2 * group), right = panel_gemm(job, &part, 2 * group + 1);
    row_block *block = block_of(job, thread);
    if (block->number != number) pair_rows(job, &left, block);
    block->number = number;

    cpu_next_task next = fr_cpu_next_task(task, job->row_blocks * job->groups, job->threads);
    int64_t next_k = job->first_k + (next.in_next_loop ? job->K : 0);
    fr_cpu_prefetch_share(&left, next.task % job->groups, job->groups);
    if (next_k < matrix->K) {
        left.prefetch = panel_from(matrix, next.task % job->groups * 2, next_k);
        left.prefetch_bytes = job->K * matrix->panel_width * (int64_t)sizeof(float);
    }
    // The tasks of a block share the prefetching of the next one's rows, if those are contiguous.
    int64_t later_floats = part.a_stride == job->K ? fr_min(part.M, job->whole->M - row - part.M) * job->K : 0;
    block->pairs.upcoming_floats = later_floats / job->groups;
    block->pairs.upcoming = later_floats ? part.a + part.M * job->K + group * block->pairs.upcoming_floats : NULL;
    float *scratch = block->pairs.operands + CPU_STRASSEN_PRODUCTS * block->pairs.operand_floats;
    matrix->target->isa.gemm_strassen->multiply(&left, right.b, &block->pairs, scratch);
    if (2 * block->pairs.count == part.M) return;
    multiply_unpaired_rows(job, left, &block->pairs);
    multiply_unpaired_rows(job, right, &block->pairs);
}

bool fr_cpu_strassen_gemm(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                          const cpu_strassen_gemm *plan) {
    const cpu_blocking *blocking = matrix->target->blocking;
    if (!plan->passed || whole->M < blocking->strassen.min_rows) return false;
    int threads = fr_cpu_gemm_threads(context, whole->M, matrix);
    gemm_job job = {whole,
                    matrix,
                    plan->passed,
                    cpu_at(context, plan->workspace),
                    workspace_floats(matrix, plan->block_rows),
                    count_groups(matrix),
                    threads};
    // Threads take different rows if each gets enough. Otherwise they take different panels, and each pairs the same
    // rows.
    int64_t blocks = fr_ceil_div(whole->M, plan->block_rows), even = fr_round_up(blocks, threads);
    if (whole->M / even >= blocking->strassen.min_rows) blocks = even;
    if (blocks * matrix->N < threads * blocking->strassen.min_columns) return false;
    job.block_rows =
        fr_min(fr_round_up(fr_ceil_div(whole->M, blocks), 2 * matrix->kernel->tile_rows), plan->block_rows);
    job.row_blocks = fr_ceil_div(whole->M, job.block_rows);
    for (; job.first_k < matrix->K; job.first_k += job.K) {
        job.K = fr_min(block_k(matrix), matrix->K - job.first_k);
        for (int thread = 0; thread < threads; thread++) block_of(&job, thread)->number = -1;
        fr_pool_for(context->pool, threads, job.row_blocks * job.groups, multiply_task, &job);
    }
    return true;
}

// ---- Planning ----

typedef struct checking {
    const ferrule_device *device;
    const cpu_matrix *matrix;
    bool *passed;
} checking;

static void check_group(const void *context, int64_t group, int thread) {
    (void)thread;
    const checking *job = context;
    const cpu_matrix *matrix = job->matrix;
    bool passed = true;
    for (int64_t k = 0, step = block_k(matrix); k < matrix->K && passed; k += step)
        passed = matrix->target->isa.gemm_strassen->check_panels(
            panel_from(matrix, 2 * group, k), panel_from(matrix, 2 * group + 1, k), fr_min(step, matrix->K - k));
    job->passed[group] = passed;
}

static fr_status check_groups(const void *context, void *bytes) {
    checking job = *(const checking *)context;
    job.passed = bytes;
    fr_pool_for(job.device->pool, job.device->settings->threads, job.matrix->N / (2 * job.matrix->panel_width),
                check_group, &job);
    return NULL;
}

static bool may_gain(const cpu_matrix *matrix, int64_t rows) {
    const cpu_target *target = matrix->target;
    return target->may_use_winograd && target->tuning->has_separate_adders && target->isa.gemm_strassen->multiply &&
           matrix->kernel->types == CPU_F32_F32 && matrix->K % CPU_STRASSEN_K_MULTIPLE == 0 &&
           matrix->panel_width == matrix->kernel->tile_vectors * target->isa.lanes &&
           rows >= target->blocking->strassen.min_rows && matrix->K >= target->blocking->strassen.min_k &&
           matrix->N >= target->blocking->strassen.min_columns;
}

fr_status fr_cpu_plan_strassen_gemm(cpu_lowering *lowering, const cpu_matrix_source *source, const cpu_matrix *matrix,
                                    int64_t rows, cpu_strassen_gemm *plan) {
    *plan = (cpu_strassen_gemm){0};
    if (!may_gain(matrix, rows)) return NULL;
    const cpu_blocking *blocking = matrix->target->blocking;
    const void *bytes;
    FR_TRY(fr_cpu_prepare(lowering, source->weight, fr_cpu_matrix_recipe("strassen panels", 0, source),
                          count_groups(matrix) * (int64_t)sizeof(bool), check_groups,
                          &(checking){lowering->device, matrix}, &bytes));
    const bool *passed = bytes;
    int64_t columns = 0;
    for (int64_t group = 0; group < count_groups(matrix); group++) columns += passed[group] * 2 * matrix->panel_width;
    if (columns < blocking->strassen.min_columns) return NULL;
    plan->passed = passed;
    plan->block_rows = fr_min(fr_round_up(rows, 2), blocking->strassen.rows);
    return fr_cpu_temporary(lowering,
                            lowering->threads * workspace_floats(matrix, plan->block_rows) * (int64_t)sizeof(float),
                            &plan->workspace);
}

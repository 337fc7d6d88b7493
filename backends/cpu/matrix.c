// GEMM with a packed matrix: blocking for the caches, prefetching, and the division among threads.
#include "cpu/matrix.h"

cpu_matrix fr_cpu_typed_layout(const cpu_target *target, unsigned types, int64_t K, int64_t N) {
    const cpu_microkernel *kernel = fr_cpu_find_microkernel(target->processor.features, types);
    int64_t vectors = fr_max(1, fr_ceil_div(N, target->isa.lanes));
    // The panels are balanced: 5 vectors become 3 and 2, and not 4 and 1.
    int64_t panels = fr_ceil_div(vectors, kernel->tile_vectors);
    return (cpu_matrix){target, kernel, NULL, K, N, fr_ceil_div(vectors, panels) * target->isa.lanes};
}

cpu_matrix fr_cpu_matrix_layout(const cpu_target *target, int64_t K, int64_t N) {
    return fr_cpu_typed_layout(target, CPU_F32_F32, K, N);
}

int64_t fr_cpu_matrix_bytes(const cpu_matrix *matrix) {
    return matrix->K * fr_round_up(matrix->N, matrix->target->isa.lanes) * matrix->kernel->b_bytes;
}

int64_t fr_cpu_panel_count(const cpu_matrix *matrix) {
    return fr_ceil_div(matrix->N, matrix->panel_width);
}

cpu_panel fr_cpu_panel(const cpu_matrix *matrix, int64_t index) {
    int64_t first = index * matrix->panel_width, N = fr_min(matrix->panel_width, matrix->N - first);
    int64_t width = (N + matrix->target->isa.lanes - 1) & -matrix->target->isa.lanes;
    return (cpu_panel){first, N, width, first * matrix->K};
}

void fr_cpu_pack_panel(const cpu_matrix *matrix, int64_t index, const float *source, int64_t k_stride, int64_t n_stride,
                       const float *scale, void *panels) {
    cpu_panel panel = fr_cpu_panel(matrix, index);
    matrix->target->isa.gemm->pack(source + panel.first * n_stride, k_stride, n_stride, matrix->K, panel.N,
                                   scale ? scale + panel.first : NULL, (float *)panels + panel.offset, panel.width);
}

cpu_gemm fr_cpu_panel_gemm(const cpu_gemm *whole, const cpu_matrix *matrix, int64_t index) {
    cpu_panel panel = fr_cpu_panel(matrix, index);
    cpu_gemm gemm = *whole;
    if (!gemm.run_offsets) gemm.K = matrix->K;
    gemm.N = panel.N;
    gemm.b = (const char *)matrix->panels + panel.offset * matrix->kernel->b_bytes;
    gemm.b_stride = panel.width;
    cpu_gemm_skip_columns(&gemm, panel.first);
    return gemm;
}

// K is cut into blocks, so that a block of the panel, the next one and the rows of A stay in L2 together. K has `units`
// units of `unit` elements, and a block has `step` units. A unit is one run if A has runs, and else one element.
typedef struct k_blocks {
    int64_t unit, units, step;
} k_blocks;

static k_blocks block_k(const cpu_gemm *whole, const cpu_matrix *matrix) {
    k_blocks blocks = {whole->run_offsets ? whole->K : 1, whole->run_offsets ? whole->runs : matrix->K};
    const cpu_target *target = matrix->target;
    int64_t row_bytes = matrix->kernel->tile_vectors * target->isa.lanes * (int64_t)sizeof(float);
    int64_t limit = target->processor.l2_bytes / target->blocking->gemm.k_block_l2_parts / row_bytes;
    bool reused = whole->M > matrix->kernel->tile_rows;
    int64_t parts = reused && matrix->K > limit ? fr_ceil_div(matrix->K, limit) : 1;
    blocks.step = fr_round_up(fr_ceil_div(blocks.units, parts), parts > 1 && !whole->run_offsets ? CPU_MAX_LANES : 1);
    return blocks;
}

static void narrow_to_k_block(cpu_gemm *gemm, const cpu_matrix *matrix, const k_blocks *blocks, int64_t first) {
    int64_t count = fr_min(blocks->step, blocks->units - first);
    gemm->b = (const char *)gemm->b + first * blocks->unit * gemm->b_stride * matrix->kernel->b_bytes;
    if (gemm->run_offsets) {
        gemm->run_offsets += first;
        gemm->runs = count;
    } else {
        gemm->a += first;
        gemm->K = count;
    }
    if (first > 0) gemm->accumulate = true;
    if (first + count < blocks->units) gemm->epilogue = (cpu_epilogue){0};
}

void fr_cpu_gemm_panels(const cpu_gemm *whole, const cpu_matrix *matrix, int64_t begin, int64_t end) {
    k_blocks blocks = block_k(whole, matrix);
    int64_t row_bytes = matrix->panel_width * matrix->kernel->b_bytes,
            block_bytes = blocks.step * blocks.unit * row_bytes;
    for (int64_t first = 0; first < blocks.units; first += blocks.step) {
        for (int64_t panel = begin; panel < end; panel++) {
            cpu_gemm gemm = fr_cpu_panel_gemm(whole, matrix, panel);
            if (blocks.step < blocks.units) narrow_to_k_block(&gemm, matrix, &blocks, first);
            int64_t next_panel = panel + 1 < end ? panel + 1 : begin;
            int64_t next_first = panel + 1 < end ? first : first + blocks.step;
            gemm.prefetch_bytes = fr_min(whole->prefetch_bytes, block_bytes);
            if (next_first < blocks.units) {
                cpu_panel next = fr_cpu_panel(matrix, next_panel);
                gemm.prefetch = (const char *)matrix->panels +
                                (next.offset + next_first * blocks.unit * next.width) * matrix->kernel->b_bytes;
                gemm.prefetch_bytes = block_bytes;
            }
            cpu_run_microkernel(matrix, &gemm);
        }
    }
}

// Tasks are numbered by row block and then by group of panels, so a thread's share walks the weights in order.
typedef struct gemm_job {
    const cpu_gemm *whole;
    const cpu_matrix *matrix;
    const fr_view *rows;
    int64_t block_rows, row_blocks;
    int64_t panels, group_panels, groups;
    int threads;
} gemm_job;

void fr_cpu_locate_rows(const fr_view *rows, int64_t first, int64_t count, int64_t *offsets) {
    int last = rows->shape.rank - 1;
    for (int64_t done = 0; done < count;) {
        int64_t offset = fr_view_locate(rows, last + 1, first + done);
        int64_t end = fr_min(count, done + rows->shape.dims[last] - (first + done) % rows->shape.dims[last]);
        for (; done < end; done++, offset += rows->strides[last]) offsets[done] = offset;
    }
}

cpu_gemm fr_cpu_gemm_rows(const cpu_gemm *whole, const fr_view *rows, int64_t first, int64_t count, int64_t *offsets) {
    cpu_gemm part = *whole;
    part.M = count;
    part.c += first * part.c_stride;
    if (part.epilogue.residual) part.epilogue.residual += first * part.epilogue.residual_stride;
    if (rows) {
        fr_cpu_locate_rows(rows, first, count, offsets);
        part.row_offsets = offsets;
    } else if (part.row_offsets) {
        part.row_offsets += first;
    } else {
        part.a += first * part.a_stride;
    }
    return part;
}

cpu_next_task fr_cpu_next_task(int64_t task, int64_t count, int threads) {
    int64_t share = fr_ceil_div((task + 1) * threads, count) - 1;
    bool is_last = task + 1 == count * (share + 1) / threads;
    return (cpu_next_task){is_last ? count * share / threads : task + 1, is_last};
}

void fr_cpu_prefetch_share(cpu_gemm *gemm, int64_t part, int64_t parts) {
    int64_t skipped = gemm->prefetch_bytes * part / parts / FR_ALIGNMENT * FR_ALIGNMENT;
    if (!skipped) return;
    gemm->prefetch = (const char *)gemm->prefetch + skipped;
    gemm->prefetch_bytes -= skipped;
}

void fr_cpu_prefetch_next_task(cpu_gemm *gemm, const cpu_matrix *matrix, cpu_next_task next, int64_t groups,
                               int64_t group_panels) {
    if (next.in_next_loop) {
        fr_cpu_prefetch_share(gemm, next.task % groups, groups);
        return;
    }
    int64_t offset = fr_cpu_panel(matrix, next.task % groups * group_panels).offset * matrix->kernel->b_bytes;
    gemm->prefetch = (const char *)matrix->panels + offset;
    gemm->prefetch_bytes = fr_cpu_matrix_bytes(matrix) - offset;
}

static void multiply_block(const void *context, int64_t task, int thread) {
    (void)thread;
    const gemm_job *job = context;
    const cpu_matrix *matrix = job->matrix;
    int64_t block = task / job->groups, row = block * job->block_rows, offsets[CPU_MAX_BLOCK_ROWS];
    int64_t begin = task % job->groups * job->group_panels, end = fr_min(begin + job->group_panels, job->panels);

    cpu_gemm part = fr_cpu_gemm_rows(job->whole, job->rows, row, fr_min(job->block_rows, job->whole->M - row), offsets);
    fr_cpu_prefetch_next_task(&part, matrix, fr_cpu_next_task(task, job->row_blocks * job->groups, job->threads),
                              job->groups, job->group_panels);
    fr_cpu_gemm_panels(&part, matrix, begin, end);
}

// If B stays in L2, short blocks of rows are best, since A then passes through the cache once. A larger B is fetched
// again for each block of rows, so then the blocks are tall.
static int64_t count_row_blocks(const gemm_job *job, int threads) {
    const cpu_matrix *matrix = job->matrix;
    int64_t rows = job->whole->M, tile_rows = matrix->kernel->tile_rows;
    const cpu_blocking *blocking = matrix->target->blocking;
    bool resident =
        fr_cpu_matrix_bytes(matrix) <= matrix->target->processor.l2_bytes / blocking->gemm.resident_l2_parts;
    int64_t limit = resident ? fr_clamp(blocking->gemm.resident_floats / matrix->K, blocking->gemm.resident_rows,
                                        CPU_MAX_BLOCK_ROWS)
                             : blocking->gemm.rows;
    int64_t blocks = fr_ceil_div(rows, limit);
    if (threads == 1) return blocks;
    int64_t most = fr_max(blocks, rows / (blocking->gemm.task_tiles * tile_rows));
    while (blocks < most && blocks * job->groups < blocking->gemm.tasks_per_thread * threads &&
           blocks * job->groups % threads)
        blocks++;
    if (resident || blocks > 1) blocks = fr_min(most, fr_round_up(blocks, threads));
    return blocks;
}

int fr_cpu_gemm_threads(const cpu_context *context, int64_t rows, const cpu_matrix *matrix) {
    const cpu_blocking *blocking = matrix->target->blocking;
    double worth = (double)(rows + blocking->gemm.weight_cost) * (double)(matrix->K * matrix->N) /
                   (double)blocking->gemm.cost_per_thread;
    return worth < context->threads ? (int)fr_max(1, (int)worth) : context->threads;
}

void fr_cpu_gemm_indirect(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                          const fr_view *rows) {
    const cpu_blocking *blocking = matrix->target->blocking;
    int threads = fr_cpu_gemm_threads(context, whole->M, matrix);
    gemm_job job = {whole, matrix, rows, .panels = fr_cpu_panel_count(matrix), .threads = threads};
    job.group_panels = fr_ceil_div(blocking->gemm.task_columns, matrix->panel_width);
    job.groups = fr_ceil_div(job.panels, job.group_panels);
    job.block_rows = fr_round_up(fr_ceil_div(whole->M, count_row_blocks(&job, threads)), matrix->kernel->tile_rows);
    job.row_blocks = fr_ceil_div(whole->M, job.block_rows);
    fr_pool_for(context->pool, threads, job.row_blocks * job.groups, multiply_block, &job);
}

void fr_cpu_gemm_parallel(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix) {
    fr_cpu_gemm_indirect(context, whole, matrix, NULL);
}

void fr_cpu_link_prefetch(cpu_lowering *lowering, const void *weights, int64_t bytes, cpu_next_weights *next_weights) {
    if (lowering->next_weights) *lowering->next_weights = (cpu_next_weights){weights, bytes};
    lowering->next_weights = next_weights;
}

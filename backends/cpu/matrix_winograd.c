// The loops around Winograd's inner product. K is cut into blocks, and each block is one parallel loop. A task is one
// block of rows times one panel. A thread scales a block of rows when it first needs it, and keeps it for its next
// tasks.
#include "cpu/matrix_winograd.h"

#include <math.h>
#include <string.h>

#include "cpu/kernels/gemm_winograd.h"
#include "cpu/weight_pieces.h"

// A column's size may differ from the mean by this factor. Its rounding error then grows by about half of it.
#define MAX_SIZE_RATIO 8
// Rows of A are prefetched this far ahead of the one that is being scaled.
#define PREFETCH_ROWS 3

// ---- What is known of the weights ----

// The prepared form is an array of floats. For each block of K it has a correction for each column, and then a line
// that starts with the columns' mean size. Last comes a float for each panel, which is 1 if the panel passed its
// checks.
typedef struct column_layout {
    int64_t block_k, blocks, panels, width, block_floats;
} column_layout;

static column_layout lay_out_columns(const cpu_matrix *matrix) {
    int64_t parts = fr_ceil_div(matrix->K, matrix->target->blocking->gemm_winograd.k);
    int64_t block_k = fr_round_up(fr_ceil_div(matrix->K, parts), CPU_WINOGRAD_K_MULTIPLE);
    int64_t panels = fr_cpu_panel_count(matrix);
    // A last block that is too short for the method is joined to the one before.
    int64_t blocks = fr_ceil_div(matrix->K - CPU_WINOGRAD_K_MULTIPLE + 1, block_k);
    return (column_layout){block_k, blocks, panels, matrix->panel_width, panels * matrix->panel_width + CPU_MAX_LANES};
}

static int64_t block_length(const column_layout *layout, const cpu_matrix *matrix, int64_t block) {
    return block + 1 < layout->blocks ? layout->block_k : matrix->K - block * layout->block_k;
}

static int64_t mean_size_at(const column_layout *layout, int64_t block) {
    return (block + 1) * layout->block_floats - CPU_MAX_LANES;
}

static int64_t passed_at(const column_layout *layout, int64_t panel) {
    return layout->blocks * layout->block_floats + panel;
}

// The floats that any block of K has room for, in a row of A or a column of B.
static int64_t row_room(const column_layout *layout) {
    return layout->block_k + CPU_WINOGRAD_K_MULTIPLE;
}

static const void *panel_block(const column_layout *layout, const cpu_matrix *matrix, int64_t panel, int64_t block) {
    int64_t row = panel * matrix->K + block * layout->block_k;
    return (const char *)matrix->panels + row * layout->width * matrix->kernel->b_bytes;
}

static int64_t widened_floats(const column_layout *layout, const cpu_matrix *matrix) {
    return matrix->kernel->types != CPU_F32_F32 ? row_room(layout) * layout->width : 0;
}

// The same block as float32. A 16-bit one is widened into `room`.
static const float *wide_block(const column_layout *layout, const cpu_matrix *matrix, int64_t panel, int64_t block,
                               float *room) {
    const void *stored = panel_block(layout, matrix, panel, block);
    if (matrix->kernel->types == CPU_F32_F32) return stored;
    matrix->target->isa.gemm_winograd->widen(stored, cpu_matrix_dtype(matrix), block_length(layout, matrix, block),
                                             room);
    return room;
}

typedef struct measuring {
    const ferrule_device *device;
    const cpu_matrix *matrix;
    column_layout layout;
    float *columns, *sizes; // the sizes lie as the corrections do
    float *widened;         // for each thread
} measuring;

static void measure_panel(const void *context, int64_t panel, int thread) {
    const measuring *job = context;
    const column_layout *layout = &job->layout;
    float *room = job->widened + thread * widened_floats(layout, job->matrix);
    for (int64_t block = 0; block < layout->blocks; block++) {
        int64_t at = block * layout->block_floats + panel * layout->width;
        job->matrix->target->isa.gemm_winograd->measure_columns(wide_block(layout, job->matrix, panel, block, room),
                                                                block_length(layout, job->matrix, block),
                                                                job->columns + at, job->sizes + at);
    }
}

// The geometric mean of the sizes that are not 0.
static float mean_size(const float *sizes, int64_t count) {
    double logarithms = 0;
    int64_t found = 0;
    for (int64_t n = 0; n < count; n++) {
        if (sizes[n] == 0) continue;
        logarithms += logf(sizes[n]);
        found++;
    }
    return found ? (float)exp(logarithms / (double)found) : 1;
}

static fr_status measure_columns(const void *context, void *bytes) {
    measuring job = *(const measuring *)context;
    const column_layout *layout = &job.layout;
    int64_t full_panels = job.matrix->N / layout->width, columns = full_panels * layout->width;
    job.columns = bytes;
    int threads = job.device->settings->threads;
    int64_t size_floats = layout->blocks * layout->block_floats;
    FR_NEED(job.sizes = fr_alloc((size_t)(size_floats + threads * widened_floats(layout, job.matrix)), sizeof(float)));
    job.widened = job.sizes + size_floats;
    fr_pool_for(job.device->pool, threads, full_panels, measure_panel, &job);
    for (int64_t panel = 0; panel < full_panels; panel++) job.columns[passed_at(layout, panel)] = 1;
    for (int64_t block = 0; block < layout->blocks; block++) {
        const float *sizes = job.sizes + block * layout->block_floats;
        float mean = job.columns[mean_size_at(layout, block)] = mean_size(sizes, columns);
        for (int64_t n = 0; n < columns; n++)
            if (sizes[n] > mean * MAX_SIZE_RATIO || sizes[n] * MAX_SIZE_RATIO < mean)
                job.columns[passed_at(layout, n / layout->width)] = 0;
    }
    fr_free(job.sizes);
    return NULL;
}

// ---- A thread's block of rows ----

// The workspace starts with this. The tiles' values follow, then the unscaled rows, and then a widened panel.
typedef struct row_block {
    int64_t number; // of the block that is held, or -1
    int64_t tile_count, failed_count;
    cpu_winograd_tile tiles[CPU_MAX_BLOCK_ROWS / 2];
    int failed[CPU_MAX_BLOCK_ROWS]; // the rows that take the ordinary kernel
} row_block;

static int64_t header_floats(void) {
    return fr_round_up(sizeof(row_block), FR_ALIGNMENT) / (int64_t)sizeof(float);
}

static int64_t workspace_floats(const column_layout *layout, const cpu_matrix *matrix, int64_t block_rows) {
    return header_floats() + 2 * (block_rows + CPU_WINOGRAD_MAX_TILE_ROWS) * row_room(layout) +
           widened_floats(layout, matrix);
}

typedef struct gemm_job {
    const cpu_gemm *whole;
    const cpu_matrix *matrix;
    const fr_view *rows;
    const cpu_winograd_gemm *plan;
    column_layout layout;
    float *workspace;
    int threads;
    int64_t block_rows, row_blocks;
    int64_t k_block, first_k, K; // of the current loop
} gemm_job;

static row_block *block_of(const gemm_job *job, int thread) {
    return (row_block *)(job->workspace + thread * workspace_floats(&job->layout, job->matrix, job->plan->block_rows));
}

// Where the unscaled rows lie, one after another, if A is not evenly spaced rows.
static float *copied_rows(const gemm_job *job, row_block *block) {
    return (float *)block + header_floats() + (job->block_rows + CPU_WINOGRAD_MAX_TILE_ROWS) * row_room(&job->layout);
}

static bool is_indirect(const gemm_job *job) {
    return job->rows || job->whole->row_offsets || job->whole->run_offsets;
}

// The whole GEMM, narrowed to one block of rows. `offsets` is filled if the rows come from a view.
static cpu_gemm narrow_to_rows(const gemm_job *job, int64_t number, int64_t *offsets) {
    return fr_cpu_gemm_rows(job->whole, job->rows, number * job->block_rows,
                            fr_min(job->block_rows, job->whole->M - number * job->block_rows), offsets);
}

// The current block of K of one row. It is gathered into `room` if it spans several runs.
static const float *read_row(const gemm_job *job, const cpu_gemm *part, int64_t row, float *room) {
    const float *a = part->a + (part->row_offsets ? part->row_offsets[row] : row * part->a_stride);
    if (!part->run_offsets) return a + job->first_k;
    int64_t run = job->first_k / part->K, skip = job->first_k % part->K;
    if (skip + job->K <= part->K) return a + part->run_offsets[run] + skip;
    for (int64_t done = 0, count; done < job->K; done += count, run++, skip = 0) {
        count = fr_min(part->K - skip, job->K - done);
        memcpy(room + done, a + part->run_offsets[run] + skip, (size_t)count * sizeof(float));
    }
    return room;
}

// The rows are divided evenly among the fewest tiles that hold them.
static void scale_rows(const gemm_job *job, int64_t number, row_block *block) {
    const cpu_gemm_winograd_kernels *kernels = job->matrix->target->isa.gemm_winograd;
    int64_t offsets[CPU_MAX_BLOCK_ROWS];
    const cpu_gemm part = narrow_to_rows(job, number, offsets);
    int64_t tiles = fr_ceil_div(part.M, kernels->tile_rows), height = part.M / tiles, tall_tiles = part.M % tiles;
    int64_t tile_floats = kernels->tile_rows * fr_round_up(job->K, CPU_WINOGRAD_K_MULTIPLE);
    for (int64_t i = 0; i < tiles; i++) {
        block->tiles[i].values = (float *)block + header_floats() + i * tile_floats;
        block->tiles[i].count = 0;
    }
    float column_size = job->plan->columns[mean_size_at(&job->layout, job->k_block)];
    int64_t filled = block->failed_count = 0;
    for (int row = 0; row < part.M; row++) {
        float *room = copied_rows(job, block) + block->failed_count * row_room(&job->layout);
        const float *a = read_row(job, &part, row, room);
        if (kernels->add_row(&block->tiles[filled], row, a, job->K, column_size, PREFETCH_ROWS * part.a_stride)) {
            filled += block->tiles[filled].count == height + (filled < tall_tiles);
            continue;
        }
        block->failed[block->failed_count++] = row;
        if (is_indirect(job) && a != room) memcpy(room, a, (size_t)job->K * sizeof(float));
    }
    block->tile_count = filled + (filled < tiles && block->tiles[filled].count);
    block->number = number;
}

// ---- Running ----

// Each run of consecutive rows that failed their checks is one call of the ordinary kernel.
static void multiply_failed_rows(const gemm_job *job, const cpu_gemm *gemm, row_block *block) {
    for (int64_t first = 0, count; first < block->failed_count; first += count) {
        int64_t row = block->failed[first];
        for (count = 1; first + count < block->failed_count && block->failed[first + count] == row + count;) count++;
        cpu_gemm run = *gemm;
        run.row_offsets = run.run_offsets = NULL;
        if (block->tile_count || first) run.prefetch_bytes = 0;
        run = fr_cpu_gemm_rows(&run, NULL, row, count, NULL);
        run.a += job->first_k;
        if (is_indirect(job)) {
            run.a_stride = row_room(&job->layout);
            run.a = copied_rows(job, block) + first * run.a_stride;
        }
        cpu_run_microkernel(job->matrix, &run);
    }
}

// Points the GEMM's prefetch at the weights of this thread's next task.
static void prefetch_next(const gemm_job *job, int64_t task, cpu_gemm *gemm) {
    const column_layout *layout = &job->layout;
    cpu_next_task next = fr_cpu_next_task(task, job->row_blocks * layout->panels, job->threads);
    int64_t k_block = job->k_block + next.in_next_loop, panel = next.task % layout->panels;
    int64_t row_bytes = layout->width * job->matrix->kernel->b_bytes;
    fr_cpu_prefetch_share(gemm, panel, layout->panels);
    gemm->prefetch_bytes = fr_min(gemm->prefetch_bytes, job->K * row_bytes);
    if (k_block == layout->blocks) return;
    gemm->prefetch = panel_block(layout, job->matrix, panel, k_block);
    gemm->prefetch_bytes = block_length(layout, job->matrix, k_block) * row_bytes;
}

static void multiply_task(const void *context, int64_t task, int thread) {
    const gemm_job *job = context;
    const column_layout *layout = &job->layout;
    int64_t number = task / layout->panels, panel = task % layout->panels, offsets[CPU_MAX_BLOCK_ROWS];
    if (job->plan->columns[passed_at(layout, panel)] == 0) {
        if (job->k_block) return; // the first loop covered all of K
        cpu_gemm part = narrow_to_rows(job, number, offsets);
        fr_cpu_gemm_panels(&part, job->matrix, panel, panel + 1);
        return;
    }
    row_block *block = block_of(job, thread);
    if (block->number != number) scale_rows(job, number, block);
    cpu_gemm part = fr_cpu_gemm_rows(job->whole, NULL, number * job->block_rows, 0, NULL);
    cpu_gemm gemm = fr_cpu_panel_gemm(&part, job->matrix, panel);
    gemm.K = job->K;
    float *room = (float *)block_of(job, thread + 1) - widened_floats(layout, job->matrix);
    gemm.b = wide_block(layout, job->matrix, panel, job->k_block, room);
    if (job->k_block) gemm.accumulate = true;
    if (job->k_block + 1 < layout->blocks) gemm.epilogue = (cpu_epilogue){0};
    prefetch_next(job, task, &gemm);
    job->matrix->target->isa.gemm_winograd->multiply(&gemm, block->tiles, block->tile_count,
                                                     job->plan->columns + job->k_block * layout->block_floats +
                                                         panel * layout->width);
    gemm.b = panel_block(layout, job->matrix, panel, job->k_block);
    multiply_failed_rows(job, &gemm, block);
}

// Threads take different rows while each still gets enough of them to share a panel. Otherwise they take different
// panels, and each scales the same rows.
static int64_t count_row_blocks(const gemm_job *job, int threads) {
    int64_t rows = job->whole->M, blocks = fr_ceil_div(rows, job->plan->block_rows);
    int64_t even = fr_round_up(blocks, threads);
    return rows / even >= job->matrix->target->blocking->gemm_winograd.thread_rows ? even : blocks;
}

static int64_t min_rows(const cpu_matrix *matrix) {
    const cpu_blocking *blocking = matrix->target->blocking;
    return matrix->kernel->types != CPU_F32_F32 ? blocking->gemm_winograd.min_f16_rows
                                                : blocking->gemm_winograd.min_rows;
}

void fr_cpu_winograd_gemm(const cpu_context *context, const cpu_gemm *whole, const cpu_matrix *matrix,
                          const fr_view *rows, const cpu_winograd_gemm *plan) {
    if (!plan->columns || whole->M < min_rows(matrix)) {
        fr_cpu_gemm_indirect(context, whole, matrix, rows);
        return;
    }
    int threads = fr_cpu_gemm_threads(context, whole->M, matrix);
    gemm_job job = {whole, matrix, rows, plan, lay_out_columns(matrix), cpu_at(context, plan->workspace), threads};
    int64_t even_rows = fr_ceil_div(whole->M, count_row_blocks(&job, threads));
    job.block_rows = fr_min(fr_round_up(even_rows, matrix->target->isa.gemm_winograd->tile_rows), plan->block_rows);
    job.row_blocks = fr_ceil_div(whole->M, job.block_rows);
    for (; job.k_block < job.layout.blocks; job.k_block++, job.first_k += job.K) {
        job.K = block_length(&job.layout, matrix, job.k_block);
        for (int thread = 0; thread < threads; thread++) block_of(&job, thread)->number = -1;
        fr_pool_for(context->pool, threads, job.row_blocks * job.layout.panels, multiply_task, &job);
    }
}

// ---- Planning ----

bool fr_cpu_winograd_gemm_may_gain(const cpu_matrix *matrix, int64_t rows) {
    const cpu_target *target = matrix->target;
    return target->may_use_winograd && target->tuning->has_separate_adders && target->isa.gemm_winograd->tile_rows &&
           matrix->panel_width == matrix->kernel->tile_vectors * target->isa.lanes && rows >= min_rows(matrix) &&
           matrix->K >= target->blocking->gemm_winograd.min_k &&
           matrix->N >= target->blocking->gemm_winograd.min_columns;
}

fr_status fr_cpu_plan_winograd_gemm(cpu_lowering *lowering, const cpu_matrix_source *source, const cpu_matrix *matrix,
                                    int64_t rows, cpu_winograd_gemm *plan) {
    *plan = (cpu_winograd_gemm){0};
    if (!fr_cpu_winograd_gemm_may_gain(matrix, rows)) return NULL;
    const cpu_blocking *blocking = matrix->target->blocking;
    measuring job = {lowering->device, matrix, lay_out_columns(matrix)};
    const column_layout *layout = &job.layout;
    const void *bytes;
    FR_TRY(fr_cpu_prepare(lowering, source->weight, fr_cpu_matrix_recipe("winograd columns", 0, source),
                          passed_at(layout, layout->panels) * (int64_t)sizeof(float), measure_columns, &job, &bytes));
    const float *columns = bytes;
    int64_t passed = 0;
    for (int64_t panel = 0; panel < layout->panels; panel++) passed += columns[passed_at(layout, panel)] != 0;
    if (passed * layout->width < blocking->gemm_winograd.min_columns) return NULL;

    int64_t floats =
        matrix->target->processor.l2_bytes / blocking->gemm_winograd.rows_l2_parts / (int64_t)sizeof(float);
    plan->columns = columns;
    plan->block_rows =
        fr_min(rows, fr_clamp(floats / layout->block_k, blocking->gemm_winograd.thread_rows, CPU_MAX_BLOCK_ROWS));
    return fr_cpu_temporary(
        lowering, lowering->threads * workspace_floats(layout, matrix, plan->block_rows) * (int64_t)sizeof(float),
        &plan->workspace);
}

// The block-scaled GEMM: blocking for the caches, prefetching, and the division among threads.
#include "cpu/scaled_matrix.h"

#include "cpu/scaled_sparse.h"

#define WORD_BYTES ((int64_t)sizeof(uint32_t))

void fr_cpu_scale_rows(const cpu_scaled_matrix *matrix, cpu_scaling scaling) {
    scaling.length = matrix->run_length;
    scaling.factors = matrix->factors;
    scaling.meets_zeros = matrix->meets_zeros;
    scaling.element_meets_zeros = matrix->element_meets_zeros;
    if (!scaling.target_stride) scaling.target_stride = cpu_scaled_run_words(matrix);
    if (!scaling.remainder_stride) scaling.remainder_stride = matrix->run_length;
    matrix->format->scale_rows(&scaling);
}

// ---- One thread's panels ----

// The index of the first outlier in this column or a later one.
static int64_t find_outlier(const cpu_scaled_matrix *matrix, int64_t column) {
    int64_t low = 0, high = matrix->outlier_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (matrix->outliers[middle].n < column)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

cpu_panel_outliers fr_cpu_find_outliers(const cpu_scaled_matrix *matrix, int64_t first, int64_t columns) {
    if (!matrix->outlier_count) return (cpu_panel_outliers){0};
    int64_t skipped = find_outlier(matrix, first);
    return (cpu_panel_outliers){matrix->outliers + skipped, find_outlier(matrix, first + columns) - skipped, first};
}

// K is cut into slices, so that a slice of the panel, the next one and the rows of A stay in L2 together. A unit is a
// run if there are several, and else a block.
typedef struct k_slices {
    int64_t units, step;
    int64_t unit_elements, unit_rows; // in K, and in the panel
} k_slices;

static k_slices slice_k(const cpu_scaled_matrix *matrix, int64_t rows) {
    const cpu_matrix *words = &matrix->words;
    k_slices slices = {.unit_elements = matrix->runs > 1 ? matrix->run_length : matrix->format->block};
    slices.units = fr_ceil_div(matrix->runs * matrix->run_length, slices.unit_elements);
    slices.unit_rows = cpu_run_panel_rows(matrix->format, slices.unit_elements);
    int64_t limit = words->target->processor.l2_bytes / words->target->blocking->scaled.k_slice_l2_parts;
    int64_t parts =
        rows > words->kernel->tile_rows ? fr_ceil_div(words->K * words->panel_width * WORD_BYTES, limit) : 1;
    slices.step = fr_ceil_div(slices.units, parts);
    return slices;
}

static const uint32_t *slice_of_panel(const cpu_scaled_matrix *matrix, const k_slices *slices, cpu_panel panel,
                                      int64_t first) {
    return (const uint32_t *)matrix->words.panels + panel.offset + first * slices->unit_rows * panel.width;
}

static cpu_gemm narrow_to_slice(const cpu_gemm *whole, const cpu_scaled_matrix *matrix, const k_slices *slices,
                                int64_t first) {
    cpu_gemm gemm = *whole;
    int64_t count = fr_min(slices->step, slices->units - first);
    if (matrix->runs > 1) {
        gemm.run_offsets += first;
        gemm.runs = count;
        gemm.K = matrix->run_length;
    } else {
        gemm.a += first * cpu_run_words(matrix->format, slices->unit_elements);
        gemm.runs = 1;
        gemm.K = fr_min(count * slices->unit_elements, matrix->run_length - first * slices->unit_elements);
    }
    if (first > 0) gemm.accumulate = true;
    if (first + count < slices->units) gemm.epilogue = (cpu_epilogue){0};
    return gemm;
}

void fr_cpu_scaled_panels(const cpu_gemm *whole, const cpu_scaled_matrix *matrix, int64_t begin, int64_t end) {
    const k_slices slices = slice_k(matrix, whole->M);
    const int64_t slice_bytes =
        fr_min(slices.step * slices.unit_rows, matrix->words.K) * matrix->words.panel_width * WORD_BYTES;
    const int64_t faintest_in_column = cpu_faintest_in_column(matrix);
    const int64_t unit_blocks = matrix->runs > 1 ? cpu_scaled_run_blocks(matrix) : 1;
    for (int64_t first = 0; first < slices.units; first += slices.step) {
        const cpu_gemm slice = narrow_to_slice(whole, matrix, &slices, first);
        for (int64_t index = begin; index < end; index++) {
            const cpu_panel panel = fr_cpu_panel(&matrix->words, index);
            cpu_gemm gemm = fr_cpu_panel_gemm(&slice, &matrix->words, index);
            gemm.K = slice.K;
            gemm.b = slice_of_panel(matrix, &slices, panel, first);
            gemm.prefetch_bytes = fr_min(whole->prefetch_bytes, slice_bytes);
            int64_t next_first = index + 1 < end ? first : first + slices.step;
            if (next_first < slices.units) {
                cpu_panel next = fr_cpu_panel(&matrix->words, index + 1 < end ? index + 1 : begin);
                gemm.prefetch = slice_of_panel(matrix, &slices, next, next_first);
                gemm.prefetch_bytes = slice_bytes;
            }
            cpu_panel_outliers outliers = fr_cpu_find_outliers(matrix, panel.first, panel.N);
            outliers.first_k = first * slices.unit_elements;
            outliers.faintest = matrix->faintest + panel.first * faintest_in_column;
            outliers.first_block = first * unit_blocks;
            matrix->words.kernel->scaled_gemm(&gemm, &outliers);
        }
    }
}

// ---- All threads ----

// Tasks are numbered by row block and then by group of panels. A thread scales a block of rows when it first needs it,
// and keeps it for its next tasks.
typedef struct gemm_job {
    const cpu_gemm *whole;
    const cpu_scaled_matrix *matrix;
    const fr_view *rows;
    char *workspace; // NULL if A is scaled already
    int64_t block_rows, row_blocks, thread_bytes;
    int64_t panels, group_panels, groups;
    int threads;
} gemm_job;

// A thread's workspace has a line with the number of the block that it holds, then the scaled rows, and then room for
// their remainders.
static int64_t thread_bytes(const cpu_scaled_matrix *matrix, int64_t rows) {
    return FR_ALIGNMENT +
           fr_round_up(rows * (cpu_scaled_run_words(matrix) + matrix->run_length) * WORD_BYTES, FR_ALIGNMENT);
}

// If B stays in L2, short blocks of rows are best, since A then passes through the cache once. A larger B is fetched
// again for each block of rows, so then the blocks are tall. So are those of int8, where starting a panel costs more
// beside its products.
static int64_t most_block_rows(const cpu_scaled_matrix *matrix) {
    const cpu_target *target = matrix->words.target;
    const cpu_blocking *blocking = target->blocking;
    int64_t l2_bytes = target->processor.l2_bytes, row_bytes = matrix->runs * cpu_scaled_run_words(matrix) * WORD_BYTES;
    bool is_resident = !matrix->format->is_rotated &&
                       fr_cpu_matrix_bytes(&matrix->words) <= l2_bytes / blocking->scaled.resident_l2_parts;
    int64_t rows = is_resident ? fr_max(blocking->scaled.resident_bytes / row_bytes, blocking->scaled.resident_rows)
                               : fr_max(l2_bytes / blocking->scaled.rows_l2_parts / row_bytes, blocking->scaled.rows);
    if (matrix->skips_zeros) rows = fr_max(rows, blocking->sparse_int16.rows);
    int64_t tile_rows = matrix->words.kernel->tile_rows;
    return fr_min(rows, CPU_MAX_BLOCK_ROWS) / tile_rows * tile_rows;
}

int64_t fr_cpu_scaled_workspace_bytes(const cpu_scaled_matrix *matrix, int64_t rows, int threads) {
    return threads * thread_bytes(matrix, fr_min(rows, most_block_rows(matrix)));
}

static void scale_block(const gemm_job *job, int64_t block, int thread, cpu_gemm *part) {
    char *workspace = job->workspace + thread * job->thread_bytes;
    uint32_t *scaled = (uint32_t *)(workspace + FR_ALIGNMENT);
    int64_t *held = (int64_t *)workspace, stride = cpu_scaled_run_words(job->matrix);
    if (*held != block)
        fr_cpu_scale_rows(job->matrix, (cpu_scaling){.count = part->M,
                                                     .source = part->a,
                                                     .source_stride = part->a_stride,
                                                     .source_offsets = part->row_offsets,
                                                     .target = scaled,
                                                     .remainders = (float *)scaled + part->M * stride});
    *held = block;
    part->a = (const float *)scaled;
    part->a_stride = stride;
    part->row_offsets = NULL;
}

static void multiply_task(const void *context, int64_t task, int thread) {
    const gemm_job *job = context;
    const cpu_matrix *words = &job->matrix->words;
    int64_t block = task / job->groups, row = block * job->block_rows, offsets[CPU_MAX_BLOCK_ROWS];
    int64_t begin = task % job->groups * job->group_panels, end = fr_min(begin + job->group_panels, job->panels);
    cpu_gemm part = fr_cpu_gemm_rows(job->whole, job->rows, row, fr_min(job->block_rows, job->whole->M - row), offsets);
    if (job->workspace) scale_block(job, block, thread, &part);
    fr_cpu_prefetch_next_task(&part, words, fr_cpu_next_task(task, job->row_blocks * job->groups, job->threads),
                              job->groups, job->group_panels);
    if (!job->matrix->skips_zeros || !fr_cpu_sparse_scaled_panels(&part, job->matrix, begin, end))
        fr_cpu_scaled_panels(&part, job->matrix, begin, end);
}

// Threads take different rows while each still gets enough of them to share a panel. Otherwise they take different
// panels, and each scales the same rows.
void fr_cpu_scaled_gemm(const cpu_context *context, const cpu_gemm *whole, const cpu_scaled_matrix *matrix,
                        const fr_view *rows, void *workspace) {
    const cpu_matrix *words = &matrix->words;
    const cpu_blocking *blocking = words->target->blocking;
    gemm_job job = {whole, matrix, rows, workspace, .panels = fr_cpu_panel_count(words)};
    job.threads = fr_cpu_gemm_threads(context, whole->M, words);
    job.group_panels = fr_ceil_div(blocking->gemm.task_columns, words->panel_width);
    if (matrix->skips_zeros) job.group_panels = fr_cpu_sparse_task_panels(matrix);
    job.groups = fr_ceil_div(job.panels, job.group_panels);
    int64_t blocks = fr_ceil_div(whole->M, most_block_rows(matrix)), even = fr_round_up(blocks, job.threads);
    if (whole->M / even >= blocking->scaled.thread_rows || job.groups < job.threads) blocks = even;
    job.block_rows = fr_min(whole->M, fr_round_up(fr_ceil_div(whole->M, blocks), words->kernel->tile_rows));
    job.row_blocks = fr_ceil_div(whole->M, job.block_rows);
    job.thread_bytes = thread_bytes(matrix, job.block_rows);
    for (int thread = 0; workspace && thread < job.threads; thread++)
        *(int64_t *)(job.workspace + thread * job.thread_bytes) = -1;
    fr_pool_for(context->pool, job.threads, job.row_blocks * job.groups, multiply_task, &job);
}

void fr_cpu_prescaled_gemm(const cpu_context *context, const cpu_gemm *whole, const cpu_scaled_matrix *matrix,
                           const fr_view *rows) {
    fr_cpu_scaled_gemm(context, whole, matrix, rows, NULL);
}

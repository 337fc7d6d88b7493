#include "cpu/scaled_sparse.h"

#include <string.h>

#include "cpu/epilogue.h"
#include "cpu/kernels/sparse_int16.h"
#include "cpu/sparse_gemm.h"

#define SAMPLED_BLOCKS 12
#define OUTLIER_BATCH 64

static const cpu_sparse_int16_kernels *kernels_for(const cpu_scaled_matrix *matrix) {
    return matrix->words.target->isa.sparse_int16;
}

bool fr_cpu_scaled_expects_zeros(const fr_edge *a, int64_t rows, const cpu_scaled_matrix *layout) {
    const cpu_matrix *words = &layout->words;
    const cpu_target *target = words->target;
    return layout->format && layout->format == &target->isa.scaled->int16 &&
           words->panel_width == kernels_for(layout)->panel_vectors * target->isa.lanes &&
           words->N % words->panel_width == 0 &&
           words->N >= target->blocking->sparse_int16.min_vectors * target->isa.lanes &&
           layout->run_length >= target->blocking->sparse_int16.min_k && rows >= target->blocking->sparse.min_rows &&
           fr_cpu_follows_relu(a);
}

static bool divides_well(const cpu_sparse_int16_kernels *kernels, int64_t panels) {
    return panels >= fr_ceil_div(panels, kernels->max_panels) * kernels->min_panels;
}

int64_t fr_cpu_sparse_task_panels(const cpu_scaled_matrix *matrix) {
    const cpu_sparse_int16_kernels *kernels = kernels_for(matrix);
    const int64_t panels = fr_cpu_panel_count(&matrix->words);
    int64_t size = kernels->max_panels;
    while (size < panels && !divides_well(kernels, panels % size)) size += kernels->max_panels;
    return size;
}

typedef struct sparse_task {
    cpu_gemm gemm; // with its offsets of rows and runs filled in
    const cpu_scaled_matrix *matrix;
    int64_t run_words; // without the headers
    int64_t block_words, blocks;
} sparse_task;

static const uint32_t *row_at(const sparse_task *task, int64_t row) {
    return (const uint32_t *)task->gemm.a + task->gemm.row_offsets[row];
}

// The header of a block of one run of a row.
static const uint32_t *block_at(const sparse_task *task, int64_t row, int64_t run, int64_t block) {
    return row_at(task, row) + task->gemm.run_offsets[run] + block * (CPU_HEADER_WORDS + task->block_words);
}

static int64_t words_in(const sparse_task *task, int64_t block) {
    return fr_min(task->block_words, task->run_words - block * task->block_words);
}

static bool has_many_zeros(const sparse_task *task) {
    int64_t nonzero = 0, total = 0;
    for (int64_t i = 0; i < SAMPLED_BLOCKS; i++) {
        const int64_t row = (2 * i + 1) * task->gemm.M / (2 * SAMPLED_BLOCKS + 1), block = i % task->blocks;
        const uint32_t *sample = block_at(task, row, i % task->gemm.runs, block) + CPU_HEADER_WORDS;
        nonzero += kernels_for(task->matrix)->count_nonzero(sample, words_in(task, block));
        total += words_in(task, block);
    }
    const cpu_blocking *blocking = task->matrix->words.target->blocking;
    double limit = cpu_scaled_has_vnni(task->matrix) ? blocking->sparse_int16.max_density_with_vnni
                                                     : blocking->sparse_int16.max_density;
    return (double)nonzero <= limit * (double)total;
}

static bool has_remainders(const sparse_task *task) {
    for (int64_t row = 0; row < task->gemm.M; row++)
        for (int64_t run = 0; run < task->gemm.runs; run++)
            if (cpu_run_has_remainder(task->matrix, block_at(task, row, run, 0))) return true;
    return false;
}

// A batch of outliers at a time goes through the rows, since going down a column of C would miss the cache.
static void add_outliers(const sparse_task *task, cpu_panel_outliers outliers) {
    const cpu_scaled_matrix *matrix = task->matrix;
    for (int64_t first = 0; first < outliers.count; first += OUTLIER_BATCH) {
        const cpu_scaled_outlier *items = outliers.items + first;
        const int64_t count = fr_min(OUTLIER_BATCH, outliers.count - first);
        int64_t headers[OUTLIER_BATCH], elements[OUTLIER_BATCH]; // from a row's start, in words and in bytes
        for (int64_t i = 0; i < count; i++) {
            const int64_t run = items[i].k / matrix->run_length, k = items[i].k % matrix->run_length;
            headers[i] = block_at(task, 0, run, k / matrix->format->block) - row_at(task, 0);
            elements[i] = (headers[i] + CPU_HEADER_WORDS) * (int64_t)sizeof(uint32_t) +
                          k % matrix->format->block * (int64_t)sizeof(int16_t);
        }
        for (int64_t row = 0; row < task->gemm.M; row++) {
            const uint32_t *a = row_at(task, row);
            float *c = task->gemm.c + row * task->gemm.c_stride;
            for (int64_t i = 0; i < count; i++) {
                int16_t x;
                memcpy(&x, (const char *)a + elements[i], sizeof x);
                c[items[i].n] += header_at(a + headers[i]).scale * (float)x * items[i].value;
            }
        }
    }
}

// Takes `part`, whose rows and columns are set, through all of K. A block that would not fit in L1 goes in pieces.
static void multiply_along_k(const sparse_task *task, cpu_sparse_words part, const cpu_epilogue *epilogue,
                             const void *next_panels) {
    const cpu_matrix *words = &task->matrix->words;
    const cpu_target *target = words->target;
    const bool has_vnni = cpu_scaled_has_vnni(task->matrix);
    cpu_sparse_words_fn *multiply =
        has_vnni ? target->isa.sparse_int16->multiply_vnni : target->isa.sparse_int16->multiply;
    const double room = target->blocking->sparse.l1_share * (double)target->processor.l1_bytes;
    const int64_t bytes = task->block_words * part.panels * words->panel_width * (int64_t)sizeof(uint32_t);
    const int64_t piece = (double)bytes <= room ? task->block_words : task->block_words / 2;
    for (int64_t run = 0; run < task->gemm.runs; run++) {
        for (int64_t block = 0; block < task->blocks; block++) {
            const int64_t count = words_in(task, block);
            part.a = block_at(task, 0, run, block) - part.row_offsets[0];
            for (part.first_word = 0; part.first_word < count; part.first_word += piece) {
                part.words = fr_min(piece, count - part.first_word);
                part.prefetch = part.b + (CPU_PANEL_HEADERS + part.first_word + part.words) * words->panel_width;
                if (run + 1 == task->gemm.runs && block + 1 == task->blocks && part.first_word + piece >= count) {
                    part.epilogue = *epilogue;
                    if (next_panels) part.prefetch = next_panels;
                }
                multiply(&part);
                part.accumulate = true;
            }
            part.b += (CPU_PANEL_HEADERS + count) * words->panel_width;
        }
    }
}

static void multiply_panels(const sparse_task *task, int64_t begin, int64_t end, bool is_last) {
    const cpu_gemm *gemm = &task->gemm;
    const cpu_matrix *words = &task->matrix->words;
    const int64_t column = begin * words->panel_width, columns = (end - begin) * words->panel_width;
    const cpu_sparse_words part = {.M = gemm->M,
                                   .panels = (int)(end - begin),
                                   .row_offsets = gemm->row_offsets,
                                   .b = (const uint32_t *)words->panels + column * words->K,
                                   .panel_stride = words->panel_width * words->K,
                                   .c = gemm->c + column,
                                   .c_stride = gemm->c_stride,
                                   .bias = gemm->bias ? gemm->bias + column : NULL};
    const cpu_panel_outliers outliers = fr_cpu_find_outliers(task->matrix, column, columns);
    const cpu_epilogue epilogue = cpu_epilogue_from(gemm->epilogue, 0, column), none = {0};
    const fr_activation_kind kind = epilogue.activation.kind;
    const bool is_applied =
        !outliers.count && (kind == FR_ACT_IDENTITY || (kind == FR_ACT_CLAMP && !epilogue.residual_last));
    multiply_along_k(task, part, is_applied ? &epilogue : &none,
                     is_last ? gemm->prefetch : part.b + columns * words->K);
    add_outliers(task, outliers);
    if (!is_applied) words->target->isa.gemm->epilogue(&epilogue, part.c, part.c_stride, part.M, columns);
}

bool fr_cpu_sparse_scaled_panels(const cpu_gemm *whole, const cpu_scaled_matrix *matrix, int64_t begin, int64_t end) {
    static const int64_t one_run[] = {0};
    const cpu_scaled_format *format = matrix->format;
    if (whole->M < matrix->words.target->blocking->sparse.min_rows || !divides_well(kernels_for(matrix), end - begin))
        return false;
    sparse_task task = {*whole, matrix, fr_ceil_div(matrix->run_length, format->depth), format->block / format->depth,
                        fr_ceil_div(matrix->run_length, format->block)};
    int64_t offsets[CPU_MAX_BLOCK_ROWS];
    for (int64_t row = 0; !whole->row_offsets && row < whole->M; row++) offsets[row] = row * whole->a_stride;
    if (!whole->row_offsets) task.gemm.row_offsets = offsets;
    if (!whole->run_offsets) task.gemm.run_offsets = one_run;
    task.gemm.runs = matrix->runs;
    if (!has_many_zeros(&task) || has_remainders(&task)) return false;
    const int64_t panels = end - begin, parts = fr_ceil_div(panels, kernels_for(matrix)->max_panels);
    for (int64_t i = 0; i < parts; i++)
        multiply_panels(&task, begin + panels * i / parts, begin + panels * (i + 1) / parts, i + 1 == parts);
    return true;
}

// Running low-bit GEMMs. Where the input is rounded to 8 bits, an integer kernel takes any number of rows. Otherwise a
// GEMV reads the weights directly for a few rows. For more, blocks of weights are dequantised into the cache, and the
// float GEMM multiplies by those.
#include <math.h>

#include "cpu/converters/lowbit.h"
#include "cpu/kernels/normalise.h"
#include "cpu/live_rows.h"

// What all the GEMMs of a step agree in can be read from this one.
static const cpu_lowbit_matrix *first_matrix(const cpu_lowbit_step *step) {
    return &step->outputs[0].factors[0].weights;
}

static int64_t row_chunks(const cpu_lowbit_matrix *weights) {
    return weights->sizes.blocks * cpu_chunks_in_block(&weights->form);
}

typedef struct job {
    const cpu_lowbit_step *step;
    const cpu_context *context;
} job;

// One thread's block of rows.
typedef struct row_block {
    int64_t first, M;
    const float *a;
    char *workspace;
} row_block;

// Adds the products with the panel's blocks from `block` on.
static void multiply_expanded(const job *work, const cpu_lowbit_gemm *p, int64_t block, float *expanded) {
    const cpu_lowbit_step *step = work->step;
    const fr_nbits *sizes = &first_matrix(step)->sizes;
    const int64_t block_bytes = cpu_lowbit_block_bytes(&p->form);
    cpu_gemm gemm = {.M = p->M,
                     .N = p->N,
                     .a_stride = p->a_stride,
                     .b = expanded,
                     .b_stride = p->form.width,
                     .c = p->c,
                     .c_stride = p->c_stride,
                     .bias = p->bias};
    for (; block < sizes->blocks; block += step->expanded_blocks) {
        int64_t count = fr_min(step->expanded_blocks, sizes->blocks - block);
        work->context->target->isa.lowbit->expand(&p->form, p->b + block * block_bytes, count, expanded);
        gemm.a = p->a + block * sizes->block;
        gemm.K = fr_min(count * sizes->block, sizes->k - block * sizes->block);
        gemm.accumulate = block > 0;
        gemm.prefetch = p->b + (block + count) * block_bytes;
        gemm.prefetch_bytes = count * block_bytes;
        cpu_run_microkernel(&step->float_layout, &gemm);
    }
}

// Computes the columns of one panel, and returns how many they are.
static int64_t multiply_panel(const job *work, const row_block *rows, const cpu_lowbit_factor *factor, int64_t panel,
                              float *c, int64_t c_stride) {
    const cpu_target *target = work->context->target;
    const cpu_lowbit_matrix *weights = &factor->weights;
    const int64_t column = panel * weights->form.width;
    cpu_lowbit_gemm gemm = {
        .form = weights->form,
        .M = rows->M,
        .N = fr_min(weights->form.width, weights->sizes.n - column),
        .a = rows->a,
        .a_stride = work->step->input_stride,
        .chunks = (const cpu_lowbit_chunk *)rows->workspace,
        .b = weights->panels + panel * weights->panel_bytes,
        .bias = factor->bias ? factor->bias + column : NULL,
        .c = c,
        .c_stride = c_stride,
    };
    if (weights->sizes.rounds_input)
        gemm.blocks = weights->sizes.blocks;
    else if (rows->M <= target->blocking->lowbit.gemv_tiles * weights->kernel->tile_rows)
        gemm.blocks = weights->sizes.k / weights->sizes.block; // a partial last block is left to the float GEMM
    if (gemm.blocks) weights->kernel->lowbit_gemm(&gemm);
    if (gemm.blocks < weights->sizes.blocks) multiply_expanded(work, &gemm, gemm.blocks, (float *)rows->workspace);
    cpu_epilogue epilogue = cpu_epilogue_from(cpu_epilogue_at(work->context, &factor->epilogue), rows->first, column);
    target->isa.gemm->epilogue(&epilogue, c, c_stride, rows->M, gemm.N);
    return gemm.N;
}

// Finds the output that has this one of the step's panels, and makes `panel` count from that output's first.
static const cpu_lowbit_output *output_of(const cpu_lowbit_step *step, int64_t *panel) {
    const cpu_lowbit_output *output = step->outputs;
    for (; *panel >= output->factors[0].weights.panel_count; output++) *panel -= output->factors[0].weights.panel_count;
    return output;
}

static void compute_panel(const job *work, const row_block *rows, int64_t panel) {
    const cpu_lowbit_output *output = output_of(work->step, &panel);
    const int64_t width = output->factors[0].weights.form.width;
    float *c = (float *)cpu_at(work->context, output->rows) + rows->first * output->stride + panel * width;
    if (output->factor_count == 1) {
        multiply_panel(work, rows, &output->factors[0], panel, c, output->stride);
        return;
    }
    float *left = (float *)(rows->workspace + work->step->operand_bytes), *right = left + rows->M * width;
    multiply_panel(work, rows, &output->factors[0], panel, left, width);
    int64_t N = multiply_panel(work, rows, &output->factors[1], panel, right, width);
    work->context->target->isa.lowbit->gate(left, right, width, c, output->stride, rows->M, N);
}

static void round_rows(const job *work, const row_block *rows) {
    const cpu_lowbit_step *step = work->step;
    const cpu_lowbit_matrix *weights = first_matrix(step);
    const cpu_isa *isa = &work->context->target->isa;
    const int64_t K = weights->sizes.k, tile_rows = weights->kernel->tile_rows;
    cpu_lowbit_chunk *chunks = (cpu_lowbit_chunk *)rows->workspace;
    for (int64_t row = 0; row < rows->M; row += tile_rows, chunks += tile_rows * row_chunks(weights)) {
        const float *a = rows->a + row * step->input_stride;
        const int64_t count = fr_min(tile_rows, rows->M - row);
        if (!step->norm.present) {
            isa->lowbit->quantise(&weights->form, a, step->input_stride, count, K, chunks);
            continue;
        }
        float *normalised = (float *)(rows->workspace + step->operand_bytes);
        isa->normalise->rows(&(cpu_norm_rows){count, K, a, cpu_at(work->context, step->norm.scale),
                                              cpu_at(work->context, step->norm.bias), normalised, step->input_stride, K,
                                              step->norm.epsilon, step->norm.centred});
        isa->lowbit->quantise(&weights->form, normalised, K, count, K, chunks);
    }
}

// Each thread rounds the rows that it needs for itself, so no barrier comes between that and the GEMM. A thread's tasks
// are mostly consecutive, so it keeps the last block that it rounded. This is that block's number plus one, or 0.
typedef struct rounded_block {
    _Alignas(FR_ALIGNMENT) int64_t number;
} rounded_block;

typedef struct loop {
    job work;
    rounded_block *rounded; // for each thread
} loop;

static void run_task(const void *params, int64_t task, int thread) {
    const loop *shared = params;
    const job *work = &shared->work;
    const cpu_lowbit_step *step = work->step;
    const cpu_lowbit_matrix *weights = first_matrix(step);
    const int64_t block = task / step->groups, group = task % step->groups, first = block * step->block_rows;
    row_block rows = {first, fr_min(step->block_rows, step->M - first),
                      (const float *)cpu_at(work->context, step->input) + first * step->input_stride,
                      (char *)cpu_at(work->context, step->workspace) + thread * step->workspace_bytes};
    if (weights->sizes.rounds_input && shared->rounded[thread].number != block + 1) {
        round_rows(work, &rows);
        shared->rounded[thread].number = block + 1;
    }
    const int64_t end = step->panels * (group + 1) / step->groups;
    for (int64_t panel = step->panels * group / step->groups; panel < end; panel++) compute_panel(work, &rows, panel);
}

fr_status fr_cpu_run_lowbit(const void *params, const cpu_context *context) {
    const cpu_lowbit_step *step = params;
    rounded_block rounded[FR_MAX_THREADS];
    for (int i = 0; i < step->threads; i++) rounded[i].number = 0;
    fr_pool_for_then(context->pool, step->threads, step->row_blocks * step->groups, run_task,
                     &(loop){{step, context}, rounded},
                     (fr_upcoming){step->next_weights.weights, step->next_weights.bytes});
    return NULL;
}

// Where there are several blocks of rows, the threads get equally many, so that each rounds only its own.
static void divide_rows(const cpu_blocking *blocking, cpu_lowbit_step *step) {
    const bool rounds = first_matrix(step)->sizes.rounds_input;
    const int64_t tile_rows = (rounds ? first_matrix(step)->kernel : step->float_layout.kernel)->tile_rows;
    int64_t blocks = fr_ceil_div(step->M, rounds ? blocking->lowbit.rows : blocking->gemm.rows);
    if (rounds && blocks > 1)
        blocks = fr_clamp(step->M / blocking->lowbit.min_rows, blocks, fr_round_up(blocks, step->threads));
    step->block_rows = fr_min(fr_min(step->block_rows, step->M), fr_round_up(fr_ceil_div(step->M, blocks), tile_rows));
    step->row_blocks = fr_ceil_div(step->M, step->block_rows);
}

// It never raises the step's `threads` or `block_rows`, by which the workspace is sized.
static void divide(void *params, const cpu_target *target) {
    cpu_lowbit_step *step = params;
    const cpu_blocking *blocking = target->blocking;
    double worth = (double)(step->M + blocking->lowbit.weight_cost) * (double)first_matrix(step)->sizes.k *
                   step->columns / (double)blocking->lowbit.cost_per_thread;
    if (worth < step->threads) step->threads = (int)fr_max(1, (int)worth);
    divide_rows(blocking, step);
    int64_t tasks = (int64_t)fmin(fmax(worth / step->threads / 2, (double)blocking->lowbit.min_tasks),
                                  (double)blocking->lowbit.max_tasks);
    step->groups = fr_min(step->panels, fr_ceil_div(step->threads * tasks, step->row_blocks));
}

fr_status fr_cpu_plan_lowbit(cpu_lowering *lowering, cpu_lowbit_step *step) {
    const cpu_blocking *blocking = lowering->target->blocking;
    const cpu_lowbit_matrix *weights = first_matrix(step);
    const fr_nbits *sizes = &weights->sizes;
    int64_t bytes = 0;
    for (const cpu_lowbit_output *output = step->outputs; output < step->outputs + step->output_count; output++) {
        step->panels += output->factors[0].weights.panel_count;
        bytes += output->factors[0].weights.panel_count * output->factors[0].weights.panel_bytes;
        step->columns += (double)(output->factor_count * output->factors[0].weights.sizes.n);
    }
    // Siblings are packed one after another, so they mostly lie end to end.
    fr_cpu_link_prefetch(lowering, weights->panels, bytes, &step->next_weights);
    step->float_layout = fr_cpu_matrix_layout(lowering->target, sizes->k, weights->form.width);
    step->threads = lowering->threads;
    step->block_rows = step->M;
    divide(step, lowering->target);
    fr_cpu_redivide(lowering, divide);

    step->expanded_blocks = fr_max(1, blocking->lowbit.expanded_k / sizes->block);
    int64_t row_bytes = weights->form.width * (int64_t)sizeof(float);
    int64_t chunks = step->block_rows * row_chunks(weights);
    step->operand_bytes = fr_round_up(sizes->rounds_input ? chunks * (int64_t)sizeof(cpu_lowbit_chunk)
                                                          : step->expanded_blocks * sizes->block * row_bytes,
                                      FR_ALIGNMENT);
    int64_t normalised_bytes = step->norm.present ? weights->kernel->tile_rows * sizes->k * (int64_t)sizeof(float) : 0;
    step->workspace_bytes =
        step->operand_bytes + fr_round_up(fr_max(2 * step->block_rows * row_bytes, normalised_bytes), FR_ALIGNMENT);
    return fr_cpu_temporary(lowering, step->threads * step->workspace_bytes, &step->workspace);
}

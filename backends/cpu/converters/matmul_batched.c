#include "cpu/converters/matmul_batched.h"

#include "cpu/live_rows.h"
#include "cpu/matrix_batch.h"
#include "cpu/scaled_matrix.h"

// In int16, B is balanced and rounded in parts of this size. It is the same everywhere, since it affects the rounding.
#define SCALED_K 512
#define SCALED_COLUMNS 768

// A task is a block of rows times a strip of columns. In float32 a strip is one panel.
typedef struct batched_step {
    cpu_matrix_batch left, right, result;
    cpu_matrix layout; // of one matrix on the right
    bool is_scaled;
    int64_t batch, rows, block_rows, block_k, row_blocks, strip_width, strips;
    const float *scale, *bias;
    cpu_planned_epilogue epilogue;
    cpu_ref workspace;
    int64_t thread_bytes;
} batched_step;

// Some columns and some of K of a matrix on the right.
typedef struct right_part {
    cpu_float_matrix source;
    int64_t K, N;
} right_part;

static void multiply_panel(const batched_step *step, cpu_gemm gemm, const right_part *b, float *packed) {
    const cpu_target *target = step->layout.target;
    const int64_t width = fr_round_up(b->N, target->isa.lanes);
    const bool in_place = gemm.M <= target->blocking->batched.in_place_tiles * step->layout.kernel->tile_rows &&
                          b->source.n_stride == 1 && b->N == width;
    if (!in_place)
        target->isa.gemm->pack(b->source.values, b->source.k_stride, b->source.n_stride, b->K, b->N, NULL, packed,
                               width);
    gemm.K = b->K;
    gemm.N = b->N;
    gemm.b = in_place ? b->source.values : packed;
    gemm.b_stride = in_place ? b->source.k_stride : width;
    cpu_run_microkernel(&step->layout, &gemm);
}

static void multiply_floats(const batched_step *step, cpu_gemm gemm, const right_part *b, float *packed) {
    for (int64_t n = 0; n < b->N; n += step->layout.panel_width) {
        right_part panel = {b->source, b->K, fr_min(step->layout.panel_width, b->N - n)};
        cpu_gemm part = gemm;
        panel.source.values += n * b->source.n_stride;
        part.c += n;
        if (part.bias) part.bias += n;
        part.epilogue = cpu_epilogue_from(gemm.epilogue, 0, n);
        multiply_panel(step, part, &panel, packed);
    }
}

// Returns false if this part of B does not suit int16.
static bool multiply_scaled(const cpu_context *context, const cpu_gemm *gemm, const right_part *b, char *workspace) {
    cpu_scaled_matrix matrix = fr_cpu_int16_layout(context->target, 1, b->K, b->N);
    if (!fr_cpu_pack_scaled_in_room(&matrix, &b->source, workspace)) return false;
    cpu_context alone = *context;
    alone.threads = 1;
    fr_cpu_scaled_gemm(&alone, gemm, &matrix, NULL, workspace + fr_cpu_scaled_room_bytes(&matrix));
    return true;
}

static void multiply_block(const batched_step *step, const cpu_context *context, int64_t matrix, int64_t row,
                           int64_t column, char *workspace) {
    const int64_t k_stride = cpu_row_stride(&step->right.view), n_stride = cpu_column_stride(&step->right.view);
    const int64_t K = step->layout.K, N = fr_min(step->strip_width, step->layout.N - column);
    const float *left = cpu_batch_row(context, &step->left, matrix, row);
    const float *right = (const float *)cpu_batch_row(context, &step->right, matrix, 0) + column * n_stride;
    const float *bias = step->bias ? step->bias + column : NULL;
    cpu_gemm gemm = {
        .M = fr_min(step->block_rows, step->rows - row),
        .a_stride = cpu_row_stride(&step->left.view),
        .c = (float *)cpu_batch_row(context, &step->result, matrix, row) + column,
        .c_stride = cpu_row_stride(&step->result.view),
        .bias = step->scale ? NULL : bias,
    };
    const cpu_epilogue epilogue =
        cpu_epilogue_from(cpu_epilogue_at(context, &step->epilogue), matrix * step->rows + row, column);
    for (int64_t k = 0; k < K; k += step->block_k) {
        const right_part b = {{right + k * k_stride, 0, k_stride, n_stride}, fr_min(step->block_k, K - k), N};
        gemm.a = left + k;
        gemm.accumulate = k > 0;
        if (k + b.K == K && !step->scale) gemm.epilogue = epilogue;
        if (!step->is_scaled || !multiply_scaled(context, &gemm, &b, workspace))
            multiply_floats(step, gemm, &b, (float *)workspace);
    }
    if (!step->scale) return;
    // Scaling B as it is packed could overflow, since its range is not known. So the sums are scaled instead.
    const cpu_gemm_kernels *kernels = context->target->isa.gemm;
    kernels->scale(step->scale + column, bias, gemm.c, gemm.c_stride, gemm.M, N);
    kernels->epilogue(&epilogue, gemm.c, gemm.c_stride, gemm.M, N);
}

static void multiply_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const batched_step *step = params;
    char *workspace = (char *)cpu_at(context, step->workspace) + thread * step->thread_bytes;
    for (int64_t i = begin; i < end; i++) {
        int64_t block = i / step->strips;
        multiply_block(step, context, block / step->row_blocks, block % step->row_blocks * step->block_rows,
                       i % step->strips * step->strip_width, workspace);
    }
}

static fr_status run_batched(const void *params, const cpu_context *context) {
    const batched_step *step = params;
    int64_t cost = (fr_min(step->rows, step->block_rows) + context->target->blocking->batched.packing_cost) *
                   step->layout.K * step->strip_width / CPU_MULTIPLIES_PER_COST;
    fr_cpu_parallel(context, step->batch * step->row_blocks * step->strips, cost, multiply_blocks, step);
    return NULL;
}

// The last part of K, and the last strip, may be shorter. Its blocks of rows can then be taller.
static int64_t scaled_workspace_bytes(const batched_step *step) {
    int64_t bytes = 0;
    for (int i = 0; i < 4; i++) {
        const int64_t K = i & 1 ? (step->layout.K - 1) % SCALED_K + 1 : fr_min(step->layout.K, SCALED_K);
        const int64_t N = i & 2 ? (step->layout.N - 1) % SCALED_COLUMNS + 1 : step->strip_width;
        const cpu_scaled_matrix part = fr_cpu_int16_layout(step->layout.target, 1, K, N);
        bytes =
            fr_max(bytes, fr_cpu_scaled_room_bytes(&part) + fr_cpu_scaled_workspace_bytes(&part, step->block_rows, 1));
    }
    return bytes;
}

// Rounding B takes as long as multiplying many rows by it. So each thread's block has all the rows that it can get.
static void choose_method(const cpu_lowering *lowering, const fr_node *node, batched_step *step) {
    const cpu_blocking *blocking = lowering->target->blocking;
    const int64_t K = step->layout.K, N = step->layout.N, all_strips = step->batch * fr_ceil_div(N, SCALED_COLUMNS);
    const int64_t rows = fr_ceil_div(
        step->rows, all_strips % lowering->threads && all_strips < 2 * lowering->threads ? lowering->threads : 1);
    const bool is_faster = lowering->target->processor.features & CPU_HAS_AVX2 &&
                           rows >= blocking->batched.scaled_rows && K >= blocking->batched.scaled_k &&
                           N >= blocking->batched.scaled_columns;
    step->is_scaled = cpu_precision_of(lowering, node) > FR_PRECISION_F32 && (is_faster || node->choice.is_forced);
    step->block_rows = step->is_scaled ? rows : blocking->batched.rows;
    step->block_k = step->is_scaled ? SCALED_K : blocking->batched.k;
    step->strip_width = step->is_scaled ? fr_min(N, SCALED_COLUMNS) : step->layout.panel_width;
    step->strips = fr_ceil_div(N, step->strip_width);
    step->thread_bytes = step->block_k * step->layout.panel_width * (int64_t)sizeof(float);
    if (step->is_scaled) step->thread_bytes = fr_max(step->thread_bytes, scaled_workspace_bytes(step));
}

static void count_row_blocks(void *params, const cpu_target *target) {
    (void)target;
    batched_step *step = params;
    step->row_blocks = fr_ceil_div(step->rows, step->block_rows);
}

bool fr_cpu_has_outer_rows(const fr_node *node) {
    const fr_shape *left = &node->inputs[0]->shape;
    return left->rank == 4 && left->dims[0] > 1 && left->dims[2] == 1 && node->inputs[1]->shape.rank == 3;
}

static void take_outer_as_rows(batched_step *step) {
    static const int swapped[] = {2, 1, 0, 3};
    step->left.view = fr_view_permute(&step->left.view, swapped);
    step->result.view = fr_view_permute(&step->result.view, swapped);
    step->right.view = fr_view_narrow(&step->right.view, 0, 0, 1);
    step->batch = step->result.view.shape.dims[1];
    step->rows = step->result.view.shape.dims[2];
}

// The innermost batch axis that is longer than 1. The view must have several matrices.
static int inner_batch_axis(const fr_view *view) {
    int axis = view->shape.rank - 3;
    while (view->shape.dims[axis] == 1) axis--;
    return axis;
}

// Stacks each `count` consecutive matrices into one. Returns false unless that leaves the rows evenly spaced.
static bool stack_matrices(fr_view *view, int64_t count) {
    const int axis = inner_batch_axis(view), rows = view->shape.rank - 2;
    if (view->shape.dims[rows] == 1) view->strides[rows] = view->strides[axis];
    if (view->shape.dims[axis] % count || view->strides[axis] != view->shape.dims[rows] * view->strides[rows])
        return false;
    view->shape.dims[axis] /= count;
    view->strides[axis] *= count;
    view->shape.dims[rows] *= count;
    return true;
}

// Short matrices that meet the same matrix on the right become one, so that it is packed once for them all.
static void stack_short_matrices(const cpu_blocking *blocking, batched_step *step) {
    while (step->batch > 1 && step->rows < blocking->batched.rows) {
        const int axis = inner_batch_axis(&step->right.view);
        const int64_t count = step->right.view.shape.dims[axis];
        fr_view left = step->left.view, result = step->result.view;
        if (step->right.view.strides[axis] || !stack_matrices(&left, count) || !stack_matrices(&result, count)) return;
        step->left.view = left;
        step->result.view = result;
        step->right.view.shape.dims[axis] = 1;
        step->batch /= count;
        step->rows *= count;
    }
}

fr_status fr_cpu_lower_batched_matmul(cpu_lowering *lowering, const fr_node *node, const fr_view *left,
                                      const fr_view *right, const fr_shape *shape, const cpu_fusion *fusion) {
    fr_view result;
    if (fr_shape_equal(shape, &fusion->result->shape)) {
        FR_TRY(fr_cpu_batch_output(lowering, fusion->result, &result));
    } else {
        FR_TRY(fr_cpu_new_view(lowering, FERRULE_FLOAT32, shape, NULL, &result));
        fr_cpu_bind(lowering, fusion->result, &result);
    }
    batched_step planned = {
        .left.view = *left,
        .right.view = *right,
        .result.view = result,
        .layout = fr_cpu_matrix_layout(lowering->target, left->shape.dims[left->shape.rank - 1],
                                       shape->dims[shape->rank - 1]),
        .batch = fr_shape_span(shape, 0, shape->rank - 2),
        .rows = shape->dims[shape->rank - 2],
        .scale = fusion->scale,
        .bias = fusion->bias,
    };
    if (fr_cpu_has_outer_rows(node))
        take_outer_as_rows(&planned);
    else
        stack_short_matrices(lowering->target->blocking, &planned);
    choose_method(lowering, node, &planned);
    count_row_blocks(&planned, lowering->target);
    double bytes = 4.0 * (double)(fr_shape_count(&left->shape) + fr_shape_count(&right->shape) + fr_shape_count(shape));
    fr_precision precision = planned.is_scaled ? FR_PRECISION_F16 : FR_PRECISION_UNSET;
    batched_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){node, "matmul", run_batched, sizeof *step, node->flops, bytes,
                                                   .is_float_gemm = true, .precision = precision});
    FR_NEED(step);
    *step = planned;
    step->left.first = fr_cpu_use(lowering, left);
    step->right.first = fr_cpu_use(lowering, right);
    step->result.first = fr_cpu_use(lowering, &result);
    step->epilogue = fr_cpu_plan_epilogue(lowering, fusion);
    if (step->batch == 1 || fr_cpu_has_outer_rows(node)) fr_cpu_follow_rows(lowering, &result, &step->rows);
    fr_cpu_redivide(lowering, count_row_blocks);
    return fr_cpu_temporary(lowering, lowering->threads * step->thread_bytes, &step->workspace);
}

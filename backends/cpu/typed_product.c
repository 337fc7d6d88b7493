#include "cpu/typed_product.h"

#include "base/numbers.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"
#include "cpu/matrix_batch.h"
#include "cpu/typed_product_step.h"

static int64_t even_part(int64_t whole, int64_t most, int64_t multiple) {
    return fr_min(whole, fr_round_up(fr_ceil_div(whole, fr_ceil_div(whole, most)), multiple));
}

static void take_isa(product_step *step, const cpu_isa *isa) {
    step->kernels = isa->typed_gemm;
    step->lanes = isa->lanes * (int64_t)sizeof(float) / step->size;
}

// Makes the tiling's rows. Batch axes along which the right operand stays the same join them, where the strides allow.
static void plan_rows(const cpu_target *target, const fr_view *views, product_step *step) {
    const int last = views[RESULT].shape.rank - 1;
    cpu_tiling *tiling = &step->tiling;
    fr_cpu_nest_make(&tiling->outer, views, OPERANDS, NULL, 1U << last);
    const bool has_rows = tiling->outer.rank && !tiling->outer.loops[tiling->outer.rank - 1].strides[RIGHT];
    tiling->rows = fr_cpu_nest_take(&tiling->outer, has_rows ? tiling->outer.rank - 1 : -1);
    step->gemm.N = views[RESULT].shape.dims[last];
    // Half of a wider vector would be idle, and each of its stores would straddle two cache lines.
    if (2 * step->gemm.N <= step->lanes && target->isa.needs & CPU_HAS_AVX512 && step->gemm.words != CPU_QUADS)
        take_isa(step, fr_cpu_find_isa(target->processor.features & ~(cpu_features)CPU_HAS_AVX512));
}

static void plan_small(const cpu_lowering *lowering, const fr_view *views, product_step *step) {
    cpu_tiling *tiling = &step->tiling;
    plan_rows(lowering->target, views, step);
    const int64_t rows = lowering->target->blocking->typed.tile_cost / (step->gemm.K * step->lanes);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->tile_rows = fr_min(tiling->rows.size, rows);
    tiling->tile_columns = fr_min(tiling->columns.size, rows / tiling->tile_rows);
}

static void plan_few_rows(const cpu_lowering *lowering, const fr_view *views, product_step *step) {
    cpu_tiling *tiling = &step->tiling;
    plan_rows(lowering->target, views, step);
    tiling->columns = (cpu_loop){step->gemm.N, {[RIGHT] = 1, [RESULT] = 1}};
    tiling->tile_rows = fr_min(tiling->rows.size, lowering->target->blocking->typed.small_side);
    tiling->tile_columns = fr_min(step->gemm.N, lowering->target->blocking->slice_tile_elements);
}

static void plan_panels(const cpu_lowering *lowering, const fr_view *views, bool is_constant, product_step *step) {
    const cpu_target *target = lowering->target;
    const int last = views[RESULT].shape.rank - 1;
    const int64_t K = step->gemm.K, N = views[RESULT].shape.dims[last];
    cpu_tiling *tiling = &step->tiling;
    plan_rows(target, views, step);
    tiling->columns.size = N;
    for (int i = 0; i < OPERANDS; i++) tiling->columns.strides[i] = N > 1 ? views[i].strides[last] : i != LEFT;
    step->panel_width = step->kernels->panel_width(step->gemm.dtype);

    const cpu_blocking *blocking = target->blocking;
    const int64_t M = tiling->rows.size;
    const bool has_few_rows = M <= CPU_TYPED_TILE_ROWS, is_small = K * N * step->size <= blocking->typed.in_place_bytes;
    step->reads_in_place = tiling->columns.strides[RIGHT] == 1 && (has_few_rows || is_small);
    if (is_constant && M == 1)
        step->block_k = K;
    else if (!is_constant && step->reads_in_place && !is_small && N > step->panel_width)
        step->block_k = even_part(K, blocking->typed.streams, 1);
    else
        step->block_k = even_part(K, blocking->typed.k, 1);

    tiling->tile_rows =
        even_part(M, fr_max(blocking->typed.rows, blocking->typed.tile_cost / (K * N)), CPU_TYPED_TILE_ROWS);
    const int64_t blocks = fr_cpu_nest_count(&tiling->outer) * fr_ceil_div(M, tiling->tile_rows);
    const int64_t wanted = lowering->threads > 1 ? lowering->threads * blocking->threads.tasks : 1;
    const int64_t strips =
        fr_max(fr_ceil_div(wanted, blocks), has_few_rows ? 1 : fr_ceil_div(N, blocking->typed.columns));
    tiling->tile_columns = fr_min(N, fr_round_up(fr_ceil_div(N, strips), step->panel_width));
    if (step->left_k != 1 && tiling->rows.strides[LEFT] == 1 && tiling->tile_columns > 2 * step->panel_width)
        step->left_row_bytes = (fr_round_up(step->block_k, step->lanes) + step->lanes) * step->size;
    // With too few panels to share, the threads share the rows.
    const int64_t tiles = fr_cpu_tile_count(tiling);
    if (tiles < wanted && tiles % lowering->threads)
        tiling->tile_rows = even_part(M, fr_ceil_div(tiling->tile_rows, lowering->threads), CPU_TYPED_TILE_ROWS);
}

// The kernel runs along the longer of the two innermost loops. A tile's long operand stays in cache for the other.
static void plan_dots(const cpu_lowering *lowering, const fr_view *views, product_step *step) {
    cpu_tiling *tiling = &step->tiling;
    fr_cpu_nest_make(&tiling->outer, views, OPERANDS, NULL, 0);
    const cpu_loop inner = cpu_nest_take_innermost(&tiling->outer), outer = cpu_nest_take_innermost(&tiling->outer);
    tiling->columns = inner.size >= outer.size ? inner : outer;
    tiling->rows = inner.size >= outer.size ? outer : inner;
    const int64_t most = fr_ceil_div(lowering->target->blocking->typed.in_place_bytes, step->gemm.K * step->size);
    tiling->tile_columns = fr_min(tiling->columns.size, fr_round_up(most, 4));
    tiling->tile_rows = fr_min(tiling->rows.size, CPU_TYPED_TILE_ROWS);
}

static int64_t lanes_of(const cpu_lowering *lowering, ferrule_dtype dtype) {
    return lowering->target->isa.lanes * (int64_t)sizeof(float) / (int64_t)ferrule_dtype_size(dtype);
}

static bool prefers_dots(const cpu_lowering *lowering, ferrule_dtype dtype, int64_t M, int64_t K, int64_t N) {
    const int64_t lanes = lanes_of(lowering, dtype);
    if (N == 1) return K >= fr_min(lanes, lowering->target->blocking->typed.small_side) || M < CPU_TYPED_TILE_ROWS;
    return 4 * N <= lanes && K >= 4 * N * lanes && M >= CPU_TYPED_TILE_ROWS;
}

// With a longer K, the small kernel would load B again for each row. Then it pays only for a few rows.
static bool prefers_small(const cpu_lowering *lowering, ferrule_dtype dtype, int64_t M, int64_t K, int64_t N) {
    const int64_t side = lowering->target->blocking->typed.small_side;
    return fr_dtype_is_float(dtype) && N <= lanes_of(lowering, dtype) && (K <= CPU_SMALL_K || (K <= side && M <= side));
}

bool fr_cpu_product_packs(const cpu_lowering *lowering, ferrule_dtype dtype, int64_t M, int64_t K, int64_t N) {
    return !prefers_dots(lowering, dtype, M, K, N) && !prefers_small(lowering, dtype, M, K, N);
}

static fr_view transposed(const fr_view *view) {
    const int rank = view->shape.rank;
    int axes[FR_MAX_RANK];
    for (int i = 0; i < rank; i++) axes[i] = i < rank - 2 ? i : 2 * rank - 3 - i;
    return fr_view_permute(view, axes);
}

// A column-major matrix times a vector is that vector times a row-major matrix.
static void transpose_if_column_major(cpu_typed_product *p) {
    const fr_shape *shape = &p->result.shape;
    if (p->constant.weight || shape->dims[shape->rank - 1] > 1 || cpu_column_stride(&p->left) == 1 ||
        cpu_row_stride(&p->left) != 1 || cpu_row_stride(&p->result) != 1)
        return;
    if (shape->dims[shape->rank - 2] == 1) return;
    if (p->has_addend && cpu_row_stride(&p->addend) != 0 && cpu_row_stride(&p->addend) != 1) return;
    const fr_view left = p->left;
    p->left = transposed(&p->right);
    p->right = transposed(&left);
    p->result = transposed(&p->result);
    if (p->has_addend) p->addend = transposed(&p->addend);
}

static method choose_method(const cpu_lowering *lowering, const cpu_typed_product *p) {
    const int rank = p->result.shape.rank;
    const int64_t M = p->result.shape.dims[rank - 2], N = p->result.shape.dims[rank - 1],
                  K = p->left.shape.dims[rank - 1];
    if (p->constant.weight || p->words != CPU_PLAIN_WORDS) return PANELS;
    const bool adds_a_row =
        p->has_addend && p->beta == 1 && cpu_column_stride(&p->addend) == 1 && fr_cpu_view_distinct(&p->addend) == N;
    if (prefers_small(lowering, p->result.dtype, M, K, N) && p->alpha == 1 && (adds_a_row || !p->has_addend))
        return SMALL;
    const bool shares_right = fr_cpu_view_distinct(&p->right) == K * N && fr_view_is_dense(&p->left, NULL);
    const int64_t rows = shares_right ? fr_shape_count(&p->result.shape) / N : M;
    const bool has_few_rows = rows <= lowering->target->blocking->typed.small_side && K <= CPU_SMALL_K;
    if (has_few_rows && fr_dtype_is_float(p->result.dtype) && p->alpha == 1 && !p->has_addend) return FEW_ROWS;
    if (M == 1 && N == 1) return DOTS;
    if (cpu_column_stride(&p->left) != 1) return PANELS;
    // For a row or two, packing a column-major matrix would take longer than multiplying by it.
    if (M <= 2 && K >= lowering->target->isa.lanes && cpu_row_stride(&p->right) == 1) return DOTS;
    return prefers_dots(lowering, p->result.dtype, M, K, N) ? DOTS : PANELS;
}

// Makes the view contiguous along an axis, with one copy of each matrix that it repeats.
static fr_status make_contiguous(cpu_lowering *lowering, const fr_node *node, int axis, fr_view *view) {
    if (view->shape.dims[axis] == 1 || view->strides[axis] == 1) return NULL;
    fr_view source = *view, copy;
    for (int i = 0; i < source.shape.rank - 2; i++)
        if (!source.strides[i]) source.shape.dims[i] = 1;
    const fr_order order = fr_order_axis_last(source.shape.rank, axis);
    FR_TRY(fr_cpu_new_view(lowering, source.dtype, &source.shape, &order, &copy));
    *view = fr_view_broadcast(&copy, &view->shape);
    return fr_cpu_copy(lowering, node, &source, &copy);
}

fr_status fr_cpu_add_typed_product(cpu_lowering *lowering, const fr_node *node, const cpu_typed_product *product) {
    static const char *const kinds[] = {
        [PANELS] = "typed matmul", [DOTS] = "dots", [SMALL] = "small matmul", [FEW_ROWS] = "small matmul"};
    cpu_typed_product p = *product;
    transpose_if_column_major(&p);
    const int rank = p.result.shape.rank;
    const method chosen = choose_method(lowering, &p);
    if (chosen == DOTS) FR_TRY(make_contiguous(lowering, node, rank - 1, &p.left));
    if (chosen != PANELS) FR_TRY(make_contiguous(lowering, node, chosen == DOTS ? rank - 2 : rank - 1, &p.right));
    const ferrule_dtype dtype = p.result.dtype;
    const bool is_constant = p.constant.weight != NULL;
    product_step planned = {
        .method = chosen,
        .gemm = {dtype, p.words, .K = p.left.shape.dims[rank - 1], .alpha = p.alpha, .beta = p.beta},
        .size = (int64_t)ferrule_dtype_size(dtype),
        .left_k = p.left.strides[rank - 1],
        .right_k = is_constant ? 0 : p.right.strides[rank - 2],
    };
    take_isa(&planned, &lowering->target->isa);
    const fr_view none = {0};
    fr_view views[OPERANDS] = {p.left, is_constant ? none : p.right, p.result, p.has_addend ? p.addend : none};
    views[LEFT].shape = p.result.shape;
    views[LEFT].strides[rank - 1] = views[RIGHT].strides[rank - 2] = 0;
    switch (chosen) {
    case PANELS: plan_panels(lowering, views, is_constant, &planned); break;
    case FEW_ROWS: plan_few_rows(lowering, views, &planned); break;
    case DOTS: plan_dots(lowering, views, &planned); break;
    case SMALL: plan_small(lowering, views, &planned); break;
    }
    if (is_constant) FR_TRY(fr_cpu_pack_typed_constant(lowering, &p.constant, &planned));

    const int64_t elements = fr_shape_count(&p.left.shape) + fr_shape_count(&p.result.shape) +
                             (is_constant ? p.constant.K * p.constant.N : fr_shape_count(&p.right.shape));
    const cpu_step_info info = {node,
                                kinds[chosen],
                                fr_cpu_run_typed_product,
                                sizeof planned,
                                node->flops,
                                (double)(elements * planned.size),
                                .is_float_gemm = true};
    product_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = planned;
    step->refs[LEFT] = fr_cpu_use(lowering, &p.left);
    step->refs[RESULT] = fr_cpu_use(lowering, &p.result);
    if (!is_constant) step->refs[RIGHT] = fr_cpu_use(lowering, &p.right);
    if (p.has_addend) step->refs[ADDEND] = fr_cpu_use(lowering, &p.addend);
    fr_cpu_follow_tiles(lowering, &step->tiling, (const fr_view *[OPERANDS]){[RESULT] = &p.result});
    if (chosen != PANELS) return NULL;
    const int64_t panel_bytes = step->block_k * step->panel_width * step->size;
    return fr_cpu_thread_scratch(lowering, panel_bytes + step->tiling.tile_rows * step->left_row_bytes, &step->scratch);
}

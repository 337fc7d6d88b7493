// Reductions, and running totals.
#include "gpu/converters/rows.h"
#include "ops/nn/einsum.h"

// Puts the axes side by side, moving them to the end if they are not.
static gpu_expression *gather_axes(gpu_expression *x, const fr_shape *shape, uint32_t axes, fr_around *around) {
    *around = (fr_around){1, 1, 1};
    bool are_apart = false;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->dims[axis];
        are_apart |= axes >> axis & 1 && size > 1 && around->inner > 1;
        *(axes >> axis & 1 ? &around->size : around->size == 1 ? &around->outer : &around->inner) *= size;
    }
    if (!are_apart || !around->size) return x;
    int order[FR_MAX_RANK], count = 0;
    for (uint32_t is_reduced = 0; is_reduced < 2; is_reduced++) {
        for (int axis = 0; axis < shape->rank; axis++)
            if ((axes >> axis & 1) == is_reduced) order[count++] = axis;
    }
    *around = (fr_around){around->outer * around->inner, around->size, 1};
    return fr_gpu_permute(x, shape, order);
}

static gpu_expression *apply(const char *code, gpu_expression *x) {
    return fr_gpu_formula(x->dtype, code, x, NULL, NULL);
}

static gpu_expression *mean(gpu_expression *x, fr_around around) {
    ferrule_dtype dtype = x->dtype;
    if (!fr_dtype_is_float(dtype) && dtype != FERRULE_UINT64) x = fr_gpu_cast(x, FERRULE_INT64);
    gpu_expression *sum = fr_gpu_reduce(FR_ADD, x, around);
    sum = fr_gpu_combine(FR_DIV, sum, fr_gpu_fill(x->lowering, sum->dtype, (double)around.size, sum->count));
    return fr_gpu_cast(sum, dtype);
}

static gpu_expression *log_sum_exp(gpu_expression *x, fr_around around) {
    gpu_expression *greatest = fr_gpu_reduce(FR_MAX, fr_gpu_read_often(x), around);
    gpu_expression *shift = fr_gpu_in_memory(apply("fabs(a) < ENDLESS ? a : 0.0f", greatest));
    gpu_expression *shifts = fr_gpu_broadcast(shift, &FR_SHAPE(around.outer, 1, around.inner),
                                              &FR_SHAPE(around.outer, around.size, around.inner));
    gpu_expression *sum = fr_gpu_reduce(FR_ADD, fr_gpu_formula(x->dtype, "exp(a - b)", x, shifts, NULL), around);
    return fr_gpu_formula(x->dtype, "log(a) + b", sum, shift, NULL);
}

static gpu_expression *reduced(const fr_node *node, gpu_expression *x, fr_around around) {
    if (fr_node_is(node, OP_ReduceMean)) return mean(x, around);
    if (fr_node_is(node, OP_ReduceLogSumExp)) return log_sum_exp(x, around);
    if (fr_node_is(node, OP_ReduceProd)) return fr_gpu_reduce(FR_MUL, x, around);
    if (fr_node_is(node, OP_ReduceMax)) return fr_gpu_reduce(FR_MAX, x, around);
    if (fr_node_is(node, OP_ReduceMin)) return fr_gpu_reduce(FR_MIN, x, around);
    if (fr_node_is(node, OP_ReduceL1))
        x = apply(fr_dtype_is_float(x->dtype) ? "fabs(a)" : "a > 0 ? (u64)a : 0 - (u64)a", x);
    if (fr_node_is(node, OP_ReduceSumSquare) || fr_node_is(node, OP_ReduceL2)) x = fr_gpu_combine(FR_MUL, x, x);
    gpu_expression *sum = fr_gpu_reduce(FR_ADD, x, around);
    return fr_node_is(node, OP_ReduceL2)       ? apply("sqrt(a)", sum)
           : fr_node_is(node, OP_ReduceLogSum) ? apply("log(a)", sum)
                                               : sum;
}

static fr_status convert_reduce(void *lowering, const fr_node *node) {
    fr_edge_call call;
    fr_around around;
    uint32_t axes;
    FR_TRY(fr_reduced_axes_of(fr_call_from_edges(&call, node), &axes));
    gpu_expression *x = gather_axes(fr_gpu_value(lowering, node->inputs[0]), &node->inputs[0]->shape, axes, &around);
    fr_gpu_bind(lowering, node->outputs[0], reduced(node, x, around));
    return NULL;
}

const ferrule_converter fr_gpu_reduce_reals = {GPU_CONVERTER(GPU_FLOATS, convert_reduce),
                                               .ops = FR_OPS(ReduceL2, ReduceLogSum, ReduceLogSumExp)};

const ferrule_converter fr_gpu_reduce_numbers = {
    GPU_CONVERTER(GPU_DTYPES, convert_reduce),
    .ops = FR_OPS(ReduceSum, ReduceMean, ReduceProd, ReduceMax, ReduceMin, ReduceL1, ReduceSumSquare)};

// ---- ArgMax and ArgMin ----

// This is a maximum over 64-bit keys. The high half sorts as the value does, with NaN above all. The low half has the
// index.
static fr_status convert_arg_extreme(void *lowering, const fr_node *node) {
    static const char real_rank[] =
        "a != a ? ~0u : b ^ (u32)bits_of_real(a == 0 ? 0.0f : a) ^ (a < 0 ? ~0u : 1u << 31)";
    const fr_shape *shape = &node->inputs[0]->shape;
    int axis;
    FR_TRY(fr_node_axis(node, 0, shape->rank, &axis));
    fr_around around = fr_around_axis(shape, axis);
    FR_CHECK_INPUT(around.size > 0, "axis %d of shape %s is empty", axis, fr_shape_text(shape).chars);
    double rank_flip = fr_node_is(node, OP_ArgMin) ? UINT32_MAX : 0;
    double index_flip = ferrule_node_int(node, "select_last_index", 0) ? 0 : UINT32_MAX;

    gpu_expression *x = fr_gpu_value(lowering, node->inputs[0]);
    gpu_expression *ranks =
        fr_gpu_formula(FERRULE_UINT32, fr_dtype_is_float(x->dtype) ? real_rank : "b ^ (u32)a ^ 1u << 31", x,
                       fr_gpu_fill(lowering, FERRULE_UINT32, rank_flip, x->count), NULL);
    gpu_expression *indices = fr_gpu_expression(lowering, GPU_LOOKUP, FERRULE_UINT32, around.size, "return i;");
    gpu_expression *keys = fr_gpu_formula(FERRULE_UINT64, "(u64)a << 32 | (b ^ c)", fr_gpu_read_once(ranks),
                                          fr_gpu_spread(indices, around.inner, x->count),
                                          fr_gpu_fill(lowering, FERRULE_UINT32, index_flip, x->count));
    gpu_expression *best = fr_gpu_reduce(FR_MAX, keys, around);
    gpu_expression *flips = fr_gpu_fill(lowering, FERRULE_UINT32, index_flip, best->count);
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_formula(FERRULE_INT64, "(u32)a ^ b", best, flips, NULL));
    return NULL;
}

const ferrule_converter fr_gpu_arg_extreme = {
    GPU_CONVERTER(GPU_FLOATS | FR_BYTES | FERRULE_BIT(FERRULE_INT32), convert_arg_extreme),
    .ops = FR_OPS(ArgMax, ArgMin)};

// ---- Global pooling ----

static fr_status convert_global_pool(void *lowering, const fr_node *node) {
    const fr_shape *shape = &node->inputs[0]->shape;
    fr_around around = {fr_shape_span(shape, 0, 2), fr_shape_span(shape, 2, shape->rank), 1};
    gpu_expression *x = fr_gpu_value(lowering, node->inputs[0]);
    fr_gpu_bind(lowering, node->outputs[0],
                fr_node_is(node, OP_GlobalMaxPool) ? fr_gpu_reduce(FR_MAX, x, around) : mean(x, around));
    return NULL;
}

const ferrule_converter fr_gpu_global_pool = {GPU_CONVERTER(GPU_FLOATS, convert_global_pool),
                                              .ops = FR_OPS(GlobalAveragePool, GlobalMaxPool)};

// ---- Einsum ----

// An Einsum of several operands has usually been rewritten as a MatMul before it gets here.
static fr_status convert_einsum(void *lowering, const fr_node *node) {
    fr_edge_call call;
    fr_einsum einsum;
    FR_TRY(fr_einsum_of(fr_call_from_edges(&call, node), &einsum));
    int labels[FR_EINSUM_LABELS], rank = 0;
    uint64_t kept = 0;
    for (int axis = 0; axis < einsum.output.rank; axis++) {
        int label = einsum.output.labels[axis];
        kept |= FERRULE_BIT(label);
        if (einsum.sizes[label] != 1) labels[rank++] = label;
    }
    int kept_rank = rank;
    for (int label = 0; label < FR_EINSUM_LABELS; label++)
        if (einsum.sizes[label] != 1 && !(kept & FERRULE_BIT(label))) labels[rank++] = label;
    FR_CHECK_SUPPORT(rank <= FR_MAX_RANK, "it has more than %d labels", FR_MAX_RANK);
    gpu_view view = {.shape.rank = rank};
    for (int axis = 0; axis < rank; axis++) view.shape.dims[axis] = einsum.sizes[labels[axis]];
    FR_TRY(fr_gpu_check_shape(&view.shape));

    gpu_expression *y = NULL;
    for (int i = 0; i < einsum.operand_count; i++) {
        for (int axis = 0; axis < rank; axis++) view.strides[axis] = einsum.operands[i].strides[labels[axis]];
        gpu_expression *factor = fr_gpu_viewed(fr_gpu_value(lowering, node->inputs[i]), &view);
        y = y ? fr_gpu_combine(FR_MUL, y, factor) : factor;
    }
    fr_around around = {fr_shape_span(&view.shape, 0, kept_rank), fr_shape_span(&view.shape, kept_rank, rank), 1};
    fr_gpu_bind(lowering, node->outputs[0], around.size == 1 ? y : fr_gpu_reduce(FR_ADD, y, around));
    return NULL;
}

const ferrule_converter fr_gpu_einsum = {GPU_CONVERTER(GPU_NUMBERS, convert_einsum), .ops = FR_OPS(Einsum)};

// ---- CumSum and CumProd ----

static fr_status convert_running_total(void *builder, const fr_node *node) {
    static const char code[] = GPU_CODE(
        int line = GROUP_INDEX * GROUP + THREAD;
        if (line >= lines) return;
        const int within = take(&line, inner);
        T total = (T)start;
        for (int j = 0; j < size; j++) {
            const int at = (line * size + (backwards ? size - 1 - j : j)) * inner.size + within;
            const T term = x(at), next = join(total, term);
            own = exclusive ? total : next;
            store(at);
            total = next;
        });
    gpu_lowering *lowering = builder;
    fr_edge_call call;
    int64_t given = 0;
    int axis;
    FR_TRY(fr_call_int(fr_call_from_edges(&call, node), 1, &given));
    FR_TRY(fr_axis_resolve(given, node->inputs[0]->shape.rank, &axis));
    fr_around around = fr_around_axis(&node->inputs[0]->shape, axis);
    fr_operation operation = fr_node_is(node, OP_CumSum) ? FR_ADD : FR_MUL;
    int64_t lines = around.outer * around.inner, groups = fr_ceil_div(lines, lowering->traits.group_size);
    gpu_expression *x = fr_gpu_read_once(fr_gpu_value(lowering, node->inputs[0]));
    gpu_expression *y = fr_gpu_anchor(lowering, "running total", x->dtype, x->count, groups, code);
    fr_gpu_int(y, "lines", lines);
    fr_gpu_int(y, "size", around.size);
    fr_gpu_divisor(y, "inner", around.inner);
    fr_gpu_int(y, "start", operation == FR_MUL);
    fr_gpu_int(y, "backwards", ferrule_node_int(node, "reverse", 0) != 0);
    fr_gpu_int(y, "exclusive", ferrule_node_int(node, "exclusive", 0) != 0);
    fr_gpu_define(y, "join(a, b)", fr_gpu_format(lowering, "((T)(%s))", fr_gpu_operation_code(operation, x->dtype)));
    fr_gpu_operand(y, "x", x);
    // The result is stored now, so that the operators after it get a kernel with a thread for each element.
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_in_memory(y));
    return NULL;
}

const ferrule_converter fr_gpu_running_total = {GPU_CONVERTER(GPU_NUMBERS, convert_running_total),
                                                .ops = FR_OPS(CumSum, CumProd), .constant_inputs = FERRULE_BIT(1)};

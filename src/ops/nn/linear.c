// The linear layers of opset 29: Gemm on an input of any rank, and GroupedMatMul.
#include <string.h>

#include "ops/nn/checks.h"
#include "ops/nn/emit.h"
#include "ops/nn/matmul.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"

// ---- Gemm ----

// Swaps the last two axes, and leaves a vector as it is.
static fr_edge *swap_last_axes(fr_builder *b, fr_edge *a) {
    fr_edge *last = fr_emit_dims(b, a, -2, FR_TO_END), *zero = FR_INTS(b, 0), *one = FR_INTS(b, 1),
            *two = FR_INTS(b, 2);
    fr_edge *matrix = fr_emit_slice(b, FR_CONCAT(b, 0, last, one), 0, zero, two);
    fr_edge *swapped = FR_TRANSPOSE(b, FR_RESHAPE(b, a, fr_emit_span(b, a, 0, -2), matrix), 0, 2, 1);
    return FR_RESHAPE(b, swapped, fr_emit_dims(b, a, 0, -2), fr_emit_slice(b, last, 0, one, two),
                      fr_emit_slice(b, last, 0, zero, one));
}

static fr_edge *scaled(fr_builder *b, fr_edge *x, float factor, ferrule_dtype dtype) {
    x = fr_emit_cast(b, x, dtype);
    return factor == 1 ? x : FR_EMIT(b, OP_Mul, x, fr_emit_scalar(b, dtype, factor));
}

// Gemm is expanded to MatMul and Add. That is how exporters wrote such a layer before opset 29, so backends fuse it.
fr_status fr_gemm_expand(fr_builder *b, fr_node *node) {
    fr_edge *left = node->inputs[0], *right = node->inputs[1];
    float alpha = ferrule_node_float(node, "alpha", 1), beta = ferrule_node_float(node, "beta", 1);
    fr_edge *term = beta == 0 ? NULL : fr_node_input(node, 2);
    FR_CHECK_MODEL(!right->weight || right->shape.rank == 2, "input '%s' has shape %s, but needs 2 axes", right->name,
                   fr_shape_text(&right->shape).chars);
    if (ferrule_node_int(node, "transA", 0)) left = swap_last_axes(b, left);
    if (ferrule_node_int(node, "transB", 0))
        right = FR_TRANSPOSE(b, right, 1, 0);
    else if (!right->weight)
        right = FR_TRANSPOSE(b, right, 0, 1); // refuses any rank but 2, which MatMul would not

    // Integers are exact unless they are scaled, and 16-bit floats are rounded once.
    ferrule_dtype dtype = fr_input_dtype(node, 0), multiplied = dtype, summed = dtype;
    if (fr_dtype_is_float(dtype))
        multiplied = summed = fr_working_dtype(dtype);
    else if (alpha != 1 || (term && beta != 1))
        summed = FERRULE_FLOAT64;
    fr_edge *product = FR_EMIT(b, OP_MatMul, fr_emit_cast(b, left, multiplied), fr_emit_cast(b, right, multiplied));
    fr_edge *y = scaled(b, product, alpha, summed);
    if (term) {
        y = FR_EMIT(b, OP_Add, y, scaled(b, term, beta, summed));
        // C may not broadcast the result to a larger shape, and the Reshape fails if it does. A constant row needs no
        // such check, unless the result has only one column.
        bool is_row = term->weight && term->shape.rank <= 1 && node->inputs[1]->weight &&
                      node->inputs[1]->shape.dims[!ferrule_node_int(node, "transB", 0)] != 1;
        if (!is_row) y = fr_emit_reshape(b, y, FR_EMIT(b, OP_Shape, product));
    }
    fr_emit_result(b, node, 0, fr_emit_cast(b, y, dtype));
    return NULL;
}

// ---- GroupedMatMul ----

enum { TOKENS, WEIGHTS, GROUPS, BIAS };

static fr_status grouped_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_inputs_alike(node, FR_INPUT(TOKENS) | FR_INPUT(WEIGHTS) | FR_INPUT(BIAS), FR_FLOATS));
    return fr_expect_dtype(node, GROUPS, FR_INDICES);
}

static fr_matrix group_weights(const fr_call *call, int64_t group) {
    const fr_tensor *weights = call->in[WEIGHTS];
    int64_t rows = weights->shape.dims[1], columns = weights->shape.dims[2], first = group * rows * columns;
    if (ferrule_node_int(call->node, "transB", 0)) return (fr_matrix){weights, first, columns, rows, 1, columns};
    return (fr_matrix){weights, first, rows, columns, columns, 1};
}

static fr_status grouped_shapes(fr_call *call) {
    FR_TRY(fr_input_has_rank(call, TOKENS, 2, 2));
    FR_TRY(fr_input_has_rank(call, WEIGHTS, 3, 3));
    FR_TRY(fr_input_has_rank(call, GROUPS, 2, 2));
    fr_matrix weights = group_weights(call, 0);
    int64_t tokens = call->in[TOKENS]->shape.dims[0], choices = call->in[GROUPS]->shape.dims[1];
    call->out[0].shape = FR_SHAPE(tokens, choices, weights.columns);
    FR_TRY(fr_input_has_shape(call, TOKENS, FR_SHAPE(tokens, weights.rows)));
    FR_TRY(fr_input_has_shape(call, GROUPS, FR_SHAPE(tokens, choices)));
    return fr_input_has_shape(call, BIAS, FR_SHAPE(call->in[WEIGHTS]->shape.dims[0], weights.columns));
}

// The rows that chose one group are multiplied together, so that its weights are read once.
static fr_status grouped_evaluate(fr_call *call) {
    const fr_tensor *groups = call->in[GROUPS], *bias = fr_call_input(call, BIAS);
    int64_t count = fr_shape_count(&groups->shape), group_count = call->in[WEIGHTS]->shape.dims[0];
    int64_t k = call->in[TOKENS]->shape.dims[1], n = call->out[0].shape.dims[2];
    int64_t *chosen = fr_arena_alloc(call->scratch, (size_t)count, 2 * sizeof *chosen);
    double *a = fr_zeros(call, count * k), *y = fr_zeros(call, count * n);
    FR_NEED(chosen && a && y);
    int64_t *members = chosen + count;
    fr_load_ints(groups, 0, 1, count, chosen);
    for (int64_t i = 0; i < count; i++) {
        FR_CHECK_INPUT(chosen[i] >= 0 && chosen[i] < group_count, "index %" PRId64 " is not one of %" PRId64 " groups",
                       chosen[i], group_count);
    }
    for (int64_t start = 0; start < count; start++) {
        int64_t group = chosen[start], rows = 0;
        if (group < 0) continue;
        for (int64_t i = start; i < count; i++) {
            if (chosen[i] != group) continue;
            chosen[i] = -1;
            fr_load_reals(call->in[TOKENS], i / groups->shape.dims[1] * k, 1, k, a + rows * k);
            if (bias)
                fr_load_reals(bias, group * n, 1, n, y + rows * n);
            else
                memset(y + rows * n, 0, (size_t)n * sizeof *y);
            members[rows++] = i;
        }
        fr_matrix weights = group_weights(call, group);
        fr_multiply_add(a, rows, &weights, y);
        for (int64_t i = 0; i < rows; i++) fr_store_reals(&call->out[0], members[i] * n, n, y + i * n);
    }
    return NULL;
}

FR_OPERATOR(GroupedMatMul, 29, FR_INPUTS(3, 4), .types = grouped_types, .shapes = grouped_shapes,
            .evaluate = grouped_evaluate, .flops = fr_matmul_flops, .flags = FR_OP_HEAVY, .checked_inputs = FR_INPUT(2),
            .rows = fr_rows_grouped_matmul, FR_ATTRIBUTES({"transB", ATTR_INT}));

#include "cpu/converters/matmul_typed.h"

#include "cpu/converters/converters.h"
#include "cpu/kernels/typed_gemm.h"
#include "cpu/layout.h"
#include "cpu/loop_nest.h"
#include "cpu/matrix_batch.h"
#include "cpu/typed_product.h"
#include "ops/parameters.h"
#include "ops/rules.h"

// ---- Operands ----

// The result as a batch of matrices. A 1-D operand counts as one row on the left, and as one column on the right.
static fr_shape result_shape(const fr_node *node) {
    const fr_shape *a = &node->inputs[0]->shape, *b = &node->inputs[1]->shape;
    fr_shape shape = node->outputs[0]->shape;
    shape.rank += (a->rank == 1) + (b->rank == 1);
    shape.dims[shape.rank - 2] = a->rank > 1 ? a->dims[a->rank - 2] : 1;
    shape.dims[shape.rank - 1] = b->rank > 1 ? b->dims[b->rank - 1] : 1;
    return shape;
}

static fr_view as_matrices(fr_view view, bool left) {
    if (view.shape.rank > 1) return view;
    const int64_t size = view.shape.dims[0], stride = view.strides[0];
    view.shape = (fr_shape){2, {left ? 1 : size, left ? size : 1}};
    view.strides[0] = view.strides[1] = stride;
    return view;
}

static fr_view with_batch_of(const fr_view *view, fr_shape shape) {
    for (int back = 1; back <= 2; back++) shape.dims[shape.rank - back] = view->shape.dims[view->shape.rank - back];
    return fr_view_broadcast(view, &shape);
}

static fr_status operand_view(cpu_lowering *lowering, const fr_node *node, int input, fr_view *view) {
    FR_TRY(fr_cpu_view(lowering, node->inputs[input], view));
    *view = as_matrices(*view, input == 0);
    return NULL;
}

static fr_status result_view(cpu_lowering *lowering, const fr_edge *edge, const fr_shape *shape, fr_view *view) {
    if (fr_shape_equal(shape, &edge->shape)) return fr_cpu_batch_output(lowering, edge, view);
    fr_view whole;
    FR_TRY(fr_cpu_output(lowering, edge, NULL, &whole));
    *view = whole;
    view->shape = *shape;
    fr_view_lay_out(view, NULL);
    return NULL;
}

// ---- MatMul and Gemm ----

bool fr_cpu_is_thin_matmul(const cpu_lowering *lowering, const fr_node *node) {
    const fr_edge *a = node->inputs[0], *b = node->inputs[1];
    const fr_shape shape = result_shape(node);
    const int64_t K = a->shape.dims[a->shape.rank - 1], N = shape.dims[shape.rank - 1];
    const int64_t rights = fr_shape_count(&b->shape) / (K * N), rows = fr_shape_count(&shape) / (N * rights);
    const cpu_blocking *blocking = lowering->target->blocking;
    const int64_t side = blocking->typed.small_side, least = blocking->typed.thin_rows;
    if (node->choice.is_forced) return false;
    if (N <= side && rights * rows >= least && (K <= CPU_SMALL_K || (K <= side && rows <= side))) return true;
    if (b->weight) return false;
    if (N == 1) return rights * rows >= least || K >= side * least;
    return rows <= side && K <= CPU_SMALL_K && N >= least;
}

// Whether to pack the right operand once.
static bool packs(const cpu_lowering *lowering, const fr_edge *b, int64_t rows, int64_t K, int64_t N) {
    return b->weight && fr_shape_count(&b->shape) == K * N && b->type.dtype != FERRULE_FLOAT32 &&
           fr_cpu_product_packs(lowering, b->type.dtype, rows, K, N);
}

// If the result is read only by an Add of one row that is ready, absorbs that node and makes the row the addend.
static fr_status absorb_bias(cpu_lowering *lowering, const fr_edge **result, cpu_typed_product *product) {
    const fr_shape *shape = &(*result)->shape;
    const fr_node *reader = fr_cpu_sole_reader(lowering, *result);
    if (!fr_node_is(reader, OP_Add) || fr_broadcasts_by_axis(reader)) return NULL;
    const fr_edge *bias = reader->inputs[reader->inputs[0] == *result];
    const int64_t N = shape->dims[shape->rank - 1];
    if (!fr_cpu_is_ready(lowering, bias) || bias->shape.rank < 1 || bias->shape.rank > shape->rank ||
        bias->shape.dims[bias->shape.rank - 1] != N || fr_shape_count(&bias->shape) != N)
        return NULL;
    FR_TRY(fr_cpu_dense_view(lowering, bias, NULL, &product->addend));
    product->addend = fr_view_broadcast(&product->addend, shape);
    product->has_addend = true;
    fr_cpu_absorb(lowering, reader);
    *result = reader->outputs[0];
    return NULL;
}

fr_status fr_cpu_lower_typed_matmul(cpu_lowering *lowering, const fr_node *node) {
    const fr_edge *a = node->inputs[0], *b = node->inputs[1];
    const fr_shape shape = result_shape(node);
    const int64_t K = a->shape.dims[a->shape.rank - 1], N = shape.dims[shape.rank - 1];
    cpu_typed_product product = {.alpha = 1, .beta = 1};
    FR_TRY(operand_view(lowering, node, 0, &product.left));
    product.left = with_batch_of(&product.left, shape);
    if (packs(lowering, b, fr_shape_count(&shape) / N, K, N)) {
        product.constant = fr_cpu_matrix_source(b, K, N, false);
    } else {
        FR_TRY(operand_view(lowering, node, 1, &product.right));
        product.right = with_batch_of(&product.right, shape);
    }
    const fr_edge *result = node->outputs[0];
    if (fr_shape_equal(&shape, &result->shape)) FR_TRY(absorb_bias(lowering, &result, &product));
    FR_TRY(result_view(lowering, result, &shape, &product.result));
    return fr_cpu_add_typed_product(lowering, node, &product);
}

fr_status fr_cpu_lower_typed_gemm(cpu_lowering *lowering, const fr_node *node) {
    static const int swapped[] = {1, 0};
    const fr_edge *b = node->inputs[1], *term = fr_node_input(node, 2), *out = node->outputs[0];
    cpu_typed_product product = {.alpha = ferrule_node_float(node, "alpha", 1),
                                 .beta = ferrule_node_float(node, "beta", 1)};
    // Scaled integers are rounded from float64, which no exporter asks for.
    if (fr_dtype_is_integer(out->type.dtype) && (product.alpha != 1 || product.beta != 1))
        return fr_cpu_generic_step(lowering, node);
    const bool transpose_b = ferrule_node_int(node, "transB", 0);
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &product.left));
    if (ferrule_node_int(node, "transA", 0)) product.left = fr_view_permute(&product.left, swapped);
    const int64_t K = product.left.shape.dims[1], N = out->shape.dims[1];
    if (packs(lowering, b, out->shape.dims[0], K, N)) {
        product.constant = fr_cpu_matrix_source(b, K, N, transpose_b);
    } else {
        FR_TRY(fr_cpu_view(lowering, b, &product.right));
        if (transpose_b) product.right = fr_view_permute(&product.right, swapped);
    }
    if ((product.has_addend = term && product.beta != 0)) {
        FR_TRY(fr_cpu_dense_view(lowering, term, NULL, &product.addend));
        product.addend = fr_view_broadcast(&product.addend, &out->shape);
    }
    FR_TRY(fr_cpu_output(lowering, out, NULL, &product.result));
    return fr_cpu_add_typed_product(lowering, node, &product);
}

static fr_status convert(void *builder, const fr_node *node) {
    return (fr_node_is(node, OP_Gemm) ? fr_cpu_lower_typed_gemm : fr_cpu_lower_typed_matmul)(builder, node);
}

CPU_CONVERTER(typed_matmul, FR_OPS(MatMul, Gemm), FERRULE_BIT(FERRULE_FLOAT64) | FR_INTEGERS, convert);

// ---- MatMulInteger ----

enum { BYTES, ZEROS, WORDS };

// The tiling's columns are the rows of the left operand, or the columns of the right one.
typedef struct centring_step {
    cpu_ref refs[3];
    cpu_tiling tiling;
    cpu_loop along; // K
    cpu_word_form words;
    bool is_signed, is_right;
} centring_step;

static void centre_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const centring_step *step = params;
    const cpu_tiling *tiling = &step->tiling;
    const int64_t *across = tiling->columns.strides, *along = step->along.strides, word = sizeof(int32_t);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, tiling)) {
        char *at[3];
        for (int v = 0; v < 3; v++)
            at[v] =
                (char *)cpu_at(context, step->refs[v]) + cpu_tile_offset(&tile, tiling, v) * (v == WORDS ? word : 1);
        context->target->isa.typed_gemm->centre(
            &(cpu_centred_bytes){{at[BYTES], across[BYTES], along[BYTES]},
                                 {at[WORDS], across[WORDS] * word, along[WORDS] * word},
                                 (const uint8_t *)at[ZEROS],
                                 across[ZEROS],
                                 tile.columns,
                                 step->along.size,
                                 step->words,
                                 step->is_signed,
                                 step->is_right});
    }
}

static fr_status run_centring(const void *params, const cpu_context *context) {
    const centring_step *step = params;
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling), step->tiling.tile_columns * step->along.size,
                    centre_tiles, step);
    return NULL;
}

// The zero point, broadcast to the operand. A vector has one for each row on the left, and each column on the right.
static fr_status zeros_view(cpu_lowering *lowering, const fr_node *node, int input, const fr_view *bytes,
                            fr_view *view) {
    const fr_edge *zeros = fr_node_input(node, input + 2);
    FR_TRY(zeros ? fr_cpu_view(lowering, zeros, view) : fr_cpu_scalar_view(lowering, bytes->dtype, 0, view));
    if (fr_shape_count(&view->shape) == 1) view->shape.rank = 0;
    if (view->shape.rank == 1) *view = as_matrices(*view, input == 1);
    *view = fr_view_broadcast(view, &bytes->shape);
    return NULL;
}

// Adds a step that turns an operand and its zero points into words.
static fr_status centre_operand(cpu_lowering *lowering, const fr_node *node, int input, cpu_word_form form,
                                fr_view *words) {
    enum { TILE_BYTES = 8192, LEAST_COLUMNS = 256 };
    fr_view views[3];
    FR_TRY(operand_view(lowering, node, input, &views[BYTES]));
    FR_TRY(zeros_view(lowering, node, input, &views[BYTES], &views[ZEROS]));
    fr_shape shape = views[BYTES].shape;
    const int axis = shape.rank - 1 - input, other = shape.rank - 2 + input;
    const int64_t K = shape.dims[axis];
    shape.dims[axis] = form == CPU_QUADS ? K / 4 + CPU_ZERO_TERMS : fr_ceil_div(K, 2);
    const bool k_is_inner = views[BYTES].strides[axis] == 1 || shape.dims[other] == 1;
    const fr_order order = fr_order_axis_last(shape.rank, k_is_inner ? axis : other);
    FR_TRY(fr_cpu_new_view(lowering, FERRULE_INT32, &shape, &order, words));
    views[WORDS] = *words;

    centring_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "centre", run_centring, sizeof *step,
                                                                     .bytes = 6.0 * (double)fr_shape_count(&shape)});
    FR_NEED(step);
    step->along.size = K;
    for (int i = 0; i < 3; i++) {
        step->refs[i] = fr_cpu_use(lowering, &views[i]);
        step->along.strides[i] = views[i].strides[axis];
    }
    step->words = form;
    step->is_right = input == 1;
    step->is_signed = views[BYTES].dtype == FERRULE_INT8;
    cpu_tiling *tiling = &step->tiling;
    fr_cpu_nest_make(&tiling->outer, views, 3, &order, 1U << axis);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows.size = tiling->tile_rows = 1;
    tiling->tile_columns = fr_min(tiling->columns.size, k_is_inner ? fr_ceil_div(TILE_BYTES, K) : LEAST_COLUMNS);
    return NULL;
}

// Quads multiply twice as fast as pairs, but their zero points take a second pass over the result.
static fr_status choose_words(cpu_lowering *lowering, const fr_node *node, const fr_shape *shape, cpu_word_form *form) {
    enum { LEAST_K = 64 };
    const cpu_target *target = lowering->target;
    const cpu_features needed =
        target->isa.needs & CPU_HAS_AVX512 ? CPU_HAS_AVX512_VNNI : CPU_HAS_AVX2 | CPU_HAS_AVX_VNNI;
    fr_view a, b;
    FR_TRY(operand_view(lowering, node, 0, &a));
    FR_TRY(operand_view(lowering, node, 1, &b));
    const int64_t K = a.shape.dims[a.shape.rank - 1];
    const bool is_contiguous = cpu_column_stride(&a) == 1 && (cpu_row_stride(&b) == 1 || cpu_column_stride(&b) == 1);
    const bool suits = is_contiguous && K % 4 == 0 && K >= LEAST_K && shape->dims[shape->rank - 1] > 1;
    *form = suits && cpu_has_all(target->processor.features, needed) ? CPU_QUADS : CPU_PAIRS;
    return NULL;
}

fr_status fr_cpu_lower_centred_matmul(cpu_lowering *lowering, const fr_node *node) {
    const fr_shape shape = result_shape(node);
    cpu_typed_product product = {
        .alpha = 1,
        .beta = 1,
    };
    FR_TRY(choose_words(lowering, node, &shape, &product.words));
    FR_TRY(centre_operand(lowering, node, 0, product.words, &product.left));
    FR_TRY(centre_operand(lowering, node, 1, product.words, &product.right));
    product.left = with_batch_of(&product.left, shape);
    product.right = with_batch_of(&product.right, shape);
    FR_TRY(result_view(lowering, node->outputs[0], &shape, &product.result));
    return fr_cpu_add_typed_product(lowering, node, &product);
}

static fr_status convert_integer(void *builder, const fr_node *node) {
    return fr_cpu_lower_centred_matmul(builder, node);
}

CPU_CONVERTER(centred_matmul, FR_OPS(MatMulInteger), CPU_BYTES, convert_integer, .priority = -1);

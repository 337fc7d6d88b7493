// MatMul and Gemm. A constant B is packed once. Otherwise the step is a batched GEMM that packs B block by block.
#include "base/numbers.h"
#include "cpu/affine.h"
#include "cpu/converters/converters.h"
#include "cpu/converters/matmul_batched.h"
#include "cpu/converters/matmul_typed.h"
#include "cpu/live_rows.h"
#include "cpu/matrix.h"
#include "cpu/matrix_batch.h"
#include "cpu/matrix_strassen.h"
#include "cpu/matrix_winograd.h"
#include "cpu/scaled_dense.h"
#include "cpu/scaled_sparse.h"
#include "cpu/sparse_gemm.h"

typedef struct dense_step {
    cpu_matrix weights;
    cpu_gemm gemm;
    cpu_ref input, output;
    cpu_planned_epilogue epilogue;
    cpu_next_weights next_weights;
    bool skips_zeros;
    cpu_winograd_gemm winograd; // an instruction set has at most one of these two
    cpu_strassen_gemm strassen;
    cpu_scaled_matrix scaled; // takes the place of `weights` if it has panels
    cpu_ref workspace;
} dense_step;

static fr_status run_dense(const void *params, const cpu_context *context) {
    const dense_step *step = params;
    cpu_gemm gemm = step->gemm;
    gemm.a = cpu_at(context, step->input);
    gemm.c = cpu_at(context, step->output);
    gemm.epilogue = cpu_epilogue_at(context, &step->epilogue);
    gemm.prefetch = step->next_weights.weights;
    gemm.prefetch_bytes = step->next_weights.bytes;
    if (step->scaled.words.panels) {
        fr_cpu_scaled_gemm(context, &gemm, &step->scaled, NULL, cpu_at(context, step->workspace));
        return NULL;
    }
    if (step->skips_zeros && fr_cpu_gemm_sparse(context, &gemm, &step->weights, NULL, step->winograd.columns))
        return NULL;
    if (!fr_cpu_strassen_gemm(context, &gemm, &step->weights, &step->strassen))
        fr_cpu_winograd_gemm(context, &gemm, &step->weights, NULL, &step->winograd);
    return NULL;
}

// The rows of `input` are `input_stride` apart.
static fr_status lower_dense(cpu_lowering *lowering, const fr_node *node, const fr_view *input, int64_t input_stride,
                             cpu_matrix_source source, cpu_fusion *fusion) {
    FR_TRY(fr_cpu_fuse_readers(lowering, fusion, source.weight->tensor.dtype == FERRULE_FLOAT32));
    source.scale = fusion->scale;
    cpu_scaled_matrix scaled;
    fr_view output;
    int64_t output_stride, rows = fr_shape_count(&input->shape) / source.K;
    FR_TRY(fr_cpu_pack_scaled_layer(lowering, node, &source, rows, &scaled));
    scaled.skips_zeros = fr_cpu_scaled_expects_zeros(node->inputs[0], rows, &scaled);
    cpu_matrix weights = scaled.words;
    if (!weights.panels) FR_TRY(fr_cpu_pack_weight(lowering, &source, &weights));
    FR_TRY(fr_cpu_rows_output(lowering, fusion->result, fusion->axis, &output, &output_stride));
    double bytes = (double)fr_cpu_matrix_bytes(&weights) + 4.0 * (double)rows * (double)(source.K + source.N);
    fr_precision precision = cpu_scaled_precision(&scaled);
    dense_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){node, "dense", run_dense, sizeof *step, node->flops, bytes,
                                                   .is_float_gemm = true, .precision = precision});
    FR_NEED(step);
    *step = (dense_step){
        .weights = weights,
        .scaled = scaled,
        .gemm = {.M = rows, .a_stride = input_stride, .c_stride = output_stride, .bias = fusion->bias},
        .input = fr_cpu_use(lowering, input),
        .output = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, fusion),
    };
    fr_cpu_follow_rows(lowering, &output, &step->gemm.M);
    fr_cpu_link_prefetch(lowering, weights.panels, fr_cpu_matrix_bytes(&weights), &step->next_weights);
    if (scaled.words.panels)
        return fr_cpu_temporary(lowering, fr_cpu_scaled_workspace_bytes(&scaled, rows, lowering->threads),
                                &step->workspace);
    FR_TRY(fr_cpu_can_skip_zeros(lowering, node->inputs[0], rows, &source, &weights, &step->skips_zeros));
    FR_TRY(fr_cpu_plan_strassen_gemm(lowering, &source, &weights, rows, &step->strassen));
    return fr_cpu_plan_winograd_gemm(lowering, &source, &weights, rows, &step->winograd);
}

// Views A as the rows of a dense layer. Flattened channels-last images are read where they lie, and the weights are
// packed in their order. Beside a wide layer the copy would cost little, and that order is slower to pack.
static fr_status dense_rows(cpu_lowering *lowering, const fr_node *node, cpu_matrix_source *source, fr_view *rows,
                            int64_t *stride) {
    enum { MAX_REORDERED_COLUMNS = 1024 };
    const fr_edge *a = node->inputs[0];
    FR_TRY(fr_cpu_bound_view(lowering, a, rows));
    const fr_shape images = rows->shape;
    const fr_order order = fr_order_channels_last(images.rank);
    if (images.rank < 3 || fr_shape_span(&images, 1, images.rank) != source->K || fr_view_is_dense(rows, NULL) ||
        !fr_view_is_dense(rows, &order) || source->N > MAX_REORDERED_COLUMNS || a->token_set ||
        cpu_precision_of(lowering, node) > FR_PRECISION_F32)
        return fr_cpu_rows_view(lowering, a, a->shape.rank - 1, rows, stride);
    source->taps = source->K / images.dims[1];
    *stride = source->K;
    return NULL;
}

// A 1-D operand counts as a matrix of one row if it is on the left, and of one column if it is on the right.
static fr_status operand_view(cpu_lowering *lowering, const fr_edge *edge, const fr_shape *result, bool left,
                              fr_view *view) {
    if (edge->shape.rank > 1) return fr_cpu_batch_view(lowering, edge, result, left, view);
    FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, view));
    view->shape = (fr_shape){2, {left ? 1 : edge->shape.dims[0], left ? edge->shape.dims[0] : 1}};
    fr_view_lay_out(view, NULL);
    fr_shape shape = *result;
    for (int back = 1; back <= 2; back++) shape.dims[shape.rank - back] = view->shape.dims[2 - back];
    *view = fr_view_broadcast(view, &shape);
    return NULL;
}

static fr_status convert_matmul(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    if (fr_cpu_is_thin_matmul(lowering, node)) return fr_cpu_lower_typed_matmul(lowering, node);
    const fr_edge *a = node->inputs[0], *b = node->inputs[1], *out = node->outputs[0];
    int64_t K = a->shape.dims[a->shape.rank - 1], columns = b->shape.rank > 1 ? b->shape.dims[b->shape.rank - 1] : 1;
    cpu_fusion fusion = b->shape.rank > 1 ? fr_cpu_fusion_start(out, out->shape.rank - 1) : (cpu_fusion){out};
    fr_view left, right;
    if (b->weight && b->shape.rank > 1 && fr_shape_count(&b->shape) == K * columns) {
        int64_t stride;
        cpu_matrix_source source = fr_cpu_matrix_source(b, K, columns, false);
        FR_TRY(dense_rows(lowering, node, &source, &left, &stride));
        return lower_dense(lowering, node, &left, stride, source, &fusion);
    }
    fr_shape shape = out->shape;
    shape.rank += (a->shape.rank == 1) + (b->shape.rank == 1);
    shape.dims[shape.rank - 2] = a->shape.rank > 1 ? a->shape.dims[a->shape.rank - 2] : 1;
    shape.dims[shape.rank - 1] = columns;
    if (fr_cpu_has_outer_rows(node)) { // with no epilogue, which would count the rows in the other order
        int64_t stride;
        FR_TRY(fr_cpu_rows_view(lowering, a, 3, &left, &stride));
        FR_TRY(fr_cpu_view(lowering, b, &right));
        left = fr_view_broadcast(&left, &(fr_shape){4, {shape.dims[0], shape.dims[1], 1, K}});
        right = fr_view_broadcast(&right, &(fr_shape){4, {shape.dims[0], shape.dims[1], K, columns}});
        return fr_cpu_lower_batched_matmul(lowering, node, &left, &right, &shape, &fusion);
    }
    FR_TRY(operand_view(lowering, a, &shape, true, &left));
    FR_TRY(operand_view(lowering, b, &shape, false, &right));
    fusion.scales_sums = true;
    if (b->shape.rank > 1) FR_TRY(fr_cpu_fuse_readers(lowering, &fusion, true));
    return fr_cpu_lower_batched_matmul(lowering, node, &left, &right, &shape, &fusion);
}

// Gemm's third operand becomes the bias or the residual. Sets `done` unless it can be neither.
static fr_status add_gemm_term(cpu_lowering *lowering, const fr_node *node, cpu_fusion *fusion, bool *done) {
    const fr_edge *term = fr_node_input(node, 2);
    float beta = ferrule_node_float(node, "beta", 1);
    *done = true;
    if (!term || beta == 0) return NULL;
    if (term->weight && fr_cpu_is_per_channel(fusion, term)) return fr_cpu_fuse_bias(lowering, fusion, term, beta);
    fr_view view;
    FR_TRY(fr_cpu_dense_view(lowering, term, NULL, &view));
    *done = beta == 1 && fr_cpu_fuse_residual(fusion, &view);
    return NULL;
}

static fr_status convert_gemm(void *builder, const fr_node *node) {
    static const fr_order swapped = {{1, 0}};
    cpu_lowering *lowering = builder;
    const fr_edge *b = node->inputs[1], *out = node->outputs[0];
    bool transpose_a = ferrule_node_int(node, "transA", 0), transpose_b = ferrule_node_int(node, "transB", 0), done;
    cpu_fusion fusion = fr_cpu_fusion_start(out, 1);
    FR_TRY(fr_cpu_fuse_scale(lowering, &fusion, ferrule_node_float(node, "alpha", 1)));
    FR_TRY(add_gemm_term(lowering, node, &fusion, &done));
    if (!done) return fr_cpu_lower_typed_gemm(lowering, node);

    fr_view left, right;
    int64_t stride;
    bool takes_alpha;
    FR_TRY(fr_cpu_weights_take_scale(lowering, &fusion, &takes_alpha));
    if (b->weight && takes_alpha) {
        cpu_matrix_source source = fr_cpu_matrix_source(b, b->shape.dims[transpose_b], fusion.channels, transpose_b);
        FR_TRY(transpose_a ? fr_cpu_rows_view(lowering, node->inputs[0], 0, &left, &stride)
                           : dense_rows(lowering, node, &source, &left, &stride));
        return lower_dense(lowering, node, &left, stride, source, &fusion);
    }
    FR_TRY(fr_cpu_rows_view(lowering, node->inputs[0], !transpose_a, &left, &stride));
    if (transpose_a) left = fr_view_permute(&left, swapped.axes);
    FR_TRY(fr_cpu_view(lowering, b, &right));
    if (transpose_b) right = fr_view_permute(&right, swapped.axes);
    fusion.scales_sums = true;
    FR_TRY(fr_cpu_fuse_readers(lowering, &fusion, true));
    return fr_cpu_lower_batched_matmul(lowering, node, &left, &right, &out->shape, &fusion);
}

CPU_CONVERTER(matmul, FR_OPS(MatMul), CPU_FLOATS, convert_matmul);
CPU_CONVERTER(gemm, FR_OPS(Gemm), CPU_FLOATS, convert_gemm);

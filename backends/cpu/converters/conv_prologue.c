// A pointwise convolution fused with what comes before it: the batch normalisation and activation of a DenseNet or a
// pre-activation ResNet, or the gate of squeeze-and-excitation. A thread applies those to a block of pixels, and
// multiplies the block while it is in the cache.
#include <math.h>

#include "base/numbers.h"
#include "cpu/converters/conv_scaled.h"
#include "cpu/kernels/prologue.h"
#include "cpu/layout.h"
#include "cpu/sparse_gemm.h"

typedef struct prologue_step {
    cpu_prologue prologue; // without a gate's factors
    cpu_matrix filters;
    const cpu_scaled_matrix *scaled; // if not NULL, `filters` has its words
    cpu_gemm gemm;
    bool skips_zeros;
    int64_t batch, pixels, blocks; // the last two are for each image
    int64_t gate_stride;
    int64_t block_floats, thread_floats; // a thread's workspace has a block, and then what a scaled GEMM needs
    cpu_ref input, gate, output, workspace;
    cpu_planned_epilogue epilogue;
    cpu_next_weights next_weights;
} prologue_step;

// Blocks start at whole tiles of the GEMM.
static int64_t block_start(const prologue_step *step, int64_t block) {
    return fr_min(fr_round_up(step->pixels * block / step->blocks, step->filters.kernel->tile_rows), step->pixels);
}

// Scaling multiplies each channel by a factor anyway, so a gate joins those and needs no pass of its own. The products
// go in `factors`.
static void multiply_gated(const cpu_context *context, cpu_scaled_matrix filters, const cpu_gemm *gemm,
                           const cpu_prologue *gate, float *factors, void *workspace) {
    context->target->isa.prologue->apply(gate, filters.factors, 0, factors, 0, 1);
    filters.factors = factors;
    fr_cpu_scaled_gemm(context, gemm, &filters, NULL, workspace);
}

static void multiply_block(const prologue_step *step, const cpu_context *context, const cpu_prologue *prologue,
                           cpu_gemm gemm, float *block) {
    if (step->scaled && step->gate.buffer && prologue->activation.kind == FR_ACT_IDENTITY) {
        multiply_gated(context, *step->scaled, &gemm, prologue, block, block + step->block_floats);
        return;
    }
    const int64_t stride = cpu_odd_stride(prologue->channels);
    context->target->isa.prologue->apply(prologue, gemm.a, gemm.a_stride, block, stride, gemm.M);
    gemm.a = block;
    gemm.a_stride = stride;
    if (step->scaled)
        fr_cpu_scaled_gemm(context, &gemm, step->scaled, NULL, block + step->block_floats);
    else if (!step->skips_zeros || !fr_cpu_gemm_sparse(context, &gemm, &step->filters, NULL, false))
        fr_cpu_gemm_panels(&gemm, &step->filters, 0, fr_cpu_panel_count(&step->filters));
}

static void run_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const prologue_step *step = params;
    const cpu_context alone = {.threads = 1, .target = context->target};
    float *block = (float *)cpu_at(context, step->workspace) + thread * step->thread_floats;
    cpu_prologue prologue = step->prologue;
    cpu_gemm whole = step->gemm;
    whole.c = cpu_at(context, step->output);
    whole.epilogue = cpu_epilogue_at(context, &step->epilogue);
    for (int64_t i = begin; i < end; i++) {
        int64_t image = i / step->blocks, first = block_start(step, i % step->blocks),
                row = image * step->pixels + first;
        cpu_gemm gemm = whole;
        gemm.M = block_start(step, i % step->blocks + 1) - first;
        gemm.a = (const float *)cpu_at(context, step->input) + row * gemm.a_stride;
        gemm.c += row * gemm.c_stride;
        gemm.epilogue = cpu_epilogue_from(gemm.epilogue, row, 0);
        if (i + 1 == end) {
            gemm.prefetch = step->next_weights.weights;
            gemm.prefetch_bytes = step->next_weights.bytes;
        }
        if (step->gate.buffer) prologue.factor = (const float *)cpu_at(context, step->gate) + image * step->gate_stride;
        multiply_block(step, &alone, &prologue, gemm, block);
    }
}

static fr_status run_prologue(const void *params, const cpu_context *context) {
    const prologue_step *step = params;
    int64_t rows = step->pixels / step->blocks;
    fr_cpu_parallel(context, step->batch * step->blocks,
                    rows * step->filters.K + cpu_gemm_cost(rows, fr_cpu_matrix_bytes(&step->filters)), run_blocks,
                    step);
    return NULL;
}

// The nodes before the convolution.
typedef struct prologue_nodes {
    const fr_edge *input, *gate;
    const fr_node *norm; // if there is no gate
    fr_activation activation;
} prologue_nodes;

static fr_status read_norm(cpu_lowering *lowering, const fr_node *norm, cpu_prologue *prologue) {
    const float *scale, *variance;
    FR_TRY(fr_cpu_read_floats(lowering, norm->inputs[1], &scale));
    FR_TRY(fr_cpu_read_floats(lowering, norm->inputs[2], &prologue->offset));
    FR_TRY(fr_cpu_read_floats(lowering, norm->inputs[3], &prologue->mean));
    FR_TRY(fr_cpu_read_floats(lowering, norm->inputs[4], &variance));
    float *factors = fr_arena_alloc(lowering->arena, (size_t)prologue->channels, sizeof *factors);
    FR_NEED(prologue->factor = factors);
    double epsilon = ferrule_node_float(norm, "epsilon", 1e-5f);
    for (int64_t i = 0; i < prologue->channels; i++) factors[i] = (float)(scale[i] / sqrt(variance[i] + epsilon));
    return NULL;
}

static int64_t pixels_of(const cpu_conv *conv) {
    return fr_shape_count(&conv->node->outputs[0]->shape) / conv->batch / conv->out_channels;
}

static int64_t count_blocks(const cpu_lowering *lowering, const cpu_conv *conv) {
    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t filter_bytes = conv->in_channels * conv->out_channels * (int64_t)sizeof(float);
    bool is_short = filter_bytes <= lowering->target->processor.l2_bytes / blocking->gemm.resident_l2_parts &&
                    !fr_cpu_conv_expects_zeros(lowering, conv);
    int64_t rows = fr_max(blocking->prologue.floats / conv->in_channels,
                          is_short ? blocking->prologue.min_rows : blocking->prologue.tall_rows);
    int64_t blocks = fr_ceil_div(pixels_of(conv), rows);
    return conv->batch % lowering->threads ? fr_round_up(blocks, lowering->threads) : blocks;
}

static fr_status pack_filters(cpu_lowering *lowering, const cpu_conv *conv, prologue_step *step) {
    FR_TRY(fr_cpu_choose_scaled_pointwise(lowering, conv, &step->scaled));
    if (step->scaled) {
        step->filters = step->scaled->words;
        return NULL;
    }
    cpu_matrix_source source = fr_cpu_filter_matrix(conv, 0);
    FR_TRY(fr_cpu_pack_weight(lowering, &source, &step->filters));
    return fr_cpu_can_skip_zeros(lowering, conv->node->inputs[0], cpu_conv_pixels(conv), &source, &step->filters,
                                 &step->skips_zeros);
}

static fr_status lower(cpu_lowering *lowering, const fr_node *node, const void *group) {
    const prologue_nodes *before = group;
    cpu_conv conv;
    FR_TRY(fr_cpu_describe_conv(lowering, node, &conv));
    prologue_step planned = {.prologue = {conv.in_channels, .activation = before->activation},
                             .gemm = {.bias = conv.fusion.bias},
                             .batch = conv.batch,
                             .pixels = pixels_of(&conv),
                             .blocks = count_blocks(lowering, &conv)};
    fr_view input, gate, output;
    FR_TRY(pack_filters(lowering, &conv, &planned));
    FR_TRY(before->gate ? fr_cpu_dense_view(lowering, before->gate, NULL, &gate)
                        : read_norm(lowering, before->norm, &planned.prologue));
    FR_TRY(fr_cpu_rows_view(lowering, before->input, 1, &input, &planned.gemm.a_stride));
    FR_TRY(fr_cpu_rows_output(lowering, conv.fusion.result, 1, &output, &planned.gemm.c_stride));

    cpu_step_info info =
        fr_cpu_conv_info(&conv, before->gate ? "gate pointwise" : "norm pointwise", run_prologue, sizeof planned);
    if (planned.scaled) fr_cpu_describe_scaled_step(&info, &conv, planned.scaled, 1);
    prologue_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = planned;
    step->input = fr_cpu_use(lowering, &input);
    step->output = fr_cpu_use(lowering, &output);
    step->epilogue = fr_cpu_plan_epilogue(lowering, &conv.fusion);
    if (before->gate) {
        step->gate = fr_cpu_use(lowering, &gate);
        step->gate_stride = gate.shape.dims[0] > 1 ? conv.in_channels : 0;
    }
    const int64_t rows = step->pixels / step->blocks + step->filters.kernel->tile_rows;
    step->thread_floats = step->block_floats = rows * cpu_odd_stride(conv.in_channels);
    if (step->scaled)
        step->thread_floats += fr_cpu_scaled_workspace_bytes(step->scaled, rows, 1) / (int64_t)sizeof(float);
    fr_cpu_link_prefetch(lowering, step->filters.panels, fr_cpu_matrix_bytes(&step->filters), &step->next_weights);
    return fr_cpu_temporary(lowering, lowering->threads * step->thread_floats * (int64_t)sizeof(float),
                            &step->workspace);
}

// Whether `gate` has one element for each channel of `image`, in each of its images or for all.
static bool is_gate(const fr_edge *gate, const fr_edge *image) {
    const fr_shape *shape = &gate->shape;
    return shape->rank == image->shape.rank && shape->dims[1] == image->shape.dims[1] &&
           shape->dims[0] <= image->shape.dims[0] && fr_shape_span(shape, 2, shape->rank) == 1;
}

static bool starts_prologue(const fr_node *node, prologue_nodes *found) {
    if (node->outputs[0]->type.dtype != FERRULE_FLOAT32 || node->outputs[0]->shape.rank < 3) return false;
    *found = (prologue_nodes){node->inputs[0], .norm = node};
    if (!fr_node_is(node, OP_Mul)) return fr_node_is(node, OP_BatchNormalization);
    int image = !fr_shape_equal(&node->inputs[0]->shape, &node->outputs[0]->shape);
    *found = (prologue_nodes){node->inputs[image], node->inputs[!image]};
    return fr_shape_equal(&found->input->shape, &node->outputs[0]->shape) && is_gate(found->gate, found->input);
}

// A wide GEMM gains more from Winograd's inner product, and a small image from being divided by its channels.
static bool gains(const cpu_lowering *lowering, const cpu_conv *conv) {
    const cpu_blocking *blocking = lowering->target->blocking;
    return pixels_of(conv) / count_blocks(lowering, conv) >= blocking->prologue.min_rows / 2 &&
           conv->batch * pixels_of(conv) >= lowering->threads * blocking->prologue.thread_rows &&
           (!fr_cpu_conv_expects_inner_product(lowering, conv) || fr_cpu_conv_expects_zeros(lowering, conv) ||
            fr_cpu_prefers_scaled_pointwise(lowering, conv));
}

fr_status fr_cpu_fuse_prologue(cpu_lowering *lowering, const fr_node *node, bool *fused) {
    prologue_nodes found;
    *fused = false;
    if (!starts_prologue(node, &found)) return NULL;
    const fr_edge *result = node->outputs[0];
    const fr_node *reader = fr_cpu_sole_reader(lowering, result), *activation = NULL;
    if (reader && reader->outputs[0] && fr_activation_of(reader, &found.activation)) {
        activation = reader;
        result = reader->outputs[0];
        reader = fr_cpu_sole_reader(lowering, result);
    } else {
        found.activation = (fr_activation){FR_ACT_IDENTITY};
    }
    if (!cpu_prologue_applies(found.activation.kind) || !fr_node_is(reader, OP_Conv) || reader->inputs[0] != result ||
        !reader->outputs[0] || !fr_shape_count(&reader->outputs[0]->shape))
        return NULL;
    cpu_conv conv;
    FR_TRY(fr_cpu_conv_geometry(reader, &conv));
    if (!fr_cpu_is_plain_pointwise(&conv) || !gains(lowering, &conv)) return NULL;
    const prologue_nodes *kept = fr_arena_copy(&lowering->work, &found, 1, sizeof found);
    FR_NEED(kept);
    if (activation) fr_cpu_absorb(lowering, activation);
    fr_cpu_defer(lowering, reader, lower, kept);
    *fused = true;
    return NULL;
}

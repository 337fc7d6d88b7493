// The nodes between the convolutions of a quantised network, run straight from an image of bytes, mostly channels-last.
//
// A byte less its zero point is treated as an integer GEMM's sum, so the GEMM's epilogue does the rest. That covers a
// batch normalisation with its activation, as in DenseNet, and the pooling and the gate of squeeze-and-excitation.
#include "base/numbers.h"
#include "cpu/affine.h"
#include "cpu/converters/conv_depthwise.h"
#include "cpu/converters/integer_fusion.h"
#include "cpu/converters/quantisers.h"

// The sum of this many bytes fits in int32.
#define MAX_SUMMED_PIXELS (1 << 23)

typedef struct byte_group {
    cpu_quantiser from;
    cpu_byte_rows rows; // of one image
    cpu_integer_fusion fused;
} byte_group;

typedef struct byte_step {
    cpu_byte_rows rows;
    int64_t batch, block_rows, blocks; // `blocks` are those of one image
    cpu_ref input;
    cpu_planned_requantise output;
} byte_step;

static void rescale_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const byte_step *step = params;
    const cpu_requantise first = fr_cpu_requantise_at(&step->output, context);
    for (int64_t i = begin; i < end; i++) {
        const int64_t image = i / step->blocks, row = i % step->blocks * step->block_rows;
        cpu_requantise output = first;
        if (step->output.factor_rows > 1) output.scale += image * step->output.columns;
        cpu_byte_rows rows = step->rows;
        rows.first = image * rows.count + row;
        rows.count = fr_min(step->block_rows, rows.count - row);
        rows.bytes = cpu_at(context, step->input);
        context->target->isa.integer->rescale(&rows, &output);
    }
}

static fr_status run_rescale(const void *params, const cpu_context *context) {
    const byte_step *step = params;
    fr_cpu_apply_factor(&step->output, context);
    fr_cpu_parallel(context, step->batch * step->blocks, step->block_rows * step->rows.summed * step->rows.columns,
                    rescale_blocks, step);
    return NULL;
}

static fr_status add_step(cpu_lowering *lowering, const fr_node *node, const char *kind, const byte_group *group) {
    const fr_edge *bytes = group->from.node->inputs[0];
    cpu_byte_rows rows = group->rows;
    fr_view input;
    FR_TRY(fr_cpu_rows_view(lowering, bytes, 1, &input, &rows.stride));
    const double elements = (double)fr_shape_count(&bytes->shape);
    const double written =
        (double)fr_shape_count(&group->fused.output.shape) * (double)ferrule_dtype_size(group->fused.output.dtype);
    byte_step *step = fr_cpu_add_step(
        lowering, &(cpu_step_info){node, kind, run_rescale, sizeof *step, elements, elements + written});
    FR_NEED(step);
    const int64_t block_rows = fr_min(rows.count, lowering->target->blocking->integer.rescaled_rows);
    *step = (byte_step){rows, bytes->shape.dims[0], block_rows, fr_ceil_div(rows.count, block_rows),
                        fr_cpu_use(lowering, &input)};
    return fr_cpu_plan_requantise(lowering, &group->fused, &step->output);
}

static fr_status lower_rescaling(cpu_lowering *lowering, const fr_node *node, const void *context) {
    byte_group group = *(const byte_group *)context;
    FR_TRY(fr_cpu_finish_integer_fusion(lowering, group.from.node, &group.fused));
    return add_step(lowering, node, "int8 rescale", &group);
}

static fr_status lower_global_average(cpu_lowering *lowering, const fr_node *node, byte_group group) {
    cpu_integer_fusion *fused = &group.fused;
    fr_cpu_absorb(lowering, node);
    group.rows.summed = group.rows.count;
    group.rows.count = 1;
    for (int64_t n = 0; n < group.rows.columns; n++) fused->fusion.scale[n] /= (float)group.rows.summed;
    fused->terms.scale = fused->fusion.scale;
    FR_NEED(fused->terms.bias = fr_cpu_channel_vector(lowering, &fused->fusion));
    FR_TRY(fr_cpu_rows_output(lowering, node->outputs[0], 1, &fused->output, &fused->terms.c_stride));
    return add_step(lowering, node, "int8 average", &group);
}

// ---- The global average of an image that is stored plane by plane ----

typedef struct plane_step {
    cpu_quantiser from;
    int64_t planes, channels, pixels;
    cpu_ref bytes, averages;
} plane_step;

static void average_planes(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    enum { PIECE = 2048 };
    (void)thread;
    const plane_step *step = params;
    const cpu_integer_kernels *kernels = context->target->isa.integer;
    const int64_t zero = step->from.zero + (step->from.is_signed ? CPU_SIGN_BIT : 0);
    float *averages = cpu_at(context, step->averages);
    for (int64_t plane = begin; plane < end; plane++) {
        const uint8_t *bytes = (const uint8_t *)cpu_at(context, step->bytes) + plane * step->pixels;
        int64_t sum = step->from.is_signed ? 0 : kernels->sum_bytes(bytes, step->pixels);
        for (int64_t first = 0; step->from.is_signed && first < step->pixels; first += PIECE) {
            uint8_t raised[PIECE];
            const int64_t count = fr_min(PIECE, step->pixels - first);
            kernels->xor_bytes(bytes + first, raised, count, CPU_SIGN_BIT);
            sum += kernels->sum_bytes(raised, count);
        }
        const float scale = cpu_scale_at(&step->from, plane % step->channels) / (float)step->pixels;
        averages[plane] = (float)(sum - zero * step->pixels) * scale;
    }
}

static fr_status run_plane_averages(const void *params, const cpu_context *context) {
    const plane_step *step = params;
    fr_cpu_parallel(context, step->planes, step->pixels / 4 + CPU_MIN_RUN_COST, average_planes, step);
    return NULL;
}

static fr_status fuse_plane_averages(cpu_lowering *lowering, const cpu_quantiser *from, const fr_view *bytes,
                                     bool *fused) {
    const fr_node *reader = fr_cpu_sole_reader(lowering, from->node->outputs[0]);
    const int64_t *dims = bytes->shape.dims, pixels = fr_shape_span(&bytes->shape, 2, bytes->shape.rank);
    if (!reader || !reader->op || !reader->outputs[0] || pixels > MAX_SUMMED_PIXELS) return NULL;
    FR_TRY(fr_cpu_is_global_average(reader, fused));
    if (!*fused) return NULL;
    fr_cpu_absorb(lowering, reader);
    fr_view averages;
    FR_TRY(fr_cpu_output(lowering, reader->outputs[0], NULL, &averages));
    const double elements = (double)fr_shape_count(&bytes->shape);
    plane_step *step = fr_cpu_add_step(
        lowering, &(cpu_step_info){reader, "int8 average", run_plane_averages, sizeof *step, elements, elements});
    FR_NEED(step);
    *step = (plane_step){*from,  dims[0] * dims[1],           dims[1],
                         pixels, fr_cpu_use(lowering, bytes), fr_cpu_use(lowering, &averages)};
    return NULL;
}

// ---- Finding the readers ----

// Whether the node's result is quantised, at once or after an activation.
static bool ends_in_bytes(const cpu_lowering *lowering, const fr_node *node) {
    const fr_node *next = fr_cpu_sole_reader(lowering, node->outputs[0]);
    if (next && next->outputs[0] && fr_activation_of(next, &(fr_activation){0}))
        next = fr_cpu_sole_reader(lowering, next->outputs[0]);
    return fr_node_is(next, OP_QuantizeLinear);
}

// The computed factor of a Mul that has one for each channel, and perhaps for each image; else NULL. It will be
// multiplied by the scales first, so those must be too small to make it overflow.
static const fr_edge *gate_of(const byte_group *group, const fr_node *node) {
    const cpu_fusion *fusion = &group->fused.fusion;
    const fr_edge *gate = fr_node_is(node, OP_Mul) ? fr_cpu_other_operand(fusion, node) : NULL;
    if (!gate || gate->weight || gate->shape.rank != fusion->result->shape.rank ||
        gate->shape.dims[1] != fusion->channels || fr_shape_span(&gate->shape, 2, gate->shape.rank) != 1)
        return NULL;
    for (int64_t n = 0; n < fusion->channels; n++)
        if (fusion->scale[n] > 1) return NULL;
    return gate;
}

static fr_status fuse_reader(cpu_lowering *lowering, const fr_node *node, byte_group group) {
    cpu_fusion *fusion = &group.fused.fusion;
    if (!node->op || !node->outputs[0] || !fr_shape_count(&node->outputs[0]->shape)) return NULL;
    if (fr_node_is(node, OP_AveragePool)) return fr_cpu_fuse_byte_average(lowering, node, &group.from);
    FR_NEED(fusion->scale = fr_cpu_channel_scales(lowering, &group.from, fusion->channels));
    bool averages;
    FR_TRY(fr_cpu_is_global_average(node, &averages));
    if (averages) return group.rows.count <= MAX_SUMMED_PIXELS ? lower_global_average(lowering, node, group) : NULL;
    // With one scale for a tensor, results often land on ties, so such models keep each rounding of the graph.
    if (!group.from.scale.step || !ends_in_bytes(lowering, node)) return NULL;
    if (fr_node_is(node, OP_BatchNormalization) && fr_cpu_sole_reader(lowering, fusion->result)) {
        FR_TRY(fr_cpu_fold_affine(lowering, fusion, true));
        return fr_cpu_is_absorbed(lowering, node) ? lower_rescaling(lowering, node, &group) : NULL;
    }
    if (!(group.fused.factor = gate_of(&group, node))) return NULL;
    fusion->result = node->outputs[0];
    const byte_group *kept = fr_arena_copy(&lowering->work, &group, 1, sizeof group);
    FR_NEED(kept);
    fr_cpu_defer(lowering, node, lower_rescaling, kept);
    return NULL;
}

fr_status fr_cpu_fuse_byte_readers(cpu_lowering *lowering, const fr_node *node, bool *all) {
    const fr_edge *bytes = node->inputs[0], *floats = node->outputs[0];
    const fr_shape *shape = &bytes->shape;
    byte_group group = {0};
    *all = false;
    FR_TRY(fr_cpu_fuse_levels(lowering, node, all));
    if (*all || bytes->weight || shape->rank < 3 || shape->dims[1] < lowering->target->isa.lanes / 2) return NULL;
    FR_TRY(fr_cpu_match_quantiser(lowering, node, OP_DequantizeLinear, 1, &group.from));
    if (!group.from.node) return NULL;
    fr_view view;
    FR_TRY(fr_cpu_bound_view(lowering, bytes, &view));
    if (!fr_view_reshape(&view, shape, &view)) return NULL;
    if (!fr_view_rows(&view, 1, &(int64_t){0}))
        return fr_view_is_dense(&view, NULL) ? fuse_plane_averages(lowering, &group.from, &view, all) : NULL;

    group.rows = (cpu_byte_rows){.count = fr_shape_span(shape, 2, shape->rank),
                                 .columns = shape->dims[1],
                                 .summed = 1,
                                 .is_signed = group.from.is_signed,
                                 .zero = group.from.zero};
    group.fused = (cpu_integer_fusion){.terms.result = CPU_OUT_FLOAT, .fusion = fr_cpu_fusion_start(floats, 1)};
    group.fused.fusion.scales_sums = true;
    *all = !floats->is_output;
    for (int i = 0; i < floats->use_count; i++) {
        const bool is_free = !fr_cpu_is_absorbed(lowering, floats->uses[i]);
        if (is_free) FR_TRY(fuse_reader(lowering, floats->uses[i], group));
        *all &= is_free && fr_cpu_is_absorbed(lowering, floats->uses[i]);
    }
    return NULL;
}

// Convolution that is depthwise or in narrow groups.
#include "cpu/converters/conv_depthwise.h"

#include <string.h>

#include "base/numbers.h"
#include "cpu/kernels/reduce.h"
#include "cpu/weight_pieces.h"
#include "ops/parameters.h"

typedef struct depthwise_step {
    cpu_planned_depthwise planned;
    cpu_ref input;
} depthwise_step;

void fr_cpu_depthwise_patch(const cpu_planned_depthwise *planned, const cpu_context *context,
                            const cpu_depthwise_source *source, int64_t index) {
    cpu_depthwise conv = planned->conv;
    const int64_t band = index / planned->pieces % planned->bands, image = index / planned->pieces / planned->bands;
    const int64_t channel = source->first_channel, channels = source->image.channels;
    cpu_patch patch = {.y = cpu_band_start(planned, band), .x = index % planned->pieces * planned->piece_pixels};
    patch.rows = cpu_band_start(planned, band + 1) - patch.y;
    patch.pixels = fr_min(planned->piece_pixels, conv.output.width - patch.x);
    conv.input = source->image;
    conv.pad[0] += source->first_row;
    conv.output.data = (float *)cpu_at(context, planned->output) + channel;
    conv.output = cpu_image_at(conv.output, image);
    conv.weights += channel * conv.kernel[0] * conv.kernel[1] * conv.group;
    if (conv.bias) conv.bias += channel;
    if (planned->sums.buffer) {
        conv.sums = (float *)cpu_at(context, planned->sums) + index * planned->sums_stride + channel;
        memset(conv.sums, 0, channels * sizeof(float));
    }
    context->target->isa.depthwise->convolve(&conv, patch);
    cpu_epilogue whole = cpu_epilogue_at(context, &planned->epilogue);
    if (!whole.residual && whole.activation.kind == FR_ACT_IDENTITY) return;
    for (int64_t y = patch.y; y < patch.y + patch.rows; y++) {
        cpu_epilogue row =
            cpu_epilogue_from(whole, (image * conv.output.height + y) * conv.output.width + patch.x, channel);
        context->target->isa.gemm->epilogue(&row, cpu_pixel(&conv.output, y, patch.x), conv.output.pixel_stride,
                                            patch.pixels, channels);
    }
}

void fr_cpu_finish_depthwise(const cpu_planned_depthwise *planned, const cpu_context *context) {
    if (!planned->sums.buffer) return;
    const cpu_image *output = &planned->conv.output;
    const int64_t patches = planned->bands * planned->pieces, stride = planned->sums_stride;
    float *averages = cpu_at(context, planned->averages);
    for (int64_t image = 0; image < planned->batch; image++) {
        const float *sums = (const float *)cpu_at(context, planned->sums) + image * patches * stride;
        cpu_reduced_slices slices = {CPU_SUM, FERRULE_FLOAT32,    sums, output->channels, patches,
                                     stride,  .interleaved = true};
        context->target->isa.reduce->reduce(&slices, false, averages + image * output->channels);
    }
    context->target->isa.reduce->divide(FERRULE_FLOAT32, averages, planned->batch * output->channels,
                                        output->height * output->width);
}

static void convolve_patches(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const depthwise_step *step = params;
    const cpu_planned_depthwise *planned = &step->planned;
    cpu_image first = planned->conv.input;
    first.data = cpu_at(context, step->input);
    for (int64_t i = begin; i < end; i++) {
        cpu_depthwise_source source = {cpu_image_at(first, i / (planned->bands * planned->pieces))};
        fr_cpu_depthwise_patch(planned, context, &source, i);
    }
}

static fr_status run_depthwise(const void *params, const cpu_context *context) {
    const cpu_planned_depthwise *planned = &((const depthwise_step *)params)->planned;
    const cpu_depthwise *conv = &planned->conv;
    int64_t taps = conv->kernel[0] * conv->kernel[1] * conv->group, patches = planned->bands * planned->pieces;
    int64_t pixels = fr_ceil_div(conv->output.height * conv->output.width, patches);
    fr_cpu_parallel(context, planned->batch * patches,
                    pixels * conv->output.channels * (2 + taps / CPU_MULTIPLIES_PER_COST), convolve_patches, params);
    fr_cpu_finish_depthwise(planned, context);
    return NULL;
}

typedef struct filter_packing {
    const cpu_conv *conv;
    int64_t lanes, group;
} filter_packing;

static fr_status fill_filters(const void *context, void *bytes) {
    const filter_packing *packing = context;
    const cpu_conv *conv = packing->conv;
    ferrule_value *filters;
    FR_TRY(ferrule_weight_load(conv->node->inputs[1]->weight, &filters));
    const float *scale = conv->fusion.scale;
    const int64_t group = packing->group, width = conv->window.kernel[conv->window.rank - 1];
    const int64_t lanes = packing->lanes, used = fr_min(lanes, conv->out_channels);
    for (int64_t next = 0; next < conv->out_channels; next += lanes) {
        for (int64_t lane = 0; lane < used; lane++) {
            int64_t channel = fr_min(next, conv->out_channels - used) + lane;
            const float *source = (const float *)filters->tensor.data + channel * group * conv->taps;
            float *target = (float *)bytes + next * group * conv->taps + lane;
            for (int64_t input = 0; input < group; input++)
                for (int64_t tap = 0; tap < conv->taps; tap++)
                    target[((tap / width * group + (input ^ channel % group)) * width + tap % width) * lanes] =
                        *source++ * (scale ? scale[channel] : 1);
        }
    }
    ferrule_value_release(filters);
    return NULL;
}

fr_status fr_cpu_is_global_average(const fr_node *node, bool *is) {
    *is = fr_node_is(node, OP_GlobalAveragePool);
    if (!fr_node_is(node, OP_ReduceMean)) return NULL;
    fr_edge_call call;
    uint32_t axes;
    FR_TRY(fr_reduced_axes_of(fr_call_from_edges(&call, node), &axes));
    *is = axes == (1U << node->inputs[0]->shape.rank) - (1U << 2);
    return NULL;
}

// Absorbs a global average pooling of the result, if there is one.
static fr_status plan_pooling(cpu_lowering *lowering, const fr_edge *result, cpu_planned_depthwise *planned) {
    for (int i = 0; i < result->use_count; i++) {
        const fr_node *reader = result->uses[i];
        bool pools;
        FR_TRY(fr_cpu_is_global_average(reader, &pools));
        if (!pools || !reader->outputs[0] || fr_cpu_is_absorbed(lowering, reader)) continue;
        fr_view averages;
        fr_cpu_absorb(lowering, reader);
        FR_TRY(fr_cpu_output(lowering, reader->outputs[0], NULL, &averages));
        planned->averages = fr_cpu_use(lowering, &averages);
        int64_t floats = planned->batch * planned->bands * planned->pieces * planned->sums_stride;
        return fr_cpu_temporary(lowering, floats * (int64_t)sizeof(float), &planned->sums);
    }
    return NULL;
}

fr_status fr_cpu_plan_depthwise(cpu_lowering *lowering, const cpu_conv *conv, const cpu_conv_images *images,
                                int64_t bands, cpu_planned_depthwise *planned) {
    const cpu_fusion *fusion = &conv->fusion;
    filter_packing packing = {conv, lowering->target->isa.lanes, conv->in_channels / conv->groups};
    fr_key recipe = fr_cpu_recipe("depthwise vectors", conv->taps, fusion->scale, conv->out_channels);
    const void *weights;
    FR_TRY(fr_cpu_prepare(lowering, conv->node->inputs[1]->weight, recipe,
                          conv->taps * packing.group * fr_round_up(conv->out_channels, packing.lanes) *
                              (int64_t)sizeof(float),
                          fill_filters, &packing, &weights));
    int64_t piece_pixels = lowering->target->blocking->conv.depthwise_pixels;
    *planned = (cpu_planned_depthwise){
        .conv = {.input = images->input,
                 .output = images->output,
                 .kernel = {1, 1},
                 .stride = {1, 1},
                 .dilation = {1, 1},
                 .weights = weights,
                 .bias = fusion->bias,
                 .group = (int)packing.group},
        .batch = conv->batch,
        .sums_stride = fr_round_up(conv->out_channels, CPU_MAX_LANES),
        .bands = bands,
        .pieces = fr_ceil_div(images->output.width, piece_pixels),
        .piece_pixels = piece_pixels,
        .output = fr_cpu_use(lowering, &images->output_view),
        .epilogue = fr_cpu_plan_epilogue(lowering, fusion),
    };
    const fr_window *window = &conv->window;
    for (int from = 0, to = 2 - window->rank; to < 2; from++, to++) {
        planned->conv.kernel[to] = window->kernel[from];
        planned->conv.stride[to] = window->stride[from];
        planned->conv.dilation[to] = window->dilation[from];
        planned->conv.pad[to] = window->pad_begin[from];
    }
    if (cpu_depthwise_applies(fusion->activation.kind) && (!fusion->has_residual || fusion->residual_last)) {
        planned->conv.activation = fusion->activation;
        planned->epilogue.epilogue.activation.kind = FR_ACT_IDENTITY;
    }
    bool is_final = !fusion->has_residual && planned->epilogue.epilogue.activation.kind == FR_ACT_IDENTITY;
    return is_final ? plan_pooling(lowering, fusion->result, planned) : NULL;
}

// A group that fills a whole vector runs just as fast as a GEMM, so only narrower ones qualify.
bool fr_cpu_has_narrow_groups(const cpu_lowering *lowering, const cpu_conv *conv) {
    const fr_window *window = &conv->window;
    int64_t group = conv->in_channels / conv->groups, lanes = lowering->target->isa.depthwise->group_lanes;
    int x = window->rank - 1;
    return conv->node->inputs[1]->weight && conv->groups > 1 && conv->in_channels == conv->out_channels && group > 1 &&
           group < lanes && lanes % group == 0 && conv->in_channels >= lanes && window->rank <= 2 &&
           window->kernel[x] == 3 && window->dilation[x] == 1 && window->stride[x] <= 2;
}

fr_status fr_cpu_lower_depthwise(cpu_lowering *lowering, const cpu_conv *conv) {
    cpu_conv_images images;
    FR_TRY(fr_cpu_conv_images(lowering, conv, &images));
    cpu_step_info info = fr_cpu_conv_info(conv, conv->groups == conv->in_channels ? "depthwise" : "narrow groups",
                                          run_depthwise, sizeof(depthwise_step));
    depthwise_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    step->input = fr_cpu_use(lowering, &images.input_view);
    int64_t bands = fr_ceil_div(images.output.height, lowering->target->blocking->conv.depthwise_rows);
    if (conv->batch % lowering->threads) bands = fr_min(fr_round_up(bands, lowering->threads), images.output.height);
    return fr_cpu_plan_depthwise(lowering, conv, &images, bands, &step->planned);
}

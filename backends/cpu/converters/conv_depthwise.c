// Convolution that is depthwise or in narrow groups, a row of the result at a time.
#include "cpu/converters/conv_depthwise.h"

#include "base/numbers.h"
#include "cpu/weight_pieces.h"

typedef struct depthwise_step {
    cpu_planned_depthwise planned;
    int64_t batch, piece_pixels, pieces; // a row of the result is cut into pieces for the threads to share
    cpu_ref input;
} depthwise_step;

void fr_cpu_depthwise_row(const cpu_planned_depthwise *planned, const cpu_context *context, cpu_image input,
                          int64_t first_input_row, int64_t row, int64_t x, int64_t pixels) {
    cpu_depthwise conv = planned->conv;
    int64_t y = row % conv.output.height;
    conv.input = input;
    conv.pad[0] += first_input_row;
    conv.output.data = cpu_at(context, planned->output);
    conv.output = cpu_image_at(conv.output, row / conv.output.height);
    context->target->isa.depthwise->row(&conv, y, x, x + pixels);
    cpu_epilogue epilogue =
        cpu_epilogue_from(cpu_epilogue_at(context, &planned->epilogue), row * conv.output.width + x, 0);
    context->target->isa.gemm->epilogue(&epilogue, cpu_pixel(&conv.output, y, x), conv.output.pixel_stride, pixels,
                                        conv.output.channels);
}

static void convolve_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const depthwise_step *step = params;
    cpu_image input = step->planned.conv.input, output = step->planned.conv.output;
    input.data = cpu_at(context, step->input);
    for (int64_t i = begin; i < end; i++) {
        int64_t row = i / step->pieces, x = i % step->pieces * step->piece_pixels;
        fr_cpu_depthwise_row(&step->planned, context, cpu_image_at(input, row / output.height), 0, row, x,
                             fr_min(step->piece_pixels, output.width - x));
    }
}

static fr_status run_depthwise(const void *params, const cpu_context *context) {
    const depthwise_step *step = params;
    const cpu_depthwise *conv = &step->planned.conv;
    int64_t taps = conv->kernel[0] * conv->kernel[1] * conv->group;
    int64_t cost =
        fr_min(conv->output.width, step->piece_pixels) * conv->output.channels * (2 + taps / CPU_MULTIPLIES_PER_COST);
    fr_cpu_parallel(context, step->batch * conv->output.height * step->pieces, cost, convolve_rows, step);
    return NULL;
}

typedef struct filter_packing {
    const cpu_conv *conv;
    int64_t stride, group;
} filter_packing;

static fr_status fill_filters(const void *context, void *bytes) {
    const filter_packing *packing = context;
    const cpu_conv *conv = packing->conv;
    ferrule_value *filters;
    FR_TRY(ferrule_weight_load(conv->node->inputs[1]->weight, &filters));
    const float *source = filters->tensor.data, *scale = conv->fusion.scale;
    const int64_t group = packing->group, width = conv->window.kernel[conv->window.rank - 1];
    for (int64_t channel = 0; channel < conv->out_channels; channel++)
        for (int64_t input = 0; input < group; input++)
            for (int64_t row = 0; row < conv->taps / width; row++) {
                int64_t first = (row * group + (input ^ channel % group)) * width;
                for (int64_t tap = first; tap < first + width; tap++)
                    ((float *)bytes)[tap * packing->stride + channel] = *source++ * (scale ? scale[channel] : 1);
            }
    ferrule_value_release(filters);
    return NULL;
}

fr_status fr_cpu_plan_depthwise(cpu_lowering *lowering, const cpu_conv *conv, const cpu_conv_images *images,
                                cpu_planned_depthwise *planned) {
    const cpu_fusion *fusion = &conv->fusion;
    filter_packing packing = {conv, fr_round_up(conv->out_channels, CPU_MAX_LANES), conv->in_channels / conv->groups};
    fr_key recipe = fr_cpu_recipe("depthwise", conv->taps, fusion->scale, conv->out_channels);
    const void *weights;
    FR_TRY(fr_cpu_prepare(lowering, conv->node->inputs[1]->weight, recipe,
                          conv->taps * packing.group * packing.stride * (int64_t)sizeof(float), fill_filters, &packing,
                          &weights));
    *planned = (cpu_planned_depthwise){
        .conv = {.input = images->input,
                 .output = images->output,
                 .kernel = {1, 1},
                 .stride = {1, 1},
                 .dilation = {1, 1},
                 .weights = weights,
                 .weight_stride = packing.stride,
                 .bias = fusion->bias,
                 .group = (int)packing.group},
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
    return NULL;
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
    step->batch = conv->batch;
    step->piece_pixels = lowering->target->blocking->conv.depthwise_pixels;
    step->pieces = fr_ceil_div(images.output.width, step->piece_pixels);
    step->input = fr_cpu_use(lowering, &images.input_view);
    return fr_cpu_plan_depthwise(lowering, conv, &images, &step->planned);
}

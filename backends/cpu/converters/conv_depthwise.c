// Depthwise convolution, a row of the result at a time.
#include "base/numbers.h"
#include "cpu/converters/conv.h"
#include "cpu/kernels/depthwise.h"
#include "cpu/weight_pieces.h"

// A long signal is one row, so it is cut into pieces of this many pixels to be shared among threads.
#define PIECE_PIXELS 224

typedef struct depthwise_step {
    const cpu_depthwise_kernels *kernels;
    const cpu_gemm_kernels *gemm;
    cpu_depthwise conv;
    int64_t batch, pieces;
    cpu_ref input, output;
    cpu_planned_finish finish; // what the kernel cannot do itself
} depthwise_step;

static void convolve_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const depthwise_step *step = params;
    cpu_depthwise conv = step->conv;
    cpu_image input = conv.input, output = conv.output;
    input.data = cpu_at(context, step->input);
    output.data = cpu_at(context, step->output);
    for (int64_t i = begin; i < end; i++) {
        int64_t row = i / step->pieces, image = row / output.height, y = row % output.height;
        int64_t x = i % step->pieces * PIECE_PIXELS, pixels = fr_min(PIECE_PIXELS, output.width - x);
        conv.input = cpu_image_at(input, image);
        conv.output = cpu_image_at(output, image);
        step->kernels->row(&conv, y, x, x + pixels);
        cpu_finish finish = cpu_finish_from(cpu_finish_at(context, &step->finish), row * output.width + x, 0);
        step->gemm->finish(&finish, cpu_pixel(&conv.output, y, x), output.pixel_stride, pixels, output.channels);
    }
}

static fr_status run_depthwise(const void *params, const cpu_context *context) {
    const depthwise_step *step = params;
    const cpu_depthwise *conv = &step->conv;
    int64_t cost =
        fr_min(conv->output.width, PIECE_PIXELS) * conv->output.channels * (2 + conv->kernel[0] * conv->kernel[1] / 16);
    fr_cpu_parallel(context, step->batch * conv->output.height * step->pieces, cost, convolve_rows, step);
    return NULL;
}

typedef struct filter_packing {
    const cpu_conv *conv;
    int64_t stride;
} filter_packing;

static fr_status fill_filters(const void *context, void *bytes) {
    const filter_packing *packing = context;
    const cpu_conv *conv = packing->conv;
    ferrule_value *filters;
    FR_TRY(fr_weight_load(conv->node->inputs[1]->weight, &filters));
    const float *source = filters->tensor.data, *scale = conv->epilogue.scale;
    for (int64_t channel = 0; channel < conv->out_channels; channel++)
        for (int64_t tap = 0; tap < conv->taps; tap++)
            ((float *)bytes)[tap * packing->stride + channel] = *source++ * (scale ? scale[channel] : 1);
    ferrule_value_release(filters);
    return NULL;
}

fr_status fr_cpu_lower_depthwise(cpu_lowering *lowering, const cpu_conv *conv) {
    filter_packing packing = {conv, fr_round_up(conv->out_channels, 16)};
    fr_key recipe = fr_cpu_recipe("depthwise", conv->taps, conv->epilogue.scale, conv->out_channels);
    const void *weights;
    cpu_conv_images images;
    FR_TRY(fr_cpu_prepare(lowering, conv->node->inputs[1]->weight, recipe,
                          conv->taps * packing.stride * (int64_t)sizeof(float), fill_filters, &packing, &weights));
    FR_TRY(fr_cpu_conv_images(lowering, conv, &images));

    cpu_step_info info = fr_cpu_conv_info(conv, "depthwise", run_depthwise, sizeof(depthwise_step));
    depthwise_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (depthwise_step){
        .kernels = CPU_PICK(depthwise, lowering->isa),
        .gemm = CPU_PICK(gemm, lowering->isa),
        .conv =
            {images.input, images.output, {1, 1}, {1, 1}, {1, 1}, {0, 0}, weights, packing.stride, conv->epilogue.bias},
        .batch = conv->batch,
        .pieces = fr_ceil_div(images.output.width, PIECE_PIXELS),
        .input = fr_cpu_use(lowering, &images.input_view),
        .output = fr_cpu_use(lowering, &images.output_view),
        .finish = fr_cpu_plan_finish(lowering, &conv->epilogue),
    };
    const fr_window *window = &conv->window;
    for (int from = 0, to = 2 - window->rank; to < 2; from++, to++) {
        step->conv.kernel[to] = window->kernel[from];
        step->conv.stride[to] = window->stride[from];
        step->conv.dilation[to] = window->dilation[from];
        step->conv.pad[to] = window->pad_begin[from];
    }
    const cpu_epilogue *epilogue = &conv->epilogue;
    if (cpu_depthwise_applies(epilogue->activation.kind) && (!epilogue->has_residual || epilogue->residual_last)) {
        step->conv.activation = epilogue->activation;
        step->finish.finish.activation.kind = CPU_IDENTITY;
    }
    return NULL;
}

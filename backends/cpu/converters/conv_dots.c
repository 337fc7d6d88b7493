// Dot convolution; see kernels/narrow_conv.h.
#include "cpu/converters/conv_narrow.h"

// A task is a piece of one row of the result.
typedef struct dots_step {
    conv_axis z, y, x;
    cpu_conv_dots dots; // without what depends on the pixels
    int64_t batch, channels, image_stride, piece_pixels, pieces;
    cpu_ref input, weights, output;
    cpu_planned_epilogue epilogue;
} dots_step;

// Convolves pixels from `at` on, as many up to `end` as have the same taps, and returns their number. `dots` has the
// row's addresses.
static int64_t convolve_stretch(const dots_step *step, const cpu_context *context, cpu_conv_dots dots, int64_t at,
                                int64_t end) {
    const conv_axis *x = &step->x;
    const int64_t start = at * x->stride - x->pad, skipped = cpu_places_before(start, x->dilation, x->kernel, 0);
    dots.runs = cpu_places_before(start, x->dilation, x->kernel, x->input) - skipped;
    dots.pixels =
        dots.runs < x->kernel ? 1 : cpu_places_before(start, x->stride, end - at, x->input - pixels_under(x, 1) + 1);
    if (dots.runs) {
        dots.input += (start + skipped * x->dilation) * x->input_stride;
        dots.weights += skipped * dots.run_weights;
    }
    if (dots.run_stride == dots.length) {
        dots.length *= dots.runs;
        dots.runs = 1;
    }
    dots.output += at * dots.output_stride;
    context->target->isa.narrow_conv->dots(&dots);
    return dots.pixels;
}

static void convolve_pieces(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const dots_step *step = params;
    const conv_axis *x = &step->x, *y = &step->y, *z = &step->z;
    for (int64_t i = begin; i < end; i++) {
        const int64_t row = i / step->pieces, left = i % step->pieces * step->piece_pixels;
        const int64_t right = fr_min(left + step->piece_pixels, x->output), top = row % y->output * y->stride - y->pad;
        const int64_t skipped = cpu_places_before(top, y->dilation, y->kernel, 0);
        const int64_t front = row / y->output % z->output * z->stride - z->pad;
        const int64_t skipped_planes = cpu_places_before(front, z->dilation, z->kernel, 0);
        cpu_conv_dots dots = step->dots;
        dots.planes = cpu_places_before(front, z->dilation, z->kernel, z->input) - skipped_planes;
        dots.rows = cpu_places_before(top, y->dilation, y->kernel, y->input) - skipped;
        dots.input = (const float *)cpu_at(context, step->input) + row / y->output / z->output * step->image_stride;
        dots.weights = cpu_at(context, step->weights);
        if (dots.rows && dots.planes) {
            dots.input += (front + skipped_planes * z->dilation) * z->input_stride +
                          (top + skipped * y->dilation) * y->input_stride;
            dots.weights += skipped_planes * dots.plane_weights + skipped * dots.row_weights;
            dots.ahead =
                (dots.planes - 1) * dots.plane_stride + (dots.rows - 1) * dots.row_stride + y->stride * y->input_stride;
        }
        dots.output = (float *)cpu_at(context, step->output) + row * x->output * dots.output_stride;
        for (int64_t at = left; at < right;) at += convolve_stretch(step, context, dots, at, right);
        const cpu_epilogue epilogue =
            cpu_epilogue_from(cpu_epilogue_at(context, &step->epilogue), row * x->output + left, 0);
        context->target->isa.gemm->epilogue(&epilogue, dots.output + left * dots.output_stride, dots.output_stride,
                                            right - left, dots.results);
    }
}

static fr_status run_dots(const void *params, const cpu_context *context) {
    const dots_step *step = params;
    const int64_t products = step->dots.results * step->dots.result_weights;
    fr_cpu_parallel(context, step->batch * step->z.output * step->y.output * step->pieces,
                    step->piece_pixels * (step->channels + products / CPU_MULTIPLIES_PER_COST), convolve_pieces, step);
    return NULL;
}

fr_status fr_cpu_try_dot_conv(cpu_lowering *lowering, const cpu_conv *conv, bool *done) {
    const int64_t channels = conv->in_channels, lanes = lowering->target->isa.lanes;
    *done = may_be_narrow(lowering, conv, lowering->target->blocking->narrow.min_width) && conv->groups == 1 &&
            conv->out_channels <= fr_max(lanes / 2, 3) && channels * conv->taps >= 4 * conv->out_channels &&
            channels > lowering->target->blocking->narrow.max_row_channels;
    if (!*done) return NULL;
    cpu_conv fused;
    fr_view input, weights, output;
    int64_t output_stride;
    const fr_order order = fr_order_channels_last(conv->window.rank + 2);
    FR_TRY(fr_cpu_describe_conv(lowering, conv->node, &fused));
    FR_TRY(fr_cpu_rows_view(lowering, fused.node->inputs[0], 1, &input, &(int64_t){0}));
    FR_TRY(fr_cpu_dense_view(lowering, fused.node->inputs[1], &order, &weights));
    FR_TRY(fr_cpu_rows_output(lowering, fused.fusion.result, 1, &output, &output_stride));
    const cpu_step_info info = fr_cpu_conv_info(&fused, "dot conv", run_dots, sizeof(dots_step));
    dots_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    const conv_axis z = axis_of(&fused.window, &input, 0), y = axis_of(&fused.window, &input, 1);
    const conv_axis x = axis_of(&fused.window, &input, 2);
    const int64_t piece_pixels = fr_min(x.output, lowering->target->blocking->narrow.band_pixels);
    *step = (dots_step){z,
                        y,
                        x,
                        .dots = {.pixel_stride = x.stride * x.input_stride,
                                 .results = fused.out_channels,
                                 .result_weights = fused.taps * channels,
                                 .plane_stride = z.dilation * z.input_stride,
                                 .plane_weights = y.kernel * x.kernel * channels,
                                 .row_stride = y.dilation * y.input_stride,
                                 .row_weights = x.kernel * channels,
                                 .run_stride = x.dilation * x.input_stride,
                                 .run_weights = channels,
                                 .length = channels,
                                 .scale = fused.fusion.scale,
                                 .bias = fused.fusion.bias,
                                 .output_stride = output_stride},
                        .batch = fused.batch,
                        .channels = channels,
                        .image_stride = input.strides[0],
                        .piece_pixels = piece_pixels,
                        .pieces = fr_ceil_div(x.output, piece_pixels),
                        .input = fr_cpu_use(lowering, &input),
                        .weights = fr_cpu_use(lowering, &weights),
                        .output = fr_cpu_use(lowering, &output),
                        .epilogue = fr_cpu_plan_epilogue(lowering, &fused.fusion)};
    return NULL;
}

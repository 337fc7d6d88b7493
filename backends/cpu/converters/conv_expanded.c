// A pointwise convolution fused with the depthwise one that reads it, as in MobileNet's inverted residual block. The
// two take turns on a band of rows, so that the expanded image between them never leaves the cache.
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/conv_depthwise.h"
#include "cpu/matrix.h"

typedef struct expanded_step {
    cpu_planned_depthwise depthwise;
    cpu_matrix filters;
    cpu_gemm gemm;
    cpu_image input;
    cpu_ref input_ref, bands; // one for each thread
    int64_t band_rows, band_floats;
    int64_t batch, strips; // threads take strips of an image's rows; rows that two strips read are expanded twice
    cpu_next_weights next_weights;
} expanded_step;

// The rows of the expanded image that a thread holds, from row `first` on.
typedef struct band {
    cpu_image image;
    int64_t first;
} band;

// Moves the band down to the rows from `first` to `end - 1`, and computes those that it lacks.
static void advance(const expanded_step *step, const cpu_image *input, band *held, int64_t first, int64_t end) {
    int64_t kept = fr_max(0, held->first + held->image.height - first);
    if (kept)
        memmove(held->image.data, cpu_pixel(&held->image, first - held->first, 0),
                kept * held->image.width * held->image.pixel_stride * sizeof(float));
    held->first = first;
    held->image.height = end - first;
    cpu_gemm gemm = step->gemm;
    gemm.M = (end - first - kept) * input->width;
    gemm.a = cpu_pixel(input, first + kept, 0);
    gemm.c = cpu_pixel(&held->image, kept, 0);
    if (end == input->height) {
        gemm.prefetch = step->next_weights.weights;
        gemm.prefetch_bytes = step->next_weights.bytes;
    }
    fr_cpu_gemm_parallel(&(cpu_context){.threads = 1}, &gemm, &step->filters);
}

static void run_strips(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const expanded_step *step = params;
    const cpu_depthwise *conv = &step->depthwise.conv;
    const int64_t extent = (conv->kernel[0] - 1) * conv->dilation[0] + 1, height = conv->output.height;
    cpu_image first_input = step->input;
    first_input.data = cpu_at(context, step->input_ref);
    for (int64_t i = begin; i < end; i++) {
        int64_t image = i / step->strips, strip = i % step->strips, end_y = height * (strip + 1) / step->strips;
        int64_t last_read = fr_min(first_input.height, (end_y - 1) * conv->stride[0] - conv->pad[0] + extent);
        cpu_image input = cpu_image_at(first_input, image);
        band held = {conv->input};
        held.image.data = (float *)cpu_at(context, step->bands) + thread * step->band_floats;
        held.image.height = 0;
        for (int64_t y = height * strip / step->strips; y < end_y; y++) {
            int64_t top = y * conv->stride[0] - conv->pad[0], first = fr_max(top, 0);
            if (fr_min(top + extent, input.height) > fr_max(first, held.first + held.image.height))
                advance(step, &input, &held, first, fr_min(first + step->band_rows, last_read));
            fr_cpu_depthwise_row(&step->depthwise, context, held.image, held.first, image * height + y, 0,
                                 conv->output.width);
        }
    }
}

static fr_status run_expanded(const void *params, const cpu_context *context) {
    const expanded_step *step = params;
    const cpu_image *wide = &step->depthwise.conv.input;
    fr_cpu_parallel(context, step->batch * step->strips, wide->height * wide->width * wide->channels, run_strips, step);
    return NULL;
}

static int64_t count_strips(const cpu_lowering *lowering, const cpu_conv *conv) {
    int64_t plenty = lowering->target->blocking->expansion.images_per_thread * lowering->threads;
    return conv->batch % lowering->threads && conv->batch < plenty ? lowering->threads : 1;
}

static int64_t extent_of(const fr_window *window) {
    return (window->kernel[0] - 1) * window->dilation[0] + 1;
}

bool fr_cpu_should_fuse_expansion(const cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise) {
    const fr_window *window = &expansion->window;
    if (window->rank != 2 || expansion->taps != 1 || expansion->groups != 1 || expansion->fusion.has_residual)
        return false;
    for (int i = 0; i < 2; i++)
        if (window->stride[i] != 1 || window->pad_begin[i] || window->pad_end[i]) return false;
    const cpu_blocking *blocking = lowering->target->blocking;
    int64_t l2_floats = lowering->target->processor.l2_bytes / (int64_t)sizeof(float);
    int64_t image_room = l2_floats / blocking->expansion.image_l2_parts;
    int64_t row_floats = window->output[1] * expansion->out_channels, strips = count_strips(lowering, depthwise);
    int64_t halo_rows = fr_max(extent_of(&depthwise->window) - depthwise->window.stride[0], 1);
    bool filters_fit =
        expansion->in_channels * expansion->out_channels <= l2_floats / blocking->expansion.filter_l2_parts;
    bool image_fits = expansion->batch * window->output[0] * row_floats <= image_room;
    bool window_fits = extent_of(&depthwise->window) * row_floats <= image_room;
    bool halo_is_small = strips == 1 || window->output[0] / strips >= blocking->expansion.rows_per_halo * halo_rows;
    return expansion->node->inputs[1]->weight && filters_fit && !image_fits && window_fits && halo_is_small;
}

fr_status fr_cpu_lower_expanded(cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise) {
    const fr_node *node = expansion->node;
    const fr_window *window = &depthwise->window;
    const int64_t channels = expansion->out_channels;
    cpu_matrix filters;
    cpu_matrix_source source = fr_cpu_filter_matrix(expansion, 0);
    FR_TRY(fr_cpu_pack_weight(lowering, &source, &filters));

    cpu_conv_images images = {.input = {NULL, window->input[0], window->input[1], channels, channels},
                              .output = {NULL, window->output[0], window->output[1], channels}};
    cpu_image input = {NULL, window->input[0], window->input[1], expansion->in_channels};
    FR_TRY(fr_cpu_rows_view(lowering, node->inputs[0], 1, &images.input_view, &input.pixel_stride));
    FR_TRY(fr_cpu_rows_output(lowering, depthwise->fusion.result, 1, &images.output_view, &images.output.pixel_stride));

    cpu_step_info info = fr_cpu_conv_info(depthwise, "expand depthwise", run_expanded, sizeof(expanded_step));
    info.flops += node->flops;
    info.bytes -= 4.0 * (double)(fr_shape_count(&node->outputs[0]->shape) - fr_shape_count(&node->inputs[0]->shape));
    expanded_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    int64_t row = input.width * channels;
    *step = (expanded_step){
        .filters = filters,
        .gemm = {.a_stride = input.pixel_stride,
                 .c_stride = channels,
                 .bias = expansion->fusion.bias,
                 .epilogue = {expansion->fusion.activation}},
        .input = input,
        .input_ref = fr_cpu_use(lowering, &images.input_view),
        .band_rows = fr_max(extent_of(window), lowering->target->processor.l2_bytes /
                                                   lowering->target->blocking->expansion.band_l2_parts /
                                                   (row * (int64_t)sizeof(float))),
        .batch = depthwise->batch,
        .strips = count_strips(lowering, depthwise),
    };
    step->band_floats = fr_round_up(step->band_rows * row, FR_ALIGNMENT);
    fr_cpu_link_prefetch(lowering, filters.panels, fr_cpu_matrix_bytes(&filters), &step->next_weights);
    FR_TRY(fr_cpu_plan_depthwise(lowering, depthwise, &images, &step->depthwise));
    return fr_cpu_temporary(lowering, lowering->threads * step->band_floats * (int64_t)sizeof(float), &step->bands);
}

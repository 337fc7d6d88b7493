// A pointwise convolution fused with the depthwise one that reads it, as in MobileNet's inverted residual block. The
// two take turns on a band of rows of a slice of the channels, so that the expanded image between them never leaves the
// cache.
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/conv_depthwise.h"
#include "cpu/converters/conv_scaled.h"

// An item of work is one slice of one strip of an image.
typedef struct expanded_step {
    cpu_planned_depthwise depthwise;
    cpu_matrix filters;
    const cpu_scaled_matrix *scaled; // if not NULL, `filters` has its words, and an earlier step has scaled the input
    cpu_gemm gemm;
    cpu_image input;
    cpu_ref input_ref, bands; // one for each thread
    int64_t band_floats;
    int64_t slices, slice_panels; // the last slice takes the panels that are left over
    int64_t strips;               // of whole bands; rows that two strips read are expanded twice
    cpu_next_weights next_weights;
} expanded_step;

// Moves what is held down to the rows from `first` to `end - 1`, and computes those that it lacks.
static void advance(const expanded_step *step, const cpu_image *input, cpu_depthwise_source *held, int64_t first,
                    int64_t end) {
    cpu_image *image = &held->image;
    int64_t kept = fr_max(0, held->first_row + image->height - first);
    if (kept && first > held->first_row)
        memmove(image->data, cpu_pixel(image, first - held->first_row, 0),
                kept * image->width * image->pixel_stride * sizeof(float));
    held->first_row = first;
    image->height = end - first;
    if (kept == image->height) return;

    const cpu_matrix *filters = &step->filters;
    int64_t first_panel = held->first_channel / filters->panel_width;
    int64_t end_panel = first_panel + fr_ceil_div(image->channels, filters->panel_width);
    cpu_gemm gemm = step->gemm;
    gemm.M = (image->height - kept) * input->width;
    gemm.a = cpu_pixel(input, first + kept, 0);
    gemm.c = cpu_pixel(image, kept, 0) - held->first_channel;
    gemm.c_stride = image->pixel_stride;
    gemm.prefetch = step->next_weights.weights;
    gemm.prefetch_bytes = step->next_weights.bytes;
    if (end_panel < fr_cpu_panel_count(filters)) {
        int64_t offset = fr_cpu_panel(filters, end_panel).offset * filters->kernel->b_bytes;
        gemm.prefetch = (const char *)filters->panels + offset;
        gemm.prefetch_bytes = fr_cpu_matrix_bytes(filters) - offset;
    }
    if (step->scaled)
        fr_cpu_scaled_panels(&gemm, step->scaled, first_panel, end_panel);
    else
        fr_cpu_gemm_panels(&gemm, filters, first_panel, end_panel);
}

static void run_slices(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const expanded_step *step = params;
    const cpu_planned_depthwise *planned = &step->depthwise;
    const cpu_depthwise *conv = &planned->conv;
    const int64_t extent = (conv->kernel[0] - 1) * conv->dilation[0] + 1, all_channels = conv->output.channels;
    const int64_t slice_channels = step->slice_panels * step->filters.panel_width;
    cpu_image first_input = step->input;
    first_input.data = cpu_at(context, step->input_ref);
    // The GEMM is given the address that channel 0 would have, so there is room for that before the band.
    float *data =
        (float *)cpu_at(context, step->bands) + thread * step->band_floats + fr_round_up(all_channels, CPU_MAX_LANES);
    for (int64_t i = begin; i < end; i++) {
        int64_t slice = i % step->slices, strip = i / step->slices % step->strips,
                image = i / step->slices / step->strips;
        int64_t channels = slice + 1 < step->slices ? slice_channels : all_channels - slice * slice_channels;
        cpu_image input = cpu_image_at(first_input, image);
        cpu_depthwise_source held = {
            {data, 0, input.width, channels, fr_round_up(channels, context->target->isa.lanes)},
            .first_channel = slice * slice_channels};
        for (int64_t band = planned->bands * strip / step->strips; band < planned->bands * (strip + 1) / step->strips;
             band++) {
            int64_t top = cpu_band_start(planned, band) * conv->stride[0] - conv->pad[0];
            int64_t bottom = (cpu_band_start(planned, band + 1) - 1) * conv->stride[0] - conv->pad[0] + extent;
            advance(step, &input, &held, fr_clamp(top, 0, input.height), fr_clamp(bottom, 0, input.height));
            for (int64_t piece = 0; piece < planned->pieces; piece++)
                fr_cpu_depthwise_patch(planned, context, &held,
                                       (image * planned->bands + band) * planned->pieces + piece);
        }
    }
}

static fr_status run_expanded(const void *params, const cpu_context *context) {
    const expanded_step *step = params;
    const cpu_image *wide = &step->depthwise.conv.input;
    int64_t items = step->strips * step->slices, floats = wide->height * wide->width * wide->channels / items;
    fr_cpu_parallel(context, step->depthwise.batch * items, floats * (2 + step->filters.K / CPU_MULTIPLIES_PER_COST),
                    run_slices, step);
    fr_cpu_finish_depthwise(&step->depthwise, context);
    return NULL;
}

typedef struct division {
    int64_t slices, slice_panels, strips, bands;
    int64_t band_floats; // the most that any band holds
} division;

// Returns false if the work cannot be divided well.
static bool divide(const cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise,
                   int64_t panel_width, division *parts) {
    const cpu_blocking *blocking = lowering->target->blocking;
    const fr_window *window = &depthwise->window;
    const int64_t threads = lowering->threads, channels = expansion->out_channels, height = window->output[0];
    const int64_t extent = fr_window_extent(window, 0), stride = window->stride[0];
    parts->slice_panels = fr_ceil_div(blocking->expansion.slice_channels, panel_width);
    int64_t slice_channels = parts->slice_panels * panel_width;
    parts->slices = fr_max(1, (channels + slice_channels / 2 - 1) / slice_channels);
    int64_t widest = fr_max(fr_min(slice_channels, channels), channels - (parts->slices - 1) * slice_channels);
    int64_t row_floats = window->input[1] * fr_round_up(widest, lowering->target->isa.lanes);

    int64_t room = lowering->target->processor.l2_bytes / (int64_t)sizeof(float);
    int64_t spare_rows = room / blocking->expansion.band_l2_parts / row_floats - extent;
    parts->bands = fr_ceil_div(height, fr_clamp(spare_rows / stride + 1, 1, blocking->conv.depthwise_rows));
    // Slices that do not go evenly into the threads leave some idle, and strips repeat the rows between them.
    int64_t items = depthwise->batch * parts->slices;
    double idle = (double)(fr_round_up(items, threads) - items) / (double)items;
    double repeated = (double)((threads - 1) * fr_max(extent - stride, 0)) / (double)window->input[0];
    parts->strips = idle > repeated && height >= threads ? threads : 1;
    parts->bands = fr_min(fr_round_up(parts->bands, parts->strips), height);
    parts->band_floats = ((fr_ceil_div(height, parts->bands) - 1) * stride + extent) * row_floats;
    double waste = parts->strips > 1 ? repeated : idle;
    return extent * row_floats <= room / 2 && waste <= blocking->expansion.max_waste;
}

// On an image that stays in the cache anyway, a faster float32 GEMM gains more than fusing.
static bool has_faster_gemm(const cpu_lowering *lowering, const cpu_conv *expansion) {
    int64_t bytes = fr_shape_count(&expansion->node->outputs[0]->shape) * (int64_t)sizeof(float);
    return fr_cpu_conv_expects_zeros(lowering, expansion) ||
           (fr_cpu_conv_expects_inner_product(lowering, expansion) && bytes <= lowering->target->processor.l2_bytes);
}

fr_status fr_cpu_should_fuse_expansion(cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise,
                                       bool *should) {
    const fr_window *window = &expansion->window;
    *should = false;
    if (window->rank != 2 || !fr_cpu_is_plain_pointwise(expansion) || expansion->fusion.has_residual ||
        window->output[0] * window->output[1] < lowering->target->blocking->expansion.min_pixels)
        return NULL;
    const cpu_scaled_matrix *scaled;
    FR_TRY(fr_cpu_choose_scaled_pointwise(lowering, expansion, &scaled));
    const cpu_matrix layout =
        scaled ? scaled->words
               : fr_cpu_matrix_layout(lowering->target, expansion->in_channels, expansion->out_channels);
    division parts;
    *should = (scaled || !has_faster_gemm(lowering, expansion)) &&
              divide(lowering, expansion, depthwise, layout.panel_width, &parts);
    return NULL;
}

static fr_status view_input(cpu_lowering *lowering, const cpu_conv *expansion, const cpu_scaled_matrix *scaled,
                            fr_view *view, int64_t *pixel_stride) {
    if (!scaled) return fr_cpu_rows_view(lowering, expansion->node->inputs[0], 1, view, pixel_stride);
    cpu_im2col im2col;
    FR_TRY(fr_cpu_scaled_im2col(lowering, expansion, scaled, NULL, &im2col));
    *view = im2col.input;
    *pixel_stride = im2col.run_length;
    return NULL;
}

fr_status fr_cpu_lower_expanded(cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise) {
    const fr_node *node = expansion->node;
    const fr_window *window = &depthwise->window;
    const int64_t channels = expansion->out_channels;
    const cpu_scaled_matrix *scaled;
    FR_TRY(fr_cpu_choose_scaled_pointwise(lowering, expansion, &scaled));
    cpu_matrix filters = scaled ? scaled->words : (cpu_matrix){0};
    cpu_matrix_source source = fr_cpu_filter_matrix(expansion, 0);
    if (!scaled) FR_TRY(fr_cpu_pack_weight(lowering, &source, &filters));

    cpu_conv_images images = {.input = {NULL, window->input[0], window->input[1], channels, channels},
                              .output = {NULL, window->output[0], window->output[1], channels}};
    cpu_image input = {NULL, window->input[0], window->input[1], expansion->in_channels};
    FR_TRY(view_input(lowering, expansion, scaled, &images.input_view, &input.pixel_stride));
    FR_TRY(fr_cpu_rows_output(lowering, depthwise->fusion.result, 1, &images.output_view, &images.output.pixel_stride));

    cpu_step_info info = fr_cpu_conv_info(depthwise, "expand depthwise", run_expanded, sizeof(expanded_step));
    info.node = node; // the layer that takes most of the time, and whose precision the step has
    info.flops += node->flops;
    if (scaled) info.precision = cpu_scaled_precision(scaled);
    info.bytes -= 4.0 * (double)(fr_shape_count(&node->outputs[0]->shape) - fr_shape_count(&node->inputs[0]->shape));
    expanded_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    division parts;
    divide(lowering, expansion, depthwise, filters.panel_width, &parts);
    *step = (expanded_step){
        .filters = filters,
        .scaled = scaled,
        .gemm = {.a_stride = input.pixel_stride,
                 .bias = expansion->fusion.bias,
                 .epilogue = {expansion->fusion.activation}},
        .input = input,
        .input_ref = fr_cpu_use(lowering, &images.input_view),
        .band_floats = fr_round_up(parts.band_floats + channels + CPU_MAX_LANES, FR_ALIGNMENT),
        .slices = parts.slices,
        .slice_panels = parts.slice_panels,
        .strips = parts.strips,
    };
    fr_cpu_link_prefetch(lowering, filters.panels, fr_cpu_matrix_bytes(&filters), &step->next_weights);
    FR_TRY(fr_cpu_plan_depthwise(lowering, depthwise, &images, parts.bands, &step->depthwise));
    return fr_cpu_temporary(lowering, lowering->threads * step->band_floats * (int64_t)sizeof(float), &step->bands);
}

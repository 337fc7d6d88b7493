// Convolution of an image with few channels that is stored in planes; see kernels/planar.h. Each thread copies the
// input of a band of rows into its cache, with the padding.
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/conv.h"
#include "cpu/kernels/planar.h"

typedef struct planar_step {
    cpu_matrix filters;
    cpu_planar_row row; // without what depends on the row and the panel
    fr_window window;
    fr_view input;
    cpu_image output;
    int64_t band_rows, bands; // of the result
    // A thread's copy is [channel][copy_rows][copy_width].
    int64_t copy_rows, copy_width, copy_floats;
    cpu_ref input_ref, output_ref, copies;
    cpu_planned_epilogue epilogue; // what the kernel cannot do itself
} planar_step;

// The padding at the sides of the copy is zero already.
static void copy_band(const planar_step *step, const float *image, int64_t top, float *copy) {
    const fr_window *window = &step->window;
    const size_t row_bytes = window->input[1] * sizeof(float);
    copy += window->pad_begin[1];
    for (int64_t channel = 0; channel < step->input.shape.dims[1]; channel++) {
        for (int64_t y = top; y < top + step->copy_rows; y++, copy += step->copy_width) {
            if (y >= 0 && y < window->input[0])
                memcpy(copy, image + channel * step->input.strides[1] + y * step->input.strides[2], row_bytes);
            else
                memset(copy, 0, row_bytes);
        }
    }
}

// Computes a row of the result, counted through the whole batch. `whole` has its input, and what to prefetch.
static void convolve_row(const planar_step *step, const cpu_context *context, const cpu_planar_row *whole,
                         int64_t index) {
    const cpu_image *output = &step->output;
    float *pixels = (float *)cpu_at(context, step->output_ref) + index * output->width * output->pixel_stride;
    for (int64_t i = 0; i < fr_cpu_panel_count(&step->filters); i++) {
        cpu_panel panel = fr_cpu_panel(&step->filters, i);
        cpu_planar_row row = *whole;
        if (i > 0) row.prefetch_bytes = 0;
        row.panel = (const float *)step->filters.panels + panel.offset;
        if (row.bias) row.bias += panel.first;
        row.output = pixels + panel.first;
        row.channels = panel.N;
        context->target->isa.planar->convolve(&row);
    }
    cpu_epilogue epilogue = cpu_epilogue_from(cpu_epilogue_at(context, &step->epilogue), index * output->width, 0);
    context->target->isa.gemm->epilogue(&epilogue, pixels, output->pixel_stride, output->width, output->channels);
}

static void convolve_bands(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const planar_step *step = params;
    const int64_t height = step->output.height, stride = step->window.stride[0], *strides = step->input.strides;
    float *copy = (float *)cpu_at(context, step->copies) + thread * step->copy_floats;
    memset(copy, 0, step->copy_floats * sizeof(float));
    for (int64_t i = begin; i < end; i++) {
        int64_t image = i / step->bands, first = i % step->bands * step->band_rows;
        int64_t top = first * stride - step->window.pad_begin[0];
        const float *planes = (const float *)cpu_at(context, step->input_ref) + image * strides[0];
        copy_band(step, planes, top, copy);
        for (int64_t y = 0; y < fr_min(step->band_rows, height - first); y++) {
            cpu_planar_row row = step->row;
            row.input = copy + y * stride * step->copy_width;
            // Row y prefetches what the next band adds of plane y.
            if (y < step->input.shape.dims[1] && strides[2] == step->window.input[1]) {
                row.prefetch =
                    (uintptr_t)planes + (y * strides[1] + (top + step->copy_rows) * strides[2]) * sizeof(float);
                row.prefetch_bytes = step->band_rows * stride * strides[2] * (int64_t)sizeof(float);
            }
            convolve_row(step, context, &row, image * height + first + y);
        }
    }
}

static fr_status run_planar(const void *params, const cpu_context *context) {
    const planar_step *step = params;
    fr_cpu_parallel(context, step->input.shape.dims[0] * step->bands,
                    cpu_gemm_cost(step->band_rows * step->output.width, fr_cpu_matrix_bytes(&step->filters)),
                    convolve_bands, step);
    return NULL;
}

fr_status fr_cpu_suits_planar_conv(cpu_lowering *lowering, const cpu_conv *conv, bool *suits) {
    const fr_window *window = &conv->window;
    *suits = window->rank == 2 && conv->groups == 1 && conv->node->inputs[1]->weight &&
             conv->in_channels <= lowering->target->blocking->planar.max_channels &&
             window->stride[1] <= CPU_PLANAR_MAX_STRIDE && window->output[1] >= CPU_PLANAR_MIN_PIXELS;
    if (!*suits) return NULL;
    fr_view input;
    FR_TRY(fr_cpu_view(lowering, conv->node->inputs[0], &input));
    *suits = input.strides[3] == 1;
    return NULL;
}

// The rows of the packed filters go through the taps, and for each through the channels.
static fr_status locate_taps(cpu_lowering *lowering, const cpu_conv *conv, planar_step *step) {
    const fr_window *window = &conv->window;
    int64_t *offsets = fr_arena_alloc(lowering->arena, step->filters.K, sizeof *offsets);
    FR_NEED(step->row.offsets = offsets);
    for (int64_t k = 0; k < step->filters.K; k++) {
        int64_t tap = k / conv->in_channels, y = tap / window->kernel[1] * window->dilation[0];
        offsets[k] = (k % conv->in_channels * step->copy_rows + y) * step->copy_width +
                     tap % window->kernel[1] * window->dilation[1];
    }
    return NULL;
}

fr_status fr_cpu_lower_planar_conv(cpu_lowering *lowering, const cpu_conv *conv) {
    const fr_window *window = &conv->window;
    const cpu_fusion *fusion = &conv->fusion;
    cpu_matrix_source source = fr_cpu_filter_matrix(conv, 0);
    cpu_matrix filters;
    fr_view input, output;
    int64_t output_stride;
    FR_TRY(fr_cpu_pack_weight(lowering, &source, &filters));
    FR_TRY(fr_cpu_view(lowering, conv->node->inputs[0], &input));
    FR_TRY(fr_cpu_rows_output(lowering, fusion->result, 1, &output, &output_stride));

    cpu_step_info info = fr_cpu_conv_info(conv, "planar conv", run_planar, sizeof(planar_step));
    planar_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    *step = (planar_step){
        .filters = filters,
        .row = {.K = filters.K,
                .stride = window->stride[1],
                .bias = fusion->bias,
                .pixels = window->output[1],
                .pixel_stride = output_stride},
        .window = *window,
        .input = input,
        .output = {NULL, window->output[0], window->output[1], conv->out_channels, output_stride},
        .band_rows = fr_min(lowering->target->blocking->planar.rows, window->output[0]),
        .copy_width = cpu_odd_stride(window->pad_begin[1] + window->input[1] + window->pad_end[1]),
        .input_ref = fr_cpu_use(lowering, &input),
        .output_ref = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, fusion),
    };
    step->bands = fr_ceil_div(window->output[0], step->band_rows);
    step->copy_rows = (step->band_rows - 1) * window->stride[0] + fr_window_extent(window, 0);
    step->copy_floats = conv->in_channels * step->copy_rows * step->copy_width;
    if (cpu_planar_applies(fusion->activation.kind) && (!fusion->has_residual || fusion->residual_last)) {
        step->row.activation = fusion->activation;
        step->epilogue.epilogue.activation.kind = FR_ACT_IDENTITY;
    }
    FR_TRY(locate_taps(lowering, conv, step));
    return fr_cpu_temporary(lowering, lowering->threads * step->copy_floats * (int64_t)sizeof(float), &step->copies);
}

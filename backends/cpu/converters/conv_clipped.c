// Convolution that skips the multiplications by padding. They are much of the work on tiny images, or with a dilation
// near the image's size. Each tap is one GEMM, over the output pixels for which that tap falls inside the image.
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/conv.h"
#include "cpu/matrix.h"

#define MAX_TAPS 128

typedef struct clipped_step {
    fr_window window;
    cpu_matrix filters;
    int64_t channels, taps;
    int64_t image_inputs, image_outputs, pixels, block_pixels;
    int64_t panels, slices; // where there are few blocks, a task takes only a slice of the panels
    int64_t input_stride, output_stride;
    const float *bias;
    cpu_ref input, output, workspace;
    cpu_planned_epilogue epilogue;
} clipped_step;

// The output pixels of a block for which one tap is inside the image, and the offset of the input that each reads.
typedef struct tap_rows {
    int64_t count;
    int64_t pixels[CPU_MAX_BLOCK_ROWS], offsets[CPU_MAX_BLOCK_ROWS];
} tap_rows;

static void find_rows(const clipped_step *step, int64_t first, int64_t end, int64_t tap, tap_rows *rows) {
    rows->count = 0;
    for (int64_t pixel = first; pixel < end; pixel++) {
        int64_t source = fr_window_source(&step->window, pixel % step->image_outputs, tap);
        if (source < 0) continue;
        rows->pixels[rows->count] = pixel;
        rows->offsets[rows->count++] = (pixel / step->image_outputs * step->image_inputs + source) * step->input_stride;
    }
}

static void add_tap(const clipped_step *step, const cpu_context *context, const tap_rows *rows, int64_t tap,
                    int64_t index, float *sums) {
    const int64_t block_k = context->target->blocking->clipped.k;
    cpu_panel panel = fr_cpu_panel(&step->filters, index),
              next = fr_cpu_panel(&step->filters, (index + 1) % step->panels);
    const float *panels = step->filters.panels; // a Conv's weight has been widened to float32
    cpu_gemm gemm = {.M = rows->count,
                     .N = panel.width,
                     .row_offsets = rows->offsets,
                     .b_stride = panel.width,
                     .c = sums,
                     .c_stride = panel.width};
    for (int64_t k = 0; k < step->channels; k += block_k) {
        int64_t row = tap * step->channels + k;
        gemm.a = (const float *)cpu_at(context, step->input) + k;
        gemm.K = fr_min(block_k, step->channels - k);
        gemm.b = panels + panel.offset + row * panel.width;
        gemm.accumulate = k > 0;
        gemm.prefetch = panels + next.offset + row * next.width;
        gemm.prefetch_bytes = gemm.K * next.width * (int64_t)sizeof(float);
        cpu_run_microkernel(&step->filters, &gemm);
    }
    float *output = (float *)cpu_at(context, step->output) + panel.first;
    for (int64_t begin = 0, end = 1; begin < rows->count; begin = end++) {
        while (end < rows->count && rows->pixels[end] == rows->pixels[end - 1] + 1) end++;
        context->target->isa.gemm->epilogue(
            &(cpu_epilogue){.residual = sums + begin * panel.width, .residual_stride = panel.width},
            output + rows->pixels[begin] * step->output_stride, step->output_stride, end - begin, panel.N);
    }
}

static void convolve_block(const clipped_step *step, const cpu_context *context, int64_t task, float *sums) {
    int64_t first = task / step->slices * step->block_pixels, end = fr_min(first + step->block_pixels, step->pixels);
    int64_t slice = task % step->slices, width = step->filters.panel_width;
    int64_t first_panel = slice * step->panels / step->slices, end_panel = (slice + 1) * step->panels / step->slices;
    int64_t column = first_panel * width, columns = fr_min(end_panel * width, step->filters.N) - column;
    float *output = (float *)cpu_at(context, step->output) + first * step->output_stride + column;
    for (int64_t i = 0; i < end - first; i++) {
        if (step->bias)
            memcpy(output + i * step->output_stride, step->bias + column, columns * sizeof(float));
        else
            memset(output + i * step->output_stride, 0, columns * sizeof(float));
    }
    for (int64_t tap = 0; tap < step->taps; tap++) {
        tap_rows rows;
        find_rows(step, first, end, tap, &rows);
        for (int64_t i = first_panel; rows.count && i < end_panel; i++) add_tap(step, context, &rows, tap, i, sums);
    }
    cpu_epilogue epilogue = cpu_epilogue_from(cpu_epilogue_at(context, &step->epilogue), first, column);
    context->target->isa.gemm->epilogue(&epilogue, output, step->output_stride, end - first, columns);
}

static void convolve_blocks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const clipped_step *step = params;
    float *sums = (float *)cpu_at(context, step->workspace) + thread * step->block_pixels * step->filters.panel_width;
    for (int64_t task = begin; task < end; task++) convolve_block(step, context, task, sums);
}

static fr_status run_clipped(const void *params, const cpu_context *context) {
    const clipped_step *step = params;
    int64_t rows = step->block_pixels + context->target->blocking->gemm.weight_cost;
    int64_t cost = cpu_gemm_cost(rows, fr_cpu_matrix_bytes(&step->filters)) / 2; // about half the taps are left out
    fr_cpu_parallel(context, fr_ceil_div(step->pixels, step->block_pixels) * step->slices, cost / step->slices,
                    convolve_blocks, step);
    return NULL;
}

// Counts the outputs along an axis for which the tap falls inside the input.
static int64_t outputs_in_range(const fr_window *window, int axis, int64_t tap) {
    int64_t shift = window->pad_begin[axis] - tap * window->dilation[axis], stride = window->stride[axis];
    int64_t begin = fr_ceil_div(fr_max(shift, 0), stride);
    int64_t end = fr_min(fr_ceil_div(fr_max(window->input[axis] + shift, 0), stride), window->output[axis]);
    return fr_max(end - begin, 0);
}

double fr_cpu_clipped_cost(const cpu_blocking *blocking, const cpu_conv *conv) {
    const fr_window *window = &conv->window;
    if (conv->groups > 1 || conv->taps == 1 || conv->taps > MAX_TAPS || !conv->node->inputs[1]->weight) return INFINITY;
    double rows = 0, finding = (double)blocking->clipped.find_cost * (double)conv->taps * (double)conv->batch;
    for (int i = 0; i < window->rank; i++) finding *= (double)window->output[i];
    for (int64_t tap = 0; tap < conv->taps; tap++) {
        int64_t pixels = conv->batch, rest = tap;
        for (int i = window->rank - 1; i >= 0; rest /= window->kernel[i--])
            pixels *= outputs_in_range(window, i, rest % window->kernel[i]);
        rows += pixels ? (double)fr_max(pixels, blocking->conv.weight_cost) : 0;
    }
    return finding + rows * (double)(conv->in_channels + blocking->clipped.add_cost) *
                         (double)fr_round_up(conv->out_channels, CPU_MAX_LANES);
}

fr_status fr_cpu_lower_clipped_conv(cpu_lowering *lowering, const cpu_conv *conv) {
    cpu_matrix_source source = fr_cpu_filter_matrix(conv, 0);
    cpu_matrix filters;
    fr_view input, output;
    int64_t input_stride, output_stride;
    FR_TRY(fr_cpu_pack_weight(lowering, &source, &filters));
    FR_TRY(fr_cpu_rows_view(lowering, conv->node->inputs[0], 1, &input, &input_stride));
    FR_TRY(fr_cpu_rows_output(lowering, conv->fusion.result, 1, &output, &output_stride));

    cpu_step_info info = fr_cpu_conv_info(conv, "clipped conv", run_clipped, sizeof(clipped_step));
    clipped_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    const fr_shape *in = &conv->node->inputs[0]->shape, *out = &conv->node->outputs[0]->shape;
    *step = (clipped_step){
        .window = conv->window,
        .filters = filters,
        .channels = conv->in_channels,
        .taps = conv->taps,
        .image_inputs = fr_shape_span(in, 2, in->rank),
        .image_outputs = fr_shape_span(out, 2, out->rank),
        .pixels = fr_shape_count(out) / conv->out_channels,
        .panels = fr_cpu_panel_count(&filters),
        .input_stride = input_stride,
        .output_stride = output_stride,
        .bias = conv->fusion.bias,
        .input = fr_cpu_use(lowering, &input),
        .output = fr_cpu_use(lowering, &output),
        .epilogue = fr_cpu_plan_epilogue(lowering, &conv->fusion),
    };
    int64_t blocks = fr_ceil_div(step->pixels, lowering->target->blocking->clipped.rows);
    step->block_pixels = fr_ceil_div(step->pixels, blocks);
    step->slices =
        lowering->threads == 1 ? 1 : fr_min(fr_ceil_div(2 * (int64_t)lowering->threads, blocks), step->panels);
    return fr_cpu_temporary(lowering,
                            lowering->threads * filters.panel_width * step->block_pixels * (int64_t)sizeof(float),
                            &step->workspace);
}

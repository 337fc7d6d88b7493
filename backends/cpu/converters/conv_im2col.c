// Laying a convolution's input out so that every tap of every output pixel is at a fixed offset.
#include <string.h>

#include "cpu/converters/conv.h"

typedef struct border_step {
    fr_window window;
    int64_t batch, pixel_bytes;
    cpu_ref fill, padded;
} border_step;

// Fills the border of the block that starts at `at` and spans the axes from `axis` on. Returns its end.
static char *fill_border(const border_step *step, uint8_t fill, int axis, char *at) {
    const fr_window *window = &step->window;
    int64_t slice = step->pixel_bytes;
    for (int i = axis + 1; i < window->rank; i++) slice *= window->pad_begin[i] + window->input[i] + window->pad_end[i];
    at = (char *)memset(at, fill, window->pad_begin[axis] * slice) + window->pad_begin[axis] * slice;
    if (axis + 1 == window->rank)
        at += window->input[axis] * slice;
    else
        for (int64_t i = 0; i < window->input[axis]; i++) at = fill_border(step, fill, axis + 1, at);
    return (char *)memset(at, fill, window->pad_end[axis] * slice) + window->pad_end[axis] * slice;
}

static fr_status run_border(const void *params, const cpu_context *context) {
    const border_step *step = params;
    const uint8_t *fill = cpu_at(context, step->fill);
    char *at = cpu_at(context, step->padded);
    for (int64_t image = 0; image < step->batch; image++) at = fill_border(step, fill ? *fill : 0, 0, at);
    return NULL;
}

static fr_status pad_input(cpu_lowering *lowering, const cpu_conv *conv, const fr_edge *fill, fr_view *padded) {
    const fr_edge *edge = conv->node->inputs[0];
    const fr_window *window = &conv->window;
    fr_shape shape = edge->shape;
    for (int i = 0; i < window->rank; i++) shape.dims[2 + i] += window->pad_begin[i] + window->pad_end[i];
    int64_t stride;
    fr_order order = fr_order_channels_last(shape.rank);
    if (fr_shape_equal(&shape, &edge->shape))
        return edge->type.dtype == FERRULE_FLOAT32 ? fr_cpu_rows_view(lowering, edge, 1, padded, &stride)
                                                   : fr_cpu_dense_view(lowering, edge, &order, padded);

    fr_view source, filler;
    if (fill) FR_TRY(fr_cpu_view(lowering, fill, &filler));
    FR_TRY(fr_cpu_view(lowering, edge, &source));
    FR_TRY(fr_cpu_new_view(lowering, source.dtype, &shape, &order, padded));
    fr_view inside = *padded;
    for (int i = 0; i < window->rank; i++)
        inside = fr_view_narrow(&inside, 2 + i, window->pad_begin[i], window->input[i]);
    FR_TRY(fr_cpu_copy(lowering, conv->node, &source, &inside));
    border_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){conv->node, "border", run_border, sizeof *step});
    FR_NEED(step);
    int64_t pixel_bytes = conv->in_channels * (int64_t)ferrule_dtype_size(source.dtype);
    *step = (border_step){*window, conv->batch, pixel_bytes, fill ? fr_cpu_use(lowering, &filler) : (cpu_ref){0},
                          fr_cpu_use(lowering, padded)};
    return NULL;
}

fr_status fr_cpu_implicit_im2col(cpu_lowering *lowering, const cpu_conv *conv, const fr_edge *fill,
                                 cpu_im2col *im2col) {
    const fr_window *window = &conv->window;
    FR_TRY(pad_input(lowering, conv, fill, &im2col->input));
    const int64_t *strides = im2col->input.strides + 2;
    fr_view taps = {.shape.rank = window->rank};
    im2col->rows = (fr_view){.shape = {1 + window->rank, {conv->batch}}, .strides = {im2col->input.strides[0]}};
    for (int i = 0; i < window->rank; i++) {
        im2col->rows.shape.dims[1 + i] = window->output[i];
        im2col->rows.strides[1 + i] = window->output[i] > 1 ? strides[i] * window->stride[i] : 0;
        taps.shape.dims[i] = window->kernel[i];
        taps.strides[i] = window->kernel[i] > 1 ? strides[i] * window->dilation[i] : 0;
    }
    // Taps that follow each other in memory make one longer run.
    im2col->run_length = conv->in_channels / conv->groups;
    while (taps.shape.rank &&
           (taps.shape.dims[taps.shape.rank - 1] == 1 || taps.strides[taps.shape.rank - 1] == im2col->run_length))
        im2col->run_length *= taps.shape.dims[--taps.shape.rank];
    im2col->runs = fr_shape_count(&taps.shape);
    im2col->run_offsets = NULL;
    if (im2col->runs == 1) return NULL;
    int64_t *offsets = fr_arena_alloc(lowering->arena, im2col->runs, sizeof *offsets);
    FR_NEED(im2col->run_offsets = offsets);
    for (int64_t i = 0; i < im2col->runs; i++) offsets[i] = fr_view_locate(&taps, taps.shape.rank, i);
    return NULL;
}

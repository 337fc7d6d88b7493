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

fr_shape fr_cpu_padded_shape(const cpu_conv *conv) {
    fr_shape shape = {2 + conv->window.rank, {conv->batch, conv->in_channels}};
    for (int i = 0; i < conv->window.rank; i++)
        shape.dims[2 + i] = conv->window.pad_begin[i] + conv->window.input[i] + conv->window.pad_end[i];
    return shape;
}

fr_view fr_cpu_inside_padding(const cpu_conv *conv, const fr_view *padded) {
    fr_view inside = *padded;
    for (int i = 0; i < conv->window.rank; i++)
        inside = fr_view_narrow(&inside, 2 + i, conv->window.pad_begin[i], conv->window.input[i]);
    return inside;
}

// Each plane of a planar image counts as an image of one channel. `filler` may be NULL.
static fr_status add_border(cpu_lowering *lowering, const cpu_conv *conv, const fr_view *filler, const fr_view *padded,
                            bool is_planar) {
    border_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){conv->node, "border", run_border, sizeof *step});
    FR_NEED(step);
    const int64_t channels = padded->shape.dims[1];
    *step = (border_step){conv->window, conv->batch * (is_planar ? channels : 1),
                          (is_planar ? 1 : channels) * (int64_t)ferrule_dtype_size(padded->dtype),
                          filler ? fr_cpu_use(lowering, filler) : (cpu_ref){0}, fr_cpu_use(lowering, padded)};
    return NULL;
}

fr_status fr_cpu_clear_border(cpu_lowering *lowering, const cpu_conv *conv, const fr_view *padded) {
    return add_border(lowering, conv, NULL, padded, false);
}

static fr_status pad_input(cpu_lowering *lowering, const cpu_conv *conv, const fr_edge *fill, bool is_planar,
                           fr_view *padded) {
    const fr_edge *edge = conv->node->inputs[0];
    const fr_shape shape = fr_cpu_padded_shape(conv);
    const fr_order channels_last = fr_order_channels_last(shape.rank), *order = is_planar ? NULL : &channels_last;
    int64_t stride;
    if (fr_shape_equal(&shape, &edge->shape))
        return edge->type.dtype == FERRULE_FLOAT32 && !is_planar ? fr_cpu_rows_view(lowering, edge, 1, padded, &stride)
                                                                 : fr_cpu_dense_view(lowering, edge, order, padded);

    fr_view source, filler;
    if (fill) FR_TRY(fr_cpu_view(lowering, fill, &filler));
    FR_TRY(fr_cpu_view(lowering, edge, &source));
    FR_TRY(fr_cpu_new_view(lowering, source.dtype, &shape, order, padded));
    const fr_view inside = fr_cpu_inside_padding(conv, padded);
    FR_TRY(fr_cpu_copy(lowering, conv->node, &source, &inside));
    return add_border(lowering, conv, fill ? &filler : NULL, padded, is_planar);
}

// Sets `im2col->rows`, and returns a view of one window's taps in all channels.
static fr_view locate_windows(const cpu_conv *conv, cpu_im2col *im2col) {
    const fr_window *window = &conv->window;
    const int64_t *strides = im2col->input.strides;
    fr_view taps = {.shape = {1 + window->rank, {conv->in_channels}}, .strides = {strides[1]}};
    im2col->rows = (fr_view){.shape = {1 + window->rank, {conv->batch}}, .strides = {strides[0]}};
    for (int i = 0; i < window->rank; i++) {
        im2col->rows.shape.dims[1 + i] = window->output[i];
        im2col->rows.strides[1 + i] = window->output[i] > 1 ? strides[2 + i] * window->stride[i] : 0;
        taps.shape.dims[1 + i] = window->kernel[i];
        taps.strides[1 + i] = window->kernel[i] > 1 ? strides[2 + i] * window->dilation[i] : 0;
    }
    return taps;
}

// Taps that follow each other in memory make one longer run.
static void merge_runs(fr_view *starts, cpu_im2col *im2col) {
    fr_shape *shape = &starts->shape;
    while (shape->rank && (shape->dims[shape->rank - 1] == 1 || starts->strides[shape->rank - 1] == im2col->run_length))
        im2col->run_length *= shape->dims[--shape->rank];
}

static fr_status list_runs(cpu_lowering *lowering, const fr_view *starts, cpu_im2col *im2col) {
    im2col->runs = fr_shape_count(&starts->shape);
    im2col->run_offsets = NULL;
    if (im2col->runs == 1) return NULL;
    int64_t *offsets = fr_arena_alloc(lowering->arena, im2col->runs, sizeof *offsets);
    FR_NEED(im2col->run_offsets = offsets);
    for (int64_t i = 0; i < im2col->runs; i++) offsets[i] = fr_view_locate(starts, starts->shape.rank, i);
    return NULL;
}

static fr_status locate_pixel_runs(cpu_lowering *lowering, const cpu_conv *conv, bool merges, cpu_im2col *im2col) {
    fr_view starts = locate_windows(conv, im2col);
    starts.shape.dims[0] = 1;
    im2col->run_length = im2col->input.shape.dims[1] / conv->groups;
    if (merges) merge_runs(&starts, im2col);
    return list_runs(lowering, &starts, im2col);
}

fr_status fr_cpu_locate_taps(cpu_lowering *lowering, const cpu_conv *conv, cpu_im2col *im2col) {
    return locate_pixel_runs(lowering, conv, false, im2col);
}

fr_status fr_cpu_implicit_im2col(cpu_lowering *lowering, const cpu_conv *conv, const fr_edge *fill,
                                 cpu_im2col *im2col) {
    FR_TRY(pad_input(lowering, conv, fill, false, &im2col->input));
    return locate_pixel_runs(lowering, conv, true, im2col);
}

fr_status fr_cpu_planar_im2col(cpu_lowering *lowering, const cpu_conv *conv, cpu_im2col *im2col) {
    FR_TRY(pad_input(lowering, conv, NULL, true, &im2col->input));
    fr_view starts = locate_windows(conv, im2col);
    im2col->run_length = 1;
    merge_runs(&starts, im2col);
    return list_runs(lowering, &starts, im2col);
}

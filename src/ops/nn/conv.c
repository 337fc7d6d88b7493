// Conv, ConvTranspose and Col2Im.
#include "ops/nn/conv.h"

#include <string.h>

#include "base/numbers.h"
#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"

// How many output positions are unfolded into a matrix (im2col) at one time.
enum { STRIP = 64 };

static int64_t groups_of(const fr_call *call) {
    return ferrule_node_int(call->node, "group", 1);
}

static int64_t plane_of(const fr_shape *shape) {
    return fr_shape_span(shape, 2, shape->rank);
}

fr_status fr_conv_shapes(fr_call *call, int weights, int bias) {
    const fr_shape *x = &call->in[0]->shape, *w = &call->in[weights]->shape;
    fr_window window;
    FR_TRY(fr_window_of(call->node, x, w, &window));
    int64_t groups = groups_of(call);
    FR_CHECK_MODEL(groups >= 1 && w->dims[0] % groups == 0, "weights %s do not split into %" PRId64 " groups",
                   fr_shape_text(w).chars, groups);
    FR_CHECK_INPUT(x->dims[1] % groups == 0 && x->dims[1] / groups == w->dims[1],
                   "the channels of the input %s do not match the weights %s with a 'group' of %" PRId64,
                   fr_shape_text(x).chars, fr_shape_text(w).chars, groups);
    if (bias >= 0) FR_TRY(fr_input_has_shape(call, bias, FR_SHAPE(w->dims[0])));
    call->out[0].shape = fr_window_output_shape(&window, x->dims[0], w->dims[0]);
    return NULL;
}

// sources[tap * width + i] is where that tap of position `first` + i reads.
static void find_sources(const fr_window *window, int64_t taps, int64_t first, int64_t width, int64_t *sources) {
    for (int64_t tap = 0; tap < taps; tap++)
        for (int64_t i = 0; i < width; i++) *sources++ = fr_window_source(window, first + i, tap);
}

fr_status fr_conv_sums(const fr_call *call, int weights, const double *x, const double *w, double **sums) {
    const fr_shape *input = &call->in[0]->shape, *filter = &call->in[weights]->shape, *output = &call->out[0].shape;
    fr_window window;
    FR_TRY(fr_window_of(call->node, input, filter, &window));
    int64_t groups = groups_of(call), channels = filter->dims[1], filters = filter->dims[0] / groups;
    int64_t taps = plane_of(filter), depth = channels * taps, plane = plane_of(input), positions = plane_of(output);
    int64_t *sources = fr_arena_alloc(call->scratch, taps * STRIP, sizeof *sources);
    double *windows = fr_zeros(call, depth * STRIP), *strip = fr_zeros(call, filters * STRIP);
    double *y = *sums = fr_zeros(call, fr_shape_count(output));
    FR_NEED(sources && windows && strip && y);

    fr_tensor tensor = {.dtype = FERRULE_FLOAT64, .data = windows};
    for (int64_t first = 0; first < positions; first += STRIP) {
        int64_t width = fr_min(STRIP, positions - first), size = taps * width;
        find_sources(&window, taps, first, width, sources);
        for (int64_t part = 0; part < input->dims[0] * groups; part++) {
            for (int64_t c = 0; c < channels; c++) {
                int64_t start = (part * channels + c) * plane;
                for (int64_t i = 0; i < size; i++) windows[c * size + i] = sources[i] < 0 ? 0 : x[start + sources[i]];
            }
            memset(strip, 0, filters * width * sizeof *strip);
            fr_matrix matrix = {&tensor, 0, depth, width, width, 1};
            fr_multiply_add(w + part % groups * filters * depth, filters, &matrix, strip);
            for (int64_t f = 0; f < filters; f++)
                memcpy(y + (part * filters + f) * positions + first, strip + f * width, width * sizeof *y);
        }
    }
    return NULL;
}

void fr_conv_add_bias(const fr_call *call, int bias, double *sums) {
    const fr_tensor *values = fr_call_input(call, bias);
    const fr_shape *shape = &call->out[0].shape;
    int64_t plane = plane_of(shape);
    for (int64_t row = 0; values && row < shape->dims[0] * shape->dims[1]; row++) {
        double value = fr_get_real(values, row % shape->dims[1]);
        for (int64_t i = 0; i < plane; i++) sums[row * plane + i] += value;
    }
}

double fr_conv_flops(const fr_call *call, int weights) {
    const fr_shape *w = &call->in[weights]->shape;
    return 2.0 * (double)fr_shape_count(&call->out[0].shape) * (double)fr_shape_span(w, 1, w->rank);
}

uint32_t fr_conv_mixed_axes(const fr_call *call, int weights) {
    uint32_t mixed = fr_mixes_image_axes(call);
    fr_window window = {0};
    ferrule_status_free(fr_window_of(call->node, &call->in[0]->shape, &call->in[weights]->shape, &window));
    for (int axis = 0; axis < window.rank; axis++) {
        if (fr_window_is_pointwise(&window, axis) && window.stride[axis] == 1) mixed &= ~fr_only_axis(2 + axis);
    }
    return mixed;
}

static uint32_t conv_mixed_axes(const fr_call *call) {
    return fr_conv_mixed_axes(call, 1);
}

static fr_status conv_types(fr_node *node, fr_arena *arena) {
    FR_TRY(fr_check_auto_pad(node));
    return fr_types_all_floats(node, arena);
}

static fr_status conv_shapes(fr_call *call) {
    return fr_conv_shapes(call, 1, 2);
}

static fr_status conv_evaluate(fr_call *call) {
    double *x = fr_reals(call, call->in[0]), *w = fr_reals(call, call->in[1]), *y = NULL;
    FR_NEED(x && w);
    FR_TRY(fr_conv_sums(call, 1, x, w, &y));
    fr_conv_add_bias(call, 2, y);
    fr_output_reals(call, 0, y);
    return NULL;
}

static double conv_flops(const fr_call *call) {
    return fr_conv_flops(call, 1);
}

static fr_status transposed_shapes(fr_call *call) {
    const fr_shape *x = &call->in[0]->shape, *w = &call->in[1]->shape;
    fr_window window;
    FR_TRY(fr_transposed_window_of(call->node, x, w, &window));
    int64_t groups = groups_of(call);
    FR_CHECK_MODEL(groups >= 1 && groups <= w->dims[0] && w->dims[0] % groups == 0,
                   "weights %s do not split into %" PRId64 " groups", fr_shape_text(w).chars, groups);
    FR_CHECK_INPUT(x->dims[1] == w->dims[0], "the channels of the input %s do not match the weights %s",
                   fr_shape_text(x).chars, fr_shape_text(w).chars);
    FR_TRY(fr_input_has_shape(call, 2, FR_SHAPE(w->dims[1] * groups)));
    call->out[0].shape = fr_window_output_shape(&window, x->dims[0], w->dims[1] * groups);
    return NULL;
}

// Adds each of `count` planes' `size` values to the places in that plane that `targets` names.
static void scatter_add(const double *values, int64_t count, const int64_t *targets, int64_t size, double *planes,
                        int64_t plane) {
    for (int64_t p = 0; p < count; p++)
        for (int64_t i = 0; i < size; i++)
            if (targets[i] >= 0) planes[p * plane + targets[i]] += values[p * size + i];
}

static fr_status transposed_evaluate(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape, *filter = &call->in[1]->shape, *output = &call->out[0].shape;
    fr_window window;
    FR_TRY(fr_transposed_window_of(call->node, input, filter, &window));
    window = fr_window_reversed(&window);
    int64_t groups = groups_of(call), channels = filter->dims[0] / groups, filters = filter->dims[1];
    int64_t taps = plane_of(filter), rows = filters * taps, positions = plane_of(input), plane = plane_of(output);
    int64_t *targets = fr_arena_alloc(call->scratch, taps * STRIP, sizeof *targets);
    double *w = fr_zeros(call, fr_shape_count(filter)), *strip = fr_zeros(call, rows * STRIP);
    double *y = fr_zeros(call, fr_shape_count(output));
    FR_NEED(targets && w && strip && y);

    for (int64_t row = 0; row < groups * rows; row++)
        fr_load_reals(call->in[1], row / rows * channels * rows + row % rows, rows, channels, w + row * channels);
    for (int64_t first = 0; first < positions; first += STRIP) {
        int64_t width = fr_min(STRIP, positions - first);
        find_sources(&window, taps, first, width, targets);
        for (int64_t part = 0; part < input->dims[0] * groups; part++) {
            memset(strip, 0, rows * width * sizeof *strip);
            fr_matrix x = {call->in[0], part * channels * positions + first, channels, width, positions, 1};
            fr_multiply_add(w + part % groups * rows * channels, rows, &x, strip);
            scatter_add(strip, filters, targets, taps * width, y + part * filters * plane, plane);
        }
    }
    fr_conv_add_bias(call, 2, y);
    fr_output_reals(call, 0, y);
    return NULL;
}

static double transposed_flops(const fr_call *call) {
    const fr_shape *w = &call->in[1]->shape;
    return 2.0 * (double)fr_shape_count(&call->in[0]->shape) * (double)fr_shape_span(w, 1, w->rank);
}

static fr_status col2im_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_inputs_among(node, FR_INPUT(0), FR_NUMBERS));
    return fr_inputs_among(node, FR_INPUT(1) | FR_INPUT(2), FERRULE_BIT(FERRULE_INT64));
}

fr_status fr_col2im_geometry(const fr_call *call, fr_shape *image, fr_window *window) {
    FR_TRY(fr_input_has_rank(call, 0, 3, 3));
    int64_t rank = fr_shape_count(&call->in[1]->shape);
    FR_CHECK_INPUT(rank >= 1 && rank <= FR_MAX_SPATIAL, "the image cannot have %" PRId64 " spatial axes", rank);
    FR_TRY(fr_input_has_shape(call, 2, FR_SHAPE(rank)));
    fr_shape block = *image = (fr_shape){(int)rank + 2, {1, 1}};
    for (int axis = 0; axis < rank; axis++) {
        image->dims[axis + 2] = fr_get_int(call->in[1], axis);
        block.dims[axis + 2] = fr_get_int(call->in[2], axis);
    }
    FR_TRY(fr_shape_check(image));
    FR_TRY(fr_shape_check(&block));
    FR_TRY(fr_window_of(call->node, image, &block, window));
    fr_shape blocks = fr_window_output_shape(window, 1, 1);
    FR_TRY(fr_shape_check(&blocks));
    const fr_shape *x = &call->in[0]->shape;
    FR_CHECK_INPUT(x->dims[1] % plane_of(&block) == 0 && x->dims[2] == plane_of(&blocks),
                   "the input %s does not hold %" PRId64 " blocks of %" PRId64 " elements", fr_shape_text(x).chars,
                   plane_of(&blocks), plane_of(&block));
    image->dims[0] = x->dims[0];
    image->dims[1] = x->dims[1] / plane_of(&block);
    return NULL;
}

static fr_status col2im_shapes(fr_call *call) {
    fr_window window;
    return fr_col2im_geometry(call, &call->out[0].shape, &window);
}

static fr_status col2im_evaluate(fr_call *call) {
    fr_shape image;
    fr_window window;
    FR_TRY(fr_col2im_geometry(call, &image, &window));
    int64_t taps = call->in[0]->shape.dims[1] / image.dims[1], blocks = call->in[0]->shape.dims[2];
    int64_t *targets = fr_arena_alloc(call->scratch, taps * blocks, sizeof *targets);
    double *x = fr_reals(call, call->in[0]), *y = fr_zeros(call, fr_shape_count(&image));
    FR_NEED(targets && x && y);
    find_sources(&window, taps, 0, blocks, targets);
    scatter_add(x, image.dims[0] * image.dims[1], targets, taps * blocks, y, plane_of(&image));
    fr_output_reals(call, 0, y);
    return NULL;
}

FR_OPERATOR(Conv, 1, FR_INPUTS(2, 3), .types = conv_types, .shapes = conv_shapes, .evaluate = conv_evaluate,
            .flops = conv_flops, .flags = FR_OP_HEAVY, .mixed_axes = conv_mixed_axes, FR_ATTRIBUTES(FR_CONV_ATTRIBUTES),
            FR_HISTORY({11, FR_EXTENDED}));
FR_OPERATOR(ConvTranspose, 1, FR_INPUTS(2, 3), .types = conv_types, .shapes = transposed_shapes,
            .evaluate = transposed_evaluate, .flops = transposed_flops, .flags = FR_OP_HEAVY,
            .mixed_axes = fr_mixes_image_axes,
            FR_ATTRIBUTES(FR_CONV_ATTRIBUTES, {"output_padding", ATTR_INTS}, {"output_shape", ATTR_INTS}),
            FR_HISTORY({11, FR_EXTENDED}));
FR_OPERATOR(Col2Im, 18, FR_INPUTS(3, 3), .shape_inputs = FR_INPUT(1) | FR_INPUT(2), .types = col2im_types,
            .shapes = col2im_shapes, .evaluate = col2im_evaluate,
            FR_ATTRIBUTES({"dilations", ATTR_INTS}, {"pads", ATTR_INTS}, {"strides", ATTR_INTS}));

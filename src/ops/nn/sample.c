// GridSample, AffineGrid and DeformConv.
#include "ops/nn/sample.h"

#include <math.h>

#include "ops/nn/checks.h"
#include "ops/nn/conv.h"
#include "ops/nn/reals.h"
#include "ops/nn/resize.h"
#include "ops/row_rules.h"

double fr_sample(const double *plane, const int64_t *dims, int rank, const fr_taps *taps) {
    if (rank == 0) return *plane;
    int64_t stride = 1;
    for (int axis = 1; axis < rank; axis++) stride *= dims[axis];
    double sum = 0;
    for (int i = 0; i < taps->count; i++)
        sum += taps->weights[i] * fr_sample(plane + taps->places[i] * stride, dims + 1, rank - 1, taps + 1);
    return sum;
}

// The index to read for a position that may be outside the axis, or -1 if the padding there is zero.
static int64_t pad_place(const fr_sampling *how, int64_t place, int64_t size) {
    if (place >= 0 && place < size) return place;
    if (how->padding == FR_PAD_WITH_ZEROS || size == 0) return -1;
    if (how->padding == FR_PAD_WITH_BORDER || size == 1) return fr_clamp(place, 0, size - 1);
    int64_t period = how->align_corners ? 2 * size - 2 : 2 * size;
    place = (place % period + period) % period;
    return place < size ? place : period - place - !how->align_corners;
}

static fr_taps taps_at(const fr_sampling *how, double x, int64_t size) {
    static const int widths[] = {[FR_SAMPLE_LINEAR] = 2, [FR_SAMPLE_NEAREST] = 1, [FR_SAMPLE_CUBIC] = 4};
    x = fmin(fmax(x, -0x1p50), 0x1p50); // also turns NaN into a far place
    int width = widths[how->mode];
    int64_t first = how->mode == FR_SAMPLE_NEAREST ? (int64_t)rint(x) : (int64_t)floor(x) + 1 - width / 2;
    fr_taps taps = {0};
    for (int64_t place = first; place < first + width; place++) {
        double distance = fabs((double)place - x), linear = how->mode == FR_SAMPLE_NEAREST ? 1 : 1 - distance;
        taps.places[taps.count] = pad_place(how, place, size);
        taps.weights[taps.count] = how->mode == FR_SAMPLE_CUBIC ? fr_cubic_weight(distance, -0.75) : linear;
        taps.count += taps.places[taps.count] >= 0;
    }
    return taps;
}

fr_status fr_sampling_of(const fr_node *node, fr_sampling *how) {
    how->align_corners = ferrule_node_int(node, "align_corners", 0);
    FR_TRY(FR_CHOICE(node, "padding_mode", &how->padding, "zeros", "border", "reflection"));
    if (node->opset < 20) return FR_CHOICE(node, "mode", &how->mode, "bilinear", "nearest", "bicubic");
    return FR_CHOICE(node, "mode", &how->mode, "linear", "nearest", "cubic");
}

static fr_status grid_sample_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_sampling how;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_sampling_of(node, &how));
    FR_TRY(fr_expect_dtype(node, 0, FR_REALS));
    return fr_expect_dtype(node, 1, FR_FLOATS);
}

static fr_status grid_sample_shapes(fr_call *call) {
    const fr_shape *x = &call->in[0]->shape, *grid = &call->in[1]->shape;
    FR_TRY(fr_input_has_rank(call, 0, 3, FR_MAX_RANK));
    FR_CHECK_INPUT(grid->rank == x->rank && grid->dims[0] == x->dims[0] && grid->dims[x->rank - 1] == x->rank - 2,
                   "the grid %s does not fit the input %s", fr_shape_text(grid).chars, fr_shape_text(x).chars);
    call->out[0].shape = FR_SHAPE(x->dims[0], x->dims[1]);
    return fr_shape_append_span(&call->out[0].shape, grid, 1, x->rank - 1);
}

static fr_status grid_sample_evaluate(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    const int64_t *dims = input->dims + 2;
    int rank = input->rank - 2;
    int64_t plane = fr_shape_span(input, 2, input->rank),
            positions = fr_shape_span(&call->out[0].shape, 2, input->rank);
    fr_sampling how;
    FR_TRY(fr_sampling_of(call->node, &how));
    double *x = fr_reals(call, call->in[0]);
    FR_NEED(x);
    for (int64_t point = 0; point < input->dims[0] * positions; point++) {
        fr_taps taps[FR_MAX_SPATIAL];
        for (int axis = 0; axis < rank; axis++) {
            double unit = (fr_get_real(call->in[1], point * rank + rank - 1 - axis) + 1) / 2, size = (double)dims[axis];
            taps[axis] = taps_at(&how, how.align_corners ? unit * (size - 1) : unit * size - 0.5, dims[axis]);
        }
        for (int64_t c = 0; c < input->dims[1]; c++) {
            int64_t row = point / positions * input->dims[1] + c;
            fr_set_real(&call->out[0], row * positions + point % positions,
                        fr_sample(x + row * plane, dims, rank, taps));
        }
    }
    return NULL;
}

static fr_status affine_grid_types(fr_node *node, fr_arena *arena) {
    FR_TRY(fr_expect_dtype(node, 0, FR_FLOATS));
    return fr_types_data_and_indices(node, arena);
}

static fr_status affine_grid_shapes(fr_call *call) {
    fr_int_list size;
    FR_TRY(fr_call_ints(call, NULL, 1, &size));
    FR_CHECK_INPUT(size.count == 4 || size.count == 5, "'size' has %d values, not 4 or 5", size.count);
    int rank = size.count - 2;
    fr_shape *grid = &call->out[0].shape;
    *grid = (fr_shape){size.count, {size.items[0]}};
    for (int axis = 0; axis < rank; axis++) grid->dims[axis + 1] = size.items[axis + 2];
    grid->dims[rank + 1] = rank;
    return fr_input_has_shape(call, 0, FR_SHAPE(size.items[0], rank, rank + 1));
}

static fr_status affine_grid_evaluate(fr_call *call) {
    const fr_shape *grid = &call->out[0].shape;
    int rank = grid->rank - 2;
    bool align_corners = ferrule_node_int(call->node, "align_corners", 0);
    double *theta = fr_reals(call, call->in[0]);
    FR_NEED(theta);
    int64_t index[FR_MAX_RANK] = {0}, position = 0;
    do {
        const double *row = theta + (index[0] * rank + index[rank + 1]) * (rank + 1);
        double sum = row[rank];
        for (int i = 0; i < rank; i++) {
            double at = (double)index[rank - i], size = (double)grid->dims[rank - i];
            sum += row[i] * (2 * (align_corners ? at / fmax(size - 1, 1) : (at + 0.5) / size) - 1);
        }
        fr_set_real(&call->out[0], position++, sum);
    } while (fr_index_next(index, grid->dims, grid->rank));
    return NULL;
}

static fr_status deform_shapes(fr_call *call) {
    FR_TRY(fr_conv_shapes(call, FR_DEFORM_WEIGHTS, FR_DEFORM_BIAS));
    const fr_shape *w = &call->in[FR_DEFORM_WEIGHTS]->shape;
    int64_t groups = ferrule_node_int(call->node, "offset_group", 1), channels = call->in[0]->shape.dims[1];
    FR_CHECK_INPUT(groups >= 1 && groups <= channels && channels % groups == 0,
                   "%" PRId64 " channels do not split into an 'offset_group' of %" PRId64, channels, groups);
    fr_shape shape = call->out[0].shape, per_group = *w;
    per_group.dims[0] = groups;
    per_group.dims[1] = 1;
    FR_TRY(fr_shape_check(&per_group));
    shape.dims[1] = fr_shape_count(&per_group);
    FR_TRY(fr_input_has_shape(call, FR_DEFORM_MASK, shape));
    shape.dims[1] *= shape.rank - 2;
    return fr_input_has_shape(call, FR_DEFORM_OFFSETS, shape);
}

// Fills [channels, taps, positions] with what each tap of each position reads in one image.
static void deform_windows(const fr_call *call, const fr_window *window, int64_t image, const double *x,
                           double *windows) {
    const fr_shape *input = &call->in[0]->shape;
    const fr_tensor *mask = fr_call_input(call, FR_DEFORM_MASK);
    int rank = window->rank;
    int64_t groups = ferrule_node_int(call->node, "offset_group", 1), members = input->dims[1] / groups;
    int64_t plane = fr_shape_span(input, 2, rank + 2), positions = fr_shape_span(&call->out[0].shape, 2, rank + 2);
    int64_t tap_count = fr_shape_span(&call->in[FR_DEFORM_WEIGHTS]->shape, 2, rank + 2);
    int64_t tap[FR_MAX_SPATIAL] = {0}, at[FR_MAX_SPATIAL] = {0};
    for (int64_t row = 0; row < groups * tap_count; row++, fr_index_next(tap, window->kernel, rank)) {
        int64_t group = row / tap_count, given = image * groups * tap_count + row;
        for (int64_t p = 0; p < positions; p++, fr_index_next(at, window->output, rank)) {
            fr_taps taps[FR_MAX_SPATIAL];
            for (int axis = 0; axis < rank; axis++) {
                int64_t place =
                    at[axis] * window->stride[axis] + tap[axis] * window->dilation[axis] - window->pad_begin[axis];
                double offset = fr_get_real(call->in[FR_DEFORM_OFFSETS], (given * rank + axis) * positions + p);
                taps[axis] = taps_at(&(fr_sampling){FR_SAMPLE_LINEAR, FR_PAD_WITH_ZEROS}, (double)place + offset,
                                     window->input[axis]);
            }
            double factor = mask ? fr_get_real(mask, given * positions + p) : 1;
            for (int64_t c = group * members; c < (group + 1) * members; c++)
                windows[(c * tap_count + row % tap_count) * positions + p] =
                    factor * fr_sample(x + (image * input->dims[1] + c) * plane, window->input, rank, taps);
        }
    }
}

static fr_status deform_evaluate(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape, *filter = &call->in[FR_DEFORM_WEIGHTS]->shape;
    fr_window window;
    FR_TRY(fr_window_of(call->node, input, filter, &window));
    int64_t groups = ferrule_node_int(call->node, "group", 1), filters = filter->dims[0] / groups;
    int64_t depth = fr_shape_span(filter, 1, filter->rank),
            positions = fr_shape_span(&call->out[0].shape, 2, input->rank);
    double *x = fr_reals(call, call->in[0]), *w = fr_reals(call, call->in[FR_DEFORM_WEIGHTS]);
    double *y = fr_zeros(call, fr_shape_count(&call->out[0].shape));
    fr_tensor windows = {.dtype = FERRULE_FLOAT64,
                         .data = fr_arena_alloc(call->scratch, groups * depth, positions * sizeof(double))};
    FR_NEED(x && w && y && windows.data);
    for (int64_t image = 0; image < input->dims[0]; image++) {
        deform_windows(call, &window, image, x, windows.data);
        for (int64_t g = 0; g < groups; g++) {
            fr_matrix matrix = {&windows, g * depth * positions, depth, positions, positions, 1};
            fr_multiply_add(w + g * filters * depth, filters, &matrix, y + (image * groups + g) * filters * positions);
        }
    }
    fr_conv_add_bias(call, FR_DEFORM_BIAS, y);
    fr_output_reals(call, 0, y);
    return NULL;
}

static double deform_flops(const fr_call *call) {
    return fr_conv_flops(call, FR_DEFORM_WEIGHTS);
}

static const char *grid_sample_rows(fr_row_case *at) {
    return fr_rows_by_roles(at,
                            &(fr_batch_roles){.inputs = {FR_BATCH_FIRST, FR_BATCH_FIRST}, .outputs = {FR_BATCH_FIRST}});
}

FR_OPERATOR(GridSample, 16, FR_INPUTS(2, 2), .types = grid_sample_types, .shapes = grid_sample_shapes,
            .evaluate = grid_sample_evaluate, .rows = grid_sample_rows,
            FR_ATTRIBUTES({"align_corners", ATTR_SWITCH}, {"mode", ATTR_STRING}, {"padding_mode", ATTR_STRING}),
            FR_HISTORY({20, FR_REDEFINED}));
FR_OPERATOR(AffineGrid, 20, FR_INPUTS(2, 2), .shape_inputs = FR_INPUT(1), .types = affine_grid_types,
            .shapes = affine_grid_shapes, .evaluate = affine_grid_evaluate,
            FR_ATTRIBUTES({"align_corners", ATTR_SWITCH}));
FR_OPERATOR(DeformConv, 19, FR_INPUTS(3, 5), .types = fr_types_all_floats, .shapes = deform_shapes,
            .evaluate = deform_evaluate, .flops = deform_flops, .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"dilations", ATTR_INTS}, {"group", ATTR_INT}, {"kernel_shape", ATTR_INTS},
                          {"offset_group", ATTR_INT}, {"pads", ATTR_INTS}, {"strides", ATTR_INTS}));

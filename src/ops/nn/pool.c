// Pooling over windows and over whole planes, and MaxUnpool.
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/row_rules.h"
#include "ops/window.h"

enum { POOL_MAX, POOL_AVERAGE, POOL_LP };

static fr_status pool_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    fr_set_output_dtype(node, 1, FERRULE_INT64);
    FR_CHECK_MODEL(ferrule_node_int(node, "p", 2) >= 1, "'p' must be at least 1");
    FR_TRY(fr_check_auto_pad(node));
    return fr_inputs_among(node, FR_INPUT(0), FR_FLOATS | (node->op->variant == POOL_MAX ? FR_BYTES : 0));
}

static fr_status pool_shapes(fr_call *call) {
    const fr_shape *x = &call->in[0]->shape;
    fr_window window;
    FR_TRY(fr_window_of(call->node, x, NULL, &window));
    call->out[0].shape = fr_window_output_shape(&window, x->dims[0], x->dims[1]);
    fr_shape_output(call, 1, call->out[0].shape);
    return NULL;
}

// How many of an axis's taps, from `start`, lie before `limit`.
static int64_t taps_before(const fr_window *window, int axis, int64_t start, int64_t limit) {
    return fr_min(window->kernel[axis], fr_ceil_div(fr_max(limit - start, 0), window->dilation[axis]));
}

// Lists, in row-major order, the places in an input plane that an output position covers, and returns how many.
static int64_t list_sources(const fr_window *window, int64_t position, int64_t *sources, double *count_with_padding) {
    int64_t count = 1, step = 1;
    sources[0] = 0;
    *count_with_padding = 1;
    for (int axis = window->rank - 1; axis >= 0; axis--) {
        int64_t size = window->input[axis];
        int64_t start = position % window->output[axis] * window->stride[axis] - window->pad_begin[axis];
        int64_t first = taps_before(window, axis, start, 0), taps = taps_before(window, axis, start, size) - first;
        for (int64_t tap = taps - 1; tap >= 0; tap--)
            for (int64_t i = 0; i < count; i++)
                sources[tap * count + i] = sources[i] + (start + (first + tap) * window->dilation[axis]) * step;
        *count_with_padding *= (double)taps_before(window, axis, start, size + window->pad_end[axis]);
        count *= taps;
        step *= size;
        position /= window->output[axis];
    }
    return count;
}

// The first greatest value's index, where NaN is greatest; -1 if there is none.
static int64_t index_of_greatest(const double *values, int64_t count) {
    int64_t best = count ? 0 : -1;
    for (int64_t i = 1; i < count && !isnan(values[best]); i++)
        if (values[i] > values[best] || isnan(values[i])) best = i;
    return best;
}

static double exponent_of(const fr_node *node) {
    return ferrule_node_float(node, "p", (float)ferrule_node_int(node, "p", 2));
}

static double pool_values(int kind, const double *values, int64_t count, double divisor, double p) {
    if (kind == POOL_MAX) return count ? values[index_of_greatest(values, count)] : -INFINITY;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += kind == POOL_LP ? pow(fabs(values[i]), p) : values[i];
    return kind == POOL_LP ? pow(sum, 1 / p) : sum / divisor;
}

static int64_t column_major(const fr_window *window, int64_t place) {
    int64_t index = 0;
    for (int axis = window->rank - 1; axis >= 0; axis--) {
        index = index * window->input[axis] + place % window->input[axis];
        place /= window->input[axis];
    }
    return index;
}

static fr_status pool_evaluate(fr_call *call) {
    const fr_node *node = call->node;
    const fr_shape *input = &call->in[0]->shape, *output = &call->out[0].shape;
    fr_window window;
    FR_TRY(fr_window_of(node, input, NULL, &window));
    int64_t plane = fr_shape_span(input, 2, input->rank), positions = fr_shape_span(output, 2, output->rank), most = 1;
    for (int axis = 0; axis < window.rank; axis++) most *= fr_clamp(window.input[axis], 1, window.kernel[axis]);
    int64_t *sources = fr_arena_alloc(call->scratch, most, sizeof *sources);
    double *x = fr_reals(call, call->in[0]), *y = fr_zeros(call, fr_shape_count(output)),
           *values = fr_zeros(call, most);
    FR_NEED(sources && x && y && values);

    bool padding_counts = ferrule_node_int(node, "count_include_pad", 0);
    bool by_columns = ferrule_node_int(node, "storage_order", 0);
    double p = exponent_of(node);
    const ferrule_dtype dtype = call->in[0]->dtype;
    int64_t *indices = fr_call_output(call, 1) ? call->out[1].data : NULL;
    for (int64_t position = 0; position < positions; position++) {
        double with_padding;
        int64_t count = list_sources(&window, position, sources, &with_padding);
        double divisor = padding_counts ? with_padding : (double)count;
        for (int64_t row = 0; row < input->dims[0] * input->dims[1]; row++) {
            for (int64_t i = 0; i < count; i++) values[i] = x[row * plane + sources[i]];
            y[row * positions + position] = pool_values(node->op->variant, values, count, divisor, p);
            if (!count && fr_dtype_is_integer(dtype)) // the maximum of a window that holds only padding
                y[row * positions + position] = dtype == FERRULE_INT8 ? INT8_MIN : 0;
            if (!indices) continue;
            int64_t place = count ? sources[index_of_greatest(values, count)] : -1;
            if (count) place = row * plane + (by_columns ? column_major(&window, place) : place);
            indices[row * positions + position] = place;
        }
    }
    fr_output_reals(call, 0, y);
    return NULL;
}

static double pool_flops(const fr_call *call) {
    size_t rank = 0;
    const int64_t *kernel = ferrule_node_ints(call->node, "kernel_shape", &rank);
    double flops = (double)fr_shape_count(&call->out[0].shape);
    for (size_t axis = 0; axis < rank; axis++) flops *= (double)kernel[axis];
    return flops;
}

static fr_status global_shapes(fr_call *call) {
    FR_TRY(fr_input_has_rank(call, 0, 2, FR_MAX_RANK));
    call->out[0].shape = call->in[0]->shape;
    for (int axis = 2; axis < call->out[0].shape.rank; axis++) call->out[0].shape.dims[axis] = 1;
    return NULL;
}

static fr_status global_evaluate(fr_call *call) {
    const fr_shape *input = &call->in[0]->shape;
    int64_t plane = fr_shape_span(input, 2, input->rank);
    double *values = fr_zeros(call, plane), p = exponent_of(call->node);
    FR_NEED(values);
    for (int64_t row = 0; row < input->dims[0] * input->dims[1]; row++) {
        fr_load_reals(call->in[0], row * plane, 1, plane, values);
        fr_set_real(&call->out[0], row, pool_values(call->node->op->variant, values, plane, (double)plane, p));
    }
    return NULL;
}

static double global_flops(const fr_call *call) {
    return (double)fr_shape_count(&call->in[0]->shape);
}

static fr_status unpool_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_type_outputs_as_input(node);
    FR_TRY(fr_inputs_among(node, FR_INPUT(0), FR_FLOATS));
    return fr_inputs_among(node, FR_INPUT(1) | FR_INPUT(2), FERRULE_BIT(FERRULE_INT64));
}

static fr_status unpool_shapes(fr_call *call) {
    const fr_shape *x = &call->in[0]->shape;
    fr_window window;
    FR_TRY(fr_transposed_window_of(call->node, x, NULL, &window));
    FR_TRY(fr_input_has_shape(call, 1, *x));
    FR_TRY(fr_input_has_shape(call, 2, FR_SHAPE(x->rank)));
    call->out[0].shape = fr_window_output_shape(&window, x->dims[0], x->dims[1]);
    const fr_tensor *wanted = fr_call_input(call, 2);
    return wanted ? fr_shape_make(wanted->data, x->rank, &call->out[0].shape) : NULL;
}

// Indices count through the whole output, as PyTorch's exporter and ONNX Runtime take them.
static fr_status unpool_evaluate(fr_call *call) {
    const int64_t *indices = call->in[1]->data;
    int64_t count = fr_shape_count(&call->in[0]->shape), limit = fr_shape_count(&call->out[0].shape);
    memset(call->out[0].data, 0, fr_tensor_bytes(&call->out[0]));
    for (int64_t i = 0; i < count; i++) {
        FR_CHECK_INPUT(indices[i] >= 0 && indices[i] < limit, "index %" PRId64 " is outside the output %s", indices[i],
                       fr_shape_text(&call->out[0].shape).chars);
        fr_set_real(&call->out[0], indices[i], fr_get_real(call->in[0], i));
    }
    return NULL;
}

#define POOL(kind)                                                                                             \
    FR_INPUTS(1, 1), .variant = (kind), .types = pool_types, .shapes = pool_shapes, .evaluate = pool_evaluate, \
                     .flops = pool_flops, .mixed_axes = fr_mixes_image_axes
#define GLOBAL_POOL(kind)                                                                                          \
    FR_INPUTS(1, 1), .variant = (kind), .types = pool_types, .shapes = global_shapes, .evaluate = global_evaluate, \
                     .flops = global_flops, .mixed_axes = fr_mixes_image_axes

FR_OPERATOR(MaxPool, 1, POOL(POOL_MAX), .max_outputs = 2,
            FR_ATTRIBUTES(FR_WINDOW_ATTRIBUTES, {"storage_order", ATTR_SWITCH, .since = 8},
                          {"ceil_mode", ATTR_SWITCH, .since = 10}, {"dilations", ATTR_INTS, .since = 10}),
            FR_HISTORY({8, FR_GREW, .old_max_outputs = 1}, {12, FR_EXTENDED}));
FR_OPERATOR(AveragePool, 1, POOL(POOL_AVERAGE),
            FR_ATTRIBUTES(FR_WINDOW_ATTRIBUTES, {"count_include_pad", ATTR_SWITCH, .since = 7},
                          {"ceil_mode", ATTR_SWITCH, .since = 10}, {"dilations", ATTR_INTS, .since = 19}),
            FR_HISTORY({19, FR_EXTENDED}));
FR_OPERATOR(LpPool, 1, POOL(POOL_LP),
            FR_ATTRIBUTES(FR_WINDOW_ATTRIBUTES, {"p", ATTR_FLOAT, .until = 2}, {"p", ATTR_INT, .since = 2},
                          {"ceil_mode", ATTR_SWITCH, .since = 18}, {"dilations", ATTR_INTS, .since = 18}),
            FR_HISTORY({11, FR_EXTENDED}));
FR_OPERATOR(GlobalMaxPool, 1, GLOBAL_POOL(POOL_MAX));
FR_OPERATOR(GlobalAveragePool, 1, GLOBAL_POOL(POOL_AVERAGE));
FR_OPERATOR(GlobalLpPool, 1, GLOBAL_POOL(POOL_LP),
            FR_ATTRIBUTES({"p", ATTR_FLOAT, .until = 2}, {"p", ATTR_INT, .since = 2}));
FR_OPERATOR(MaxUnpool, 9, FR_INPUTS(2, 3), .shape_inputs = FR_INPUT(2), .types = unpool_types, .shapes = unpool_shapes,
            .evaluate = unpool_evaluate,
            FR_ATTRIBUTES({"kernel_shape", ATTR_INTS}, {"pads", ATTR_INTS}, {"strides", ATTR_INTS}),
            FR_HISTORY({11, FR_EXTENDED}));

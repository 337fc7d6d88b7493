// Convolution and pooling, with one to three spatial axes.
#include <stdlib.h>

#include "gpu/converters/gemm.h"
#include "gpu/library.h"
#include "ops/window.h"

#define IMAGE_RANKS (FERRULE_BIT(3) | FERRULE_BIT(4) | FERRULE_BIT(5))
// Groups with fewer output channels than this would leave most of a tile empty, so each thread makes one element.
#define FEWEST_TILED_CHANNELS 8
#define MOST_UNROLLED_TAPS 49

static int64_t product_of(const int64_t *sizes, int count) {
    int64_t product = 1;
    for (int i = 0; i < count; i++) product = fr_min(product * fr_min(sizes[i], INT32_MAX), INT32_MAX);
    return product;
}

// A window on one axis becomes a window on two, with a height of 1.
static fr_window at_least_2d(fr_window w) {
    if (w.rank > 1) return w;
    return (fr_window){2,
                       {1, w.input[0]},
                       {1, w.output[0]},
                       {1, w.kernel[0]},
                       {1, w.stride[0]},
                       {1, w.dilation[0]},
                       {0, w.pad_begin[0]},
                       {0, w.pad_end[0]}};
}

#define SOURCE_CODE(rule) \
    GPU_CODE(u32 place = 0;                                                     \
             u32 pitch = 1;                                                     \
             int inside = 1;                                                    \
             UNROLL for (int axis = SPATIAL - 1; axis >= 0; axis--) {           \
                 const int centre = take(&position, output[axis]);              \
                 const int reach = take(&tap, taps[axis]) * dilation[axis] - pad[axis]; \
                 rule                                                           \
                 inside &= at >= 0 && at < input[axis];                         \
                 place += at * pitch;                                           \
                 pitch *= input[axis];                                          \
             }                                                                  \
             return inside ? (int)place : -1;)

// A function of (position, tap): where in an input plane that tap of that output position reads, or -1 for padding.
static gpu_expression *sources_of(gpu_lowering *lowering, const fr_window *w, bool is_transposed, bool fixes_taps) {
    const char *code = is_transposed ? SOURCE_CODE(const int far = centre - reach;
                                                   const int at = far % stride[axis] ? -1 : far / stride[axis];)
                                     : SOURCE_CODE(const int at = centre * stride[axis] + reach;);
    for (int axis = 0; axis < w->rank; axis++) {
        const int64_t moves[] = {is_transposed ? w->input[axis] : w->output[axis], w->stride[axis]};
        const int64_t reaches[] = {w->kernel[axis], w->dilation[axis]};
        fr_gpu_check_size(lowering, product_of(moves, 2) + product_of(reaches, 2) + llabs(w->pad_begin[axis]));
    }
    fr_gpu_check_size(lowering, product_of(w->input, w->rank));
    fr_gpu_check_size(lowering, product_of(w->kernel, w->rank));
    gpu_expression *sources = fr_gpu_helper(lowering, FERRULE_INT32, "position, tap", code);
    fr_gpu_define_int(sources, "SPATIAL", w->rank);
    fr_gpu_divisors(sources, "taps", w->kernel, w->rank);
    if (fixes_taps) fr_gpu_fix_last(sources);
    fr_gpu_divisors(sources, "output", w->output, w->rank);
    fr_gpu_ints(sources, "input", w->input, w->rank);
    fr_gpu_ints(sources, "stride", w->stride, w->rank);
    fr_gpu_ints(sources, "dilation", w->dilation, w->rank);
    fr_gpu_ints(sources, "pad", w->pad_begin, w->rank);
    return sources;
}

// ---- Convolution ----

// An implicit GEMM for each image and group. The patches are never stored: the kernel gathers them as it loads a tile.
//
//     filters[output channel][input channel, tap] x patches[input channel, tap][position] = y[output channel][position]
typedef struct convolution {
    fr_window window;
    bool is_transposed;
    int64_t images, groups, inputs, taps; // `inputs` are the channels of one group
    gpu_expression *x, *w;
    gpu_matrices m;
} convolution;

static gpu_stack filters_of(const convolution *c) {
    static const char transposed_code[] = GPU_CODE(
        const int tap = take(&c, taps);
        return w(((take(&b, groups) * inputs + c) * outputs + r) * taps.size + tap););
    if (!c->is_transposed) {
        gpu_view view = fr_gpu_dense_view(&FR_SHAPE(c->images, c->groups, c->m.rows, c->m.depth));
        view.strides[0] = 0;
        return fr_gpu_stack(c->w, &view);
    }
    gpu_expression *filters = fr_gpu_helper(c->w->lowering, FERRULE_FLOAT32, "b, r, c", transposed_code);
    fr_gpu_divisor(filters, "taps", c->taps);
    fr_gpu_divisor(filters, "groups", c->groups);
    fr_gpu_int(filters, "inputs", c->inputs);
    fr_gpu_int(filters, "outputs", c->m.rows);
    fr_gpu_operand(filters, "w", c->w);
    return (gpu_stack){filters, true};
}

static bool is_pointwise(const fr_window *w) {
    for (int axis = 0; axis < w->rank; axis++) {
        if (w->kernel[axis] != 1 || w->stride[axis] != 1 || w->pad_begin[axis] || w->input[axis] != w->output[axis])
            return false;
    }
    return true;
}

static gpu_stack patches_of(const convolution *c, bool fixes_taps) {
    static const char code[] = GPU_CODE(
        const int tap = take(&r, taps), at = source(c, tap);
        return at < 0 ? 0.0f : x((b * inputs + r) * plane + at););
    gpu_lowering *lowering = c->x->lowering;
    if (is_pointwise(&c->window)) {
        gpu_view view = fr_gpu_dense_view(&FR_SHAPE(c->m.batch, c->m.depth, c->m.columns));
        return fr_gpu_stack(c->x, &view);
    }
    gpu_expression *patches = fr_gpu_helper(lowering, FERRULE_FLOAT32, "b, r, c", code);
    fr_gpu_divisor(patches, "taps", c->taps);
    if (fixes_taps) fr_gpu_fix_last(patches);
    fr_gpu_int(patches, "inputs", c->inputs);
    fr_gpu_int(patches, "plane", product_of(c->window.input, c->window.rank));
    fr_gpu_operand(patches, "source", sources_of(lowering, &c->window, c->is_transposed, fixes_taps));
    fr_gpu_operand(patches, "x", c->x);
    return (gpu_stack){patches, true};
}

static gpu_expression *convolve_directly(const convolution *c) {
    static const char code[] = GPU_CODE(
        const int position = take(&i, positions), channel = take(&i, channels);
        float sum = 0;
        UNROLL_TAPS for (int k = 0; k < depth; k++)
            sum = multiply_add(filter(i, channel, k), patch(i, k, position), sum);
        return sum;);
    const gpu_matrices *m = &c->m;
    bool unrolls = m->depth <= MOST_UNROLLED_TAPS;
    gpu_expression *y =
        fr_gpu_expression(c->x->lowering, GPU_LOOKUP, FERRULE_FLOAT32, m->batch * m->rows * m->columns, code);
    y->repeats = m->depth;
    y->flops = 2 * (double)y->count * (double)m->depth;
    fr_gpu_int(y, "depth", m->depth);
    if (unrolls) fr_gpu_fix_last(y);
    fr_gpu_define(y, "UNROLL_TAPS", unrolls ? "UNROLL_ON_CUDA" : "");
    fr_gpu_divisor(y, "positions", m->columns);
    fr_gpu_divisor(y, "channels", m->rows);
    fr_gpu_operand(y, "filter", filters_of(c).elements);
    fr_gpu_operand(y, "patch", patches_of(c, unrolls).elements);
    return y;
}

static const gpu_library_call *library_call_for(const convolution *c) {
    const fr_window *w = &c->window;
    gpu_library_call call = {
        .is_convolution = true,
        .convolution = {w->rank, c->images, c->groups, c->groups * c->inputs, c->groups * c->m.rows},
        .a = {c->x->buffer},
        .b = {c->w->buffer},
        .bias = {.shape = FR_SHAPE(c->images, c->groups * c->m.rows, c->m.columns), .strides = {0, 1, 0}}};
    for (int axis = 0; axis < w->rank; axis++) {
        if (c->is_transposed || w->pad_begin[axis] != w->pad_end[axis]) return NULL;
        call.convolution.input[axis] = w->input[axis];
        call.convolution.output[axis] = w->output[axis];
        call.convolution.kernel[axis] = w->kernel[axis];
        call.convolution.strides[axis] = w->stride[axis];
        call.convolution.dilations[axis] = w->dilation[axis];
        call.convolution.pads[axis] = w->pad_begin[axis];
    }
    return fr_gpu_keep(c->x->lowering, &call, sizeof call);
}

static gpu_expression *convolve(convolution *c) {
    fr_gpu_in_memory(c->x);
    fr_gpu_in_memory(c->w);
    if (c->groups > 1 && c->m.rows < FEWEST_TILED_CHANNELS) return convolve_directly(c);
    c->m.left = filters_of(c);
    c->m.right = patches_of(c, false);
    gpu_expression *y = fr_gpu_multiply(c->x->lowering, &c->m);
    if (y->matrices) y->library = library_call_for(c);
    return y;
}

static fr_status convert_convolution(void *lowering, const fr_node *node) {
    const fr_shape *input = &node->inputs[0]->shape, *output = &node->outputs[0]->shape;
    convolution c = {.is_transposed = fr_node_is(node, OP_ConvTranspose),
                     .images = input->dims[0],
                     .groups = ferrule_node_int(node, "group", 1),
                     .x = fr_gpu_value(lowering, node->inputs[0]),
                     .w = fr_gpu_value(lowering, node->inputs[1])};
    FR_TRY((c.is_transposed ? fr_transposed_window_of : fr_window_of)(node, input, &node->inputs[1]->shape, &c.window));
    c.window = at_least_2d(c.window);
    c.inputs = input->dims[1] / c.groups;
    c.taps = product_of(c.window.kernel, c.window.rank);
    int64_t positions = fr_shape_span(output, 2, output->rank), count = fr_shape_count(output);
    c.m = (gpu_matrices){c.images * c.groups, output->dims[1] / c.groups, positions, c.inputs * c.taps, .alpha = 1};
    gpu_expression *y = c.x->count && c.w->count ? convolve(&c) : fr_gpu_fill(lowering, FERRULE_FLOAT32, 0, count);
    gpu_expression *bias = fr_gpu_value(lowering, fr_node_input(node, 2));
    fr_gpu_bind(lowering, node->outputs[0],
                bias ? fr_gpu_combine(FR_ADD, y, fr_gpu_spread(bias, positions, count)) : y);
    return NULL;
}

const ferrule_converter fr_gpu_convolution = {GPU_CONVERTER(GPU_FLOATS, convert_convolution),
                                              .ops = FR_OPS(Conv, ConvTranspose), .ranks = IMAGE_RANKS};

// ---- Pooling ----

static const char *check_pool(const ferrule_device *device, const fr_node *node) {
    return fr_node_output(node, 1) ? "its indices are wanted" : fr_gpu_check_types(device, node);
}

// The taps that an average counts. Those that `ceil_mode` adds never are.
static fr_window counted_window(const fr_node *node, fr_window w) {
    for (int axis = 0; axis < w.rank && ferrule_node_int(node, "count_include_pad", 0); axis++) {
        w.input[axis] += w.pad_begin[axis] + w.pad_end[axis];
        w.pad_begin[axis] = 0;
    }
    return w;
}

static fr_status convert_pool(void *lowering, const fr_node *node) {
    static const char max_code[] = GPU_CODE(
        const int position = take(&i, positions);
        float most = -ENDLESS;
        for (int tap = 0; tap < tap_count; tap++) {
            const int at = source(position, tap);
            const float next = at < 0 ? most : x(i * plane + at);
            most = most >= next || most != most ? most : next;
        }
        return most;);
    static const char average_code[] = GPU_CODE(
        const int position = take(&i, positions);
        float sum = 0;
        int count = 0;
        for (int tap = 0; tap < tap_count; tap++) {
            const int at = source(position, tap);
            sum += at < 0 ? 0.0f : x(i * plane + at);
            count += counted(position, tap) >= 0;
        }
        return sum / count;);
    const fr_edge *output = node->outputs[0];
    bool averages = fr_node_is(node, OP_AveragePool);
    fr_window w;
    FR_TRY(fr_window_of(node, &node->inputs[0]->shape, NULL, &w));
    w = at_least_2d(w);
    gpu_expression *y = fr_gpu_expression(lowering, GPU_LOOKUP, FERRULE_FLOAT32, fr_shape_count(&output->shape),
                                          averages ? average_code : max_code);
    y->repeats = product_of(w.kernel, w.rank);
    y->flops = node->flops;
    fr_gpu_divisor(y, "positions", product_of(w.output, w.rank));
    fr_gpu_int(y, "tap_count", y->repeats);
    fr_gpu_int(y, "plane", product_of(w.input, w.rank));
    fr_gpu_operand(y, "x", fr_gpu_read_often(fr_gpu_value(lowering, node->inputs[0])));
    fr_gpu_operand(y, "source", sources_of(lowering, &w, false, false));
    w = counted_window(node, w);
    if (averages) fr_gpu_operand(y, "counted", sources_of(lowering, &w, false, false));
    fr_gpu_bind(lowering, output, fr_gpu_cast(y, output->type.dtype));
    return NULL;
}

const ferrule_converter fr_gpu_pool = {.size = sizeof(ferrule_converter),
                                       .ops = FR_OPS(MaxPool, AveragePool),
                                       .dtypes = GPU_FLOATS | FR_BYTES,
                                       .ranks = IMAGE_RANKS,
                                       .check = check_pool,
                                       .convert = convert_pool};

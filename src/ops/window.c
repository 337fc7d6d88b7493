#include "ops/window.h"

#include <inttypes.h>
#include <string.h>

#include "base/numbers.h"
#include "ops/nn/checks.h"

// Bounds sizes of kernels, strides, dilations and pads, so that arithmetic on a window cannot overflow.
#define MOST_STEP (INT64_C(1) << 22)

typedef enum auto_pad { PAD_EXPLICIT, PAD_VALID, PAD_SAME_UPPER, PAD_SAME_LOWER } auto_pad;

static fr_status read_auto_pad(const fr_node *node, auto_pad *mode) {
    int choice = PAD_EXPLICIT;
    if (*ferrule_node_string(node, "auto_pad", ""))
        FR_TRY(FR_CHOICE(node, "auto_pad", &choice, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"));
    *mode = choice;
    return NULL;
}

fr_status fr_check_auto_pad(const fr_node *node) {
    return read_auto_pad(node, &(auto_pad){0});
}

// Reads a list of `count` values of at least `least`, which is also what they are when it is absent.
static fr_status read_list(const fr_node *node, const char *name, int count, int64_t least, int64_t *values) {
    size_t given = 0;
    const int64_t *list = ferrule_node_ints(node, name, &given);
    FR_CHECK_MODEL(given == 0 || given == (size_t)count, "'%s' has %zu values, but the input's rank calls for %d", name,
                   given, count);
    for (int i = 0; i < count; i++) {
        values[i] = given ? list[i] : least;
        FR_CHECK_MODEL(values[i] >= least && values[i] <= MOST_STEP, "'%s' has %" PRId64 ", which is out of range",
                       name, values[i]);
    }
    return NULL;
}

static fr_status read_kernel(const fr_node *node, const fr_shape *weights, fr_window *window) {
    size_t given = 0;
    ferrule_node_ints(node, "kernel_shape", &given);
    FR_CHECK_MODEL(given || weights, "'kernel_shape' is missing");
    FR_TRY(read_list(node, "kernel_shape", window->rank, 1, window->kernel));
    for (int axis = 0; weights && axis < window->rank; axis++) {
        int64_t size = weights->dims[axis + 2];
        FR_CHECK_MODEL(!given || window->kernel[axis] == size, "'kernel_shape' does not match the weights' shape %s",
                       fr_shape_text(weights).chars);
        FR_CHECK_MODEL(size >= 1 && size <= MOST_STEP, "the kernel of weights %s is empty or too large",
                       fr_shape_text(weights).chars);
        window->kernel[axis] = size;
    }
    return NULL;
}

// Everything but the output's sizes and automatic padding.
static fr_status read_window(const fr_node *node, const fr_shape *input, const fr_shape *weights, fr_window *window) {
    FR_CHECK_INPUT(input->rank >= 3, "the input has shape %s, but needs batch, channel and spatial axes",
                   fr_shape_text(input).chars);
    FR_CHECK_INPUT(!weights || weights->rank == input->rank, "the input %s and the weights %s differ in rank",
                   fr_shape_text(input).chars, fr_shape_text(weights).chars);
    int rank = input->rank - 2;
    *window = (fr_window){.rank = rank};
    int64_t pads[2 * FR_MAX_SPATIAL];
    FR_TRY(read_kernel(node, weights, window));
    FR_TRY(read_list(node, "strides", rank, 1, window->stride));
    FR_TRY(read_list(node, "dilations", rank, 1, window->dilation));
    FR_TRY(read_list(node, "pads", 2 * rank, 0, pads));
    for (int axis = 0; axis < rank; axis++) {
        window->input[axis] = input->dims[axis + 2];
        window->pad_begin[axis] = pads[axis];
        window->pad_end[axis] = pads[rank + axis];
    }
    return NULL;
}

// The odd element goes at the end for SAME_UPPER, and otherwise at the beginning.
static void share_padding(fr_window *window, int axis, int64_t total, auto_pad mode) {
    total = fr_max(total, 0);
    window->pad_begin[axis] = mode == PAD_SAME_UPPER ? total / 2 : total - total / 2;
    window->pad_end[axis] = total - window->pad_begin[axis];
}

fr_status fr_window_of(const fr_node *node, const fr_shape *input, const fr_shape *weights, fr_window *window) {
    auto_pad mode;
    FR_TRY(read_auto_pad(node, &mode));
    FR_TRY(read_window(node, input, weights, window));
    bool ceil_mode = !weights && ferrule_node_int(node, "ceil_mode", 0);
    for (int axis = 0; axis < window->rank; axis++) {
        int64_t size = window->input[axis], stride = window->stride[axis], extent = fr_window_extent(window, axis);
        if (mode == PAD_SAME_UPPER || mode == PAD_SAME_LOWER) {
            window->output[axis] = fr_ceil_div(size, stride);
            share_padding(window, axis, (window->output[axis] - 1) * stride + extent - size, mode);
            continue;
        }
        if (mode == PAD_VALID) share_padding(window, axis, 0, mode);
        int64_t room = size + window->pad_begin[axis] + window->pad_end[axis] - extent + (ceil_mode ? stride - 1 : 0);
        FR_CHECK_INPUT(room >= 0, "a window of %" PRId64 " does not fit axis %d of the input %s and its padding",
                       extent, axis + 2, fr_shape_text(input).chars);
        window->output[axis] = room / stride + 1;
        bool starts_in_padding = (window->output[axis] - 1) * stride >= size + window->pad_begin[axis];
        if (ceil_mode && starts_in_padding) window->output[axis]--;
    }
    return NULL;
}

fr_status fr_transposed_window_of(const fr_node *node, const fr_shape *input, const fr_shape *weights,
                                  fr_window *window) {
    auto_pad mode;
    int64_t extra[FR_MAX_SPATIAL];
    FR_TRY(read_auto_pad(node, &mode));
    FR_TRY(read_window(node, input, weights, window));
    FR_TRY(read_list(node, "output_padding", window->rank, 0, extra));
    size_t given = 0, rank = window->rank;
    const int64_t *wanted = ferrule_node_ints(node, "output_shape", &given);
    FR_CHECK_MODEL(given == 0 || given == rank || given == rank + 2, "'output_shape' has %zu values, not %zu", given,
                   rank);
    for (int axis = 0; axis < window->rank; axis++) {
        int64_t size = window->input[axis], stride = window->stride[axis];
        int64_t unpadded = (size - 1) * stride + fr_window_extent(window, axis) + extra[axis];
        if (given) {
            window->output[axis] = wanted[given - rank + axis];
        } else {
            bool same = mode == PAD_SAME_UPPER || mode == PAD_SAME_LOWER;
            if (mode != PAD_EXPLICIT) share_padding(window, axis, same ? unpadded - size * stride : 0, mode);
            window->output[axis] = unpadded - window->pad_begin[axis] - window->pad_end[axis];
        }
        FR_CHECK_INPUT(window->output[axis] >= 0 && window->output[axis] <= FR_MAX_ELEMENTS,
                       "axis %d of the output would have size %" PRId64, axis + 2, window->output[axis]);
        if (given) share_padding(window, axis, unpadded - window->output[axis], mode);
    }
    return NULL;
}

fr_shape fr_window_output_shape(const fr_window *window, int64_t batch, int64_t channels) {
    fr_shape shape = {window->rank + 2, {batch, channels}};
    memcpy(shape.dims + 2, window->output, window->rank * sizeof *window->output);
    return shape;
}

fr_window fr_window_reversed(const fr_window *window) {
    fr_window reversed = *window;
    memcpy(reversed.input, window->output, sizeof window->output);
    memcpy(reversed.output, window->input, sizeof window->input);
    return reversed;
}

int64_t fr_window_source(const fr_window *window, int64_t position, int64_t tap) {
    int64_t source = 0, step = 1;
    for (int axis = window->rank - 1; axis >= 0; axis--) {
        int64_t at = position % window->output[axis] * window->stride[axis] - window->pad_begin[axis] +
                     tap % window->kernel[axis] * window->dilation[axis];
        if (at < 0 || at >= window->input[axis]) return -1;
        source += at * step;
        step *= window->input[axis];
        position /= window->output[axis];
        tap /= window->kernel[axis];
    }
    return source;
}

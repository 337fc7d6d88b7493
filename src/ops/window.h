// The geometry of convolutions and pooling, with auto_pad and ceil_mode resolved.
#ifndef FR_OPS_WINDOW_H
#define FR_OPS_WINDOW_H

#include "ops/op.h"

#define FR_MAX_SPATIAL (FR_MAX_RANK - 2)

#define FR_WINDOW_ATTRIBUTES                                                       \
    {"auto_pad", ATTR_STRING}, {"kernel_shape", ATTR_INTS}, {"pads", ATTR_INTS}, { \
        "strides", ATTR_INTS                                                       \
    }
#define FR_CONV_ATTRIBUTES                            \
    FR_WINDOW_ATTRIBUTES, {"dilations", ATTR_INTS}, { \
        "group", ATTR_INT                             \
    }

typedef struct fr_window {
    int rank; // spatial axes
    int64_t input[FR_MAX_SPATIAL], output[FR_MAX_SPATIAL], kernel[FR_MAX_SPATIAL];
    int64_t stride[FR_MAX_SPATIAL], dilation[FR_MAX_SPATIAL];
    int64_t pad_begin[FR_MAX_SPATIAL], pad_end[FR_MAX_SPATIAL]; // without what ceil_mode adds
} fr_window;

// For a type rule: refuses an `auto_pad` that is not known.
fr_status fr_check_auto_pad(const fr_node *node);

// `input` is [batch, channels, spatial...]. `weights` is the filter's shape, or NULL for pooling.
fr_status fr_window_of(const fr_node *node, const fr_shape *input, const fr_shape *weights, fr_window *window);
// For ConvTranspose: output position = input position * stride + tap * dilation - pad_begin.
fr_status fr_transposed_window_of(const fr_node *node, const fr_shape *input, const fr_shape *weights,
                                  fr_window *window);

// How many input positions the kernel spans along this spatial axis, its gaps included.
static inline int64_t fr_window_extent(const fr_window *window, int axis) {
    return (window->kernel[axis] - 1) * window->dilation[axis] + 1;
}

// Whether each output position along this spatial axis reads one input position, and none reads padding.
static inline bool fr_window_is_pointwise(const fr_window *window, int axis) {
    return window->kernel[axis] == 1 && !window->pad_begin[axis] && !window->pad_end[axis] &&
           (window->output[axis] - 1) * window->stride[axis] < window->input[axis];
}

// [batch, channels, output...]
fr_shape fr_window_output_shape(const fr_window *window, int64_t batch, int64_t channels);
// Swaps input and output, which turns a transposed convolution's window into the convolution's.
fr_window fr_window_reversed(const fr_window *window);
// Where in an input plane a tap of an output position reads, or -1 in the padding. All three are row-major.
int64_t fr_window_source(const fr_window *window, int64_t position, int64_t tap);

#endif

// What the two methods for few results in a group share; see kernels/narrow_conv.h.
#ifndef CPU_CONVERTERS_CONV_NARROW_H
#define CPU_CONVERTERS_CONV_NARROW_H

#include "cpu/converters/conv.h"
#include "cpu/kernels/narrow_conv.h"
#include "cpu/kernels/window.h"

typedef struct conv_axis {
    int64_t input, output, kernel, stride, dilation, pad, input_stride;
} conv_axis;

// Axes 0 to 2 are z, y and x. Those that the window lacks have one pixel.
static inline conv_axis axis_of(const fr_window *window, const fr_view *input, int axis) {
    const int i = axis - (3 - window->rank);
    if (i < 0) return (conv_axis){1, 1, 1, 1, 1};
    return (conv_axis){window->input[i],    window->output[i],    window->kernel[i],    window->stride[i],
                       window->dilation[i], window->pad_begin[i], input->strides[2 + i]};
}

static inline int64_t pixels_under(const conv_axis *axis, int64_t outputs) {
    return (outputs - 1) * axis->stride + (axis->kernel - 1) * axis->dilation + 1;
}

// A layer that is forced to round has to take a method that does.
static inline bool may_be_narrow(const cpu_lowering *lowering, const cpu_conv *conv, int64_t min_width) {
    return conv->window.rank <= 3 && conv->window.output[conv->window.rank - 1] >= min_width &&
           !(conv->node->choice.is_forced && cpu_precision_of(lowering, conv->node) > FR_PRECISION_F32);
}

#endif

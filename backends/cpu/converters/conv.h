// What the ways of computing a convolution share. Each leaves its result channels-last.
#ifndef CPU_CONVERTERS_CONV_H
#define CPU_CONVERTERS_CONV_H

#include "cpu/epilogue.h"
#include "cpu/kernels/image.h"
#include "ops/window.h"

typedef struct cpu_conv {
    const fr_node *node;
    fr_window window;
    int64_t batch, groups, in_channels, out_channels, taps;
    cpu_fusion fusion; // with the bias, and the nodes that follow
} cpu_conv;

// Leaves the epilogue empty.
fr_status fr_cpu_conv_geometry(const fr_node *node, cpu_conv *conv);
// A step's description, with the convolution's arithmetic and traffic.
cpu_step_info fr_cpu_conv_info(const cpu_conv *conv, const char *kind, cpu_step_fn run, size_t params_size);

// The first image of the input and of the result, in one or two dimensions, without their addresses.
typedef struct cpu_conv_images {
    cpu_image input, output;
    fr_view input_view, output_view;
} cpu_conv_images;

fr_status fr_cpu_conv_images(cpu_lowering *lowering, const cpu_conv *conv, cpu_conv_images *images);

// Where a product finds each output pixel's inputs: at an element of `rows`, in runs of `K` channels.
typedef struct cpu_im2col {
    fr_view input; // with its padding
    fr_view rows;
    const int64_t *run_offsets;
    int64_t runs, run_length;
} cpu_im2col;

// Brings the input to channels-last with its padding, if it is not so already. Bytes come dense, and are padded
// with the one element of `fill` unless that is NULL.
fr_status fr_cpu_implicit_im2col(cpu_lowering *lowering, const cpu_conv *conv, const fr_edge *fill, cpu_im2col *im2col);

// The methods reckon their costs in multiply-adds.

// As a matrix product over the taps and channels, for any convolution.
fr_status fr_cpu_lower_direct_conv(cpu_lowering *lowering, const cpu_conv *conv);

// Without the products with padding. The cost is infinite where that does not apply.
double fr_cpu_clipped_cost(const cpu_blocking *blocking, const cpu_conv *conv);
fr_status fr_cpu_lower_clipped_conv(cpu_lowering *lowering, const cpu_conv *conv);

// The side of the square Winograd tile that would be fastest, or 0 if none applies or costs less than `to_beat`.
int fr_cpu_winograd_size(const cpu_blocking *blocking, const cpu_conv *conv, double to_beat);
fr_status fr_cpu_lower_winograd(cpu_lowering *lowering, const cpu_conv *conv, int size);
// Likewise the axis for tiles of one line, or -1.
int fr_cpu_winograd_axis(const cpu_blocking *blocking, const cpu_conv *conv, double to_beat);
fr_status fr_cpu_lower_winograd_1d(cpu_lowering *lowering, const cpu_conv *conv, int axis);
// For each of 4 or 6 positions, the factors of three taps.
void fr_cpu_winograd_rows(int positions, double rows[][3]);

// Whether a convolution that is not depthwise can be lowered as one all the same.
bool fr_cpu_has_narrow_groups(const cpu_lowering *lowering, const cpu_conv *conv);
fr_status fr_cpu_lower_depthwise(cpu_lowering *lowering, const cpu_conv *conv);
// Whether `expansion` is pointwise, and its result so large that it is best fused with the depthwise one after it.
bool fr_cpu_expansion_pays(const cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise);
fr_status fr_cpu_lower_expanded(cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise);

#endif

// A planned depthwise convolution, which runs alone or after an expansion that is fused with it.
//
// An image of the result is computed in patches: bands of rows, each cut into pieces if it is very wide. Where a global
// average pooling reads the result, as in squeeze-and-excitation, each patch also sums its channels.
#ifndef CPU_CONVERTERS_CONV_DEPTHWISE_H
#define CPU_CONVERTERS_CONV_DEPTHWISE_H

#include "cpu/converters/conv.h"
#include "cpu/kernels/depthwise.h"

typedef struct cpu_planned_depthwise {
    cpu_depthwise conv; // without its images' addresses
    int64_t batch, bands, pieces, piece_pixels;
    cpu_ref output;
    cpu_planned_epilogue epilogue; // what the kernel cannot do itself
    cpu_ref sums, averages;        // null without pooling; the sums are [image][band][piece][sums_stride]
    int64_t sums_stride;
} cpu_planned_depthwise;

// Plans the convolution as part of the step that was added last. `bands` is at most the result's height, and leaves at
// most CPU_DEPTHWISE_MAX_ROWS in each.
fr_status fr_cpu_plan_depthwise(cpu_lowering *lowering, const cpu_conv *conv, const cpu_conv_images *images,
                                int64_t bands, cpu_planned_depthwise *planned);

// Whether the node averages each channel of an image.
fr_status fr_cpu_is_global_average(const fr_node *node, bool *is);

// The first row of a band.
static inline int64_t cpu_band_start(const cpu_planned_depthwise *planned, int64_t band) {
    return planned->conv.output.height * band / planned->bands;
}

// A part of one image of the input, which has at least the rows that a patch reads.
typedef struct cpu_depthwise_source {
    cpu_image image;
    int64_t first_row, first_channel;
} cpu_depthwise_source;

// Computes the source's channels of a patch, where patches are counted through the whole batch.
void fr_cpu_depthwise_patch(const cpu_planned_depthwise *planned, const cpu_context *context,
                            const cpu_depthwise_source *source, int64_t index);
// Call this once all patches are done.
void fr_cpu_finish_depthwise(const cpu_planned_depthwise *planned, const cpu_context *context);

#endif

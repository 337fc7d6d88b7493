// Recomputing by direct convolution the pixels on which Winograd's method is inaccurate.
//
// Its rounding errors are proportional to the largest value in a tile, so a NaN, an infinity or a huge input corrupts
// outputs that do not depend on it. The transforms detect such tiles, the step marks their pixels, and a second pass
// computes those again.
#ifndef CPU_CONVERTERS_WINOGRAD_REPAIR_H
#define CPU_CONVERTERS_WINOGRAD_REPAIR_H

#include "cpu/converters/conv.h"
#include "cpu/matrix.h"

typedef struct cpu_repair {
    const float *inverse_norms; // see cpu_winograd_channels
    const ferrule_device *device;
    cpu_matrix_source source;
    cpu_matrix filters; // without panels if they are left until a run needs them
    fr_window window;
    int64_t channels, taps;
    int64_t image_inputs, image_outputs, pixels, max_block_pixels;
    int64_t input_stride, output_stride;
    const float *bias;
    cpu_ref input, output, marks, marked, workspace;
    cpu_planned_epilogue epilogue;
} cpu_repair;

// Plans the repair as part of the step that was added last. The views are rows of channels, and the output must not
// overlap anything that the step reads.
fr_status fr_cpu_plan_repair(cpu_lowering *lowering, const cpu_conv *conv, const fr_view *input, int64_t input_stride,
                             const fr_view *output, int64_t output_stride, cpu_repair *repair);

void fr_cpu_clear_marks(const cpu_repair *repair, const cpu_context *context);
// Marks pixel `first + i * step` of the result for each bit i of `bits`. Any thread may.
void fr_cpu_mark_pixels(const cpu_repair *repair, const cpu_context *context, int64_t first, int64_t step,
                        unsigned bits);
// Computes the marked pixels again, with their epilogue.
fr_status fr_cpu_repair_marked(const cpu_repair *repair, const cpu_context *context);

#endif

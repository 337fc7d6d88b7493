// A planned depthwise convolution, which runs alone or after an expansion that is fused with it.
#ifndef CPU_CONVERTERS_CONV_DEPTHWISE_H
#define CPU_CONVERTERS_CONV_DEPTHWISE_H

#include "cpu/converters/conv.h"
#include "cpu/kernels/depthwise.h"

typedef struct cpu_planned_depthwise {
    cpu_depthwise conv; // without its images' addresses
    cpu_ref output;
    cpu_planned_epilogue epilogue; // what the kernel cannot do itself
} cpu_planned_depthwise;

// Plans the convolution as part of the step that was added last.
fr_status fr_cpu_plan_depthwise(cpu_lowering *lowering, const cpu_conv *conv, const cpu_conv_images *images,
                                cpu_planned_depthwise *planned);

// Computes some pixels of a row of the result, where rows are counted through the whole batch. `input` has the rows
// of that image from `first_input_row` on, and at least those that are read.
void fr_cpu_depthwise_row(const cpu_planned_depthwise *planned, const cpu_context *context, cpu_image input,
                          int64_t first_input_row, int64_t row, int64_t x, int64_t pixels);

#endif

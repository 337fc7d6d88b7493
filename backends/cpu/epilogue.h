// Fusing the element-wise nodes after a GEMM or convolution into its epilogue.
#ifndef CPU_EPILOGUE_H
#define CPU_EPILOGUE_H

#include "cpu/kernels/gemm.h"
#include "cpu/lowering.h"

// What has been fused so far: result = activation(sum * scale + bias), with one scale and bias for each channel, and a
// residual that is added before or after the activation.
typedef struct cpu_fusion {
    const fr_edge *result; // the last absorbed node's output
    int axis;              // its channel axis
    int64_t channels;
    // NULL for none. They live as long as the plan, and are padded to whole vectors.
    float *scale, *bias;
    // The scale is multiplied into `weights`, the node's second input, when that is packed. A caller that multiplies
    // the sums by it instead sets `scales_sums`.
    const fr_edge *weights;
    bool scales_sums;
    fr_activation activation;
    bool has_residual, residual_last, residual_is_constant;
    fr_view residual; // as rows along `axis`
    int64_t residual_stride;
} cpu_fusion;

// The part of an epilogue that a step keeps.
typedef struct cpu_planned_epilogue {
    cpu_epilogue epilogue; // without its residual
    cpu_ref residual;
} cpu_planned_epilogue;

// An empty fusion for the output of a GEMM or convolution.
cpu_fusion fr_cpu_fusion_start(const fr_edge *result, int axis);
// Zeros for a scale or a bias; NULL if there is no memory.
float *fr_cpu_channel_vector(cpu_lowering *lowering, const cpu_fusion *fusion);
// These two start a fusion with the operator's own factor (Gemm's alpha), and then its own bias, which is a constant
// with one value or one for each channel. A large bias becomes the residual, so that it is added after the sum.
fr_status fr_cpu_fuse_scale(cpu_lowering *lowering, cpu_fusion *fusion, float factor);
fr_status fr_cpu_fuse_bias(cpu_lowering *lowering, cpu_fusion *fusion, const fr_edge *bias, float factor);
// Whether the edge, broadcast to the result, has one value or one for each channel.
bool fr_cpu_is_per_channel(const cpu_fusion *fusion, const fr_edge *edge);
// The other operand of a binary node that reads the result and keeps its shape; NULL if there is none.
const fr_edge *fr_cpu_other_operand(const cpu_fusion *fusion, const fr_node *node);
// Whether the node is a reshape of the result that keeps the channels as its last axis.
bool fr_cpu_keeps_rows(const cpu_fusion *fusion, const fr_node *node);
// Makes the output of a node that reads the result the new result.
void fr_cpu_fusion_advance(cpu_fusion *fusion, const fr_node *node);
// Makes `addend` the residual. Returns false if, broadcast to the result, it is not evenly spaced rows of channels.
bool fr_cpu_fuse_residual(cpu_fusion *fusion, const fr_view *addend);
// Absorbs what it can of the nodes that follow: arithmetic with constants (see affine.h), one activation, one
// residual addition, and reshapes that keep the last axis. Without `can_scale`, nothing that needs a scale is absorbed.
fr_status fr_cpu_fuse_readers(cpu_lowering *lowering, cpu_fusion *fusion, bool can_scale);

// Plans the epilogue of the step that was added last.
cpu_planned_epilogue fr_cpu_plan_epilogue(cpu_lowering *lowering, const cpu_fusion *fusion);

static inline cpu_epilogue cpu_epilogue_at(const cpu_context *context, const cpu_planned_epilogue *planned) {
    cpu_epilogue epilogue = planned->epilogue;
    epilogue.residual = cpu_at(context, planned->residual);
    return epilogue;
}

// The same epilogue for the part of the result that starts at this row and column.
static inline cpu_epilogue cpu_epilogue_from(cpu_epilogue epilogue, int64_t row, int64_t column) {
    if (epilogue.residual) epilogue.residual += row * epilogue.residual_stride + column;
    return epilogue;
}

#endif

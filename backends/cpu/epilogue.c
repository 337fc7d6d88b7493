#include "cpu/epilogue.h"

#include <math.h>

#include "cpu/affine.h"
#include "ops/op.h"

cpu_fusion fr_cpu_fusion_start(const fr_edge *result, int axis) {
    return (cpu_fusion){result, axis, result->shape.dims[axis], .weights = result->producer->inputs[1]};
}

float *fr_cpu_channel_vector(cpu_lowering *lowering, const cpu_fusion *fusion) {
    return fr_arena_alloc(lowering->arena, fusion->channels + CPU_MAX_LANES, sizeof(float));
}

fr_status fr_cpu_fuse_scale(cpu_lowering *lowering, cpu_fusion *fusion, float factor) {
    if (factor == 1) return NULL;
    FR_NEED(fusion->scale = fr_cpu_channel_vector(lowering, fusion));
    for (int64_t i = 0; i < fusion->channels; i++) fusion->scale[i] = factor;
    return NULL;
}

fr_status fr_cpu_fuse_bias(cpu_lowering *lowering, cpu_fusion *fusion, const fr_edge *bias, float factor) {
    cpu_constant given;
    FR_TRY(fr_cpu_read_constant(lowering, bias, &given));
    float *terms = fr_cpu_channel_vector(lowering, fusion);
    FR_NEED(terms);
    bool moderate = true;
    for (int64_t i = 0; i < fusion->channels; i++) {
        terms[i] = ((const float *)given.elements)[i * given.step] * factor;
        moderate &= fabsf(terms[i]) <= CPU_LARGEST_BIAS;
    }
    if (moderate) {
        fusion->bias = terms;
        return NULL;
    }
    fr_tensor tensor = {FERRULE_FLOAT32, {fusion->result->shape.rank - fusion->axis, {fusion->channels}}, terms};
    for (int axis = 1; axis < tensor.shape.rank; axis++) tensor.shape.dims[axis] = 1;
    fr_view view;
    FR_TRY(fr_cpu_constant_view(lowering, &tensor, &view));
    fusion->residual_is_constant = fr_cpu_fuse_residual(fusion, &view);
    return NULL;
}

bool fr_cpu_is_per_channel(const cpu_fusion *fusion, const fr_edge *edge) {
    int64_t count = fr_shape_count(&edge->shape);
    int axis = fusion->axis - (fusion->result->shape.rank - edge->shape.rank);
    return count == 1 || (axis >= 0 && count == fusion->channels && edge->shape.dims[axis] == count);
}

const fr_edge *fr_cpu_other_operand(const cpu_fusion *fusion, const fr_node *node) {
    if (node->input_count != 2 || !(node->op->flags & FR_OP_ELEMENTWISE) || node->inputs[0] == node->inputs[1])
        return NULL;
    if (!fr_shape_equal(&node->outputs[0]->shape, &fusion->result->shape)) return NULL;
    return node->inputs[node->inputs[0] == fusion->result];
}

bool fr_cpu_fuse_residual(cpu_fusion *fusion, const fr_view *addend) {
    fusion->residual = fr_view_broadcast(addend, &fusion->result->shape);
    fusion->has_residual = fr_view_rows(&fusion->residual, fusion->axis, &fusion->residual_stride);
    fusion->residual_last = fusion->has_residual && fusion->activation.kind != FR_ACT_IDENTITY;
    return fusion->has_residual;
}

static fr_status absorb_residual(cpu_lowering *lowering, cpu_fusion *fusion, const fr_node *node, bool *absorbed) {
    const fr_edge *other = fr_cpu_other_operand(fusion, node);
    if (!other || !fr_node_is(node, OP_Add) || !fr_cpu_is_ready(lowering, other)) return NULL;
    fr_view addend;
    FR_TRY(fr_cpu_view(lowering, other, &addend));
    *absorbed = fr_cpu_fuse_residual(fusion, &addend);
    fusion->residual_is_constant = *absorbed && other->weight;
    return NULL;
}

bool fr_cpu_keeps_rows(const cpu_fusion *fusion, const fr_node *node) {
    const fr_shape *shape = &node->outputs[0]->shape;
    return (node->op->flags & FR_OP_RESHAPE) && fusion->axis == fusion->result->shape.rank - 1 && shape->rank > 0 &&
           shape->dims[shape->rank - 1] == fusion->channels && node->output_count == 1;
}

void fr_cpu_fusion_advance(cpu_fusion *fusion, const fr_node *node) {
    if (fr_cpu_keeps_rows(fusion, node)) fusion->axis = node->outputs[0]->shape.rank - 1;
    fusion->result = node->outputs[0];
}

fr_status fr_cpu_fuse_readers(cpu_lowering *lowering, cpu_fusion *fusion, bool can_scale) {
    for (;;) {
        bool activated = fusion->activation.kind != FR_ACT_IDENTITY;
        // Once a constant has become the residual, later constants are not folded into the bias. That would add them
        // first, and the two might cancel.
        if (!activated && !fusion->residual_is_constant)
            FR_TRY(fr_cpu_fold_affine(lowering, fusion, can_scale && !fusion->has_residual));
        const fr_node *node = fr_cpu_sole_reader(lowering, fusion->result);
        if (!node || !node->outputs[0]) return NULL;
        bool absorbed = fr_cpu_keeps_rows(fusion, node) || (!activated && fr_activation_of(node, &fusion->activation));
        if (!absorbed && !fusion->has_residual) FR_TRY(absorb_residual(lowering, fusion, node, &absorbed));
        if (!absorbed) return NULL;
        fr_cpu_absorb(lowering, node);
        fr_cpu_fusion_advance(fusion, node);
    }
}

cpu_planned_epilogue fr_cpu_plan_epilogue(cpu_lowering *lowering, const cpu_fusion *fusion) {
    cpu_planned_epilogue planned = {{fusion->activation, NULL, fusion->residual_stride, fusion->residual_last}};
    if (fusion->has_residual) planned.residual = fr_cpu_use(lowering, &fusion->residual);
    return planned;
}

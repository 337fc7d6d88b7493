#include "cpu/epilogue.h"

#include <math.h>

#include "cpu/affine.h"
#include "ops/op.h"

// Enough for a whole vector to be read at the last channel.
#define SPARE_FLOATS 16

cpu_epilogue fr_cpu_epilogue_of(const fr_edge *result, int axis) {
    return (cpu_epilogue){result, axis, result->shape.dims[axis], .factors = result->producer->inputs[1]};
}

float *fr_cpu_channel_vector(cpu_lowering *lowering, const cpu_epilogue *epilogue) {
    return fr_arena_alloc(lowering->arena, epilogue->channels + SPARE_FLOATS, sizeof(float));
}

fr_status fr_cpu_epilogue_scale(cpu_lowering *lowering, cpu_epilogue *epilogue, float factor) {
    if (factor == 1) return NULL;
    FR_NEED(epilogue->scale = fr_cpu_channel_vector(lowering, epilogue));
    for (int64_t i = 0; i < epilogue->channels; i++) epilogue->scale[i] = factor;
    return NULL;
}

fr_status fr_cpu_epilogue_add(cpu_lowering *lowering, cpu_epilogue *epilogue, const fr_edge *bias, float factor) {
    cpu_constant given;
    FR_TRY(fr_cpu_read_constant(lowering, bias, &given));
    float *terms = fr_cpu_channel_vector(lowering, epilogue);
    FR_NEED(terms);
    bool moderate = true;
    for (int64_t i = 0; i < epilogue->channels; i++) {
        terms[i] = ((const float *)given.elements)[i * given.step] * factor;
        moderate &= fabsf(terms[i]) <= CPU_LARGEST_BIAS;
    }
    if (moderate) {
        epilogue->bias = terms;
        return NULL;
    }
    fr_tensor tensor = {FERRULE_FLOAT32, {epilogue->result->shape.rank - epilogue->axis, {epilogue->channels}}, terms};
    for (int axis = 1; axis < tensor.shape.rank; axis++) tensor.shape.dims[axis] = 1;
    fr_view view;
    FR_TRY(fr_cpu_constant_view(lowering, &tensor, &view));
    epilogue->residual_is_constant = fr_cpu_epilogue_residual(epilogue, &view);
    return NULL;
}

bool fr_cpu_is_per_channel(const cpu_epilogue *epilogue, const fr_edge *edge) {
    int64_t count = fr_shape_count(&edge->shape);
    int axis = epilogue->axis - (epilogue->result->shape.rank - edge->shape.rank);
    return count == 1 || (axis >= 0 && count == epilogue->channels && edge->shape.dims[axis] == count);
}

const fr_edge *fr_cpu_other_operand(const cpu_epilogue *epilogue, const fr_node *node) {
    if (node->input_count != 2 || !(node->op->flags & FR_OP_ELEMENTWISE) || node->inputs[0] == node->inputs[1])
        return NULL;
    if (!fr_shape_equal(&node->outputs[0]->shape, &epilogue->result->shape)) return NULL;
    return node->inputs[node->inputs[0] == epilogue->result];
}

bool fr_cpu_epilogue_residual(cpu_epilogue *epilogue, const fr_view *addend) {
    epilogue->residual = fr_view_broadcast(addend, &epilogue->result->shape);
    epilogue->has_residual = fr_view_rows(&epilogue->residual, epilogue->axis, &epilogue->residual_stride);
    epilogue->residual_last = epilogue->has_residual && epilogue->activation.kind != FR_ACT_IDENTITY;
    return epilogue->has_residual;
}

static fr_status absorb_residual(cpu_lowering *lowering, cpu_epilogue *epilogue, const fr_node *node, bool *absorbed) {
    const fr_edge *other = fr_cpu_other_operand(epilogue, node);
    if (!other || !fr_node_is(node, OP_Add) || !fr_cpu_is_ready(lowering, other)) return NULL;
    fr_view addend;
    FR_TRY(fr_cpu_view(lowering, other, &addend));
    *absorbed = fr_cpu_epilogue_residual(epilogue, &addend);
    epilogue->residual_is_constant = *absorbed && other->weight;
    return NULL;
}

bool fr_cpu_keeps_rows(const cpu_epilogue *epilogue, const fr_node *node) {
    const fr_shape *shape = &node->outputs[0]->shape;
    return (node->op->flags & FR_OP_RESHAPE) && epilogue->axis == epilogue->result->shape.rank - 1 && shape->rank > 0 &&
           shape->dims[shape->rank - 1] == epilogue->channels && node->output_count == 1;
}

void fr_cpu_epilogue_pass(cpu_epilogue *epilogue, const fr_node *node) {
    if (fr_cpu_keeps_rows(epilogue, node)) epilogue->axis = node->outputs[0]->shape.rank - 1;
    epilogue->result = node->outputs[0];
}

fr_status fr_cpu_epilogue_grow(cpu_lowering *lowering, cpu_epilogue *epilogue, bool can_scale) {
    for (;;) {
        bool activated = epilogue->activation.kind != FR_ACT_IDENTITY;
        // A constant that was kept out of the bias must not be passed by a later one, which it might cancel.
        if (!activated && !epilogue->residual_is_constant)
            FR_TRY(fr_cpu_fold_affine(lowering, epilogue, can_scale && !epilogue->has_residual));
        const fr_node *node = fr_cpu_sole_reader(lowering, epilogue->result);
        if (!node || !node->outputs[0]) return NULL;
        bool absorbed =
            fr_cpu_keeps_rows(epilogue, node) || (!activated && fr_activation_of(node, &epilogue->activation));
        if (!absorbed && !epilogue->has_residual) FR_TRY(absorb_residual(lowering, epilogue, node, &absorbed));
        if (!absorbed) return NULL;
        fr_cpu_absorb(lowering, node);
        fr_cpu_epilogue_pass(epilogue, node);
    }
}

cpu_planned_finish fr_cpu_plan_finish(cpu_lowering *lowering, const cpu_epilogue *epilogue) {
    cpu_planned_finish planned = {{epilogue->activation, NULL, epilogue->residual_stride, epilogue->residual_last}};
    if (epilogue->has_residual) planned.residual = fr_cpu_use(lowering, &epilogue->residual);
    return planned;
}

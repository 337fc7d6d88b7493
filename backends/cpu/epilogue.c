#include "cpu/epilogue.h"

#include <math.h>

#include "ops/op.h"

// Enough for a whole vector to be read at the last channel.
#define SPARE_FLOATS 16

cpu_epilogue fr_cpu_epilogue_of(const fr_edge *result, int axis) {
    return (cpu_epilogue){result, axis, result->shape.dims[axis]};
}

static fr_status need_vector(cpu_lowering *lowering, const cpu_epilogue *epilogue, float **vector, float initial) {
    if (*vector) return NULL;
    FR_NEED(*vector = fr_arena_alloc(lowering->arena, epilogue->channels + SPARE_FLOATS, sizeof(float)));
    for (int64_t i = 0; initial != 0 && i < epilogue->channels; i++) (*vector)[i] = initial;
    return NULL;
}

static float value_at(cpu_constant constant, int64_t channel) {
    return ((const float *)constant.elements)[channel * constant.step];
}

static void scale_channel(cpu_epilogue *epilogue, int64_t channel, float factor) {
    epilogue->scale[channel] *= factor;
    if (epilogue->bias) epilogue->bias[channel] *= factor;
}

fr_status fr_cpu_epilogue_scale(cpu_lowering *lowering, cpu_epilogue *epilogue, float factor) {
    if (factor == 1) return NULL;
    FR_TRY(need_vector(lowering, epilogue, &epilogue->scale, 1));
    for (int64_t i = 0; i < epilogue->channels; i++) scale_channel(epilogue, i, factor);
    return NULL;
}

fr_status fr_cpu_epilogue_add(cpu_lowering *lowering, cpu_epilogue *epilogue, const fr_edge *bias, float factor) {
    cpu_constant term;
    FR_TRY(fr_cpu_read_constant(lowering, bias, &term));
    FR_TRY(need_vector(lowering, epilogue, &epilogue->bias, 0));
    for (int64_t i = 0; i < epilogue->channels; i++) epilogue->bias[i] += value_at(term, i) * factor;
    return NULL;
}

bool fr_cpu_is_per_channel(const cpu_epilogue *epilogue, const fr_edge *edge) {
    int64_t count = fr_shape_count(&edge->shape);
    int axis = epilogue->axis - (epilogue->result->shape.rank - edge->shape.rank);
    return count == 1 || (axis >= 0 && count == epilogue->channels && edge->shape.dims[axis] == count);
}

// A factor that is huge, tiny or not finite could overflow or vanish in the weights although not in the result.
static bool is_tame(float factor) {
    return fabsf(factor) > 1e-12f && fabsf(factor) < 1e12f;
}

// A factor that came from the signature would have the weights packed again, and kept, for each of its values.
static bool is_fixed(const fr_edge *edge) {
    return edge->weight && !fr_key_equal(edge->weight->key, (fr_key){0});
}

static fr_status absorb_factor(cpu_lowering *lowering, cpu_epilogue *epilogue, const fr_edge *constant, bool divide,
                               bool *absorbed) {
    cpu_constant factor;
    FR_TRY(fr_cpu_read_constant(lowering, constant, &factor));
    for (int64_t i = 0; i < epilogue->channels; i++)
        if (!is_tame(value_at(factor, i))) return NULL;
    FR_TRY(need_vector(lowering, epilogue, &epilogue->scale, 1));
    for (int64_t i = 0; i < epilogue->channels; i++)
        scale_channel(epilogue, i, divide ? 1 / value_at(factor, i) : value_at(factor, i));
    *absorbed = true;
    return NULL;
}

static fr_status absorb_batch_norm(cpu_lowering *lowering, cpu_epilogue *epilogue, const fr_node *node,
                                   bool *absorbed) {
    enum { SCALE, BIAS, MEAN, VARIANCE };
    cpu_constant in[4];
    for (int i = 1; i < node->output_count; i++)
        if (node->outputs[i]) return NULL;
    if (epilogue->axis != 1 || ferrule_node_int(node, "training_mode", 0)) return NULL;
    for (int i = 0; i < 4; i++) {
        const fr_edge *edge = node->inputs[i + 1];
        if (!is_fixed(edge) || edge->type.dtype != FERRULE_FLOAT32 || edge->shape.rank != 1) return NULL;
        FR_TRY(fr_cpu_read_constant(lowering, edge, &in[i]));
    }
    float epsilon = ferrule_node_float(node, "epsilon", 1e-5f);
    for (int64_t i = 0; i < epilogue->channels; i++)
        if (!(fabsf(value_at(in[SCALE], i) / sqrtf(value_at(in[VARIANCE], i) + epsilon)) < 1e12f)) return NULL;
    FR_TRY(need_vector(lowering, epilogue, &epilogue->scale, 1));
    FR_TRY(need_vector(lowering, epilogue, &epilogue->bias, 0));
    for (int64_t i = 0; i < epilogue->channels; i++) {
        epilogue->bias[i] -= value_at(in[MEAN], i);
        scale_channel(epilogue, i, value_at(in[SCALE], i) / sqrtf(value_at(in[VARIANCE], i) + epsilon));
        epilogue->bias[i] += value_at(in[BIAS], i);
    }
    *absorbed = true;
    return NULL;
}

const fr_edge *fr_cpu_other_operand(const cpu_epilogue *epilogue, const fr_node *node) {
    if (node->input_count != 2 || !(node->op->flags & FR_OP_ELEMENTWISE) || node->inputs[0] == node->inputs[1])
        return NULL;
    if (!fr_shape_equal(&node->outputs[0]->shape, &epilogue->result->shape)) return NULL;
    return node->inputs[node->inputs[0] == epilogue->result];
}

static fr_status absorb_affine(cpu_lowering *lowering, cpu_epilogue *epilogue, const fr_node *node, bool can_scale,
                               bool *absorbed) {
    bool first = node->inputs[0] == epilogue->result;
    if (fr_node_is(node, "BatchNormalization") && first && can_scale)
        return absorb_batch_norm(lowering, epilogue, node, absorbed);
    const fr_edge *other = fr_cpu_other_operand(epilogue, node);
    if (!other || !other->weight || !fr_cpu_is_per_channel(epilogue, other)) return NULL;
    bool subtract = fr_node_is(node, "Sub") && first, divide = fr_node_is(node, "Div") && first;
    if (fr_node_is(node, "Add") || subtract) {
        *absorbed = true;
        return fr_cpu_epilogue_add(lowering, epilogue, other, subtract ? -1.0f : 1.0f);
    }
    if (can_scale && is_fixed(other) && (fr_node_is(node, "Mul") || divide))
        return absorb_factor(lowering, epilogue, other, divide, absorbed);
    return NULL;
}

bool fr_cpu_epilogue_residual(cpu_epilogue *epilogue, const cpu_view *addend) {
    epilogue->residual = fr_cpu_view_broadcast(addend, &epilogue->result->shape);
    epilogue->has_residual = fr_cpu_view_rows(&epilogue->residual, epilogue->axis, &epilogue->residual_stride);
    epilogue->residual_last = epilogue->has_residual && epilogue->activation.kind != CPU_IDENTITY;
    return epilogue->has_residual;
}

static fr_status absorb_residual(cpu_lowering *lowering, cpu_epilogue *epilogue, const fr_node *node, bool *absorbed) {
    const fr_edge *other = fr_cpu_other_operand(epilogue, node);
    if (!other || !fr_node_is(node, "Add") || !fr_cpu_is_ready(lowering, other)) return NULL;
    cpu_view addend;
    FR_TRY(fr_cpu_view(lowering, other, &addend));
    *absorbed = fr_cpu_epilogue_residual(epilogue, &addend);
    return NULL;
}

static bool keeps_rows(const cpu_epilogue *epilogue, const fr_node *node) {
    const fr_shape *shape = &node->outputs[0]->shape;
    return (node->op->flags & FR_OP_RESHAPE) && epilogue->axis == epilogue->result->shape.rank - 1 && shape->rank > 0 &&
           shape->dims[shape->rank - 1] == epilogue->channels && node->output_count == 1;
}

fr_status fr_cpu_epilogue_grow(cpu_lowering *lowering, cpu_epilogue *epilogue, bool can_scale) {
    for (const fr_node *node; (node = fr_cpu_sole_reader(lowering, epilogue->result)) && node->outputs[0];) {
        bool activated = epilogue->activation.kind != CPU_IDENTITY, absorbed = false;
        if (keeps_rows(epilogue, node)) {
            epilogue->axis = node->outputs[0]->shape.rank - 1;
            absorbed = true;
        }
        if (!absorbed && !activated)
            FR_TRY(absorb_affine(lowering, epilogue, node, can_scale && !epilogue->has_residual, &absorbed));
        if (!absorbed && !activated) absorbed = fr_cpu_activation_of(node, &epilogue->activation);
        if (!absorbed && !epilogue->has_residual) FR_TRY(absorb_residual(lowering, epilogue, node, &absorbed));
        if (!absorbed) break;
        fr_cpu_absorb(lowering, node);
        epilogue->result = node->outputs[0];
    }
    return NULL;
}

cpu_planned_finish fr_cpu_plan_finish(cpu_lowering *lowering, const cpu_epilogue *epilogue) {
    cpu_planned_finish planned = {{epilogue->activation, NULL, epilogue->residual_stride, epilogue->residual_last}};
    if (epilogue->has_residual) planned.residual = fr_cpu_use(lowering, &epilogue->residual);
    return planned;
}

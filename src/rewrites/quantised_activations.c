// Keeping quantised activations as bytes, in the form that the integer kernels read.
#include "rewrites/patterns.h"
#include "rewrites/quantised.h"

#define SIGNED_OFFSET 128

// Whether a quantiser, of either direction, has one float32 scale and at most one zero point, and levels in bytes.
static bool has_plain_parameters(const fr_node *node, const fr_edge *levels, double *zero) {
    double scale;
    *zero = 0;
    return (levels->type.dtype == FERRULE_INT8 || levels->type.dtype == FERRULE_UINT8) &&
           node->inputs[1]->type.dtype == FERRULE_FLOAT32 && fr_edge_scalar(node->inputs[1], &scale) &&
           node->inputs[1]->shape.rank == 0 && !ferrule_node_int(node, "block_size", 0) &&
           !ferrule_node_int(node, "precision", 0) &&
           (!fr_node_input(node, 2) || fr_edge_scalar(node->inputs[2], zero));
}

// The node that makes `reals`, if it is such a DequantizeLinear of computed levels.
static const fr_node *plainly_dequantised_by(const fr_edge *reals, double *zero) {
    const fr_node *node = fr_dequantised_by(reals);
    return node && !node->inputs[0]->weight && has_plain_parameters(node, node->inputs[0], zero) ? node : NULL;
}

static fr_edge *emit_unsigned(fr_builder *builder, const fr_node *quantiser, fr_edge *input, double signed_zero) {
    return FR_EMIT(builder, quantiser->opcode, input, quantiser->inputs[1],
                   fr_emit_scalar(builder, FERRULE_UINT8, signed_zero + SIGNED_OFFSET));
}

bool fr_make_levels_unsigned(fr_builder *builder, fr_node *node) {
    const fr_edge *levels = node->outputs[0];
    double zero, readers_zero;
    if (!fr_node_is(node, OP_QuantizeLinear) || levels->type.dtype != FERRULE_INT8 || levels->is_output ||
        !has_plain_parameters(node, levels, &zero))
        return false;
    for (int i = 0; i < levels->use_count; i++) {
        const fr_edge *reals = fr_node_output(levels->uses[i], 0);
        if (!reals || !plainly_dequantised_by(reals, &readers_zero)) return false;
    }
    fr_edge *raised = emit_unsigned(builder, node, node->inputs[0], zero);
    for (int i = 0; i < levels->use_count; i++) {
        fr_node *reader = levels->uses[i];
        plainly_dequantised_by(reader->outputs[0], &readers_zero);
        fr_emit_result(builder, reader, 0, emit_unsigned(builder, reader, raised, readers_zero));
    }
    return true;
}

bool fr_dequantise_beside_addition(fr_builder *builder, fr_node *node) {
    if (!fr_made_by(node->outputs[0], OP_Add)) return false;
    double zero;
    const fr_node *sources[] = {plainly_dequantised_by(node->inputs[0], &zero),
                                plainly_dequantised_by(node->inputs[1], &zero)};
    if (!sources[0] || !sources[1]) return false;
    fr_edge *reals[2];
    for (int i = 0; i < 2; i++)
        reals[i] = fr_emit_edge(builder, OP_DequantizeLinear, sources[i]->inputs, sources[i]->input_count);
    fr_emit_result(builder, node, 0, FR_EMIT(builder, OP_Add, reals[0], reals[1]));
    return true;
}

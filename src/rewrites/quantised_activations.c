// Keeping quantised activations as bytes, in the form that integer kernels read.
#include "rewrites/patterns.h"
#include "rewrites/quantised.h"

// Adding this to an int8 value and to its zero point gives uint8 values with the same meaning.
#define SIGNED_OFFSET 128

// Whether the node is `op` of an activation, with a scalar for its scale.
static bool is_per_tensor(const fr_node *node, fr_opcode op, double *zero) {
    return fr_match_byte_quantiser(node, op, &(double){0}, zero) && node->inputs[1]->shape.rank == 0 &&
           !ferrule_node_int(node, "block_size", 0) && (op == OP_QuantizeLinear || !node->inputs[0]->weight);
}

static fr_edge *emit_unsigned(fr_builder *builder, const fr_node *quantiser, fr_edge *input, double signed_zero) {
    return FR_EMIT(builder, quantiser->opcode, input, quantiser->inputs[1],
                   fr_emit_scalar(builder, FERRULE_UINT8, signed_zero + SIGNED_OFFSET));
}

bool fr_rewrite_signed_activation(fr_builder *builder, fr_node *node) {
    const fr_edge *bytes = node->outputs[0];
    double zero;
    if (bytes->type.dtype != FERRULE_INT8 || bytes->is_output || !is_per_tensor(node, OP_QuantizeLinear, &zero))
        return false;
    for (int i = 0; i < bytes->use_count; i++) {
        if (!is_per_tensor(bytes->uses[i], OP_DequantizeLinear, &(double){0})) return false;
    }
    fr_edge *raised = emit_unsigned(builder, node, node->inputs[0], zero);
    for (int i = 0; i < bytes->use_count; i++) {
        fr_node *reader = bytes->uses[i];
        is_per_tensor(reader, OP_DequantizeLinear, &zero);
        fr_emit_result(builder, reader, 0, emit_unsigned(builder, reader, raised, zero));
    }
    return true;
}

bool fr_rewrite_quantised_add(fr_builder *builder, fr_node *node) {
    if (!fr_is_plain(node, OP_Add)) return false;
    const fr_node *sources[] = {node->inputs[0]->producer, node->inputs[1]->producer};
    for (int i = 0; i < 2; i++) {
        if (!is_per_tensor(sources[i], OP_DequantizeLinear, &(double){0})) return false;
    }
    fr_edge *floats[2];
    for (int i = 0; i < 2; i++)
        floats[i] = fr_emit_edge(builder, OP_DequantizeLinear, sources[i]->inputs, sources[i]->input_count);
    fr_emit_result(builder, node, 0, FR_EMIT(builder, OP_Add, floats[0], floats[1]));
    return true;
}

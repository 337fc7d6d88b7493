#include "rewrites/quantised.h"

#include "rewrites/patterns.h"

const fr_node *fr_dequantised_by(const fr_edge *edge) {
    const fr_node *node = fr_made_by(edge, OP_DequantizeLinear);
    if (!node || edge->type.dtype != FERRULE_FLOAT32) return NULL;
    const fr_edge *zero = fr_node_input(node, 2);
    return node->inputs[1]->weight && (!zero || zero->weight) ? node : NULL;
}

bool fr_match_byte_quantiser(const fr_node *node, fr_opcode op, double *scale, double *zero) {
    if (!fr_is_plain(node, op) || !node->outputs[0]) return false;
    bool quantises = op == OP_QuantizeLinear;
    const fr_edge *bytes = quantises ? node->outputs[0] : node->inputs[0];
    const fr_edge *floats = quantises ? node->inputs[0] : node->outputs[0];
    int64_t precision = ferrule_node_int(node, "precision", 0);
    *zero = 0;
    return fr_edge_is_bytes(bytes) && floats->type.dtype == FERRULE_FLOAT32 &&
           (!precision || precision == FERRULE_FLOAT32) && node->inputs[1]->type.dtype == FERRULE_FLOAT32 &&
           fr_edge_scalar(node->inputs[1], scale) && (!fr_node_input(node, 2) || fr_edge_scalar(node->inputs[2], zero));
}

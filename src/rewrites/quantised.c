#include "rewrites/quantised.h"

#include "rewrites/patterns.h"

const fr_node *fr_dequantised_by(const fr_edge *edge) {
    const fr_node *node = fr_made_by(edge, OP_DequantizeLinear);
    if (!node || edge->type.dtype != FERRULE_FLOAT32) return NULL;
    const fr_edge *zero = fr_node_input(node, 2);
    return node->inputs[1]->weight && (!zero || zero->weight) ? node : NULL;
}

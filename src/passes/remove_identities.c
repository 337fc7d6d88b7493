// Removing nodes that pass their input through unchanged.
#include "graph/element.h"
#include "passes/steps.h"

static bool is_idle_dropout(const fr_node *node) {
    const fr_edge *mask = fr_node_output(node, 1), *training = fr_edge_resolve(fr_node_input(node, 2));
    if (mask && fr_edge_is_read(mask)) return false;
    const fr_tensor *flag = fr_edge_tensor(training);
    return !training || (flag && fr_shape_count(&flag->shape) == 1 && fr_get_int(flag, 0) == 0);
}

static bool is_identity(const fr_node *node) {
    if (!node->op || !fr_node_input(node, 0) || !fr_node_output(node, 0)) return false;
    const fr_type *type = &node->inputs[0]->type;
    if (!fr_type_equal(type, &node->outputs[0]->type)) return false;
    if (fr_node_is(node, OP_Identity)) return true;
    if (fr_node_is(node, OP_Dropout)) return is_idle_dropout(node);
    // A cast to this one type also makes infinities finite.
    return fr_node_is(node, OP_Cast) && fr_type_is_known(type) && type->dtype != FERRULE_FLOAT8_E5M2;
}

fr_status fr_remove_identities(fr_graph *graph) {
    bool changed = false;
    for (size_t i = 0; i < graph->nodes.count; i++) {
        fr_node *node = graph->nodes.items[i];
        if (!is_identity(node)) continue;
        fr_edge *input = fr_edge_resolve(node->inputs[0]);
        if (input->producer && input->shape.rank == FR_UNKNOWN) input->shape = node->outputs[0]->shape;
        fr_edge_replace(node->outputs[0], input);
        changed = true;
    }
    return changed ? fr_graph_tidy(graph) : NULL;
}

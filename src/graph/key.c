// Keys for nodes and graphs.
#include "graph/graph.h"

static fr_key add_type(fr_key key, const fr_type *type) {
    for (; type; type = type->kind == FERRULE_TENSOR ? NULL : type->item) {
        key = fr_key_int(key, (int64_t)type->kind * FR_DTYPE_COUNT + type->dtype);
    }
    return key;
}

static fr_key add_weight(fr_key key, const fr_weight *weight) {
    bool unnamed = fr_key_equal(weight->key, (fr_key){0}) && weight->tensor.data;
    return fr_key_join(key, unnamed ? fr_tensor_key(&weight->tensor) : weight->key);
}

static fr_key add_attribute(fr_key key, const fr_attribute *attribute) {
    key = fr_key_int(fr_key_string(key, attribute->name), attribute->kind);
    switch (attribute->kind) {
    case FERRULE_ATTRIBUTE_FLOAT:
    case FERRULE_ATTRIBUTE_FLOATS: return fr_key_bytes(key, attribute->floats, attribute->count * sizeof(float));
    case FERRULE_ATTRIBUTE_INT:
    case FERRULE_ATTRIBUTE_INTS: return fr_key_bytes(key, attribute->ints, attribute->count * sizeof(int64_t));
    case FERRULE_ATTRIBUTE_TENSOR: return add_weight(key, attribute->tensor);
    case FERRULE_ATTRIBUTE_GRAPH: return fr_key_join(key, fr_graph_key(attribute->graph));
    case FERRULE_ATTRIBUTE_TYPE: return add_type(key, attribute->type);
    case FERRULE_ATTRIBUTE_STRING:
    case FERRULE_ATTRIBUTE_STRINGS: break;
    }
    for (size_t i = 0; i < attribute->count; i++) {
        key = fr_key_bytes(key, attribute->strings[i].bytes, attribute->strings[i].length);
    }
    return key;
}

static fr_key add_read(fr_key key, const fr_edge *edge) {
    if (edge && edge->weight) return add_weight(key, edge->weight);
    return fr_key_int(key, edge ? (int64_t)edge->id : -1);
}

static fr_key add_written(fr_key key, const fr_edge *edge) {
    if (!edge) return key;
    if (edge->calibration) key = fr_key_join(key, edge->calibration->key);
    return add_type(fr_key_int(key, (int64_t)edge->id), &edge->type);
}

fr_key fr_node_key(const fr_node *node) {
    fr_key key = {(uint64_t)node->opset, (uint64_t)node->input_count << 32 | (uint64_t)node->output_count};
    key = fr_key_string(key, node->op_type);
    if (node->choice.precision) key = fr_key_int(key, 2 * (int64_t)node->choice.precision + node->choice.is_forced);
    if (node->domain[0]) key = fr_key_string(key, node->domain);
    for (int i = 0; i < node->attribute_count; i++) key = add_attribute(key, &node->attributes[i]);
    for (int i = 0; i < node->input_count; i++) key = add_read(key, node->inputs[i]);
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i]) key = fr_key_int(key, i);
    }
    return key;
}

fr_key fr_graph_key(const fr_graph *graph) {
    fr_key key = {graph->inputs.count, graph->outputs.count};
    for (size_t i = 0; i < graph->inputs.count; i++) key = add_written(key, graph->inputs.items[i]);
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        key = fr_key_join(key, fr_node_key(node));
        for (int i = 0; i < node->output_count; i++) key = add_written(key, node->outputs[i]);
    }
    for (size_t i = 0; i < graph->outputs.count; i++) key = add_read(key, graph->outputs.items[i]);
    return key;
}

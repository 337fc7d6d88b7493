// Deciding an If that compares two sizes which are always equal, as DeBERTa's exports do with the lengths of each
// layer's queries and keys. Left to the runtime, it would cut the layer in two.
//
// No size is worked out. Each edge gets a key for its shape and one for its elements, and equal keys prove equality,
// because a node's shapes follow from its inputs' shapes and from the elements of those that decide shapes.
#include "ops/builder.h"
#include "passes/steps.h"

typedef struct edge_keys {
    fr_key shape, elements;
} edge_keys;

static edge_keys keys_of_source(const fr_edge *edge) {
    fr_key own = fr_key_int((fr_key){0}, (int64_t)edge->id);
    if (!edge->weight) return (edge_keys){own, own};
    fr_key shape = fr_key_bytes((fr_key){1}, edge->shape.dims, (size_t)edge->shape.rank * sizeof(int64_t));
    return (edge_keys){shape,
                       fr_key_equal(edge->weight->key, (fr_key){0}) ? own : fr_key_join(shape, edge->weight->key)};
}

static void follow_node(const fr_node *node, edge_keys *keys) {
    if (!fr_node_is_static(node) || node->op->flags & FR_OP_NEVER_FOLDED) return;
    fr_node bare = *node;
    bare.input_count = 0;
    edge_keys own = {fr_node_key(&bare), fr_node_key(&bare)};
    for (int i = 0; i < node->input_count; i++) {
        edge_keys input = node->inputs[i] ? keys[node->inputs[i]->id] : (edge_keys){0};
        own.shape = fr_key_join(own.shape, fr_decides_shape(node, i) ? input.elements : input.shape);
        own.elements = fr_key_join(own.elements, node->op->flags & FR_OP_SHAPE_ONLY ? input.shape : input.elements);
    }
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            keys[node->outputs[i]->id] = (edge_keys){fr_key_int(own.shape, i), fr_key_int(own.elements, i)};
}

// The Equal of two integers that an If's condition comes from, or NULL. `when_equal` is then the condition's value.
static const fr_node *comparison_of(const fr_node *node, bool *when_equal) {
    if (!node->op || !fr_node_is(node, OP_If)) return NULL;
    const fr_node *test = node->inputs[0]->producer;
    for (*when_equal = true; fr_node_is(test, OP_Not) && test->op; test = test->inputs[0]->producer)
        *when_equal = !*when_equal;
    bool compares = fr_node_is(test, OP_Equal) && test->op && fr_dtype_is_integer(test->inputs[0]->type.dtype);
    return compares ? test : NULL;
}

static fr_status decide(fr_graph *graph, edge_keys *keys) {
    for (size_t id = 0; id < graph->edges.count; id++) keys[id] = keys_of_source(graph->edges.items[id]);
    for (size_t index = 0; index < graph->nodes.count; index++) follow_node(graph->nodes.items[index], keys);
    fr_builder builder = {.graph = graph};
    for (size_t index = 0; index < graph->nodes.count; index++) {
        fr_node *node = graph->nodes.items[index];
        bool when_equal;
        const fr_node *test = comparison_of(node, &when_equal);
        if (!test || !fr_key_equal(keys[test->inputs[0]->id].elements, keys[test->inputs[1]->id].elements)) continue;
        builder.name = node->name;
        fr_edge *condition = fr_emit_scalar(&builder, FERRULE_BOOL, when_equal);
        FR_TRY(builder.status);
        node->inputs[0] = condition;
    }
    return builder.name ? fr_graph_tidy(graph) : NULL;
}

fr_status fr_decide_branches(fr_graph *graph) {
    size_t index = 0;
    while (index < graph->nodes.count && !comparison_of(graph->nodes.items[index], &(bool){false})) index++;
    if (index == graph->nodes.count) return NULL;
    edge_keys *keys = fr_alloc(graph->edges.count, sizeof *keys);
    FR_NEED(keys);
    fr_status status = decide(graph, keys);
    fr_free(keys);
    return status;
}

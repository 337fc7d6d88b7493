// Replacing composite operators by the simpler ones that define them.
#include "passes/steps.h"

// Expansions may emit composites, but not without end.
#define MAX_ROUNDS 16

typedef struct expansion {
    fr_keep_fn keep;
    void *context;
    bool changed;
} expansion;

static bool should_expand(const expansion *state, const fr_node *node) {
    if (!node->op || !node->op->expand) return false;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !fr_type_is_known(&node->inputs[i]->type)) return false;
    }
    return !state->keep || !state->keep(node, state->context);
}

static fr_status expand_node(fr_builder *builder, fr_node *node, void *context) {
    expansion *state = context;
    if (!should_expand(state, node)) return NULL;
    fr_status status = node->op->expand(builder, node);
    if (builder->status) {
        if (status != builder->status) ferrule_status_free(status);
        status = builder->status;
        builder->status = NULL;
    }
    if (!status) state->changed = true;
    return fr_leave_if_unsupported(fr_node_context(status, node), node, &builder->graph->arena);
}

static bool has_work(const expansion *state, const fr_graph *graph) {
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (should_expand(state, graph->nodes.items[i])) return true;
    }
    return false;
}

static fr_status expand_graph(expansion *state, fr_graph *graph) {
    for (int round = 0; has_work(state, graph); round++) {
        if (round == MAX_ROUNDS) return fr_error(FERRULE_INTERNAL_ERROR, "the expansion of an operator does not end");
        FR_TRY(fr_graph_rewrite(graph, expand_node, state));
    }
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->attribute_count; i++) {
            if (fr_body_at(node, i)) FR_TRY(fr_node_context(expand_graph(state, fr_body_at(node, i)), node));
        }
    }
    return NULL;
}

fr_status fr_expand_composites(fr_graph *graph, fr_keep_fn keep, void *context, bool *changed) {
    expansion state = {keep, context};
    fr_status status = expand_graph(&state, graph);
    *changed |= state.changed;
    return status;
}

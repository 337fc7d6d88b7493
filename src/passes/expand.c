// Replacing composite operators by the simpler ones that define them.
#include "passes/steps.h"

// An expansion may emit composite operators, which the next round expands.
#define MAX_ROUNDS 16

typedef struct expansion {
    fr_keep_fn keep;
    void *context;
    bool changed;
} expansion;

static fr_status should_expand(const expansion *state, fr_graph *graph, fr_node *node, bool *answer) {
    *answer = false;
    if (!node->op || !node->op->expand || !fr_input_types_are_known(node)) return NULL;
    fr_keeping keeping = state->keep ? state->keep(node, state->context) : FR_EXPAND;
    if (keeping == FR_KEEP_IF_STATIC) FR_TRY(fr_derive_rules(node, &graph->arena));
    *answer = keeping == FR_EXPAND || (keeping == FR_KEEP_IF_STATIC && !fr_node_is_static(node));
    return NULL;
}

static fr_status expand_node(fr_builder *builder, fr_node *node, void *context) {
    expansion *state = context;
    bool expands;
    FR_TRY(should_expand(state, builder->graph, node, &expands));
    if (!expands) return NULL;
    fr_status status = node->op->expand(builder, node);
    if (builder->status) {
        if (status != builder->status) ferrule_status_free(status);
        status = builder->status;
        builder->status = NULL;
    }
    if (!status) state->changed = true;
    return fr_leave_if_unsupported(fr_node_context(status, node), node, &builder->graph->arena);
}

static fr_status expand_graph(expansion *state, fr_graph *graph) {
    for (int round = 0;; round++) {
        bool has_work = false;
        for (size_t i = 0; i < graph->nodes.count && !has_work; i++)
            FR_TRY(should_expand(state, graph, graph->nodes.items[i], &has_work));
        if (!has_work) break;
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
    for (;;) {
        expansion state = {keep, context};
        FR_TRY(expand_graph(&state, graph));
        if (!state.changed) return NULL;
        *changed = true;
        // Types must pass through any bodies that the expansions made, and that may let more nodes expand.
        FR_TRY(fr_infer_types(graph));
    }
}

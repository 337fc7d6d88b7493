// The pipeline that a graph goes through when it is loaded.
#include "base/float_mode.h"
#include "passes/steps.h"

// An If whose condition becomes constant only after this many rounds of inlining is left to the runtime.
#define MAX_INLINING_ROUNDS 32

static fr_status simplify(fr_graph *graph);

static fr_status simplify_bodies(fr_graph *graph) {
    for (size_t index = 0; index < graph->nodes.count; index++) {
        const fr_node *node = graph->nodes.items[index];
        for (int i = 0; i < node->attribute_count; i++) {
            if (fr_body_at(node, i)) FR_TRY(fr_node_context(simplify(fr_body_at(node, i)), node));
        }
    }
    return NULL;
}

static fr_status simplify(fr_graph *graph) {
    bool inlined = true;
    for (int round = 0; inlined; round++) {
        FR_TRY(fr_remove_identities(graph));
        FR_TRY(fr_fold_constants(graph));
        inlined = false;
        if (round < MAX_INLINING_ROUNDS) FR_TRY(fr_inline_branches(graph, &inlined));
    }
    FR_TRY(fr_prune_captures(graph));
    FR_TRY(simplify_bodies(graph));
    FR_TRY(fr_prune_captures(graph));
    return fr_merge_equal_nodes(graph);
}

fr_status fr_expand(fr_graph *graph, fr_keep_fn keep, void *context) {
    bool expanded = false;
    FR_TRY(fr_expand_composites(graph, keep, context, &expanded));
    if (expanded) FR_TRY(fr_infer_types(graph)); // through any bodies that the expansions made
    return simplify(graph);
}

fr_status fr_normalise(fr_graph *graph, fr_keep_fn keep, void *context) {
    fr_float_mode callers = fr_float_mode_enter();
    fr_status status = fr_infer_types(graph);
    if (!status) status = fr_expand(graph, keep, context);
    if (!status) status = fr_estimate_shapes(graph, NULL);
    fr_float_mode_set(callers);
    return status;
}

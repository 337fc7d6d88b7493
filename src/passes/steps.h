// The passes that only the pipeline runs, and helpers that passes share. A pass takes a tidy graph and leaves it tidy.
#ifndef FR_PASSES_STEPS_H
#define FR_PASSES_STEPS_H

#include "passes/passes.h"
#include "passes/planning.h"

// Finds each node's descriptor and infers types, in bodies too.
fr_status fr_infer_types(fr_graph *graph);
// Expands every node that has an expansion, in bodies too, until none is left but those that `keep` (which may be NULL)
// keeps, and those with an input of unknown type. Sets `changed` if it expands anything.
fr_status fr_expand_composites(fr_graph *graph, fr_keep_fn keep, void *context, bool *changed);
// Makes a composite node static if all that it expands to is, by giving it a descriptor (in `arena`) whose shape rule,
// cost and evaluation are those of its expansion. Otherwise it leaves the node as it is.
fr_status fr_derive_rules(fr_node *node, fr_arena *arena);

// If the status is FERRULE_UNSUPPORTED, frees it, and has the node count as an unknown operator from here on, since
// another runtime may have this form of it. Passes any other status through.
fr_status fr_leave_if_unsupported(fr_status status, fr_node *node, fr_arena *arena);

fr_status fr_remove_identities(fr_graph *graph);
// Puts the chosen branch in the place of each If whose condition is constant, and then sets `changed`.
fr_status fr_inline_branches(fr_graph *graph, bool *changed);
// Gives a constant condition to each If that compares two sizes which are always equal.
fr_status fr_decide_branches(fr_graph *graph);
// Gives bodies their own edges for the constants that they capture, and drops the captures that none reads.
fr_status fr_prune_captures(fr_graph *graph);
fr_status fr_merge_equal_nodes(fr_graph *graph);
// Has a NonMaxSuppression stop at as many boxes as its readers take, in bodies too.
fr_status fr_limit_suppression(fr_graph *graph);

// These three take a specialised graph, and keep its shapes exact.
fr_status fr_narrow_broadcasts(fr_graph *graph, const fr_planning *planning);
fr_status fr_skip_unread_rows(fr_graph *graph, const fr_planning *planning);
fr_status fr_hoist_constants(fr_graph *graph, const fr_planning *planning);

// The attribute's graph, or NULL if it is of another kind.
static inline fr_graph *fr_body_at(const fr_node *node, int attribute) {
    return node->attributes[attribute].kind == FERRULE_ATTRIBUTE_GRAPH ? node->attributes[attribute].graph : NULL;
}

// The node's captures, and the inputs of one of its bodies that match them.
static inline fr_edge **fr_outer_captures(const fr_node *node) {
    return node->inputs + (node->input_count - node->capture_count);
}

static inline fr_edge **fr_inner_captures(const fr_node *node, const fr_graph *body) {
    return node->capture_count ? body->inputs.items + (body->inputs.count - (size_t)node->capture_count) : NULL;
}

// Drops an error, unless it is a lack of memory or a failed read. A pass uses it to skip a faulty node, whose error is
// then reported if the node ever runs.
static inline fr_status fr_unless_fatal(fr_status status) {
    ferrule_code code = ferrule_status_code(status);
    if (code == FERRULE_OUT_OF_MEMORY || code == FERRULE_IO_ERROR) return status;
    ferrule_status_free(status);
    return NULL;
}

#endif

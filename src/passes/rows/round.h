// The state of one round of fr_skip_unread_rows.
#ifndef FR_PASSES_ROWS_ROUND_H
#define FR_PASSES_ROWS_ROUND_H

#include "passes/rows/passage.h"
#include "passes/rows/selectors.h"

// A node has a `selector` if it makes a demand of its own, or a `selection` if it passes on that of its outputs.
typedef struct fr_row_plan {
    const fr_selector *selector;
    const fr_selection *selection;
    const fr_node *origin; // a selector that the selection comes from
    int64_t *strides;      // as fr_find_passage gives them
    // NULL unless the node is cut, or is a selector whose first input is. It has an entry for each stride.
    fr_span *spans;
    const fr_selection *held; // what that first input is cut to
    // Of the group that is cut together: a step towards its leader, or NULL in the leader, which has the group's gain.
    struct fr_row_plan *leader;
    double gain;
    int cut_nodes;      // how many have this one as their origin,
    double saved_flops; // and what that saves
} fr_row_plan;

typedef struct fr_row_round {
    fr_graph *graph;
    const fr_planning *planning;
    fr_arena arena;
    fr_row_plan *plans; // by node id
} fr_row_round;

// Makes the nodes' plans, apart from their spans. A selector offers no axis in `tried_axes`, which is indexed by node
// id, and adds the one that it offers. Sets `has_offers` if any does.
fr_status fr_find_row_demands(fr_row_round *round, uint32_t *tried_axes, bool *has_offers);
// Gives spans to the nodes that are to change, and sets `has_cuts` if there are any.
fr_status fr_choose_row_cuts(fr_row_round *round, bool *has_cuts);
// What the edge is cut to, or NULL if it stays whole.
const fr_selection *fr_held_by(const fr_row_round *round, const fr_edge *edge);

#endif

// Keeping NaNs and infinities from vanishing in quantised convolutions.
//
// Bytes hold neither, so a broken input would get a plausible answer. Each image that enters a run of image nodes is
// therefore summed, and sum - sum is taken from the images that leave it. That is 0 for a finite item of the batch, and
// NaN for any other. So is an image that is about to be rounded, if it comes from a function such as Log or Sqrt.
#ifndef FR_REWRITES_INT8_GUARD_H
#define FR_REWRITES_INT8_GUARD_H

#include "rewrites/int8/plan.h"

typedef struct fr_guard fr_guard;

// Call this before the graph changes. NULL if there is no memory.
fr_guard *fr_guard_create(fr_arena *scratch, const fr_graph *graph, const fr_int8_plan *plan);
// Call this for each node in order, before anything else changes it. It may emit nodes, and change the node's inputs.
void fr_guard_node(fr_builder *builder, fr_guard *guard, fr_node *node);
// What is to be read in place of `edge` outside the run of image nodes.
fr_edge *fr_guarded(fr_builder *builder, fr_guard *guard, fr_edge *edge);

#endif

// Rewriting the regions of a graph to run on packed tensors.
#ifndef FR_PADDING_REWRITE_H
#define FR_PADDING_REWRITE_H

#include "padding/regions.h"

// Leaves the graph tidy, so `regions` no longer describes it.
fr_status fr_rewrite_regions(fr_graph *graph, fr_regions *regions);

// Emits the packed form of an ordinary node. `inputs` has the node's inputs, those that hold tokens as packed edges of
// any shape that keeps each token's elements in order; they are changed. `outputs` gets edges of the same kind.
void fr_emit_packed_node(fr_builder *b, const fr_node *node, const fr_node_facts *facts, fr_edge **inputs,
                         fr_edge **outputs);

#endif

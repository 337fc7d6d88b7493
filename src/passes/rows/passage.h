// How the rows of a node's outputs come from those of its inputs, so that the node can compute just some of them.
#ifndef FR_PASSES_ROWS_PASSAGE_H
#define FR_PASSES_ROWS_PASSAGE_H

#include "passes/planning.h"
#include "passes/rows/selection.h"

// Numbers a node's inputs, and then its outputs.
static inline const fr_edge *fr_edge_at(const fr_node *node, int index) {
    return index < node->input_count ? node->inputs[index] : node->outputs[index - node->input_count];
}

// Finds where the rows at `stride` in one of the node's outputs are in all its edges. `strides` has an entry for each
// input and then each output. It stays 0 for an input that is needed whole, and for an output that is not cut. Sets
// `passes` unless the node needs every row.
fr_status fr_find_passage(const fr_node *node, int output, const fr_selection *selection, int64_t stride,
                          fr_arena *scratch, int64_t *strides, bool *passes);

// The same for the queries of a ferrule.Attention, whose other outputs stay whole.
bool fr_find_query_passage(const fr_node *node, const fr_selection *selection, int64_t stride,
                           const fr_planning *planning, int64_t *strides);
// Emits the attention that answers only those queries, from the node's inputs, which have been cut as that said.
fr_node *fr_emit_fewer_queries(fr_builder *builder, const fr_node *node, const fr_selection *selection,
                               const fr_planning *planning);

#endif

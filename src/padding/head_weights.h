// Products in which each head has a constant matrix of its own, as where DeBERTa's queries meet the keys of relative
// positions. Exporters repeat the matrices for each sequence:
//
//     MatMul([batch * heads, sequence, size], Transpose(Tile([heads, columns, size], {batch, 1, 1})))
#ifndef FR_PADDING_HEAD_WEIGHTS_H
#define FR_PADDING_HEAD_WEIGHTS_H

#include "ops/builder.h"
#include "padding/token_axes.h"

typedef struct fr_head_weights {
    const fr_edge *constant; // it may belong to no graph
    int64_t heads;
    bool is_transposed;
} fr_head_weights;

// Whether the node is such a MatMul.
bool fr_match_head_weights(const fr_node *node, fr_head_weights *weights);
// Whether each token has one row for each head, in the order of the heads. `tokens` are those of the first input.
bool fr_head_weights_fit(const fr_node *node, const fr_head_weights *weights, const fr_token_axes *tokens);
// Emits the product of a packed edge, as [T, heads, 1, size] by a constant [heads, size, columns].
fr_edge *fr_emit_head_product(fr_builder *b, const fr_node *node, const fr_head_weights *weights, fr_edge *packed);

#endif

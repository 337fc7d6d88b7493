// The rewrites, each of which is shown every node and replaces those that end its pattern; and what they share.
// Ranks and sizes are not known yet, so each is right for any that the model could run with.
#ifndef FR_REWRITES_PATTERNS_H
#define FR_REWRITES_PATTERNS_H

#include "ops/builder.h"

// Each returns whether it replaced the node's output.
bool fr_rewrite_activation(fr_builder *builder, fr_node *node);
bool fr_rewrite_normalisation(fr_builder *builder, fr_node *node);
bool fr_rewrite_padded_conv(fr_builder *builder, fr_node *node);
bool fr_rewrite_einsum(fr_builder *builder, fr_node *node);

// The node that makes the edge (which may be NULL), if it is this operator and broadcasts as NumPy does.
const fr_node *fr_made_by(const fr_edge *edge, fr_opcode opcode);
// Whether the edge is a constant with one element. `rank` is raised to the constant's.
bool fr_match_scalar(const fr_edge *edge, double *value, int *rank);
// Replaces the node's output with `edge`, after giving it the rank that constants of `rank` would have broadcast it to.
void fr_finish_pattern(fr_builder *builder, fr_node *node, fr_edge *edge, int rank);
// The sizes of axes `start` to `end - 1`, either counted from the back if negative.
fr_edge *fr_pattern_sizes(fr_builder *builder, fr_edge *edge, int64_t start, int64_t end);
fr_edge *fr_pattern_cast(fr_builder *builder, fr_edge *edge, ferrule_dtype to);
// Reshapes to several lists of sizes, joined; NULL lists are left out.
fr_edge *fr_pattern_reshape(fr_builder *builder, fr_edge *edge, fr_edge *first, fr_edge *second, fr_edge *third);

#endif

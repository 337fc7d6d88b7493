// Sinks: nodes outside a region that need only some of the tokens of an input, and say which by another input.
#ifndef FR_PADDING_SINKS_H
#define FR_PADDING_SINKS_H

#include "ops/nn/packed_tokens.h"
#include "padding/emit.h"

typedef enum fr_sink_kind {
    FR_FIXED_POSITIONS,    // a Slice, or a Gather of constant indices
    FR_RUN_TIME_POSITIONS, // any other Gather, GatherElements or GatherND
    FR_NONZERO_WEIGHTS,    // a Mul or a MatMul, or a Where that chooses the tokens where its condition is true
    FR_FALSE_CONDITION,    // a Where that chooses them where it is false
} fr_sink_kind;

typedef struct fr_sink {
    fr_sink_kind kind;
    const fr_node *node;
    int input;                     // which reads the tokens
    fr_token_axes tokens;          // of that input
    fr_edge *selector;             // the indices, weights or condition; NULL for FR_FIXED_POSITIONS
    fr_token_axes selector_tokens; // of weights or a condition
} fr_sink;

// Whether the node has the form of a sink for this input. The caller must see that the selector does not depend on the
// region.
bool fr_match_sink(const fr_node *node, int input, const fr_token_axes *tokens, fr_sink *sink);
// Whether a sink only takes consecutive positions of its first input, whose sequence has an axis to itself.
bool fr_match_range_of_positions(const fr_node *node, const fr_token_axes *tokens, fr_position_range *range);
// Emits the nodes that find which tokens any of the sinks needs, as bool [batch, length].
fr_edge *fr_emit_wanted_tokens(fr_builder *b, int64_t batch, int64_t length, const fr_sink *const *sinks, size_t count);

#endif

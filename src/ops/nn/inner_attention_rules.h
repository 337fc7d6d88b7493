// The two rules of ferrule.Attention that have files of their own. They share no arithmetic, so each checks the other.
#ifndef FR_OPS_NN_INNER_ATTENTION_RULES_H
#define FR_OPS_NN_INNER_ATTENTION_RULES_H

#include "ops/nn/inner_attention.h"

fr_status fr_inner_attention_evaluate(fr_call *call);
fr_status fr_inner_attention_expand(fr_builder *b, fr_node *node);

// The expansion, for a source operator that needs more of it than the inner operator gives.
typedef struct fr_spelled_attention {
    bool double_softmax; // set by the caller: the softmax is in float64, whatever the working type
    fr_edge *outputs[FR_ATTENTION_OUTPUTS];
    fr_edge *scaled, *capped, *masked, *weights; // the scores after each stage, in the working type
} fr_spelled_attention;

void fr_spell_out_attention(fr_builder *b, const fr_attention_parameters *parameters,
                            fr_edge *const in[FR_ATTENTION_INPUTS], fr_spelled_attention *spelled);

// The first half of the expansion: everything before the scores.
typedef struct fr_spelled_operands {
    fr_edge *q, *keys, *values; // each [batch, heads, length, size]
    fr_edge *present[2];        // the same keys and values, less any that are evicted
    fr_edge *places;            // [batch or 1, 1, S, 1]: the queries' positions, for `causal` and `window`
    fr_edge *lengths;           // [batch, 1, 1, 1]; NULL if every key is live
} fr_spelled_operands;

fr_spelled_operands fr_spell_out_operands(fr_builder *b, const fr_attention_parameters *parameters,
                                          fr_edge *const in[FR_ATTENTION_INPUTS]);

#endif

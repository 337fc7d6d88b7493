// What attention does to the products of its queries and keys before the softmax.
#ifndef FR_OPS_NN_SCORING_H
#define FR_OPS_NN_SCORING_H

#include "ops/nn/inner_attention.h"

#define FR_MAX_ADJUSTMENTS 4

typedef enum fr_adjustment_kind {
    FR_SCALE_SCORES, // by `value`, which is positive
    FR_CAP_SCORES,   // tanh(score / value) * value
    FR_ADD_MASK,     // masks[0]
    FR_RULE_OUT,     // `fills` apply where either mask equals `value` (0 or 1), or a key's position rules it out
} fr_adjustment_kind;

typedef struct fr_adjustment {
    fr_adjustment_kind kind;
    float value;
    fr_edge *masks[2]; // NULL where there is none
    fr_attention_fill fills[FR_FILL_CASES];
} fr_adjustment;

// A QuantizeLinear and a DequantizeLinear that undoes it: round(x / step) * step, where the quotient is held within
// [low, high] and a NaN becomes `low`. A step of 0 stands for none.
typedef struct fr_rounding {
    float step, low, high;
} fr_rounding;

// A score is q . k * scale. It is rounded, and then goes through the adjustments in order.
typedef struct fr_scoring {
    float scale;
    int adjustment_count;
    fr_adjustment adjustments[FR_MAX_ADJUSTMENTS];
    fr_masked_rows masked_rows;
    fr_rounding score_rounding, weight_rounding; // the weights are rounded last, just before they multiply the values
    bool zeroes_ruled_out;                       // the softmax's weights become 0 where the only FR_RULE_OUT applies

    // These are as in fr_attention_parameters. If positions rule out any key, exactly one adjustment is FR_RULE_OUT.
    bool causal, may_skip;
    int64_t lookahead, window;

    // For the operators of packed_tokens.h. If `dense_queries` is 0, the queries are the tokens themselves. Otherwise
    // each sequence has that many queries, all of them live, and query i stands at position first_query + i.
    int64_t dense_queries, first_query;
} fr_scoring;

#endif

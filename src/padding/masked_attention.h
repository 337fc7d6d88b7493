// Attention that has a run-time mask, in one form whether it is spelled out or a ferrule.Attention.
#ifndef FR_PADDING_MASKED_ATTENTION_H
#define FR_PADDING_MASKED_ATTENTION_H

#include "padding/token_axes.h"
#include "passes/attention_pattern.h"

enum { FR_QUERIES, FR_KEYS, FR_VALUES, FR_OPERANDS };

// An added bias that is computed from the tokens, as DeBERTa's two are from its queries and keys. Each token has a row
// of its own in it, as a query or as a key. It has no say in which tokens live, and counts as a part of the score.
typedef struct fr_token_bias {
    fr_edge *edge; // NULL for any other adjustment. It takes the place of the adjustment's mask, which is then NULL
    fr_token_axes tokens;
} fr_token_bias;

typedef struct fr_masked_attention {
    // `last` is the node that gives the result. For a ferrule.Attention, `scores` is NULL and there are no other nodes.
    fr_attention_pattern pattern;
    fr_edge *operands[FR_OPERANDS];
    fr_token_axes tokens[FR_OPERANDS], result_tokens; // zeroed for dense queries and their result
    fr_token_bias biases[FR_MAX_ADJUSTMENTS];
    int64_t batch, length, heads, key_heads, size, value_size;
} fr_masked_attention;

// Looks for attention at a node, which is its Softmax or a ferrule.Attention. `taken` is as for fr_match_attention, and
// `is_run_time` says for each edge id whether the value depends on an input of the graph.
// Returns whether there is any. If it cannot be packed, `obstacle` says why, and only `pattern` is filled in.
bool fr_find_masked_attention(const fr_node *node, bool *taken, const bool *is_run_time, fr_masked_attention *found,
                              const char **obstacle);
// Whether a mask that varies along the keys is known only at run time.
bool fr_has_run_time_mask(const fr_scoring *scoring, const bool *is_run_time);

#endif

// Attention, recognised by its meaning in a tidy graph whose shapes are exact:
//     softmax(adjust(Q * K')) * V
// where the adjustments are scalings, added masks and selections, in any order. The scores and the weights may
// be quantised and dequantised again. It serves what the shared
// rewrites have not raised to ferrule.Attention, such as an encoder.
#ifndef FR_PASSES_ATTENTION_PATTERN_H
#define FR_PASSES_ATTENTION_PATTERN_H

#include "ops/nn/scoring.h"

#define FR_MAX_PATTERN_NODES 24

typedef struct fr_attention_pattern {
    fr_edge *queries, *keys, *values; // the keys are transposed, as the first matmul reads them
    const fr_edge *scores;            // the first matmul's result
    fr_scoring scoring;
    const fr_edge *masked[FR_MAX_ADJUSTMENTS];  // each adjustment's result, to whose shape its mask is broadcast
    const fr_node *last;                        // the second matmul
    const fr_node *nodes[FR_MAX_PATTERN_NODES]; // the others, whose results nothing outside the pattern reads
    int node_count;
} fr_attention_pattern;

// Whether the node is the Softmax of such a pattern. `taken` is indexed by node id. A pattern has no node that is
// marked there, and marks its own.
bool fr_match_attention(const fr_node *softmax, bool *taken, fr_attention_pattern *pattern);

#endif

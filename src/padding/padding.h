// Skipping padding: finding the parts of a graph that need only its live tokens, and rewriting them to run on those.
// regions.h describes the analysis, and ops/nn/packed_tokens.h the operators that the rewrite emits.
#ifndef FR_PADDING_PADDING_H
#define FR_PADDING_PADDING_H

#include "passes/planning.h"

// What the pass did. Its text lasts as long as the graph.
typedef struct fr_padding_outcome {
    int regions;                // each has a LiveTokens of its own
    double packed_flops, flops; // of the nodes in regions and of the whole graph, with every token live

    // What keeps the most arithmetic from being packed, or NULLs if nothing does. The reason continues a sentence that
    // begins with the node, such as "is a convolution along the sequence".
    const char *node, *op_type, *reason;
    bool zero_would_help; // more would be packed if outputs could be zeros at masked positions
} fr_padding_outcome;

// Rewrites a tidy graph whose shapes are exact, and leaves it so. With `zero_outputs`, outputs may be zeros at masked
// positions. A graph without a region is not changed. `outcome` may be NULL, which saves time.
fr_status fr_pack_tokens(fr_graph *graph, bool zero_outputs, fr_padding_outcome *outcome);
// The same as a stage of the pipeline, which follows the option `padding` and notes its findings.
fr_status fr_skip_padding(fr_graph *graph, const fr_planning *planning);

#endif

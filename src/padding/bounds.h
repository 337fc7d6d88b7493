// The proof that skipping dead tokens changes no answer.
//
// A mask does not quite remove a token: 0 times a NaN is a NaN, and adding -10000 to a score masks a key only if the
// scores are small. So each run that skips tokens bounds every value that the graph would have computed for any token,
// dead or live. It starts from what the run measured where values entered the packed regions, and follows the nodes
// with summaries of their weights. Skipping was exact if all those values are finite, and if no dead key could have
// had any weight in a live query's softmax.
#ifndef FR_PADDING_BOUNDS_H
#define FR_PADDING_BOUNDS_H

#include "graph/graph.h"

// Whether there is a rule for the node's operator and types. A node that has none must stay outside every region.
// This reads no weight, and takes a node of the graph before or after packing.
bool fr_bounds_has_rule(const fr_node *node);

// ---- What a run measures ----

// A bias counts as ruling a key out only if it is this far below that of a key which is kept.
#define FR_LEAST_MASKING_GAP 1000.0F
// At a gap of this much or more, packed queries need not be measured.
#define FR_AMPLE_MASKING_GAP 1e30F

// A run has one of these for each node, by id, and they start zeroed. A NaN in any member fails the check.
typedef struct fr_measured {
    // Of a Pack: the largest absolute value in the rows of all tokens, dead or live, or NaN if there is one. Likewise
    // of a lookup in a region, for the rows of its table that any token names. Bools need not be measured.
    float largest;
    // Of packed attention. `gap` is the least, over live queries, of the largest bias of a live key minus the largest
    // bias of a dead key. The bias is the sum of the masks, biases and fills, and is -infinity where a fill replaces
    // the score. It is read only if `has_gap` is set.
    bool has_gap;
    float gap;
    // Also of packed attention: the largest Euclidean norm of one head of a live query, as it enters the node. Any
    // upper bound will do.
    float query_norm;
} fr_measured;

// ---- What is known of weights ----

// A weight, taken as a matrix whose columns each make one output element of a product. Any other weight is one column.
// Every member is an upper bound, but `low` is a lower one. `norm` is not finite if an element is not.
typedef struct fr_weight_summary {
    double low, high;   // of the elements
    double column_norm; // the largest Euclidean norm of a column
    double norm;        // the Euclidean norm of all the elements
} fr_weight_summary;

// Summarises a constant input of a node in a region. The backend supplies this, and keeps the results.
typedef struct fr_summariser {
    fr_status (*summarise)(const void *context, const fr_node *node, int input, fr_weight_summary *summary);
    const void *context;
} fr_summariser;

// ---- The check ----

typedef struct fr_bounds_fault {
    const fr_node *node; // NULL if skipping is exact
    const char *cause;   // a constant string that follows the node's name, such as "may divide by 0"
} fr_bounds_fault;

// The size of the scratch memory for fr_bounds_check.
size_t fr_bounds_scratch_bytes(const fr_graph *packed);
// Checks all the regions of a packed graph, in some microseconds for each layer once the weights have been summarised.
// It may also be called before or during a run, since what fails with the measurements so far fails with them all.
// An error means that a weight could not be read.
fr_status fr_bounds_check(const fr_graph *packed, const fr_measured *measured, const fr_summariser *summariser,
                          void *scratch, fr_bounds_fault *fault);

#endif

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
// At a gap of this much or more, packed queries and keys need not be measured.
#define FR_AMPLE_MASKING_GAP 1e30F

// A run has one of these for each node, by id, and they start zeroed. A NaN in any member fails the check.
typedef struct fr_measured {
    // Of a Pack: the largest absolute value in the rows of all tokens, dead or live, or NaN if there is one. Bools
    // need not be measured.
    float largest;
    // Of a LiveTokens. A key's bias is what a score of 0 becomes. `gap` is the least, over live queries and scorings,
    // of the largest bias of a live key minus the largest bias of a dead key. Without `has_gap`, no token is dead.
    bool has_gap;
    float gap;
    // Of a PackedAttention: the largest Euclidean norm of one head of a live query, and of a live key. Any upper
    // bound will do.
    float query_norm, key_norm;
} fr_measured;

// ---- What is known of weights ----

// Norms are of the elements less fr_summary_centre. They are upper bounds, and are not finite if an element is not.
typedef struct fr_weight_summary {
    double low, high;   // of the elements; not for a matrix
    double column_norm; // the largest Euclidean norm of a column; only for a matrix
    double norm;        // the Euclidean norm of all the elements
} fr_weight_summary;

// The square of a smaller float32 may round to 0, so a sum of squares says nothing of such elements.
#define FR_LEAST_SQUARED 2e-19

// Weights of uint8 lie round a zero point in the middle of their range.
static inline double fr_summary_centre(ferrule_dtype dtype) {
    return dtype == FERRULE_UINT8 ? 128 : 0;
}

// Summarises the first `count` elements of a weight with plain loops, and not as a matrix.
fr_status fr_summarise_elements(const fr_weight *weight, int64_t count, fr_weight_summary *summary);

// The backend supplies this, and keeps the results. Unless `columns` is 0, the constant is a matrix that is stored as
// [rows, columns], or as [columns, rows] if it `is_transposed`.
typedef struct fr_summariser {
    fr_status (*summarise)(const void *context, const fr_edge *constant, int64_t columns, bool is_transposed,
                           fr_weight_summary *summary);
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

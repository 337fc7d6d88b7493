// ferrule.Forest, the inner operator that all three tree ensembles expand to. Its node->table is an fr_forest.
//
// The input is a float32 or float64 matrix of samples. Each tree leads a sample to one leaf, which votes for some
// targets. The first output, of the input's type, has a score for each target: its votes are aggregated in the order of
// the trees (no vote gives 0), and its base is added. The second output is the number of the target with the highest
// score, or the first of several. As in ONNX Runtime, a target that has neither a vote nor a base cannot be that one.
#ifndef FR_OPS_ML_FOREST_H
#define FR_OPS_ML_FOREST_H

#include "ops/builder.h"

// Counts and indices in a forest are at most this.
#define FR_FOREST_LIMIT (1 << 27)

// These two are numbered as in TreeEnsemble.
typedef enum fr_tree_mode {
    FR_BRANCH_LEQ,
    FR_BRANCH_LT,
    FR_BRANCH_GTE,
    FR_BRANCH_GT,
    FR_BRANCH_EQ,
    FR_BRANCH_NEQ,
    FR_BRANCH_MEMBER,
    FR_LEAF,
} fr_tree_mode;

typedef enum fr_aggregate { FR_AGGREGATE_AVERAGE, FR_AGGREGATE_SUM, FR_AGGREGATE_MIN, FR_AGGREGATE_MAX } fr_aggregate;

// These two have no padding, since their bytes are hashed.
typedef struct fr_tree_node {
    double threshold;
    int32_t feature;
    int32_t next[2];           // the node to go to if the test fails, and if it holds
    int32_t first, count;      // a leaf's votes, or the members of a set
    uint16_t mode;             // an fr_tree_mode
    uint16_t holds_if_missing; // whether a NaN passes the test
} fr_tree_node;

typedef struct fr_vote {
    int64_t target;
    double weight;
} fr_vote;

// A node may have several parents, even in different trees, but there is no cycle.
typedef struct fr_forest {
    fr_tree_node *nodes;
    int32_t *roots;
    fr_vote *votes;
    double *members, *bases; // the first `base_count` targets have a base
    int64_t node_count, tree_count, vote_count, member_count, base_count, target_count;
    fr_aggregate aggregate;
    bool has_doubles; // some of its numbers were given as float64, so samples must be float64 too

    // Set by fr_forest_finish.
    int32_t *order;        // all the nodes, each before its children
    int64_t feature_count; // the least that a sample must have
    fr_key key;
} fr_forest;

// Checks a forest whose children, roots and targets are known to be in range, and fills in the rest.
fr_status fr_forest_finish(fr_forest *forest, fr_arena *arena);
// Emits the operator, with both outputs, for samples of any type of numbers. NULL if the builder fails.
fr_node *fr_emit_forest(fr_builder *b, fr_edge *samples, const fr_forest *forest);

#endif

// Reading a tree ensemble's attributes into a forest. Every id and length is checked.
#ifndef FR_OPS_ML_TREE_ATTRIBUTES_H
#define FR_OPS_ML_TREE_ATTRIBUTES_H

#include "ops/ml/forest.h"

// The names under which TreeEnsembleRegressor or TreeEnsembleClassifier lists its votes.
typedef struct fr_vote_names {
    const char *trees, *nodes, *targets, *weights, *weights_tensor;
} fr_vote_names;

// These fill a forest that has its `target_count` and is otherwise zero, apart from what fr_forest_finish sets and the
// aggregate. The first is for the two older operators, whose nodes are named by a tree's id and an id within it.
fr_status fr_read_trees_by_id(const fr_node *node, const fr_vote_names *names, fr_arena *arena, fr_forest *forest);
// The second is for TreeEnsemble, which has a list of branches and a list of leaves.
fr_status fr_read_trees_by_position(const fr_node *node, fr_arena *arena, fr_forest *forest);

#endif

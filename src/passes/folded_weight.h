// Weights that stand for an output of a node whose inputs are constants, and are computed when read.
#ifndef FR_PASSES_FOLDED_WEIGHT_H
#define FR_PASSES_FOLDED_WEIGHT_H

#include "passes/passes.h"

// The cost of computing all of a node's inputs. Folded weights are not cached, so one that is used twice counts twice.
typedef struct fr_fold_cost {
    int64_t steps;    // nodes that are evaluated
    int64_t elements; // of the weights that it all starts from; at most FR_MAX_ELEMENTS
} fr_fold_cost;

fr_fold_cost fr_fold_cost_of(const fr_node *node);
// `shape` is that of the node's output. The weight keeps a copy of the node. NULL if there is no memory.
fr_weight *fr_folded_weight_create(fr_arena *arena, const fr_node *node, int output, const fr_shape *shape);
// Evaluates a node on its constant inputs. `outputs` are as for fr_node_evaluate.
fr_status fr_evaluate_constants(const fr_node *node, ferrule_value **outputs);

#endif

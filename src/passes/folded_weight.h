// Weights that stand for an output of a node whose inputs are constants, and are computed when read.
#ifndef FR_PASSES_FOLDED_WEIGHT_H
#define FR_PASSES_FOLDED_WEIGHT_H

#include "passes/passes.h"

// How many nodes are evaluated to get all of the node's inputs. Results are not kept, so that is the size of a tree.
int64_t fr_folded_input_steps(const fr_node *node);
// `shape` is that of the node's output. The weight keeps a copy of the node. NULL if there is no memory.
fr_weight *fr_folded_weight_create(fr_arena *arena, const fr_node *node, int output, const fr_shape *shape);
// Evaluates a node on its constant inputs. `outputs` are as for fr_node_evaluate.
fr_status fr_evaluate_constants(const fr_node *node, ferrule_value **outputs);

#endif

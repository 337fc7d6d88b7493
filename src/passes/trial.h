// Following exact shapes, and the values that follow from them, through a tidy graph without changing it.
#ifndef FR_PASSES_TRIAL_H
#define FR_PASSES_TRIAL_H

#include "passes/steps.h"

typedef enum fr_trial_purpose {
    FR_TRIAL_ESTIMATE,   // computes only small values that decide shapes
    FR_TRIAL_SPECIALISE, // computes small values, and those of any size that decide shapes
    FR_TRIAL_EVALUATE,   // computes every value
} fr_trial_purpose;

typedef struct fr_trial {
    fr_trial_purpose purpose;
    // By edge id. The caller sets those of the graph's inputs. Elements are there where they are known.
    const fr_tensor **tensors;
    bool *decides_shape; // by edge id
    const fr_tensor **in;
    fr_tensor *next_out;
    fr_arena arena;
} fr_trial;

// The trial is to be freed even if this fails.
fr_status fr_trial_start(fr_trial *trial, const fr_graph *graph, fr_trial_purpose purpose);
void fr_trial_free(fr_trial *trial);
// Whether the node is static, and enough is known of its inputs for its shape rule.
bool fr_trial_can_step(const fr_trial *trial, const fr_node *node);
// Sets the tensors of the outputs of such a node, and gives its cost. Each node may be stepped once.
fr_status fr_trial_step(fr_trial *trial, const fr_node *node, double *flops);
// The same for any node. It is an error if the node cannot be stepped.
fr_status fr_trial_must_step(fr_trial *trial, const fr_node *node, double *flops);

#endif

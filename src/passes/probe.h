// A probe is a dry run of the shape rules. Given exact shapes for a tidy graph's inputs, it finds those of each node's
// outputs in turn, and computes the values that shapes depend on. It does not change the graph.
#ifndef FR_PASSES_PROBE_H
#define FR_PASSES_PROBE_H

#include "passes/steps.h"

typedef enum fr_probe_purpose {
    FR_PROBE_ESTIMATE,   // computes only small values that decide shapes
    FR_PROBE_SPECIALISE, // computes small values, and those of any size that decide shapes
    FR_PROBE_EVALUATE,   // computes every value
} fr_probe_purpose;

typedef struct fr_probe {
    fr_probe_purpose purpose;
    // By edge id. The caller sets those of the graph's inputs. A tensor has data only if its elements are known.
    const fr_tensor **tensors;
    bool *decides_shape;  // by edge id: whether some shape depends on the edge's elements
    const fr_tensor **in; // room for the inputs of one node
    fr_tensor *next_out;  // room for the outputs of the nodes that have not been stepped
    fr_arena arena;
} fr_probe;

// The probe is to be freed even if this fails.
fr_status fr_probe_start(fr_probe *probe, const fr_graph *graph, fr_probe_purpose purpose);
void fr_probe_free(fr_probe *probe);
// Reads a large weight into the probe's memory, so that its tensor has data.
fr_status fr_probe_load(fr_probe *probe, const fr_edge *edge);
// Whether the node is static, and enough is known of its inputs for its shape rule.
bool fr_probe_can_step(const fr_probe *probe, const fr_node *node);
// Sets the tensors of the outputs of such a node, and gives its cost. Each node may be stepped once.
fr_status fr_probe_step(fr_probe *probe, const fr_node *node, double *flops);
// The same for any node. It is an error if the node cannot be stepped.
fr_status fr_probe_must_step(fr_probe *probe, const fr_node *node, double *flops);

#endif

// What a stage may promise of the graph that it leaves, beyond being tidy (see fr_graph_verify).
#ifndef FR_PIPELINE_INVARIANTS_H
#define FR_PIPELINE_INVARIANTS_H

#include "pipeline/pipeline.h"

enum fr_invariant {
    // Each node of a known operator has its descriptor, or the reason why not, and the output types that its type rule
    // gives. This holds in bodies too, and the rest only in the graph itself.
    FR_TYPED = 1 << 0,
    // A composite operator is left only if it is kept whole, or if the type of an input is unknown.
    FR_EXPANDED = 1 << 1,
    // No Identity is left, but those that change a type, as from a tensor to an optional.
    FR_NO_IDENTITIES = 1 << 2,
    // No edge is listed twice among the outputs.
    FR_DISTINCT_OUTPUTS = 1 << 3,
    // The inputs and outputs are as many as before the stage, and have the same types.
    FR_SAME_PORTS = 1 << 4,
    // Every node is static, and every edge has the exact shape that its producer's rule gives.
    FR_EXACT_SHAPES = 1 << 5,
};

// Names the types of the graph's inputs and outputs.
fr_key fr_ports_key(const fr_graph *graph);
// Checks that the graph is tidy and keeps these promises. `ports` is its fr_ports_key from before the stage.
fr_status fr_check_invariants(const fr_graph *graph, unsigned promises, const fr_pipeline *pipeline, fr_key ports);

#endif

// The two halves of fr_specialise, for a pass that has something to do between them.
#ifndef FR_PASSES_SPECIALISE_H
#define FR_PASSES_SPECIALISE_H

#include "passes/probe.h"

// A graph whose shapes, small values and costs have been found for one signature.
typedef struct fr_probed_graph {
    const fr_graph *graph;
    fr_probe probe;
    double *flops; // by node id
} fr_probed_graph;

// `inputs` must outlive the result, whose probe is to be freed even if this fails.
fr_status fr_probe_graph(const fr_graph *graph, const fr_tensor *inputs, fr_probed_graph *probed);
// Makes a tidy copy of the nodes that compute `outputs` from `inputs`, both of which may be any of the graph's edges.
// An edge whose tensor has data becomes a constant. The copy keeps every input, used or not.
fr_status fr_copy_probed(const fr_probed_graph *probed, const fr_edge_list *inputs, const fr_edge_list *outputs,
                         fr_graph **copy);

#endif

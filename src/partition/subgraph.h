// Graphs made from some nodes of another, and what they ask of a backend.
#ifndef FR_PARTITION_SUBGRAPH_H
#define FR_PARTITION_SUBGRAPH_H

#include "backend/device.h"

// A tidy graph of `nodes`, whose edges are constants, among `inputs`, or made by the nodes. It shares names and
// attributes with the whole. `copies` is scratch space with a NULL for each edge of the whole, and is restored.
fr_status fr_subgraph_extract(const fr_graph *whole, const fr_node_list *nodes, const fr_edge_list *inputs,
                              const fr_edge_list *outputs, fr_edge **copies, fr_graph **subgraph);

typedef struct fr_demands {
    bool specialisable; // every shape follows from the inputs' shapes and the keyed inputs' elements
    bool numbers_only;  // every value is a tensor of numbers
    bool has_custom_op; // which only a backend with a converter for it can run
} fr_demands;

// A composite operator that has no shape rule counts as its expansion. `derived` says which inputs follow from shapes
// alone: only those may be computed on before they decide a shape. Sets `keyed` for each input.
fr_status fr_subgraph_demands(const fr_graph *graph, const bool *derived, bool *keyed, fr_demands *demands);

// Whether a device with quick plans can run such a graph.
bool fr_demands_allow_quick_plans(fr_demands demands, const ferrule_device *device);

// The first input or output that is not a tensor of numbers; NULL if there is none.
const fr_edge *fr_node_unusual_edge(const fr_node *node);

#endif

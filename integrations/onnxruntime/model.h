// Handing nodes of the host's graph to Ferrule, as an ONNX model.
#ifndef EP_MODEL_H
#define EP_MODEL_H

#include "graph.h"
#include "settings.h"

// A session of the whole graph, which keeps nothing of the host's. Its inputs and outputs have the host's names.
OrtStatus *ep_open_graph(ep_graph *graph, const ep_settings *settings, ferrule_session **session);

// A session to ask what would run where, and not to run, for its large weights are zeros. It has the nodes from
// `first` up to `end` that are not left to the host, each named by its index in the graph.
OrtStatus *ep_open_probe(ep_graph *graph, size_t first, size_t end, const ep_settings *settings,
                         ferrule_session **session);

#endif

// Weights that the application supplies with AddInitializer. The host puts them in place only after its providers have
// taken their nodes, so the graph still shows the model's own values.
#ifndef EP_SUPPLIED_H
#define EP_SUPPLIED_H

#include "graph.h"

// Sets `is_supplied` on each of the graph's weights that `options` replace.
OrtStatus *ep_mark_supplied(ep_graph *graph, const OrtSessionOptions *options);

#endif

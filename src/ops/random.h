// The streams that random operators draw from.
#ifndef FR_OPS_RANDOM_H
#define FR_OPS_RANDOM_H

#include "graph/graph.h"

// Gives each random node of the graph and of its bodies a new stream, in the graph's arena. Copies of a node share its
// stream, so this is done once for a session, to the graph that all of its others are made from.
fr_status fr_start_random_streams(fr_graph *graph);
// Restarts those streams, each from a number of its own that follows from `seed`, which is advanced for each.
void fr_seed_random_streams(const fr_graph *graph, fr_key *seed);

#endif

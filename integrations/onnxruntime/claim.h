// Which of the host's nodes Ferrule takes, and in what groups.
#ifndef EP_CLAIM_H
#define EP_CLAIM_H

#include "graph.h"
#include "settings.h"

// Leaves a node to the host, and logs why.
void ep_leave(const ep_settings *settings, ep_node *node, const char *reason);
// Leaves to the host each node that Ferrule would refuse, or would run only in the plain loops of `reference`.
OrtStatus *ep_leave_unsupported(ep_graph *graph, const ep_settings *settings);
// Gives the host the other nodes, in groups that never depend on each other in a cycle.
OrtStatus *ep_claim_groups(ep_graph *graph, const ep_settings *settings, OrtEpGraphSupportInfo *claims);

#endif

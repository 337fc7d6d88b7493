// Forms of operators for which the host's answer differs from Ferrule's by more than rounding. The application's
// answers must not change, so these stay with the host even where it is the one that departs from the standard.
#ifndef EP_DISPUTES_H
#define EP_DISPUTES_H

#include "graph.h"

// How the answers could differ, or NULL if they do not.
const char *ep_dispute(const ep_node *node);

#endif

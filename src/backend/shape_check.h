// Checking that a run's input shapes fit together, for a backend whose library would not notice if they did not.
#ifndef FR_BACKEND_SHAPE_CHECK_H
#define FR_BACKEND_SHAPE_CHECK_H

#include "graph/graph.h"

typedef struct fr_shape_checker fr_shape_checker;

// The graph must outlive the result, which fr_free frees.
fr_status fr_shape_check_create(const fr_graph *graph, fr_shape_checker **check);
// Propagates the inputs' shapes through the graph, as far as they decide it, and fails at a node where they do not fit.
// Recent signatures that passed are remembered. Any number of threads may call it at once.
fr_status fr_shape_check_run(fr_shape_checker *check, ferrule_value *const *inputs);

#endif

// Custom operators: descriptors made from the rules that backends give for operators that Ferrule does not know.
#ifndef FR_BACKEND_CUSTOM_OPS_H
#define FR_BACKEND_CUSTOM_OPS_H

#include "backend/device_set.h"

// Checks the backend's `operators`.
fr_status fr_custom_ops_check(const ferrule_backend *backend);
// Gives a descriptor to each unknown node of the graph and its bodies for which an opened device has rules. The first
// such device wins.
fr_status fr_custom_ops_attach(fr_graph *graph, const fr_device_set *devices);

#endif

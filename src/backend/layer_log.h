// The precisions that engines really use for the layers that may be lowered. Any thread may use a log.
#ifndef FR_BACKEND_LAYER_LOG_H
#define FR_BACKEND_LAYER_LOG_H

#include "base/map.h"
#include "base/monitor.h"
#include "graph/graph.h"

typedef struct fr_layer_log {
    fr_monitor monitor;
    fr_arena arena;
    fr_map by_layer;
} fr_layer_log;

void fr_layer_log_init(fr_layer_log *log);
void fr_layer_log_destroy(fr_layer_log *log);

// Notes a step for the node. `used` is FR_PRECISION_UNSET for one that lowers nothing. `log` and `node` may be NULL.
fr_status fr_layer_log_note(fr_layer_log *log, const fr_node *node, fr_precision used);
// A bit for each precision of the layer's steps. That of float32 is set only if no step is lower. It is 0 if the layer
// has had no step.
unsigned fr_layer_log_read(fr_layer_log *log, const char *layer);

#endif

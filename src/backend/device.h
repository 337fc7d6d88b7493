// A backend opened on one device for one session.
#ifndef FR_BACKEND_DEVICE_H
#define FR_BACKEND_DEVICE_H

#include "base/pool.h"
#include "base/settings.h"
#include "graph/graph.h"

typedef struct fr_prepared fr_prepared;
typedef struct fr_converter_set fr_converter_set;

struct ferrule_device {
    ferrule_backend backend; // a full-sized copy
    void *state;
    const char *name;    // "cpu", "openvino:CPU"
    const char *suffix;  // NULL, or "CPU"
    const char *version; // of the backend's library; "" if it has none
    const fr_settings *settings;
    const fr_converter_set *converters;
    fr_pool *pool;
    fr_prepared *prepared;
};

// The converter that takes the node, by declaration and by its own check. Shapes that are unknown count as
// fitting. If there is none it returns NULL, and writes why to `reason` unless that is NULL.
#define FR_REASON_SIZE 256
const ferrule_converter *fr_device_converter(const ferrule_device *device, const fr_node *node,
                                             char reason[FR_REASON_SIZE]);

#endif

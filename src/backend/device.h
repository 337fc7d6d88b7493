// A backend opened on one device for one session.
#ifndef FR_BACKEND_DEVICE_H
#define FR_BACKEND_DEVICE_H

#include "base/pool.h"
#include "base/settings.h"
#include "graph/graph.h"
#include "graph/space.h"

#define FR_REFERENCE_BACKEND "reference"
#define FR_NO_BACKEND "none" // see fr_device_set_none

typedef struct fr_prepared fr_prepared;
typedef struct fr_device_weights fr_device_weights;
typedef struct fr_converter_set fr_converter_set;

struct ferrule_device {
    ferrule_backend backend; // a full-sized copy
    void *state;
    const char *name;    // "cpu", "openvino:CPU"
    const char *suffix;  // NULL, or "CPU"
    const char *version; // of the backend's library; "" if it has none
    int model_opset;     // of ONNX's own domain; 0 if there is no model
    const fr_settings *settings;
    const fr_converter_set *converters;
    fr_pool *pool;
    fr_prepared *prepared;
    fr_space *space;            // NULL if the backend knows only host memory
    fr_device_weights *weights; // in that space
};

// After the backend's `close`: gives up the device's weights and its space, if it has one.
void fr_device_release_memory(ferrule_device *device);

typedef struct fr_listed_device {
    const char *name, *suffix, *description;
} fr_listed_device;

struct ferrule_device_list {
    fr_arena *arena; // holds the strings and the list
    const char *backend;
    const char *version;
    FR_LIST(fr_listed_device) devices;
};

// Loads the backend's library and lists its devices, of which there is at least one; or says why it cannot.
fr_status fr_list_devices(const ferrule_backend *backend, const fr_settings *settings, fr_arena *arena,
                          ferrule_device_list *list);

static inline bool fr_device_has(const ferrule_device *device, enum ferrule_backend_flags flag) {
    return device->backend.flags & flag;
}

// Whether it is the last resort, which runs every operator that Ferrule can evaluate or expand.
bool fr_device_is_reference(const ferrule_device *device);

// Whether it gives each layer the precision that was chosen for it. Other devices know only the option `precision`.
bool fr_device_takes_choices(const ferrule_device *device);

// Why a backend without FERRULE_BACKEND_ANY_SHAPE refuses a node that has no descriptor.
#define FR_REASON_NO_SHAPE_RULE "Ferrule has no shape rule for it, and the backend compiles for exact shapes"

// The converter that takes the node, by declaration and by its own check. Shapes that are unknown count as
// fitting. If there is none it returns NULL, and writes why to `reason` unless that is NULL.
#define FR_REASON_SIZE 256
const ferrule_converter *fr_device_converter(const ferrule_device *device, const fr_node *node,
                                             char reason[FR_REASON_SIZE]);

#endif

// The devices that one session uses, in its order of preference.
#ifndef FR_BACKEND_DEVICE_SET_H
#define FR_BACKEND_DEVICE_SET_H

#include "backend/device.h"
#include "backend/registry.h"

typedef FR_LIST(const ferrule_device *) fr_device_list;

// Nodes whose names match the glob go to the device.
typedef struct fr_placement {
    const char *glob;
    const ferrule_device *device;
} fr_placement;

typedef struct fr_device_set {
    fr_arena arena;
    fr_registry *registry;
    const fr_settings *settings;
    fr_pool *pool;
    fr_prepared *prepared;
    int model_opset;

    FR_LIST(ferrule_device *) opened;
    FR_LIST(fr_placement) aliases; // other names by which devices have been asked for, such as "cuda"
    fr_device_list order;          // `reference` is always among them
    FR_LIST(fr_placement) placements;
    const ferrule_device *reference;
    const ferrule_device *stand_in; // the first in `order` with quick plans, or NULL

    bool fallback_tried;
    const ferrule_device *fallback;
    const char *fallback_failure; // why there is none
} fr_device_set;

// Opens what `backends`, `device` and `placement` name, and loads no other backend's library. The set's first
// members are set by the caller and the rest zeroed. Close it whether or not this succeeds.
fr_status fr_device_set_open(fr_device_set *set);
void fr_device_set_close(fr_device_set *set);
// A device by its name ("openvino:CPU") or its backend's (for the default one), opened if it is not yet.
fr_status fr_device_set_get(fr_device_set *set, const char *name, const ferrule_device **device);
// The device for operators that no backend in `order` takes, opened on first use. NULL if the user listed the
// backends, or if it is not installed.
const ferrule_device *fr_device_set_fallback(fr_device_set *set);
// The device that stands for no backend, under `allow_unsupported`. It takes no node by itself, and compiles nothing.
fr_status fr_device_set_none(fr_device_set *set, const ferrule_device **device);

#endif

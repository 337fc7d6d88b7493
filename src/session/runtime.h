// A runtime: what its sessions share.
#ifndef FR_SESSION_RUNTIME_H
#define FR_SESSION_RUNTIME_H

#include <pthread.h>
#include <stdatomic.h>

#include "backend/device_set.h"

struct ferrule_runtime {
    atomic_int references;
    fr_pool *pool;
    fr_registry *registry;
    pthread_mutex_t plugin_lock; // recursive, since a plug-in may load another
    FR_LIST(void *) plugins;     // from dlopen
};

// A new reference to `runtime`, or to the default one if that is NULL. ferrule_runtime_release drops it.
fr_status fr_runtime_acquire(ferrule_runtime *runtime, ferrule_runtime **acquired);
// Loads the plug-ins that the settings name.
fr_status fr_runtime_load_plugins(ferrule_runtime *runtime, const fr_settings *settings);
// Loads those plug-ins, and opens every device that the settings name. Close the set whether or not this succeeds.
fr_status fr_runtime_open_devices(ferrule_runtime *runtime, const fr_settings *settings, fr_prepared *prepared,
                                  int model_opset, fr_device_set *devices);

#endif

#include "session/runtime.h"

#include <dlfcn.h>
#include <string.h>

static _Atomic(ferrule_runtime *) default_runtime;

ferrule_status *ferrule_runtime_create(ferrule_runtime **runtime) {
    if (!runtime) return fr_error(FERRULE_INVALID_ARGUMENT, "a place for the runtime is needed");
    ferrule_runtime *created = *runtime = fr_alloc(1, sizeof *created);
    FR_NEED(created);
    atomic_init(&created->references, 1);
    pthread_mutexattr_t recursive;
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&created->plugin_lock, &recursive);
    pthread_mutexattr_destroy(&recursive);
    fr_status status = fr_registry_create(&created->registry);
    if (!status) status = fr_pool_create(&created->pool);
    if (status) {
        ferrule_runtime_release(created);
        *runtime = NULL;
    }
    return status;
}

void ferrule_runtime_release(ferrule_runtime *runtime) {
    if (!runtime || atomic_fetch_sub(&runtime->references, 1) != 1) return;
    if (runtime->pool) fr_pool_free(runtime->pool);
    fr_registry_free(runtime->registry);
    for (size_t i = 0; i < runtime->plugins.count; i++) dlclose(runtime->plugins.items[i]);
    fr_free(runtime->plugins.items);
    pthread_mutex_destroy(&runtime->plugin_lock);
    fr_free(runtime);
}

fr_status fr_runtime_acquire(ferrule_runtime *runtime, ferrule_runtime **acquired) {
    if (!runtime) runtime = atomic_load(&default_runtime);
    if (!runtime) {
        ferrule_runtime *created;
        FR_TRY(ferrule_runtime_create(&created));
        if (atomic_compare_exchange_strong(&default_runtime, &runtime, created)) {
            runtime = created;
        } else {
            ferrule_runtime_release(created);
        }
    }
    atomic_fetch_add(&runtime->references, 1);
    *acquired = runtime;
    return NULL;
}

// ---- Plug-ins ----

ferrule_status *ferrule_runtime_add_backend(ferrule_runtime *runtime, const ferrule_backend *backend) {
    if (!backend) return fr_error(FERRULE_INVALID_ARGUMENT, "a backend is needed");
    FR_TRY(fr_runtime_acquire(runtime, &runtime));
    fr_status status = fr_registry_add_backend(runtime->registry, backend);
    ferrule_runtime_release(runtime);
    return status;
}

ferrule_status *ferrule_runtime_add_converter(ferrule_runtime *runtime, const char *backend,
                                              const ferrule_converter *converter) {
    if (!backend || !converter)
        return fr_error(FERRULE_INVALID_ARGUMENT, "a backend's name and a converter are needed");
    FR_TRY(fr_runtime_acquire(runtime, &runtime));
    fr_status status = fr_registry_add_converter(runtime->registry, backend, converter);
    ferrule_runtime_release(runtime);
    return status;
}

// Takes `library` over. Loading the same one again does nothing.
static fr_status start_plugin(ferrule_runtime *runtime, void *library) {
    for (size_t i = 0; i < runtime->plugins.count; i++) {
        if (runtime->plugins.items[i] != library) continue;
        dlclose(library);
        return NULL;
    }
    void *symbol = dlsym(library, "ferrule_plugin_init");
    fr_status (*init)(ferrule_runtime *);
    memcpy(&init, &symbol, sizeof init);
    fr_status status =
        init ? init(runtime) : fr_error(FERRULE_INVALID_ARGUMENT, "it does not export ferrule_plugin_init");
    if (!status && !FR_PUSH(NULL, runtime->plugins, library)) status = fr_out_of_memory();
    if (status) dlclose(library);
    return status;
}

ferrule_status *ferrule_runtime_load_plugin(ferrule_runtime *runtime, const char *path) {
    if (!path || !*path) return fr_error(FERRULE_INVALID_ARGUMENT, "a plug-in's path is needed");
    FR_TRY(fr_runtime_acquire(runtime, &runtime));
    pthread_mutex_lock(&runtime->plugin_lock);
    // Its code stays mapped: values that it made, and what it registered before failing, may outlive the handle.
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    fr_status status = library ? start_plugin(runtime, library) : fr_error(FERRULE_UNAVAILABLE, "%s", dlerror());
    pthread_mutex_unlock(&runtime->plugin_lock);
    ferrule_runtime_release(runtime);
    return fr_context(status, "plug-in %s", path);
}

fr_status fr_runtime_load_plugins(ferrule_runtime *runtime, const fr_settings *settings) {
    for (size_t i = 0; i < settings->plugins.count; i++) {
        FR_TRY(ferrule_runtime_load_plugin(runtime, settings->plugins.items[i]));
    }
    return NULL;
}

fr_status fr_runtime_open_devices(ferrule_runtime *runtime, const fr_settings *settings, fr_prepared *prepared,
                                  int model_opset, fr_device_set *devices) {
    FR_TRY(fr_runtime_load_plugins(runtime, settings));
    *devices = (fr_device_set){.registry = runtime->registry,
                               .settings = settings,
                               .pool = runtime->pool,
                               .prepared = prepared,
                               .model_opset = model_opset};
    FR_TRY(fr_device_set_open(devices));
    for (size_t i = 0; i < settings->batch_devices.count; i++) {
        const ferrule_device *device;
        FR_TRY(fr_context(fr_device_set_get(devices, settings->batch_devices.items[i], &device), "option batch_split"));
    }
    return NULL;
}

// The `onnxruntime` backend of a build that had no headers for it. It is there to say so.
#include "base/status.h"
#include "ferrule/backend.h"

static ferrule_status *unavailable(void) {
    return fr_error(FERRULE_UNAVAILABLE, "Ferrule was built without ONNX Runtime's headers; install conda-forge's "
                                         "onnxruntime-cpp or set ONNXRUNTIME_INCLUDE_DIR, and build it again");
}

static ferrule_status *list_devices(const ferrule_device *device, ferrule_device_list *list) {
    (void)device, (void)list;
    return unavailable();
}

static ferrule_status *compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    (void)device, (void)job, (void)engine;
    return unavailable();
}

static ferrule_status *run(void *engine, ferrule_run *execution) {
    (void)engine, (void)execution;
    return unavailable();
}

const ferrule_backend fr_onnxruntime_backend = {
    .size = sizeof(ferrule_backend),
    .abi = FERRULE_BACKEND_ABI,
    .name = "onnxruntime",
    .converters = (const ferrule_converter *const[]){NULL},
    .list_devices = list_devices,
    .compile = compile,
    .run = run,
};

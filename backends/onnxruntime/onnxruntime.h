// What the files of the `onnxruntime` backend share.
#ifndef FR_ONNXRUNTIME_ONNXRUNTIME_H
#define FR_ONNXRUNTIME_ONNXRUNTIME_H

#include <onnxruntime_c_api.h>

#include "base/map.h"
#include "base/monitor.h"
#include "vendor/engine.h"

// ---- api.c: the library, once for the process ----

typedef struct fr_ort {
    const OrtApi *api;
    const char *version;
    OrtEnv *env;
    OrtAllocator *allocator;
    const OrtMemoryInfo *host_memory;
} fr_ort;

fr_status fr_ort_load(const ferrule_device *device, const fr_ort **ort);
// Takes `status` over, and passes NULL through.
fr_status fr_ort_status(const fr_ort *ort, OrtStatus *status);
// Calls ort->api->FUNCTION(...), and gives a status.
#define FR_ORT(ort, call) fr_ort_status(ort, (ort)->api->call)

// ---- A device's state ----

typedef struct fr_ort_device {
    const fr_ort *ort;
    int opset;          // the model's, or the library's newest if that is older
    fr_monitor monitor; // guards the rest
    fr_map verdicts;    // of trials: a reason, or "" for a node that was accepted
    fr_arena arena;
} fr_ort_device;

// ---- opset.c: as vendor/opset.h, but no newer than the library ----

int fr_ort_model_opset(const ferrule_device *device);
int fr_ort_opset(const ferrule_device *device, const fr_node *node);
const char *fr_ort_check_opset(const ferrule_device *device, const fr_node *node);
ferrule_status *fr_ort_prepare(const ferrule_device *device, ferrule_graph *segment);

// ---- options.c ----

// The options for a build, with the device's provider. Without a job, those for a trial on the CPU, which neither
// optimises nor starts threads. `with_profile` gives TensorRT the job's ranges.
fr_status fr_ort_options_create(const fr_ort *ort, const ferrule_device *device, const fr_vendor_job *job,
                                bool with_profile, OrtSessionOptions **options);

// ---- trial.c: models of one node ----

// NULL if ONNX Runtime can make a kernel for the node, else a reason that lives as long as the device.
const char *fr_ort_try_node(const ferrule_device *device, const fr_node *node);
// The newest opset that the library takes, up to the model's.
fr_status fr_ort_find_opset(const fr_ort *ort, const ferrule_device *device, int *opset);
// The C API cannot make an empty sequence, but a model can.
fr_status fr_ort_empty_sequence(const ferrule_device *device, ferrule_dtype dtype, OrtValue **sequence);

// ---- values.c ----

// Tensors of numbers share `value`'s memory. An empty optional gives NULL. `type` may be unknown.
fr_status fr_ort_value_from(const ferrule_device *device, const ferrule_value *value, const fr_type *type,
                            OrtValue **converted);
// Takes `source` over, even on failure. Tensors of numbers keep its memory.
fr_status fr_ort_value_to(const fr_ort *ort, OrtValue *source, ferrule_value **value);

// ---- session.c: the entries of fr_vendor ----

fr_status fr_ort_build_create(fr_vendor_job *job, void **handle);
fr_status fr_ort_build_run(void *handle, ferrule_run *run);
void fr_ort_build_free(void *handle);

// ---- converters.c ----

extern const ferrule_converter *const fr_ort_converters[];

#endif

// What the files of the `onnxruntime` backend share.
#ifndef FR_ONNXRUNTIME_ONNXRUNTIME_H
#define FR_ONNXRUNTIME_ONNXRUNTIME_H

#include <stdatomic.h>

#include "../vendor/common.h"
#include "../vendor/onnxruntime_api.h"

// ---- api.c: the library, once for the process ----

typedef struct fr_ort {
    const OrtApi *api;
    const char *version;
    OrtEnv *env;
    OrtAllocator *allocator;
    const OrtMemoryInfo *host_memory;
} fr_ort;

ferrule_status *fr_ort_load(const ferrule_device *device, const fr_ort **ort);
// Takes `status` over, and passes NULL through.
ferrule_status *fr_ort_status(const fr_ort *ort, OrtStatus *status);
// Calls ort->api->FUNCTION(...), and gives a status.
#define FR_ORT(ort, call) fr_ort_status(ort, (ort)->api->call)

// ---- A device's state ----

typedef struct fr_ort_verdict fr_ort_verdict;

typedef struct fr_ort_device {
    const fr_ort *ort;
    int opset;                        // the model's, or the library's newest if that is older
    fr_ort_verdict *_Atomic verdicts; // of past probes. The list has no lock, which a fork could leave held
} fr_ort_device;

static inline const fr_ort *fr_ort_of(const ferrule_device *device) {
    return ((const fr_ort_device *)ferrule_device_state(device))->ort;
}

// The opset that segments are written at. ONNX Runtime refuses a whole model whose opset it does not know, although
// most of its operators are as they were.
static inline int fr_ort_max_opset(const ferrule_device *device) {
    const fr_ort_device *state = ferrule_device_state(device);
    return state ? state->opset : ferrule_device_model_opset(device);
}

// The type of the edge's innermost tensors; FERRULE_UNDEFINED if it is not known.
static inline ferrule_dtype fr_ort_element_type(const ferrule_edge *edge) {
    const ferrule_type *type = ferrule_edge_type(edge);
    while (type->item) type = type->item;
    return type->kind == FERRULE_TENSOR ? type->dtype : FERRULE_UNDEFINED;
}

// ---- options.c ----

typedef enum fr_ort_purpose {
    FR_ORT_ENGINE, // on the device's provider
    FR_ORT_PROBE,  // on the CPU, with no optimisation and no threads
} fr_ort_purpose;

// `profile` is NULL, or a job whose ranges TensorRT is to get.
ferrule_status *fr_ort_options_create(const fr_ort *ort, const ferrule_device *device, fr_ort_purpose purpose,
                                      const ferrule_job *profile, OrtSessionOptions **options);

// ---- probe.c ----

// NULL if ONNX Runtime can make a kernel for the node, else a reason that lives as long as the device.
const char *fr_ort_probe_node(const ferrule_device *device, const ferrule_node *node);
void fr_ort_verdicts_free(fr_ort_verdict *verdicts);
// The newest opset that the library takes, up to the model's.
ferrule_status *fr_ort_find_opset(const fr_ort *ort, const ferrule_device *device, int *opset);
// The C API cannot make an empty sequence, but a model can.
ferrule_status *fr_ort_empty_sequence(const ferrule_device *device, ferrule_dtype dtype, OrtValue **sequence);

// ---- values.c ----

// Tensors of numbers share `value`'s memory. An empty optional gives NULL. `type` may be unknown.
ferrule_status *fr_ort_value_from(const ferrule_device *device, const ferrule_value *value, const ferrule_type *type,
                                  OrtValue **converted);
// Takes `source` over, even on failure. Tensors of numbers keep its memory.
ferrule_status *fr_ort_value_to(const fr_ort *ort, OrtValue *source, ferrule_value **value);

// ---- session.c: the backend's entries ----

ferrule_status *fr_ort_compile(const ferrule_device *device, ferrule_job *job, void **handle);
ferrule_status *fr_ort_run(void *handle, ferrule_run *run);
void fr_ort_release(void *handle);

// ---- converters.c ----

extern const ferrule_converter *const fr_ort_converters[];

#endif

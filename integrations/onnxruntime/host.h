// What every part of the plug-in needs: the host's functions, its errors and log, arenas, and reading tensors.
#ifndef EP_HOST_H
#define EP_HOST_H

#include "../../backends/vendor/onnxruntime_api.h"
#include "ferrule/host.h"

// The version of the host's interface that the plug-in uses.
#define EP_API_VERSION 23
#define EP_NAME "FerruleExecutionProvider"

// The functions of the host that is calling. One process can hold several copies of ONNX Runtime, as it does with
// Python's onnxruntime and onnxruntime-genai, and they share this library. So each object that a host is given keeps
// that host's functions, and each callback sets this from its object before it uses them.
extern _Thread_local const OrtApi *ep_ort;

#define EP_TRY(call)                     \
    do {                                 \
        OrtStatus *ep_failed = (call);   \
        if (ep_failed) return ep_failed; \
    } while (0)

#define EP_NEED(pointer)                                            \
    do {                                                            \
        if (!(pointer)) return ep_error(ORT_FAIL, "out of memory"); \
    } while (0)

OrtStatus *ep_error(OrtErrorCode code, const char *format, ...) __attribute__((format(printf, 2, 3), returns_nonnull));
// The host's form of a status, which is freed.
OrtStatus *ep_status(ferrule_status *status);
void ep_log(const OrtLogger *logger, const char *format, ...) __attribute__((format(printf, 2, 3)));

// Memory that is freed all at once. A zeroed struct is an empty arena.
typedef struct ep_arena {
    union ep_block *newest;
} ep_arena;

// Zeroed, and NULL only if there is no memory.
void *ep_alloc(ep_arena *arena, size_t count, size_t size);
void ep_arena_free(ep_arena *arena);

typedef struct ep_shape {
    size_t rank;
    int64_t dims[FERRULE_MAX_RANK];
} ep_shape;

typedef struct ep_tensor {
    ferrule_dtype dtype;
    ep_shape shape;
    const void *data; // as ONNX stores it, and borrowed
    size_t bytes;
} ep_tensor;

// Gives FERRULE_UNDEFINED for an element type that the plug-in does not know.
OrtStatus *ep_shape_read(const OrtTensorTypeAndShapeInfo *info, ferrule_dtype *dtype, ep_shape *shape);
// Fails unless the value is a tensor of numbers.
OrtStatus *ep_tensor_read(const OrtValue *value, ep_tensor *tensor);

#endif

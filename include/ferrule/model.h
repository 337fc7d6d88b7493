// Opening a model with some of its parts replaced, and what can be inferred of its inputs and outputs.
#ifndef FERRULE_MODEL_H
#define FERRULE_MODEL_H

#include "ferrule.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ferrule_override_kind {
    // `tensor` replaces the initializer `name`, whose own elements are never read. The model must have it.
    FERRULE_OVERRIDE_WEIGHT = 0,
    // The same, but it has no effect on a model that has no such initializer.
    FERRULE_OVERRIDE_WEIGHT_IF_PRESENT = 1,
    // Each dimension of an input that has this name gets the fixed `size`.
    FERRULE_OVERRIDE_DIMENSION = 2,
    // The same for those with this denotation, such as "DATA_BATCH", whatever its case.
    FERRULE_OVERRIDE_DENOTATION = 3,
    // The bytes of `tensor` are the external data file at the location `name`. No data file is then opened.
    FERRULE_OVERRIDE_DATA_FILE = 4,
    // The external data files are in the folder `name`, and not beside the model.
    FERRULE_OVERRIDE_DATA_FOLDER = 5,
} ferrule_override_kind;

typedef struct ferrule_override {
    ferrule_override_kind kind;
    const char *name;
    const ferrule_value *tensor; // in host memory
    int64_t size;
} ferrule_override;

// Opens the ONNX model at `path`, or in `bytes` if `path` is NULL. Of two overrides for one thing, the later wins. They
// are copied and become part of the model, so cache keys cover them and a bundle keeps them. Weights that come from
// memory reach the disk tier only if the option cache_dir is set. A bundle's weights cannot be replaced, and it ignores
// the other overrides.
FERRULE_API ferrule_status *ferrule_session_open_overridden(ferrule_runtime *runtime, const char *path,
                                                            const void *bytes, size_t size,
                                                            const ferrule_override *overrides, size_t count,
                                                            const ferrule_options *options, ferrule_session **session);

// Restarts the random operators that have no seed of their own, so that sessions with one seed draw the same numbers.
// No run may be under way.
FERRULE_API void ferrule_session_set_seed(ferrule_session *session, uint64_t seed);

// The outputs as they are declared, completed by inference: [{"type", "shape"}]. A shape is null if its rank is not
// known, and a size in it is a number, a dimension's name or null. What inference contradicts is not known.
FERRULE_API ferrule_status *ferrule_session_infer_outputs(ferrule_session *session, char **json);

#ifdef __cplusplus
}
#endif
#endif

// Weights and sizes that take the place of those in a model's file.
//
// Each one that the model uses becomes a source of the model, so whatever hashes or saves the sources covers it. Its
// location is "/weight/NAME" for a TensorProto, and "/dimension/NAME" or "/denotation/NAME" for a size in decimal. No
// model can name such a location, since it is absolute.
#ifndef FR_ONNX_OVERRIDES_H
#define FR_ONNX_OVERRIDES_H

#include "base/map.h"
#include "ferrule/model.h"
#include "onnx/model.h"

// The overrides of a model that is being read.
typedef struct fr_overrides {
    fr_model *model;
    const ferrule_override *given;
    size_t count;
    fr_map by_location; // the last of `given` for each location
    fr_map sources;     // by location: those that have been used, or that a bundle kept
    bool has_data_files;
    const char *data_folder; // or NULL
} fr_overrides;

// Call it once the first three members are set. The overrides are to be freed even if this fails.
fr_status fr_overrides_start(fr_overrides *overrides);
// Fails if a weight that the model must have was never looked for.
fr_status fr_overrides_check_used(const fr_overrides *overrides);
void fr_overrides_free(fr_overrides *overrides);

static inline bool fr_overrides_are_empty(const fr_overrides *overrides) {
    return !overrides || !(overrides->by_location.count || overrides->sources.count);
}

// Gives the source that holds the weight's replacement, or NULL if it has none.
fr_status fr_override_weight(fr_overrides *overrides, const char *name, const fr_source **source);
// Fixes `size`, which is negative if it is free, by the dimension's name or denotation. Either may be NULL.
fr_status fr_override_size(fr_overrides *overrides, const char *name, const char *denotation, int64_t *size);

bool fr_override_replaces_weights(const ferrule_override *override);
// Whether any weights came from the caller's memory as overrides.
bool fr_model_has_given_weights(const fr_model *model);
// Whether a reader that knows nothing of overrides would take the model's sources for another model.
bool fr_model_is_overridden(const fr_model *model);

// Opens the model at `path`, or in `bytes` if that is NULL.
fr_status fr_model_open_overridden(const char *path, const void *bytes, size_t size, const ferrule_override *overrides,
                                   size_t count, fr_model **model);

#endif

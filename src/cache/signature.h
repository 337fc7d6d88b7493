// Signatures: the types and shapes of a segment's inputs, and the elements of those that decide shapes.
#ifndef FR_CACHE_SIGNATURE_H
#define FR_CACHE_SIGNATURE_H

#include "base/text.h"
#include "passes/cache_inputs.h"

// A view of inputs, which are either values or tensors.
typedef struct fr_inputs {
    ferrule_value *const *values;
    const fr_tensor *tensors;
    size_t count;
    const bool *keyed; // NULL if none is
} fr_inputs;

static inline const fr_tensor *fr_inputs_at(const fr_inputs *inputs, size_t index) {
    return inputs->values ? &inputs->values[index]->tensor : &inputs->tensors[index];
}

// Whether elements of this type can decide a shape.
static inline bool fr_dtype_can_be_keyed(ferrule_dtype dtype) {
    return dtype != FERRULE_UNDEFINED && dtype != FERRULE_STRING && dtype != FERRULE_COMPLEX64 &&
           dtype != FERRULE_COMPLEX128;
}

// A copy that owns all its memory, as one block that fr_free frees, so it may outlive its segment. Only keyed inputs
// have data.
typedef struct fr_signature {
    fr_inputs inputs;
    size_t bytes;
    fr_tensor tensors[];
} fr_signature;

// Allocates nothing.
fr_key fr_signature_key(const fr_inputs *inputs);
// The same without the parts that vary with the length of a cache.
fr_key fr_signature_key_at_any_length(const fr_inputs *inputs, const fr_cache_input *caches);
// NULL if there is no memory.
fr_signature *fr_signature_create(const fr_inputs *inputs);
// Adds "x: float32[1, 16], k: int64[1] = (5)", with the names of the graph's inputs.
void fr_signature_print(const fr_inputs *inputs, const fr_graph *graph, fr_text *text);

#endif

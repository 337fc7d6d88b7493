// Constants. A large one stays in the model's file, or stays uncomputed, until something asks for its elements, so that
// only the form that a backend prepares from it has to be in memory ("resident"). Any thread may read one.
#ifndef FR_GRAPH_WEIGHT_H
#define FR_GRAPH_WEIGHT_H

#include "base/hash.h"
#include "graph/value.h"

// Constants of up to this many elements are always resident, and are folded at once.
#define FR_SMALL_ELEMENTS 1024

typedef ferrule_weight fr_weight;

struct ferrule_weight {
    fr_tensor tensor; // `data` is NULL unless the weight is resident
    // Identifies the elements within this model, and is the same in every process. It hashes a small weight's contents,
    // and a large one's position in the model's files or the inputs and operator that compute it. It is zero for a
    // weight that was folded while specialising the graph for a signature.
    fr_key key;
    // One of these gets the elements of a weight that is not resident.
    fr_status (*read)(const fr_weight *weight, int64_t first, int64_t count, void *elements);
    fr_status (*compute)(const fr_weight *weight, void *elements);
    const void *origin; // for `read` or `compute`
    bool is_external;   // `read` gets it from a data file beside the model
};

// Makes a resident weight from a copy of the tensor, keyed by its contents. Returns NULL if there is no memory.
fr_weight *fr_weight_create(fr_arena *arena, const fr_tensor *tensor);
// Fetches the elements of a weight that is not resident into the arena, and keys it by content.
fr_status fr_weight_make_resident(fr_arena *arena, fr_weight *weight);
// A key for the tensor's type, shape and elements.
fr_key fr_tensor_key(const fr_tensor *tensor);

// Whether ferrule_weight_read is cheap. Otherwise it computes the whole weight each time.
static inline bool fr_weight_reads_in_parts(const fr_weight *weight) {
    return weight->tensor.data || weight->read;
}

#endif

// Reference-counted values: what passes between segments and through the API.
#ifndef FR_GRAPH_VALUE_H
#define FR_GRAPH_VALUE_H

#include <stdatomic.h>

#include "base/budget.h"
#include "base/memory.h"
#include "graph/tensor.h"

typedef struct fr_space fr_space; // see graph/space.h
typedef struct fr_paged fr_paged; // see graph/paged_cache.h

// Where a tensor lies in device memory. Zeroed for a value on the host.
typedef struct fr_place {
    fr_space *space;
    void *memory; // may be NULL if the tensor is empty
    size_t offset;
} fr_place;

struct ferrule_value {
    atomic_int references;
    ferrule_kind kind;
    fr_tensor tensor; // of a tensor
    fr_place place;
    const fr_paged *paged; // of a tensor that lies in the pages of a cache, and has no dense data
    ferrule_value **items; // of a container
    size_t item_count;
    ferrule_value *whole;           // NULL, or the container in whose block it lies, which counts its references
    size_t capacity;                // of its block, for the recycler
    fr_charge charge;               // to the run that made it
    fr_arena strings;               // the bytes of a string tensor
    bool borrowed;                  // the data belongs to someone else
    atomic_bool lent;               // the user has seen its device memory
    atomic_bool is_spoiled;         // the device failed while it was writing the tensor
    void (*release)(void *context); // may be NULL
    void *release_context;          // also that of `allocate`
    ferrule_allocate_fn allocate;   // of a deferred tensor that has no memory yet
};

// One allocation, with the data aligned to FR_ALIGNMENT. Checks the shape.
fr_status fr_value_create(ferrule_dtype dtype, const fr_shape *shape, ferrule_value **value);
// A new value with a copy of the elements, strings included.
fr_status fr_value_from_tensor(const fr_tensor *tensor, ferrule_value **value);
// Gives a deferred tensor its type, shape and memory. Any other value is left as it is.
fr_status fr_value_place(ferrule_value *value, ferrule_dtype dtype, const fr_shape *shape);
// A copy that shares nothing with `source`, and is where that is.
fr_status fr_value_copy(const ferrule_value *source, ferrule_value **copy);
// Copies the bytes that a string tensor's elements point at into the value's own storage.
fr_status fr_value_own_strings(ferrule_value *value);
// Checks that the user's memory has room for a tensor of this type and shape.
fr_status fr_tensor_check_memory(const fr_tensor *form, const void *data, size_t bytes);
// Passes `status` through; if it is an error, releases the half-made value.
fr_status fr_value_drop_on_failure(fr_status status, ferrule_value **value);

#endif

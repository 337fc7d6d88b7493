// Zeroed arrays of pointers for one call, on the stack unless they are long, so that a warm run allocates none.
#ifndef FR_GRAPH_POINTER_BUFFER_H
#define FR_GRAPH_POINTER_BUFFER_H

#include <string.h>

#include "graph/value.h"

#define FR_BUFFER_SLOTS 192

typedef struct fr_buffer {
    ferrule_value **slots;
    union { // a caller may keep indices and flags in some of the slots
        ferrule_value *local[FR_BUFFER_SLOTS];
        size_t indices[FR_BUFFER_SLOTS];
        bool flags[FR_BUFFER_SLOTS];
    };
} fr_buffer;

// NULL if there is no memory, and then there is nothing to close.
static inline ferrule_value **fr_buffer_open(fr_buffer *buffer, size_t count) {
    if (count > FR_BUFFER_SLOTS) return buffer->slots = fr_alloc(count, sizeof *buffer->slots);
    return buffer->slots = memset(buffer->local, 0, count * sizeof *buffer->slots);
}

static inline void fr_buffer_close(fr_buffer *buffer) {
    if (buffer->slots != buffer->local) fr_free(buffer->slots);
}

// How many slots hold this many flags.
static inline size_t fr_slots_for_flags(size_t count) {
    return (count * sizeof(bool) + sizeof(ferrule_value *) - 1) / sizeof(ferrule_value *);
}

// Releases the values, and leaves NULLs.
static inline void fr_values_clear(ferrule_value **values, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (values[i]) ferrule_value_release(values[i]);
        values[i] = NULL;
    }
}

#endif

// Device memory, and tensors that lie in it. Such a tensor has NULL data, holds numbers, is not in a container, and is
// complete: whoever wrote it has waited for the device.
#ifndef FR_GRAPH_SPACE_H
#define FR_GRAPH_SPACE_H

#include "graph/value.h"

// Copies are of at least one byte, and are over when they return. Any thread may call any entry.
typedef struct fr_space_entries {
    fr_status (*allocate)(fr_space *space, size_t bytes, void **memory); // never of 0 bytes
    // `lent` memory was shown to the user, who may have work queued on it.
    void (*free)(fr_space *space, void *memory, size_t bytes, bool lent);
    // Checks the user's memory, and waits for work that the user has queued.
    fr_status (*adopt)(fr_space *space, void *memory, size_t bytes);
    fr_status (*upload)(fr_space *space, fr_place target, const void *source, size_t bytes);
    fr_status (*download)(fr_space *space, void *target, fr_place source, size_t bytes);
    fr_status (*copy)(fr_space *space, fr_place target, fr_place source, size_t bytes);
    // Gives back memory that was kept for reuse.
    void (*trim)(fr_space *space);
    void (*destroy)(fr_space *space);
} fr_space_entries;

// One device's memory. Its tensors keep it alive, so it may outlive the session that opened the device.
struct fr_space {
    atomic_int references;
    const fr_space_entries *entries;
    const char *name;   // the device's
    const void *domain; // spaces of one domain can use each other's memory
};

fr_space *fr_space_retain(fr_space *space);
void fr_space_release(fr_space *space);

// Wherever a space is taken, NULL is the host's memory.
static inline bool fr_spaces_share(const fr_space *a, const fr_space *b) {
    return a == b || (a && b && a->domain == b->domain);
}

static inline bool fr_value_is_in(const ferrule_value *value, const fr_space *space) {
    return fr_spaces_share(value->place.space, space);
}

// As fr_value_create.
fr_status fr_value_create_in(fr_space *space, ferrule_dtype dtype, const fr_shape *shape, ferrule_value **value);
// A tensor over memory that belongs to someone else, as ferrule_tensor_wrap makes.
fr_status fr_value_wrap_place(fr_place place, ferrule_dtype dtype, const fr_shape *shape, void (*release)(void *),
                              void *context, ferrule_value **value);
// Copies between tensors of numbers that have one size, wherever they are.
fr_status fr_value_transfer(ferrule_value *target, const ferrule_value *source);
// A new tensor with the elements of `source`, which is a tensor of numbers.
fr_status fr_value_copy_to(fr_space *space, const ferrule_value *source, ferrule_value **copy);
// Unless the value is there already, swaps the caller's reference for one to a copy. A failure changes nothing.
fr_status fr_value_move_to(fr_space *space, ferrule_value **value);

#endif

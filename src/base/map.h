// A hash table from keys to pointers. A zeroed struct is an empty map. Not thread-safe.
#ifndef FR_BASE_MAP_H
#define FR_BASE_MAP_H

#include "base/hash.h"

typedef struct fr_map_slot {
    fr_key key;
    void *value; // NULL in an empty slot
} fr_map_slot;

typedef struct fr_map {
    fr_map_slot *slots;
    size_t count, capacity;
} fr_map;

void *fr_map_get(const fr_map *map, fr_key key);
// Adds or replaces. `value` is not NULL. Returns false if there is no memory.
bool fr_map_put(fr_map *map, fr_key key, void *value);
void fr_map_remove(fr_map *map, fr_key key);
void fr_map_free(fr_map *map);

// The key for a name.
static inline fr_key fr_name_key(const char *name) {
    return fr_key_string((fr_key){0}, name);
}

#endif

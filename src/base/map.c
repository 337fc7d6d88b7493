// Open addressing with linear probing. Keys are hashes already, so their low bits pick the slot.
#include "base/map.h"

#include "base/memory.h"

// The slot that holds the key, or the empty one where it belongs.
static fr_map_slot *find(const fr_map *map, fr_key key) {
    size_t mask = map->capacity - 1, index = key.low & mask;
    while (map->slots[index].value && !fr_key_equal(map->slots[index].key, key)) index = (index + 1) & mask;
    return &map->slots[index];
}

static bool grow(fr_map *map) {
    fr_map larger = {.count = map->count, .capacity = map->capacity ? map->capacity * 2 : 16};
    larger.slots = fr_alloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots) return false;
    for (size_t i = 0; i < map->capacity; i++) {
        if (map->slots[i].value) *find(&larger, map->slots[i].key) = map->slots[i];
    }
    fr_free(map->slots);
    *map = larger;
    return true;
}

void *fr_map_get(const fr_map *map, fr_key key) {
    return map->capacity ? find(map, key)->value : NULL;
}

bool fr_map_put(fr_map *map, fr_key key, void *value) {
    if (3 * map->count >= 2 * map->capacity && !fr_map_get(map, key) && !grow(map)) return false;
    fr_map_slot *slot = find(map, key);
    map->count += !slot->value;
    *slot = (fr_map_slot){key, value};
    return true;
}

void fr_map_remove(fr_map *map, fr_key key) {
    if (!fr_map_get(map, key)) return;
    size_t mask = map->capacity - 1, hole = (size_t)(find(map, key) - map->slots);
    // Moves back each later entry of the run whose search would otherwise stop at the hole.
    for (size_t next = (hole + 1) & mask; map->slots[next].value; next = (next + 1) & mask) {
        if (((next - map->slots[next].key.low) & mask) >= ((next - hole) & mask)) {
            map->slots[hole] = map->slots[next];
            hole = next;
        }
    }
    map->slots[hole] = (fr_map_slot){0};
    map->count--;
}

void fr_map_free(fr_map *map) {
    fr_free(map->slots);
    *map = (fr_map){0};
}

// Sorting whole numbers.
#ifndef CPU_SORT_KEYS_H
#define CPU_SORT_KEYS_H

#include <stdint.h>

// Puts the keys in ascending order, in about linear time. `room` holds as many.
void fr_cpu_sort_keys(uint64_t *keys, uint64_t *room, int64_t count);
// The same, but each key takes its tag along, and equal keys stay in their order. `room` holds the tags too.
void fr_cpu_sort_tagged_keys(uint64_t *keys, uint32_t *tags, uint64_t *room, int64_t count);

#endif

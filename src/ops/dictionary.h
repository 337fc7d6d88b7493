// A hash table from integers, or from strings, to numbers. It has a fixed capacity and lives in an arena. Any number of
// threads may look up keys once it is filled.
#ifndef FR_OPS_DICTIONARY_H
#define FR_OPS_DICTIONARY_H

#include "base/memory.h"
#include "graph/tensor.h"

#define FR_NO_ENTRY (-1)

typedef struct fr_dictionary_slot {
    uint64_t word;   // an integer key, a short string itself, or the hash of a long one
    uint32_t number; // plus 1, so that an empty slot has 0
    uint32_t string; // where a long string is in `long_strings`
} fr_dictionary_slot;

typedef struct fr_dictionary {
    fr_dictionary_slot *slots;
    size_t mask;
    int shift; // leaves the bits of a hash that pick a slot
    fr_string *long_strings;
    uint32_t long_string_count;
} fr_dictionary;

// Makes an empty dictionary with room for `capacity` keys, which are strings or else integers.
fr_status fr_dictionary_create(fr_arena *arena, int64_t capacity, bool of_strings, fr_dictionary *dictionary);

// These two give the key a number from 0 to INT32_MAX, unless it has one. They return the number that it has then. A
// string's bytes are not copied.
int32_t fr_dictionary_add_int(fr_dictionary *dictionary, int64_t key, int32_t number);
int32_t fr_dictionary_add_string(fr_dictionary *dictionary, fr_string key, int32_t number);

// Where the search for a word starts. This is Fibonacci hashing, which spreads consecutive integers evenly.
static inline size_t fr_dictionary_home(const fr_dictionary *dictionary, uint64_t word) {
    return (size_t)((word ^ word >> 32) * UINT64_C(0x9E3779B97F4A7C15) >> dictionary->shift);
}

// These two return the key's number, or FR_NO_ENTRY.
static inline int32_t fr_dictionary_find_int(const fr_dictionary *dictionary, int64_t key) {
    for (size_t at = fr_dictionary_home(dictionary, (uint64_t)key);; at = (at + 1) & dictionary->mask) {
        const fr_dictionary_slot *slot = &dictionary->slots[at];
        if (slot->word == (uint64_t)key || !slot->number) return (int32_t)(slot->number - 1);
    }
}
int32_t fr_dictionary_find_string(const fr_dictionary *dictionary, fr_string key);

#endif

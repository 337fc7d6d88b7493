// Open addressing with linear probing, in a table that is at most half full.
#include "ops/dictionary.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

// A string of up to this many bytes fits in a word together with its length, so comparing the words compares it.
#define SHORT_STRING 7

fr_status fr_dictionary_create(fr_arena *arena, int64_t capacity, bool of_strings, fr_dictionary *dictionary) {
    if (capacity > INT32_MAX) return fr_error(FERRULE_LIMIT_EXCEEDED, "a table cannot have 2^31 keys or more");
    int bits = 4;
    while (INT64_C(1) << bits < 2 * capacity) bits++;
    *dictionary = (fr_dictionary){.mask = ((size_t)1 << bits) - 1, .shift = 64 - bits};
    FR_NEED(dictionary->slots = fr_arena_alloc(arena, dictionary->mask + 1, sizeof *dictionary->slots));
    if (of_strings) FR_NEED(dictionary->long_strings = fr_arena_alloc(arena, (size_t)capacity, sizeof(fr_string)));
    return NULL;
}

int32_t fr_dictionary_add_int(fr_dictionary *dictionary, int64_t key, int32_t number) {
    for (size_t at = fr_dictionary_home(dictionary, (uint64_t)key);; at = (at + 1) & dictionary->mask) {
        fr_dictionary_slot *slot = &dictionary->slots[at];
        if (!slot->number) *slot = (fr_dictionary_slot){(uint64_t)key, (uint32_t)number + 1};
        if (slot->word == (uint64_t)key) return (int32_t)(slot->number - 1);
    }
}

// A short string's word has its length in the top byte and its bytes below. A long one's has the top bit set.
static inline uint64_t word_of(fr_string key) {
    const uint8_t *bytes = (const uint8_t *)key.bytes;
    size_t length = key.length;
    if (length > SHORT_STRING) return XXH3_64bits(bytes, length) | UINT64_C(1) << 63;
    uint64_t word = (uint64_t)length << 56;
    if (length >= 4) { // two loads, which may overlap
        uint32_t head, tail;
        memcpy(&head, bytes, sizeof head);
        memcpy(&tail, bytes + length - sizeof tail, sizeof tail);
        return word | head | (uint64_t)tail << 8 * (length - sizeof tail);
    }
    return length ? word | bytes[0] | (uint64_t)bytes[length / 2] << 8 | (uint64_t)bytes[length - 1] << 16 : 0;
}

// The slot that holds the key, or the empty one where it belongs.
static inline fr_dictionary_slot *string_slot(const fr_dictionary *dictionary, fr_string key, uint64_t word) {
    for (size_t at = fr_dictionary_home(dictionary, word);; at = (at + 1) & dictionary->mask) {
        fr_dictionary_slot *slot = &dictionary->slots[at];
        if (!slot->number) return slot;
        if (slot->word != word) continue;
        if (key.length <= SHORT_STRING) return slot;
        fr_string held = dictionary->long_strings[slot->string];
        if (held.length == key.length && !memcmp(held.bytes, key.bytes, key.length)) return slot;
    }
}

int32_t fr_dictionary_add_string(fr_dictionary *dictionary, fr_string key, int32_t number) {
    uint64_t word = word_of(key);
    fr_dictionary_slot *slot = string_slot(dictionary, key, word);
    if (!slot->number) {
        *slot = (fr_dictionary_slot){word, (uint32_t)number + 1, dictionary->long_string_count};
        if (key.length > SHORT_STRING) dictionary->long_strings[dictionary->long_string_count++] = key;
    }
    return (int32_t)(slot->number - 1);
}

int32_t fr_dictionary_find_string(const fr_dictionary *dictionary, fr_string key) {
    return (int32_t)(string_slot(dictionary, key, word_of(key))->number - 1);
}

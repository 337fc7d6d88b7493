// A radix sort from the most significant digit, which is taken from the range that the keys really span.
#include "cpu/sort_keys.h"

#include <string.h>

#include "base/numbers.h"

#define FEW_KEYS 24
#define MOST_DIGIT_BITS 11

static int bit_length(uint64_t number) {
    return 64 - __builtin_clzll(number);
}

// Not inlined, so that its table is not on the stack during the recursion.
static __attribute__((noinline)) void distribute(uint64_t *keys, uint32_t *tags, uint64_t *room, int64_t count,
                                                 uint64_t least, int shift, int bits) {
    int64_t starts[(1 << MOST_DIGIT_BITS) + 1];
    memset(starts, 0, ((1U << bits) + 1) * sizeof *starts);
    for (int64_t i = 0; i < count; i++) starts[((keys[i] - least) >> shift) + 1]++;
    for (int digit = 1; digit < 1 << bits; digit++) starts[digit] += starts[digit - 1];
    uint32_t *tag_room = (uint32_t *)(room + count);
    for (int64_t i = 0; i < count; i++) {
        const int64_t place = starts[(keys[i] - least) >> shift]++;
        room[place] = keys[i];
        if (tags) tag_room[place] = tags[i];
    }
    memcpy(keys, room, (size_t)count * sizeof *keys);
    if (tags) memcpy(tags, tag_room, (size_t)count * sizeof *tags);
}

// Leaves each key within FEW_KEYS of its place.
static void sort_roughly(uint64_t *keys, uint32_t *tags, uint64_t *room, int64_t count) {
    uint64_t least = keys[0], greatest = keys[0];
    for (int64_t i = 1; i < count; i++) {
        least = keys[i] < least ? keys[i] : least;
        greatest = keys[i] > greatest ? keys[i] : greatest;
    }
    if (least == greatest) return;
    const int bits = (int)fr_min(bit_length((uint64_t)count), MOST_DIGIT_BITS);
    const int shift = (int)fr_max(bit_length(greatest - least) - bits, 0);
    distribute(keys, tags, room, count, least, shift, bits);
    // A digit with more than FEW_KEYS keys has two that lie half of that apart on this grid.
    for (int64_t at = 0; at + FEW_KEYS / 2 < count;) {
        const uint64_t digit = (keys[at] - least) >> shift;
        int64_t begin = at, end = at + FEW_KEYS / 2;
        if ((keys[end] - least) >> shift == digit) {
            while (begin > 0 && (keys[begin - 1] - least) >> shift == digit) begin--;
            while (end < count && (keys[end] - least) >> shift == digit) end++;
            sort_roughly(keys + begin, tags ? tags + begin : NULL, room, end - begin);
        }
        at = end;
    }
}

static inline __attribute__((always_inline)) void sort(uint64_t *keys, uint32_t *tags, uint64_t *room, int64_t count) {
    if (count > FEW_KEYS) sort_roughly(keys, tags, room, count);
    for (int64_t i = 1; i < count; i++) {
        const uint64_t key = keys[i];
        const uint32_t tag = tags ? tags[i] : 0;
        int64_t at = i;
        for (; at > 0 && keys[at - 1] > key; at--) {
            keys[at] = keys[at - 1];
            if (tags) tags[at] = tags[at - 1];
        }
        keys[at] = key;
        if (tags) tags[at] = tag;
    }
}

void fr_cpu_sort_keys(uint64_t *keys, uint64_t *room, int64_t count) {
    sort(keys, NULL, room, count);
}

void fr_cpu_sort_tagged_keys(uint64_t *keys, uint32_t *tags, uint64_t *room, int64_t count) {
    sort(keys, tags, room, count);
}

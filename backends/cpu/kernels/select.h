// The tests behind NonZero, Compress and NonMaxSuppression.
#ifndef CPU_KERNELS_SELECT_H
#define CPU_KERNELS_SELECT_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// A whole number that orders as the score does, and is 0 for both zeros. NaNs lie beyond the infinities.
static inline int32_t cpu_score_rank(float score) {
    int32_t bits;
    memcpy(&bits, &score, sizeof bits);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

// Keys ascend from the best score to the worst, and then by index, which is their low half.
static inline uint64_t cpu_score_key(int32_t rank, int64_t index) {
    return (uint64_t)((int64_t)INT32_MAX - rank) << 32 | (uint64_t)index;
}

typedef struct cpu_box {
    float low[2], high[2], area;
} cpu_box;

#define CPU_BLOCK_BOXES 16

// A link in a list of boxes. Places that are not in use hold zeros, which overlap nothing.
typedef struct cpu_box_block {
    float low[2][CPU_BLOCK_BOXES], high[2][CPU_BLOCK_BOXES], area[CPU_BLOCK_BOXES];
    int64_t count;
    int64_t next; // its number, or -1
} cpu_box_block;

typedef struct cpu_select_kernels {
    // Sets a bit of `words` for each element, of 1, 2, 4 or 8 bytes, that has any bit of `mask`. Returns how many.
    int64_t (*mark)(const void *elements, int64_t count, int64_t size, uint64_t mask, uint64_t *words);
    // Writes the keys of the scores whose ranks are from `low` to `high`, and returns how many.
    int64_t (*find_scores)(const float *scores, int64_t count, int32_t low, int32_t high, uint64_t *keys);
    // Whether the intersection over union of `box` and any in the list that starts at block `first` is above `limit`.
    bool (*overlaps)(const cpu_box_block *blocks, int64_t first, const cpu_box *box, float limit);
} cpu_select_kernels;

#endif

#include "base/recycler.h"

#include <stdatomic.h>
#include <string.h>

#include "base/memory.h"

#define SMALLEST ((size_t)32 << 10)
#define LARGEST ((size_t)16 << 20)
#define MOST_BYTES ((size_t)64 << 20)
#define MOST_BLOCKS 128

typedef struct kept_block {
    void *memory;
    size_t capacity;
} kept_block;

// A try-lock. A thread that finds it taken uses the allocator instead, so neither contention nor a fork can block
// anyone.
static atomic_flag busy = ATOMIC_FLAG_INIT;
static kept_block kept[MOST_BLOCKS]; // the oldest first
static size_t kept_count, kept_bytes;

static void *remove_kept(size_t index) {
    kept_block block = kept[index];
    memmove(&kept[index], &kept[index + 1], (--kept_count - index) * sizeof *kept);
    kept_bytes -= block.capacity;
    return block.memory;
}

void *fr_recycler_take(size_t bytes, size_t *capacity) {
    *capacity = 0;
#ifndef FR_ADDRESS_SANITIZER // ASan must see each block's true size, and when it is freed
    if (bytes >= SMALLEST && bytes <= LARGEST) {
        size_t grain = ((size_t)1 << (63 - __builtin_clzll(bytes))) / 8; // so a growing tensor still fits
        bytes = *capacity = (bytes + grain - 1) / grain * grain;
    }
#endif
    if (!*capacity || atomic_flag_test_and_set(&busy)) return fr_alloc_aligned(bytes);
    size_t found = kept_count;
    while (found > 0 && kept[found - 1].capacity != bytes) found--;
    void *block = kept_count ? remove_kept(found ? found - 1 : 0) : NULL; // a miss drops the oldest
    atomic_flag_clear(&busy);
    if (found) return block;
    fr_free(block);
    return fr_alloc_aligned(bytes);
}

void fr_recycler_give(void *block, size_t capacity) {
    if (!capacity || atomic_flag_test_and_set(&busy)) {
        fr_free(block);
        return;
    }
    while (kept_count == MOST_BLOCKS || kept_bytes + capacity > MOST_BYTES) fr_free(remove_kept(0));
    kept[kept_count++] = (kept_block){block, capacity};
    kept_bytes += capacity;
    atomic_flag_clear(&busy);
}

__attribute__((destructor)) void fr_recycler_drain(void) {
    if (atomic_flag_test_and_set(&busy)) return;
    while (kept_count) fr_free(remove_kept(kept_count - 1));
    atomic_flag_clear(&busy);
}

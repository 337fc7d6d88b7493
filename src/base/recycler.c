#include "base/recycler.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "base/memory.h"

#define SMALLEST ((size_t)32 << 10)
#define LARGEST ((size_t)256 << 20)
// This much may always be kept, in blocks of up to a quarter of it. Beyond that, no more is kept than is in use.
#define SPARE_BYTES ((size_t)64 << 20)
#define MOST_BLOCKS 512

typedef struct kept_block {
    void *memory;
    size_t capacity;
} kept_block;

// A try-lock. A thread that finds it taken uses the allocator instead, so neither contention nor a fork can block
// anyone.
static atomic_flag busy = ATOMIC_FLAG_INIT;
static kept_block kept[MOST_BLOCKS]; // the oldest first
static size_t kept_count, kept_bytes;
static atomic_size_t used_bytes; // the capacity of the blocks that have been taken and not given back

static void *remove_kept(size_t index) {
    kept_block block = kept[index];
    memmove(&kept[index], &kept[index + 1], (--kept_count - index) * sizeof *kept);
    kept_bytes -= block.capacity;
    return block.memory;
}

// Faulting a large block in by huge pages is several times quicker. The advice covers those that lie wholly inside it.
static void *allocate(size_t bytes) {
    char *block = fr_alloc_aligned(bytes);
    if (!block || bytes < 2 * FR_HUGE_PAGE) return block;
    size_t before = -(uintptr_t)block % FR_HUGE_PAGE;
    madvise(block + before, (bytes - before) / FR_HUGE_PAGE * FR_HUGE_PAGE, MADV_HUGEPAGE);
    return block;
}

static void *reuse_or_allocate(size_t capacity) {
    if (atomic_flag_test_and_set(&busy)) return allocate(capacity);
    size_t found = kept_count;
    while (found > 0 && kept[found - 1].capacity != capacity) found--;
    void *block = kept_count ? remove_kept(found ? found - 1 : 0) : NULL; // a miss drops the oldest
    atomic_flag_clear(&busy);
    if (found) return block;
    fr_free(block);
    return allocate(capacity);
}

void *fr_recycler_take(size_t bytes, size_t *capacity) {
    *capacity = 0;
#ifndef FR_ADDRESS_SANITIZER // ASan must see each block's true size, and when it is freed
    if (bytes >= SMALLEST && bytes <= LARGEST) {
        size_t grain = ((size_t)1 << (63 - __builtin_clzll(bytes))) / 8; // so a growing tensor still fits
        bytes = *capacity = (bytes + grain - 1) / grain * grain;
    }
#endif
    if (!*capacity) return allocate(bytes);
    void *block = reuse_or_allocate(bytes);
    if (block) used_bytes += bytes;
    return block;
}

// A decoder's loop holds one cache while it gives back the one before, which is the memory for the next.
void fr_recycler_give(void *block, size_t capacity) {
    size_t used = capacity ? atomic_fetch_sub(&used_bytes, capacity) - capacity : 0;
    if (!capacity || atomic_flag_test_and_set(&busy)) {
        fr_free(block);
        return;
    }
    if (kept_count == MOST_BLOCKS) fr_free(remove_kept(0));
    if (capacity <= SPARE_BYTES / 4 || capacity <= used / 4) {
        kept[kept_count++] = (kept_block){block, capacity};
        kept_bytes += capacity;
    } else {
        fr_free(block);
    }
    while (kept_bytes > SPARE_BYTES && kept_bytes > used) fr_free(remove_kept(0));
    atomic_flag_clear(&busy);
}

__attribute__((destructor)) void fr_recycler_drain(void) {
    if (atomic_flag_test_and_set(&busy)) return;
    while (kept_count) fr_free(remove_kept(kept_count - 1));
    atomic_flag_clear(&busy);
}

#include "base/recycler.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>

#include "base/memory.h"

#define SMALLEST ((size_t)32 << 10)
#define LARGEST ((size_t)256 << 20)
// This much may always be kept, in blocks of up to a quarter of it. Beyond that, no more is kept than is in use.
#define SPARE_BYTES ((size_t)64 << 20)
#define MOST_BLOCKS 512
#define MOST_SHELF_BYTES ((size_t)256 << 20)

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

// ---- Shelves, whose locks are try-locks too ----

static _Thread_local fr_shelf_visit *current_visit;

static void *remove_shelved(fr_shelf *shelf, size_t index) {
    void *memory = shelf->blocks[index].memory;
    shelf->bytes -= shelf->blocks[index].capacity;
    shelf->blocks[index] = shelf->blocks[--shelf->count];
    return memory;
}

// The calling thread's shelf, locked, or NULL.
static fr_shelf *lock_shelf_for(size_t capacity) {
    fr_shelf *shelf = capacity > SPARE_BYTES / 4 && current_visit ? current_visit->shelf : NULL;
    return shelf && !atomic_flag_test_and_set(&shelf->busy) ? shelf : NULL;
}

static void *take_shelved(size_t capacity) {
    fr_shelf *shelf = lock_shelf_for(capacity);
    if (!shelf) return NULL;
    size_t at = 0;
    while (at < shelf->count && shelf->blocks[at].capacity != capacity) at++;
    void *block = at < shelf->count ? remove_shelved(shelf, at) : NULL;
    atomic_flag_clear(&shelf->busy);
    return block;
}

static bool shelve(void *block, size_t capacity) {
    fr_shelf *shelf = lock_shelf_for(capacity);
    const bool fits = shelf && shelf->count < FR_SHELF_BLOCKS && shelf->bytes + capacity <= current_visit->limit;
    if (fits) {
        shelf->blocks[shelf->count++] = (fr_shelved){block, capacity, shelf->clock++};
        shelf->bytes += capacity;
    }
    if (shelf) atomic_flag_clear(&shelf->busy);
    return fits;
}

static void free_shelved_before(fr_shelf *shelf, uint64_t time) {
    if (!time || atomic_flag_test_and_set(&shelf->busy)) return;
    for (size_t at = shelf->count; at-- > 0;) {
        if (shelf->blocks[at].time < time) fr_free(remove_shelved(shelf, at));
    }
    atomic_flag_clear(&shelf->busy);
}

void fr_shelf_enter(fr_shelf_visit *visit, fr_shelf *shelf, size_t limit) {
    if (!shelf->was_visited) {
        shelf->was_visited = true;
        limit = 0;
    }
    *visit = (fr_shelf_visit){shelf, limit < MOST_SHELF_BYTES ? limit : MOST_SHELF_BYTES, shelf->clock, current_visit};
    current_visit = visit;
}

void fr_shelf_leave(const fr_shelf_visit *visit) {
    current_visit = visit->outer;
    free_shelved_before(visit->shelf, visit->start);
}

void fr_shelf_clear(fr_shelf *shelf) {
    free_shelved_before(shelf, UINT64_MAX);
}

// ---- Taking and giving ----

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
    void *block = take_shelved(bytes);
    if (!block) block = reuse_or_allocate(bytes);
    if (block) used_bytes += bytes;
    return block;
}

// A decoder's loop holds one cache while it gives back the one before, which is the memory for the next.
void fr_recycler_give(void *block, size_t capacity) {
    size_t used = capacity ? atomic_fetch_sub(&used_bytes, capacity) - capacity : 0;
    if (shelve(block, capacity)) return;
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

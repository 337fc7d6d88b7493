// A free list of large blocks, for the next run's outputs. malloc returns such blocks to the kernel when they are
// freed, and faulting their pages in again can cost more than computing their contents.
#ifndef FR_BASE_RECYCLER_H
#define FR_BASE_RECYCLER_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

// Allocates like fr_alloc_aligned, and sets `capacity` to the value that fr_recycler_give must be passed.
void *fr_recycler_take(size_t bytes, size_t *capacity);
// Keeps the block for reuse, or frees it if `capacity` is 0.
void fr_recycler_give(void *block, size_t capacity);
// Frees all that is kept, which is at most 64 MiB or as much as is in use.
void fr_recycler_drain(void);

#define FR_SHELF_BLOCKS 16

typedef struct fr_shelved {
    void *memory;
    size_t capacity;
    uint64_t time;
} fr_shelved;

// A session's own list, for blocks that its runs give back and that are too large for the process to keep. A block
// stays only while each run uses it. A zeroed shelf is empty.
typedef struct fr_shelf {
    atomic_flag busy;
    atomic_bool was_visited;
    _Atomic uint64_t clock; // counts the blocks that were put there
    size_t count, bytes;
    fr_shelved blocks[FR_SHELF_BLOCKS];
} fr_shelf;

typedef struct fr_shelf_visit {
    fr_shelf *shelf;
    size_t limit;
    uint64_t start;
    struct fr_shelf_visit *outer;
} fr_shelf_visit;

// Between these two, the calling thread takes from the shelf and fills it, up to `limit` bytes or 256 MiB. Leaving
// frees the blocks that have lain there all the while. The first visit keeps nothing: that run prepares weights, and it
// may be the only one.
void fr_shelf_enter(fr_shelf_visit *visit, fr_shelf *shelf, size_t limit);
void fr_shelf_leave(const fr_shelf_visit *visit);
void fr_shelf_clear(fr_shelf *shelf);

#endif

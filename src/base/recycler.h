// A free list of large blocks, for the next run's outputs. malloc returns such blocks to the kernel when they are
// freed, and faulting their pages in again can cost more than computing their contents.
#ifndef FR_BASE_RECYCLER_H
#define FR_BASE_RECYCLER_H

#include <stddef.h>

// Allocates like fr_alloc_aligned, and sets `capacity` to the value that fr_recycler_give must be passed.
void *fr_recycler_take(size_t bytes, size_t *capacity);
// Keeps the block for reuse, or frees it if `capacity` is 0.
void fr_recycler_give(void *block, size_t capacity);
// Frees all that is kept, which is at most 64 MiB or as much as is in use.
void fr_recycler_drain(void);

#endif

// Keeps a few large blocks for the next run's outputs. The C library returns such blocks to the system, and
// faulting their pages in again can cost more than computing what goes in them.
#ifndef FR_BASE_RECYCLER_H
#define FR_BASE_RECYCLER_H

#include <stddef.h>

// As fr_alloc_aligned. Sets `capacity` to what fr_recycler_give must be told.
void *fr_recycler_take(size_t bytes, size_t *capacity);
// With a capacity of 0 it is fr_free.
void fr_recycler_give(void *block, size_t capacity);
// Frees all that is kept, which is at most 64 MiB.
void fr_recycler_drain(void);

#endif

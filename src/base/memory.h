// Every allocation of the library goes through here, so that tests can inject failures. Sizes are checked for overflow,
// a size of 0 still gives a pointer, and NULL always means failure.
#ifndef FR_BASE_MEMORY_H
#define FR_BASE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FR_ALIGNMENT 64
#define FR_HUGE_PAGE ((size_t)2 << 20)

// Like calloc, this zeroes the memory.
void *fr_alloc(size_t count, size_t size);
void *fr_realloc(void *memory, size_t count, size_t size);
char *fr_strdup(const char *text);
void fr_free(void *memory);
// Not zeroed, and aligned to FR_ALIGNMENT. Freed by fr_free.
void *fr_alloc_aligned(size_t bytes);
// Zeroed whole pages, huge where the system allows, that go back to the system when freed.
void *fr_pages_alloc(size_t bytes);
void fr_pages_free(void *pages, size_t bytes);

// For tests: lets `count` allocations succeed and fails the next one only. A negative count fails none. Returns whether
// the failure that the previous call asked for had not happened yet.
bool fr_fail_allocation_after(int64_t count);

// Memory that is freed all at once. A zeroed struct is an empty arena.
typedef struct fr_arena {
    struct fr_arena_block *blocks;
    char *next, *end;
    size_t bytes; // held in all blocks
} fr_arena;

// Zeroed, and aligned for any scalar.
void *fr_arena_alloc(fr_arena *arena, size_t count, size_t size);
void *fr_arena_copy(fr_arena *arena, const void *source, size_t count, size_t size);
// Copies `length` bytes and adds a NUL.
char *fr_arena_string(fr_arena *arena, const char *bytes, size_t length);
char *fr_arena_format(fr_arena *arena, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Makes room for this many more bytes in one block, when the total is known ahead.
bool fr_arena_reserve(fr_arena *arena, size_t bytes);
// Forgets the allocations but keeps one block for reuse.
void fr_arena_reset(fr_arena *arena);
void fr_arena_free(fr_arena *arena);

// A growing array. A zeroed struct is an empty list.
#define FR_LIST(type)           \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

// Appends and gives true, or gives false if there is no memory. With a NULL arena, the items are on the heap
// and fr_free frees them.
#define FR_PUSH(arena, list, item)                                                                                     \
    (((list).count < (list).capacity || fr_list_grow(arena, &(list).items, &(list).capacity, sizeof *(list).items)) && \
     ((list).items[(list).count] = (item), ++(list).count))

bool fr_list_grow(fr_arena *arena, void *items_pointer, size_t *capacity, size_t item_size);

#endif

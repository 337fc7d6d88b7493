// Tying a resource that is not an arena's memory, such as a library's object, to the life of an arena.
#ifndef FR_BASE_ARENA_CLEANUP_H
#define FR_BASE_ARENA_CLEANUP_H

#include "base/memory.h"

// Has `release` called when the arena is next reset or freed, while its memory can still be read. Returns false if
// there is no memory, and then it is not called.
bool fr_arena_add_cleanup(fr_arena *arena, void (*release)(void *resource), void *resource);

#endif

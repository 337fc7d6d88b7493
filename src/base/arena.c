// Arenas, and the lists that grow in them.
#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/arena_cleanup.h"
#include "base/budget.h"
#include "base/memory.h"

#define FIRST_BLOCK ((size_t)1 << 10)
#define LARGEST_BLOCK ((size_t)1 << 20)
#define SCALAR_ALIGNMENT alignof(max_align_t)

typedef struct fr_arena_block {
    struct fr_arena_block *older;
    size_t size; // 0 if the block holds a cleanup, which the newest block never does
    max_align_t data[];
} fr_arena_block;

typedef struct cleanup {
    void (*release)(void *resource);
    void *resource;
} cleanup;

static fr_arena_block *add_block(fr_arena *arena, fr_arena_block **link, size_t size) {
    fr_arena_block *block = fr_budget_allows(arena->bytes + size) ? fr_realloc(NULL, 1, sizeof *block + size) : NULL;
    if (!block) return NULL;
    block->older = *link;
    block->size = size;
    *link = block;
    arena->bytes += size;
    return block;
}

static size_t room(const fr_arena *arena) {
    return (uintptr_t)arena->end - (uintptr_t)arena->next;
}

static size_t aligned(size_t bytes) {
    return (bytes + SCALAR_ALIGNMENT - 1) / SCALAR_ALIGNMENT * SCALAR_ALIGNMENT;
}

bool fr_arena_reserve(fr_arena *arena, size_t bytes) {
    if (bytes <= room(arena)) return true;
    fr_arena_block *block = bytes < SIZE_MAX / 2 ? add_block(arena, &arena->blocks, aligned(bytes)) : NULL;
    if (!block) return false;
    arena->next = (char *)block->data;
    arena->end = arena->next + block->size;
    return true;
}

// Allocates without zeroing.
static void *take(fr_arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes >= SIZE_MAX / 2) return NULL;
    bytes = aligned(bytes ? bytes : 1);
    if (bytes > room(arena)) {
        size_t usual = arena->bytes < FIRST_BLOCK ? FIRST_BLOCK : arena->bytes / 2 + FIRST_BLOCK;
        if (usual > LARGEST_BLOCK) usual = LARGEST_BLOCK;
        if (bytes > usual / 2 && arena->blocks) { // a separate block, so the current one's room is not lost
            fr_arena_block *block = add_block(arena, &arena->blocks->older, bytes);
            return block ? block->data : NULL;
        }
        if (!fr_arena_reserve(arena, bytes > usual ? bytes : usual)) return NULL;
    }
    void *memory = arena->next;
    arena->next += bytes;
    return memory;
}

void *fr_arena_alloc(fr_arena *arena, size_t count, size_t size) {
    void *memory = take(arena, count, size);
    return memory ? memset(memory, 0, count * size) : NULL;
}

void *fr_arena_copy(fr_arena *arena, const void *source, size_t count, size_t size) {
    void *copy = take(arena, count, size);
    if (copy && count && size) memcpy(copy, source, count * size);
    return copy;
}

char *fr_arena_string(fr_arena *arena, const char *bytes, size_t length) {
    char *copy = length < SIZE_MAX ? take(arena, length + 1, 1) : NULL;
    if (!copy) return NULL;
    if (length) memcpy(copy, bytes, length);
    copy[length] = '\0';
    return copy;
}

char *fr_arena_format(fr_arena *arena, const char *format, ...) {
    char short_text[256];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(short_text, sizeof short_text, format, arguments);
    va_end(arguments);
    if (length < 0) return NULL;
    if ((size_t)length < sizeof short_text) return fr_arena_string(arena, short_text, (size_t)length);

    char *text = take(arena, (size_t)length + 1, 1);
    if (!text) return NULL;
    va_start(arguments, format);
    vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return text;
}

bool fr_arena_add_cleanup(fr_arena *arena, void (*release)(void *resource), void *resource) {
    fr_arena_block *block =
        fr_arena_reserve(arena, 1) ? add_block(arena, &arena->blocks->older, sizeof(cleanup)) : NULL;
    if (!block) return false;
    block->size = 0;
    memcpy(block->data, &(cleanup){release, resource}, sizeof(cleanup));
    return true;
}

static void free_blocks(fr_arena_block *block) {
    for (const fr_arena_block *each = block; each; each = each->older) {
        if (each->size) continue;
        cleanup task;
        memcpy(&task, each->data, sizeof task);
        task.release(task.resource);
    }
    while (block) {
        fr_arena_block *older = block->older;
        fr_free(block);
        block = older;
    }
}

void fr_arena_reset(fr_arena *arena) {
    fr_arena_block *kept = arena->blocks;
    if (!kept) return;
    free_blocks(kept->older);
    kept->older = NULL;
    *arena = (fr_arena){kept, (char *)kept->data, (char *)kept->data + kept->size, kept->size};
}

void fr_arena_free(fr_arena *arena) {
    free_blocks(arena->blocks);
    *arena = (fr_arena){0};
}

bool fr_list_grow(fr_arena *arena, void *items_pointer, size_t *capacity, size_t item_size) {
    void *items;
    memcpy(&items, items_pointer, sizeof items);
    size_t larger = *capacity ? *capacity * 2 : 4;
    void *grown = arena ? take(arena, larger, item_size) : fr_realloc(items, larger, item_size);
    if (!grown) return false;
    if (arena && *capacity) memcpy(grown, items, *capacity * item_size);
    memcpy(items_pointer, &grown, sizeof grown);
    *capacity = larger;
    return true;
}

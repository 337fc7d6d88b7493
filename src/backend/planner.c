// Sweeps the steps in order, giving each buffer the smallest gap that fits, so that the memory a step writes has
// usually just been read and is still in the cache.
#include "backend/planner.h"

#include <string.h>

#include "base/memory.h"
#include "base/numbers.h"

typedef struct gap {
    int64_t begin, end;
} gap;

// The gaps are in order of address and never touch. All that lies past `top` is free too.
typedef struct free_space {
    gap *gaps;
    size_t count;
    int64_t top, peak;
} free_space;

static void remove_gap(free_space *space, size_t index) {
    memmove(&space->gaps[index], &space->gaps[index + 1], (--space->count - index) * sizeof(gap));
}

static int64_t take(free_space *space, int64_t bytes) {
    gap *best = NULL;
    for (gap *g = space->gaps; g < space->gaps + space->count; g++)
        if (g->end - g->begin >= bytes && (!best || g->end - g->begin < best->end - best->begin)) best = g;
    if (!best) {
        space->top += bytes;
        space->peak = fr_max(space->peak, space->top);
        return space->top - bytes;
    }
    int64_t offset = best->begin;
    best->begin += bytes;
    if (best->begin == best->end) remove_gap(space, best - space->gaps);
    return offset;
}

static void give_back(free_space *space, gap freed) {
    size_t at = space->count;
    while (at > 0 && space->gaps[at - 1].begin > freed.begin) at--;
    if (at < space->count && space->gaps[at].begin == freed.end) {
        freed.end = space->gaps[at].end;
        remove_gap(space, at);
    }
    if (at > 0 && space->gaps[at - 1].end == freed.begin) {
        freed.begin = space->gaps[--at].begin;
        remove_gap(space, at);
    }
    if (freed.end == space->top) {
        space->top = freed.begin;
        return;
    }
    memmove(&space->gaps[at + 1], &space->gaps[at], (space->count++ - at) * sizeof(gap));
    space->gaps[at] = freed;
}

// The buffers that begin, or end, at each step, as linked lists of their indices plus one.
typedef struct step_lists {
    size_t *head, *next;
} step_lists;

static void add_to_step(step_lists *lists, size_t step, size_t buffer) {
    lists->next[buffer] = lists->head[step];
    lists->head[step] = buffer + 1;
}

static fr_status sweep(fr_arena *arena, fr_lifetime *buffers, size_t count, size_t step_count, int64_t *arena_bytes) {
    size_t *links = fr_arena_alloc(arena, 2 * (count + step_count), sizeof *links);
    free_space space = {.gaps = fr_arena_alloc(arena, count + 1, sizeof(gap))};
    FR_NEED(links && space.gaps);
    step_lists born = {links, links + step_count};
    step_lists dying = {born.next + count, born.next + count + step_count};
    for (size_t i = count; i-- > 0;) {
        buffers[i].offset = 0;
        if (!buffers[i].bytes) continue;
        add_to_step(&born, buffers[i].first_step, i);
        add_to_step(&dying, buffers[i].last_step, i);
    }
    for (size_t step = 0; step < step_count; step++) {
        for (size_t i = born.head[step]; i; i = born.next[i - 1]) {
            if (buffers[i - 1].bytes > INT64_MAX / 2 - space.top) return fr_out_of_memory();
            buffers[i - 1].offset = take(&space, fr_round_up(buffers[i - 1].bytes, FR_ALIGNMENT));
        }
        for (size_t i = dying.head[step]; i; i = dying.next[i - 1]) {
            const fr_lifetime *buffer = &buffers[i - 1];
            give_back(&space, (gap){buffer->offset, buffer->offset + fr_round_up(buffer->bytes, FR_ALIGNMENT)});
        }
    }
    *arena_bytes = space.peak;
    return NULL;
}

fr_status fr_plan_memory(fr_lifetime *buffers, size_t count, size_t step_count, int64_t *arena_bytes) {
    fr_arena arena = {0};
    fr_status status = sweep(&arena, buffers, count, step_count, arena_bytes);
    fr_arena_free(&arena);
    return status;
}

// Pages are cut from slabs of address space. A page is seldom a whole number of the system's huge pages, but a slab is
// large enough to be made of them, and only the part of it that has been written is resident.
#include "generate/page_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/monitor.h"
#include "base/numbers.h"

#define SLAB_BYTES ((int64_t)64 << 20)
#define MOST_SLAB_PAGES 32

typedef struct fr_slab {
    fr_page_pool *pool;
    struct fr_slab *next;
    char *memory;
    uint64_t taken; // a bit for each page
    fr_page pages[MOST_SLAB_PAGES];
} fr_slab;

struct fr_page_pool {
    size_t page_bytes; // a multiple of the system's page, so that each can be given back alone
    int slab_pages;
    fr_monitor monitor; // guards the rest, and each slab's `next` and `taken`
    fr_slab *slabs;
    size_t taken_count;
};

fr_status fr_page_pool_create(size_t page_bytes, fr_page_pool **pool) {
    FR_NEED(*pool = fr_alloc(1, sizeof **pool));
    int64_t bytes = fr_round_up(fr_max((int64_t)page_bytes, 1), sysconf(_SC_PAGESIZE));
    (*pool)->page_bytes = (size_t)bytes;
    (*pool)->slab_pages = (int)fr_clamp(SLAB_BYTES / bytes, 1, MOST_SLAB_PAGES);
    fr_monitor_init(&(*pool)->monitor);
    return NULL;
}

void fr_page_pool_free(fr_page_pool *pool) {
    if (!pool) return;
    fr_monitor_destroy(&pool->monitor);
    fr_free(pool);
}

size_t fr_page_pool_bytes(fr_page_pool *pool) {
    if (!pool) return 0;
    fr_monitor_enter(&pool->monitor);
    size_t bytes = pool->taken_count * pool->page_bytes;
    fr_monitor_leave(&pool->monitor);
    return bytes;
}

static size_t slab_bytes(const fr_page_pool *pool) {
    return pool->page_bytes * (size_t)pool->slab_pages;
}

// Takes the first free page, after adding `spare` (which may be NULL) to the pool. Returns NULL if there is none.
static fr_page *take_free_page(fr_page_pool *pool, fr_slab *spare) {
    fr_monitor_enter(&pool->monitor);
    if (spare) spare->next = pool->slabs, pool->slabs = spare;
    fr_slab *slab = pool->slabs;
    while (slab && __builtin_ctzll(~slab->taken) == pool->slab_pages) slab = slab->next;
    fr_page *page = NULL;
    if (slab) {
        int index = __builtin_ctzll(~slab->taken);
        slab->taken |= UINT64_C(1) << index;
        pool->taken_count++;
        page = &slab->pages[index];
        *page = (fr_page){1, slab->memory + (size_t)index * pool->page_bytes, slab};
    }
    fr_monitor_leave(&pool->monitor);
    return page;
}

fr_status fr_page_take(fr_page_pool *pool, fr_page **page) {
    if ((*page = take_free_page(pool, NULL))) return NULL;
    fr_slab *slab = fr_alloc(1, sizeof *slab);
    if (slab) *slab = (fr_slab){.pool = pool, .memory = fr_pages_alloc(slab_bytes(pool))};
    if (!slab || !slab->memory) {
        fr_free(slab);
        return fr_context(fr_out_of_memory(), "a page of the cache, of %zu bytes", pool->page_bytes);
    }
    *page = take_free_page(pool, slab);
    return NULL;
}

fr_status fr_page_copy(const fr_page *page, fr_page **copy) {
    FR_TRY(fr_page_take(page->slab->pool, copy));
    memcpy((*copy)->memory, page->memory, page->slab->pool->page_bytes);
    return NULL;
}

void fr_page_release(fr_page *page) {
    if (!page || atomic_fetch_sub_explicit(&page->references, 1, memory_order_acq_rel) != 1) return;
    fr_slab *slab = page->slab;
    fr_page_pool *pool = slab->pool;
    // This leaves zeros for the next taker. It fails for memory that the process has locked.
    if (madvise(page->memory, pool->page_bytes, MADV_DONTNEED) != 0) memset(page->memory, 0, pool->page_bytes);

    fr_monitor_enter(&pool->monitor);
    slab->taken &= ~(UINT64_C(1) << (page - slab->pages));
    pool->taken_count--;
    bool is_empty = !slab->taken;
    fr_slab **link = &pool->slabs;
    while (is_empty && *link != slab) link = &(*link)->next;
    if (is_empty) *link = slab->next;
    fr_monitor_leave(&pool->monitor);
    if (!is_empty) return;
    fr_pages_free(slab->memory, slab_bytes(pool));
    fr_free(slab);
}

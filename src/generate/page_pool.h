// The memory of paged caches. Any thread may take, share and release pages.
#ifndef FR_GENERATE_PAGE_POOL_H
#define FR_GENERATE_PAGE_POOL_H

#include <stdatomic.h>

#include "base/status.h"

typedef struct fr_page_pool fr_page_pool;

// FR_PAGE_POSITIONS positions of every tensor of a cache; see graph/paged_cache.h.
typedef struct fr_page {
    atomic_int references;
    char *memory;
    struct fr_slab *slab;
} fr_page;

fr_status fr_page_pool_create(size_t page_bytes, fr_page_pool **pool);
// Every page must have been released.
void fr_page_pool_free(fr_page_pool *pool);
// The bytes of the pages that are in use. `pool` may be NULL.
size_t fr_page_pool_bytes(fr_page_pool *pool);

// A page of zeros. It takes no memory until it is written.
fr_status fr_page_take(fr_page_pool *pool, fr_page **page);
// A new page with the contents of this one.
fr_status fr_page_copy(const fr_page *page, fr_page **copy);
// The last release gives the memory back to the system.
void fr_page_release(fr_page *page);

static inline fr_page *fr_page_retain(fr_page *page) {
    atomic_fetch_add_explicit(&page->references, 1, memory_order_relaxed);
    return page;
}

// Only a page that is not shared may be written.
static inline bool fr_page_is_shared(const fr_page *page) {
    return atomic_load_explicit(&page->references, memory_order_acquire) > 1;
}

#endif

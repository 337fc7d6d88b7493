#include "cpu/guard_pages.h"

#ifdef FR_ADDRESS_SANITIZER

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/numbers.h"

// The bytes of the mapping that come before its guard page.
static size_t usable_bytes(size_t bytes) {
    return fr_round_up((int64_t)bytes + FR_ALIGNMENT, getpagesize());
}

static size_t offset_of(size_t bytes) {
    return usable_bytes(bytes) - fr_round_up((int64_t)bytes, FR_ALIGNMENT);
}

// This bypasses Ferrule's allocator, so that tests which count or fail allocations see the same ones in every build.
void *fr_cpu_guarded_alloc(size_t bytes) {
    char *pages =
        mmap(NULL, usable_bytes(bytes) + getpagesize(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return NULL;
    mprotect(pages + usable_bytes(bytes), getpagesize(), PROT_NONE);
    ASAN_POISON_MEMORY_REGION(pages, usable_bytes(bytes));
    ASAN_UNPOISON_MEMORY_REGION(pages + offset_of(bytes), bytes);
    return pages + offset_of(bytes);
}

void fr_cpu_guarded_limit(void *buffer, size_t used, size_t bytes) {
    ASAN_POISON_MEMORY_REGION(buffer, bytes);
    ASAN_UNPOISON_MEMORY_REGION(buffer, used);
}

void fr_cpu_guarded_free(void *buffer, size_t bytes) {
    if (!buffer) return;
    char *pages = (char *)buffer - offset_of(bytes);
    ASAN_UNPOISON_MEMORY_REGION(pages, usable_bytes(bytes));
    munmap(pages, usable_bytes(bytes) + getpagesize());
}

#endif

#include "base/memory.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ferrule/ferrule.h"

// No machine has more memory than this, and adding a few sizes of up to this cannot overflow.
#define MAX_ALLOCATION ((size_t)1 << 46)

static atomic_int_least64_t allocations_until_failure = -1;

bool fr_fail_allocation_after(int64_t count) {
    return atomic_exchange(&allocations_until_failure, count) >= 0;
}

// Returns the bytes to allocate, which is at least 1; or 0 if the size is too large or a test has asked for a failure.
static size_t admit(size_t count, size_t size) {
    if (atomic_load_explicit(&allocations_until_failure, memory_order_relaxed) >= 0 &&
        atomic_fetch_sub(&allocations_until_failure, 1) == 0) {
        return 0;
    }
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > MAX_ALLOCATION) return 0;
    return bytes ? bytes : 1;
}

void *fr_alloc(size_t count, size_t size) {
    size_t bytes = admit(count, size);
    return bytes ? calloc(1, bytes) : NULL;
}

void *fr_realloc(void *memory, size_t count, size_t size) {
    size_t bytes = admit(count, size);
    return bytes ? realloc(memory, bytes) : NULL;
}

char *fr_strdup(const char *text) {
    size_t size = strlen(text) + 1;
    char *copy = fr_realloc(NULL, size, 1);
    return copy ? memcpy(copy, text, size) : NULL;
}

void fr_free(void *memory) {
    free(memory);
}

void ferrule_string_free(char *text) {
    fr_free(text);
}

void *fr_alloc_aligned(size_t bytes) {
    void *memory;
    bytes = admit(bytes, 1);
    return bytes && posix_memalign(&memory, FR_ALIGNMENT, bytes) == 0 ? memory : NULL;
}

static size_t whole_pages(size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return bytes ? (bytes + page - 1) / page * page : page;
}

void *fr_pages_alloc(size_t bytes) {
    if (!admit(bytes, 1)) return NULL;
    bytes = whole_pages(bytes);
    size_t slack = bytes >= FR_HUGE_PAGE ? FR_HUGE_PAGE : 0;
    char *mapped = mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return NULL;
    if (!slack) return mapped;

    size_t before = -(uintptr_t)mapped % FR_HUGE_PAGE;
    char *pages = mapped + before;
    if (before) munmap(mapped, before);
    munmap(pages + bytes, slack - before);
    madvise(pages, bytes, MADV_HUGEPAGE); // only advice: without it the pages are small
    return pages;
}

void fr_pages_free(void *pages, size_t bytes) {
    if (pages) munmap(pages, whole_pages(bytes));
}

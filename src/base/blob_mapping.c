#include "base/blob_mapping.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/lease.h"
#include "base/memory.h"
#include "base/numbers.h"

#define LEAST_PREFETCH_BYTES ((size_t)64 << 10)

typedef struct shared_page {
    void *page;
    size_t offset;
} shared_page;

struct fr_mapping {
    int descriptor;
    size_t size;
    fr_key checksum;
    fr_inode inode;
    char *view;
    bool only_shares; // the view is then only a fallback for reading a closed file
    FR_LIST(shared_page) shared;
    fr_lease lease;
    bool is_leased;
    atomic_bool is_lost;
};

fr_status fr_blob_read_exactly(const void *descriptor, int64_t offset, size_t size, void *bytes) {
    ssize_t got = fr_read_at(*(const int *)descriptor, offset, size, bytes);
    if (got < 0) return fr_system_error();
    return (size_t)got == size ? NULL : fr_error(FERRULE_INVALID_MODEL, "it is cut short");
}

static fr_status check_bytes(fr_read_fn read, const void *context, size_t size, fr_key checksum, void *into,
                             const fr_executor *executor) {
    fr_key sum;
    FR_TRY(fr_checksum_read(read, context, 0, size, into, executor, &sum));
    return fr_key_equal(sum, checksum) ? NULL : fr_error(FERRULE_INVALID_MODEL, "its checksum is wrong");
}

fr_status fr_blob_check_bytes(int descriptor, size_t size, fr_key checksum, void *into, const fr_executor *executor) {
    return check_bytes(fr_blob_read_exactly, &descriptor, size, checksum, into, executor);
}

// Maps part of a file at an address that is aligned to a huge page. Returns NULL on failure.
static char *map_aligned(int descriptor, size_t offset, size_t size) {
    char *room = mmap(NULL, size + FR_HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t before = -(uintptr_t)room % FR_HUGE_PAGE;
    if (mmap(room + before, size, PROT_READ, MAP_SHARED | MAP_FIXED, descriptor, offset) == MAP_FAILED) {
        munmap(room, size + FR_HUGE_PAGE);
        return NULL;
    }
    if (before) munmap(room, before);
    munmap(room + before + fr_round_up(size, getpagesize()), FR_HUGE_PAGE - before);
    madvise(room + before, size, MADV_HUGEPAGE); // only advice
    return room + before;
}

// Moves pages to `place` atomically, so that a concurrent reader sees either the old pages or the new ones. `pages` is
// unmapped even on failure.
static bool move_pages(void *pages, size_t size, void *place) {
    if (mremap(pages, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, place) != MAP_FAILED) return true;
    munmap(pages, size);
    return false;
}

// ---- Private copies ----

// Replaces each shared page with a private one, filled from `copy`. Each page of `copy` is freed once it is used, so
// that the weights are never in memory twice.
static fr_status unshare_pages(const fr_mapping *mapping, char *copy) {
    for (size_t i = 0; i < mapping->shared.count; i++) {
        const shared_page *shared = &mapping->shared.items[i];
        void *page = fr_pages_alloc(FR_HUGE_PAGE);
        FR_NEED(page);
        memcpy(page, copy + shared->offset, FR_HUGE_PAGE);
        madvise(copy + shared->offset, FR_HUGE_PAGE, MADV_DONTNEED);
        FR_NEED(move_pages(page, FR_HUGE_PAGE, shared->page));
    }
    return NULL;
}

// Reads the blob without dereferencing the view, which would raise SIGBUS if the file has already been truncated.
static fr_status read_file(const void *context, int64_t offset, size_t size, void *bytes) {
    const fr_mapping *mapping = context;
    if (fr_descriptor_is_on(mapping->descriptor, mapping->inode))
        return fr_blob_read_exactly(&mapping->descriptor, offset, size, bytes);
    return fr_copy_mapped(bytes, mapping->view + offset, size) ? NULL : fr_system_error();
}

fr_status fr_mapping_make_private(fr_mapping *mapping, const fr_executor *executor) {
    char *copy = fr_pages_alloc(mapping->size);
    FR_NEED(copy);
    fr_status status = check_bytes(read_file, mapping, mapping->size, mapping->checksum, copy, executor);
    if (!status && !mapping->only_shares)
        return move_pages(copy, mapping->size, mapping->view) ? NULL : fr_out_of_memory();
    if (!status) status = unshare_pages(mapping, copy);
    fr_pages_free(copy, mapping->size);
    return status;
}

static void replace_with_zeros(void *pages, size_t size) {
    (void)mmap(pages, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

// Runs when another process is about to write to the file. If no private copy can be made, the pages are replaced with
// zeros, so that runs in progress do not crash on a truncated file. fr_mapping_check then fails those runs.
static void rescue(void *context) {
    fr_mapping *mapping = context;
    bool is_used = !mapping->only_shares || mapping->shared.count;
    fr_status status = is_used ? fr_mapping_make_private(mapping, &(fr_executor){0}) : NULL;
    if (status) mapping->is_lost = true;
    if (status || mapping->only_shares) replace_with_zeros(mapping->view, mapping->size);
    ferrule_status_free(status);
    if (!status) return;
    for (size_t i = 0; i < mapping->shared.count; i++) replace_with_zeros(mapping->shared.items[i].page, FR_HUGE_PAGE);
}

fr_status fr_mapping_check(fr_mapping *mapping) {
    if (!mapping) return NULL;
    fr_lease_settle(&mapping->lease);
    if (!mapping->is_lost) return NULL;
    return fr_error(FERRULE_IO_ERROR, "a cache file in use was overwritten while this process was stopped or out of "
                                      "memory; open the model again");
}

// ---- Creating, using and freeing ----

fr_status fr_mapping_create(int descriptor, size_t size, fr_key checksum, bool viewed, fr_mapping **mapping) {
    fr_mapping *made = *mapping = fr_alloc(1, sizeof *made);
    if (!made) {
        close(descriptor);
        return fr_out_of_memory();
    }
    *made = (fr_mapping){descriptor, size, checksum, fr_descriptor_inode(descriptor), .only_shares = !viewed};
    made->view = map_aligned(descriptor, 0, size);
    if (!made->view) {
        fr_status status = fr_system_error();
        fr_mapping_free(made);
        *mapping = NULL;
        return status;
    }
    made->is_leased = fr_lease_take(&made->lease, descriptor, rescue, made);
    return NULL;
}

void fr_mapping_close_file(fr_mapping *mapping) {
    fr_descriptor_close(mapping->descriptor, mapping->inode);
    mapping->descriptor = -1;
}

void fr_mapping_free(fr_mapping *mapping) {
    if (!mapping) return;
    fr_lease_drop(&mapping->lease);
    if (mapping->view) munmap(mapping->view, mapping->size);
    fr_mapping_close_file(mapping);
    fr_free(mapping->shared.items);
    fr_free(mapping);
}

bool fr_mapping_is_leased(const fr_mapping *mapping) {
    return mapping->is_leased;
}

const void *fr_mapping_view(const fr_mapping *mapping) {
    return mapping->only_shares ? NULL : mapping->view;
}

// Faults the pages in. Unlike reading them, this raises no SIGBUS if the file has been truncated.
static void populate(char *bytes, size_t size) {
#ifdef MADV_POPULATE_READ
    size_t lead = (uintptr_t)bytes % getpagesize();
    if (size >= LEAST_PREFETCH_BYTES) madvise(bytes - lead, size + lead, MADV_POPULATE_READ);
#else
    (void)bytes, (void)size;
#endif
}

void fr_mapping_prefetch(const fr_mapping *mapping, size_t offset, size_t size) {
    if (mapping->is_leased) populate(mapping->view + offset, size);
}

fr_status fr_mapping_check_file(const fr_mapping *mapping, const fr_executor *executor) {
    // The kernel caches a file in huge pages if it is first read through a mapping, but not through pread. So the file
    // is faulted in through a temporary mapping before it is checked.
    char *pages = mapping->is_leased ? map_aligned(mapping->descriptor, 0, mapping->size) : NULL;
    fr_status status = NULL;
    for (size_t offset = 0; pages && offset < mapping->size && !status; offset += FR_HUGE_PAGE) {
        size_t size = fr_min(FR_HUGE_PAGE, mapping->size - offset);
        populate(pages + offset, size);
        madvise(pages + offset, size, MADV_DONTNEED);
        status = fr_check_cancelled(executor);
    }
    if (pages) munmap(pages, mapping->size);
    return status ? status : fr_blob_check_bytes(mapping->descriptor, mapping->size, mapping->checksum, NULL, executor);
}

// ---- Sharing ----

static long page_faults(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_minflt + usage.ru_majflt : 0;
}

// Tests whether a new mapping is backed by one huge page: if so, touching both its ends costs a single page fault.
static bool is_one_page(const volatile char *mapping) {
    long before = page_faults();
    (void)mapping[0];
    (void)mapping[FR_HUGE_PAGE - 1];
    return page_faults() == before + 1;
}

typedef struct sharing {
    fr_mapping *mapping;
    shared_page wanted;
    bool if_still_huge;
} sharing;

static void share_page(void *context) {
    const sharing *job = context;
    fr_mapping *mapping = job->mapping;
    size_t offset = job->wanted.offset;
    for (size_t i = 0; i < mapping->shared.count; i++) {
        size_t taken = mapping->shared.items[i].offset; // unshare_pages can use each byte of the copy only once
        if (offset < taken + FR_HUGE_PAGE && taken < offset + FR_HUGE_PAGE) return;
    }
    // The file's page is mapped at another address and checked there first, so that a failure changes nothing and
    // readers find it already faulted in.
    char *pages = map_aligned(mapping->descriptor, offset, FR_HUGE_PAGE);
    if (!pages) return;
    bool fits = (!job->if_still_huge || is_one_page(pages)) && memcmp(pages, job->wanted.page, FR_HUGE_PAGE) == 0;
    if (!fits || !FR_PUSH(NULL, mapping->shared, job->wanted)) {
        munmap(pages, FR_HUGE_PAGE);
    } else if (!move_pages(pages, FR_HUGE_PAGE, job->wanted.page)) {
        mapping->shared.count--;
    }
}

void fr_mapping_share_page(fr_mapping *mapping, size_t offset, const void *page, bool if_still_huge) {
    if (!mapping->only_shares || offset % getpagesize() || offset + FR_HUGE_PAGE > mapping->size) return;
    fr_lease_while_held(&mapping->lease, share_page, &(sharing){mapping, {(void *)page, offset}, if_still_huge});
}

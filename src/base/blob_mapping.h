// Maps a large cache file into memory, so that processes share its pages.
//
// Truncating a mapped file would crash the process with SIGBUS, and overwriting it would change results. So a file is
// mapped only while the process holds a lease on it (see lease.h). Before the kernel lets a writer in, the mapped pages
// are swapped for a private copy at the same addresses, while other threads go on reading them.
#ifndef FR_BASE_BLOB_MAPPING_H
#define FR_BASE_BLOB_MAPPING_H

#include "base/checksum.h"

typedef struct fr_mapping fr_mapping;

// Takes ownership of the descriptor, even on failure. The blob is the file's first `size` bytes, and the caller has yet
// to verify their checksum. If `viewed` is false, the mapping has no view and serves only fr_mapping_share_page.
fr_status fr_mapping_create(int descriptor, size_t size, fr_key checksum, bool viewed, fr_mapping **mapping);
// Pages that were given to fr_mapping_share_page must not be read afterwards.
void fr_mapping_free(fr_mapping *mapping);

// Returns false if the file could not be leased. The view may then be read only after fr_mapping_make_private.
bool fr_mapping_is_leased(const fr_mapping *mapping);
// Copies the blob into private memory. Returns FERRULE_INVALID_MODEL if its checksum is wrong.
fr_status fr_mapping_make_private(fr_mapping *mapping, const fr_executor *executor);
// Verifies the checksum without keeping a copy. Returns FERRULE_INVALID_MODEL if it is wrong.
fr_status fr_mapping_check_file(const fr_mapping *mapping, const fr_executor *executor);
// Closes the descriptor of a mapping that has no lease, and so needs no file once it has been copied or verified.
void fr_mapping_close_file(fr_mapping *mapping);
// Returns the blob's bytes, which are aligned to a huge page.
const void *fr_mapping_view(const fr_mapping *mapping);
// Faults in a part of the view with one system call, which is faster than a fault for each page.
void fr_mapping_prefetch(const fr_mapping *mapping, size_t offset, size_t size);

// Deduplicates memory between processes: replaces `page`, a huge page that other threads may be reading, with the
// file's own pages at `offset`. Nothing happens unless the file is leased and has the same bytes there. The page
// becomes read-only, and must stay mapped until fr_mapping_free. With `if_still_huge`, nothing happens unless the
// kernel maps the file with a huge page too, because weights are read more slowly from small pages.
void fr_mapping_share_page(fr_mapping *mapping, size_t offset, const void *page, bool if_still_huge);

// Fails if the bytes were lost, either because the lease timed out and the file was then changed, or because there was
// no memory for the private copy. Call it before reading, and again before trusting what was read. `mapping` may be
// NULL.
fr_status fr_mapping_check(fr_mapping *mapping);

// Reads exactly `size` bytes. An fr_read_fn whose context points to a descriptor.
fr_status fr_blob_read_exactly(const void *descriptor, int64_t offset, size_t size, void *bytes);
// Checks the file's first `size` bytes, and keeps them in `into` unless that is NULL.
fr_status fr_blob_check_bytes(int descriptor, size_t size, fr_key checksum, void *into, const fr_executor *executor);

#endif

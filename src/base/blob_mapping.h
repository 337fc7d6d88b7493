// A large blob's pages, mapped from its file so that processes share them. A file that is cut under a mapping kills
// the process, and one that is altered changes answers. So a file is mapped only under a lease, and before a writer is
// let in its pages give way to a private copy at the same addresses, while other threads go on reading.
#ifndef FR_BASE_BLOB_MAPPING_H
#define FR_BASE_BLOB_MAPPING_H

#include "base/checksum.h"

typedef struct fr_mapping fr_mapping;

// Takes the descriptor over, whether or not it succeeds. The blob is the file's first `size` bytes, whose checksum the
// caller has yet to check. Without `viewed` the mapping serves only fr_mapping_share_page.
fr_status fr_mapping_create(int descriptor, size_t size, fr_key checksum, bool viewed, fr_mapping **mapping);
// Pages that were shared must not be read afterwards.
void fr_mapping_free(fr_mapping *mapping);

// False if no lease could be had. Then the view may be read only after fr_mapping_make_private.
bool fr_mapping_is_leased(const fr_mapping *mapping);
// Reads the blob into memory. FERRULE_INVALID_MODEL if it is damaged.
fr_status fr_mapping_make_private(fr_mapping *mapping, const fr_effort *effort);
// Checks the file's bytes, and keeps none. FERRULE_INVALID_MODEL if they are damaged.
fr_status fr_mapping_check_file(const fr_mapping *mapping, const fr_effort *effort);
// For a mapping with no lease, which needs its file no more once that has been read or checked.
void fr_mapping_close_file(fr_mapping *mapping);
// At the start of a huge page.
const void *fr_mapping_view(const fr_mapping *mapping);
// Says that a part of the view is about to be read, so that its pages come in one step.
void fr_mapping_prefetch(const fr_mapping *mapping, size_t offset, size_t size);

// If the file is leased and has the same bytes at `offset`, puts its pages in the place of `page`, a huge page that
// other threads may be reading. It becomes read-only, and must stay mapped until fr_mapping_free. With `if_still_huge`
// it is left alone unless the system maps the file in huge pages too, since weights stream slower from small ones.
void fr_mapping_share_page(fr_mapping *mapping, size_t offset, const void *page, bool if_still_huge);

// Fails if the bytes are lost, because the lease lapsed and the file was changed, or no memory was left for the copy.
// Call it before reading, and again before trusting what was read. `mapping` may be NULL.
fr_status fr_mapping_check(fr_mapping *mapping);

// Reads exactly `size` bytes. An fr_read_fn whose context points to a descriptor.
fr_status fr_blob_read_exactly(const void *descriptor, int64_t offset, size_t size, void *bytes);
// Checks the file's first `size` bytes, and keeps them in `into` unless that is NULL.
fr_status fr_blob_check_bytes(int descriptor, size_t size, fr_key checksum, void *into, const fr_effort *effort);

#endif

// The disk cache's storage: a folder of checksummed files ("blobs"), each named by its key, which any number of threads
// and processes may share. A file is never modified, only replaced or removed. One that fails its check is removed.
#ifndef FR_BASE_BLOB_STORE_H
#define FR_BASE_BLOB_STORE_H

#include <sys/stat.h>

#include "base/atomic_file.h"
#include "base/blob_mapping.h"
#include "base/clock.h"
#include "base/memory.h"

// A blob below this size is read and verified each time that it is opened. A larger one is mapped where that is safe,
// and verified only once: a small "seal" file then records its fr_file_identity.
#define FR_MAPPED_BLOB_BYTES ((size_t)4 << 20)

typedef enum fr_blob_kind {
    FR_BLOB_WEIGHTS,
    FR_BLOB_ENGINE,
    FR_BLOB_INDEX,
    FR_BLOB_DIGEST,
    FR_BLOB_SEAL,    // internal: the fr_file_identity that a large blob had when it was verified
    FR_BLOB_PARTIAL, // internal: a file that is still being written
} fr_blob_kind;

typedef struct fr_blob_store {
    const char *folder;
    int64_t limit; // in bytes
} fr_blob_store;

// ---- Identities of files ----

// Hashes a file's inode, size and timestamps. The result changes whenever the contents do, provided that the file had
// settled (see below). It also changes at each reboot, so that bytes that come from the disk again are verified again.
fr_key fr_file_identity(const struct stat *file);
// Timestamps are coarse, so a file that changed a moment ago could change again without its ctime changing. The file
// has "settled" once that is no longer possible. Returns the nanoseconds until then, or 0.
int64_t fr_file_settles_in(int64_t changed_ns);
// Sleeps until the file has settled, if that takes only a few milliseconds. Returns whether it has settled.
bool fr_file_await_settling(int64_t changed_ns);

// ---- Reading: any error counts as a cache miss ----

typedef struct fr_blob {
    const void *bytes; // aligned to FR_ALIGNMENT; NULL in an empty struct
    size_t size;
    fr_mapping *mapping; // of a large blob; NULL if the bytes are on the heap
} fr_blob;

bool fr_blob_open(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_executor *executor,
                  fr_blob *blob);
// Verifies the blob as fr_blob_open does, but leaves `bytes` NULL. Its mapping is for fr_mapping_share_page.
bool fr_blob_open_to_share(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_executor *executor,
                           fr_blob *blob);
// Must not be called while holding an fr_monitor.
void fr_blob_close(fr_blob *blob);
// Does not verify the blob.
bool fr_blob_exists(const fr_blob_store *store, fr_key key, fr_blob_kind kind);

// ---- Writing ----

// A part of a blob that is to be written. Gaps between pieces are filled with zeros.
typedef struct fr_blob_piece {
    size_t offset, size;
    const void *bytes;
} fr_blob_piece;

// The pieces must be sorted by offset. Creates the folder if it is missing. The file is private to its owner, unless
// the folder is set up for sharing.
fr_status fr_blob_write(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_blob_piece *pieces,
                        size_t piece_count, const fr_executor *executor);
fr_status fr_blob_put(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const void *bytes, size_t size);

// Locks `key` against other threads and processes. The lock only avoids duplicate work, so the wait has a timeout,
// after which the caller goes on without it. Pass the result to fr_blob_store_unlock.
int fr_blob_store_lock(const fr_blob_store *store, fr_key key, const fr_executor *executor);
void fr_blob_store_unlock(int lock);

// ---- Maintenance: these leave the folder's other files alone ----

#define FR_BLOB_NAME_SIZE 64

typedef struct fr_blob_info {
    char name[FR_BLOB_NAME_SIZE];
    fr_blob_kind kind;
    int64_t bytes;
    int64_t used_ns; // since 1970
} fr_blob_info;

typedef FR_LIST(fr_blob_info) fr_blob_list;

const char *fr_blob_kind_name(fr_blob_kind kind);
void fr_blob_name(fr_key key, fr_blob_kind kind, char name[FR_BLOB_NAME_SIZE]);
// Lists the blobs, least recently used first. The caller frees `list->items`. A missing folder gives an empty list.
fr_status fr_blob_store_list(const fr_blob_store *store, fr_blob_list *list);
// Evicts the least recently used blobs until `incoming` more bytes fit within the limit. Also removes the partial files
// of writers that died.
fr_status fr_blob_store_make_room(const fr_blob_store *store, int64_t incoming);
fr_status fr_blob_store_clear(const fr_blob_store *store);

#endif

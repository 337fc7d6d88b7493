// A folder of checksummed files, named by keys, that any number of threads and processes may share. A file is
// never rewritten, only replaced or removed. A file that fails its check is removed.
#ifndef FR_BASE_BLOB_STORE_H
#define FR_BASE_BLOB_STORE_H

#include <sys/stat.h>

#include "base/atomic_file.h"
#include "base/blob_mapping.h"
#include "base/clock.h"
#include "base/memory.h"

// Smaller blobs are read and checked every time. Larger ones are mapped where that is safe, and then checked
// once for each identity.
#define FR_MAPPED_BLOB_BYTES ((size_t)4 << 20)

typedef enum fr_blob_kind {
    FR_BLOB_WEIGHTS,
    FR_BLOB_ENGINE,
    FR_BLOB_INDEX,
    FR_BLOB_DIGEST,
    FR_BLOB_SEAL,    // the store's own: the identity under which the large blob of this key passed its check
    FR_BLOB_PARTIAL, // the store's own: a file that is being written
} fr_blob_kind;

typedef struct fr_blob_store {
    const char *folder;
    int64_t limit; // in bytes
} fr_blob_store;

// ---- Identities of files ----

// Changes whenever a file's bytes do, given that it had settled. It also changes when the machine restarts, after
// which the bytes come from the disk again and deserve another look.
fr_key fr_file_identity(const struct stat *file);
// Timestamps are coarse, so a file that changed a moment ago could change again and keep them. This gives the
// nanoseconds until that is ruled out, or 0.
int64_t fr_file_settles_in(int64_t changed_ns);
// Sleeps until then, if that is a moment away, and says whether the file has settled.
bool fr_file_await_settling(int64_t changed_ns);

// ---- Reading: any fault is a miss ----

typedef struct fr_blob {
    const void *bytes; // aligned to FR_ALIGNMENT; NULL in an empty struct
    size_t size;
    fr_mapping *mapping; // of a large blob; NULL if the bytes are on the heap
} fr_blob;

bool fr_blob_open(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_effort *effort, fr_blob *blob);
// Checks the blob likewise, but gives no `bytes`. It is for fr_mapping_share_page.
bool fr_blob_open_to_share(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_effort *effort,
                           fr_blob *blob);
// Not within a monitor.
void fr_blob_close(fr_blob *blob);
// Without checking it.
bool fr_blob_exists(const fr_blob_store *store, fr_key key, fr_blob_kind kind);

// ---- Writing ----

// Bytes at an offset. What lies between two pieces is zero.
typedef struct fr_blob_piece {
    size_t offset, size;
    const void *bytes;
} fr_blob_piece;

// The pieces are in order. Makes the folder if need be. The file is private unless the folder is set up for sharing.
fr_status fr_blob_write(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_blob_piece *pieces,
                        size_t piece_count, const fr_effort *effort);
fr_status fr_blob_put(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const void *bytes, size_t size);

// Waits for other holders of `key`, but not for ever: the lock only saves repeated work. The result is for
// fr_blob_store_unlock.
int fr_blob_store_lock(const fr_blob_store *store, fr_key key, const fr_effort *effort);
void fr_blob_store_unlock(int lock);

// ---- Upkeep: these touch no file but the store's own ----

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
// The least recently used first, on the heap. A missing folder is empty.
fr_status fr_blob_store_list(const fr_blob_store *store, fr_blob_list *list);
// Removes the least recently used until `incoming` more bytes fit the limit, and what dead writers left.
fr_status fr_blob_store_make_room(const fr_blob_store *store, int64_t incoming);
fr_status fr_blob_store_clear(const fr_blob_store *store);

#endif

// Checksums of large runs of bytes. Each chunk is hashed with its number, and the results are added, so chunks
// can be taken in any order and on any thread. Bundles store these, so the rule must not change.
#ifndef FR_BASE_CHECKSUM_H
#define FR_BASE_CHECKSUM_H

#include <stdatomic.h>

#include "base/hash.h"
#include "base/pool.h"

#define FR_CHECKSUM_CHUNK ((size_t)256 << 10)

static inline size_t fr_checksum_chunk_count(int64_t size) {
    return ((size_t)size + FR_CHECKSUM_CHUNK - 1) / FR_CHECKSUM_CHUNK;
}

// Adds to `sum`, which starts as zero, the bytes that lie at `position` in the whole. `position` is a multiple of the
// chunk size, and so is `size`, except at the end of the whole.
void fr_checksum_add(fr_key *sum, size_t position, const void *bytes, size_t size);

// The threads that a long piece of work may use, and a flag that cancels it. With a zeroed struct, the work runs on the
// calling thread and cannot be cancelled.
typedef struct fr_executor {
    fr_pool *pool;
    int threads;
    const atomic_bool *stopping;
} fr_executor;

// Returns FERRULE_CANCELLED if `stopping` is set.
fr_status fr_check_cancelled(const fr_executor *executor);

// Reads bytes from somewhere. Several threads may call it at once.
typedef fr_status (*fr_read_fn)(const void *context, int64_t offset, size_t size, void *bytes);

// Reads `size` bytes from `offset` and sums them. They are kept in `into`, unless that is NULL.
fr_status fr_checksum_read(fr_read_fn read, const void *context, int64_t offset, size_t size, void *into,
                           const fr_executor *executor, fr_key *sum);
// Reads the first `size` bytes, and writes the checksum of each chunk to `chunk_sums`.
fr_status fr_checksum_chunks(fr_read_fn read, const void *context, size_t size, const fr_executor *executor,
                             fr_key *chunk_sums);
// Combines the checksums of the chunks into that of the whole.
fr_key fr_checksum_total(const fr_key *chunk_sums, size_t count);

#endif

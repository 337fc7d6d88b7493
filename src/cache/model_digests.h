// Decides when a model's files are hashed. The checksums identify the model in the disk tier, and let a session go on
// reading a file that was touched or saved again with the same bytes. The blob store remembers each file's checksums in
// a small entry, a note, so that a file is hashed only once.
#ifndef FR_CACHE_MODEL_DIGESTS_H
#define FR_CACHE_MODEL_DIGESTS_H

#include "base/blob_store.h"
#include "onnx/source.h"

// A model up to this size is always hashed on the request path, since that costs so little.
#define FR_SMALL_MODEL_BYTES ((int64_t)1 << 20)

int64_t fr_model_bytes(const fr_model *model);

// Call it when the model is opened. A file with a note needs no more work. A file that is small, or cannot be leased,
// is hashed now. Any other is leased, and then `leased` is set to say that fr_digests_learn must follow. `store` may be
// NULL.
fr_status fr_digests_begin(const fr_model *model, const fr_blob_store *store, const fr_executor *executor,
                           bool *leased);
// Whether fr_digests_learn still has work to do.
bool fr_digests_are_pending(const fr_model *model);
// Hashes the files that are not hashed yet and could still be written to, and ends their leases.
fr_status fr_digests_learn(const fr_model *model, const fr_executor *executor);
// Returns whether all the checksums are known. It is for the request path, so it hashes the remaining files only if
// they are small, or if the store has seen a similar model and so probably holds its prepared weights.
bool fr_digests_recall(const fr_model *model, const fr_blob_store *store, const fr_executor *executor);
// Hashes all that is left, and writes the notes.
fr_status fr_digests_complete(const fr_model *model, const fr_blob_store *store, const fr_executor *executor);
// The key of the model's contents, for this build of the library. All the checksums must be known.
fr_key fr_digests_key(const fr_model *model);

#endif

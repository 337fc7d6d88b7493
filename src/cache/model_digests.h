// When a model's files are hashed. Their checksums name the model in the disk tier, and let a session go on reading a
// file that has been touched or saved again. The store keeps notes of them, so a file is hashed once.
#ifndef FR_CACHE_MODEL_DIGESTS_H
#define FR_CACHE_MODEL_DIGESTS_H

#include "base/blob_store.h"
#include "onnx/source.h"

// Up to this much is hashed on the request path without asking whether it will pay.
#define FR_SMALL_MODEL_BYTES ((int64_t)1 << 20)

int64_t fr_model_bytes(const fr_model *model);

// On opening: finds the notes, and leases the other files, or hashes those that are small or cannot be leased. Sets
// `leased` if that leaves work for fr_digests_learn. `store` may be NULL.
fr_status fr_digests_begin(const fr_model *model, const fr_blob_store *store, const fr_effort *effort, bool *leased);
// Hashes the files that someone could change, and ends their leases.
fr_status fr_digests_learn(const fr_model *model, const fr_effort *effort);
// For the request path: hashes what is left if that is little, or if the store has seen a model like this one, so that
// the work is likely to save more. Says if all the sums are known.
bool fr_digests_recall(const fr_model *model, const fr_blob_store *store, const fr_effort *effort);
// Hashes all that is left, and writes the notes.
fr_status fr_digests_complete(const fr_model *model, const fr_blob_store *store, const fr_effort *effort);
// Names the model's contents, as this library reads them. All the sums must be known.
fr_key fr_digests_key(const fr_model *model);

#endif

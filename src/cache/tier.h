// The persistent tier: the cache folder on disk, and the bundle that the session came from. The store of prepared
// weights falls back on it, and it reads nothing until it is asked. Any failure to read counts as a miss.
#ifndef FR_CACHE_TIER_H
#define FR_CACHE_TIER_H

#include "backend/prepared.h"
#include "base/blob_store.h"
#include "cache/bundle_items.h"
#include "cache/model_digests.h"

typedef struct fr_tier fr_tier;

fr_status fr_tier_create(const fr_settings *settings, const fr_model *model, fr_prepared *prepared, fr_tier **tier);
// The prepared weights must not be used afterwards.
void fr_tier_free(fr_tier *tier);
// Call these two before any lookup. The pool's threads read files in parallel. The tier takes ownership of `bundled`.
void fr_tier_set_pool(fr_tier *tier, fr_pool *pool);
void fr_tier_set_bundle(fr_tier *tier, fr_bundled *bundled);
// Calls fr_digests_begin with the tier's folder and threads.
fr_status fr_tier_begin_digests(fr_tier *tier, bool *leased);
// NULL if there is none.
const fr_bundled *fr_tier_bundle(const fr_tier *tier);
// False if there is neither a folder nor a bundle.
bool fr_tier_is_on(const fr_tier *tier);

// Fails if prepared weights that were mapped have been lost; see fr_mapping_check. Call it before and after using them.
fr_status fr_tier_check(const fr_tier *tier);

// Whether the tier lists the engine. With `saved` it looks for bytes that the backend saved, and otherwise for a record
// that the engine can be replanned. Loading may still fail.
bool fr_tier_has_engine(fr_tier *tier, fr_key key, bool saved);
// The caller checks the blob's mapping once it has read the bytes, and closes it.
bool fr_tier_load_engine(fr_tier *tier, fr_key key, fr_blob *blob);

// ---- Writing: by one thread at a time, off the request path. The first fault is logged, and ends all writing. ----

// Hashes the model if that has not been done, and returns whether writing is allowed.
bool fr_tier_begin_writing(fr_tier *tier, const atomic_bool *stopping);
void fr_tier_write_engine(fr_tier *tier, fr_key key, const void *bytes, size_t size, const atomic_bool *stopping);
// Writes the prepared weights that are new, and notes engines that can be planned again from them.
void fr_tier_write_plans(fr_tier *tier, const fr_key *engines, size_t count, const atomic_bool *stopping);

#endif

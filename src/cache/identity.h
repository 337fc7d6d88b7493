// The facts that keys for the disk tier and for bundles are made of.
#ifndef FR_CACHE_IDENTITY_H
#define FR_CACHE_IDENTITY_H

#include "base/blob_store.h"
#include "onnx/model.h"
#include "partition/segment.h"

// Names this version of the library down to its source text, since layouts of prepared weights may change at any
// edit. It is the same for every program built from one tree.
fr_key fr_library_key(void);
// Names a segment on a device: its graph, the backend's version, the options that matter, and the processor.
fr_key fr_target_key(const fr_segment *segment, const ferrule_device *device);

// An fr_read_fn whose context is an fr_source.
fr_status fr_read_source(const void *source, int64_t offset, size_t size, void *bytes);

// The checksum of one of a model's files.
typedef struct fr_digest {
    fr_key sum;
    bool known;
    bool noted; // the store has it under the file's identity, or has no need to
} fr_digest;

// These take one digest for each of the model's sources, zeroed at first.

// For the request path: finds the digests that are cheap, being small or noted in the store. It computes the others
// only if the store has seen a model like this one, so that the work is likely to save more. Says if all are known.
bool fr_digests_recall(const fr_model *model, const fr_blob_store *store, const fr_effort *effort, fr_digest *digests);
// Computes those that are missing, and notes them in the store, which may be NULL.
fr_status fr_digests_complete(const fr_model *model, const fr_blob_store *store, const fr_effort *effort,
                              fr_digest *digests);
// Names the model's contents, as this library reads them.
fr_key fr_digests_key(const fr_model *model, const fr_digest *digests);

#endif

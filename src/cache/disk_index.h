// The disk tier's index for one model: where each prepared weight is stored, and which signatures had engines. A form
// is one prepared weight, such as a packed matrix. A pack is a cache file that holds the forms of one write.
#ifndef FR_CACHE_DISK_INDEX_H
#define FR_CACHE_DISK_INDEX_H

#include "backend/prepared.h"
#include "base/blob_store.h"
#include "base/map.h"

typedef struct fr_index_record {
    fr_key key;  // of a form, or of an engine that is planned again rather than loaded
    fr_key pack; // the blob that holds the form; zero for an engine
    uint64_t offset, size;
} fr_index_record;

// A zeroed struct is empty.
typedef struct fr_index {
    fr_blob blob;
    const fr_index_record *records; // oldest first
    size_t count;
    fr_map by_key;
} fr_index;

// If the index is missing, damaged or unreadable, the result is an empty one.
void fr_index_load(const fr_blob_store *store, fr_key model_key, fr_index *index);
void fr_index_free(fr_index *index);

static inline const fr_index_record *fr_index_find(const fr_index *index, fr_key key) {
    return fr_map_get(&index->by_key, key);
}

static inline bool fr_record_has_pack(const fr_index_record *record) {
    return !fr_key_equal(record->pack, (fr_key){0});
}

typedef struct fr_pack {
    fr_key key;
    bool is_sound; // false if it is missing or damaged
    fr_blob blob;
    struct fr_pack *next;
} fr_pack;

// The packs that have been asked for, each checked once. A zeroed struct is empty. It only grows, and any number of
// threads may read it and add to it at once.
typedef struct fr_pack_list {
    _Atomic(fr_pack *) first;
} fr_pack_list;

// Returns the pack with this key, and opens it if it is not in the list yet. Without `to_read` it is opened only so
// that its pages can be mapped. Returns NULL if there is no memory.
const fr_pack *fr_packs_open(fr_pack_list *packs, const fr_blob_store *store, fr_key key, bool to_read,
                             const fr_executor *executor);
// Calls fr_mapping_check for every pack in the list.
fr_status fr_packs_check(const fr_pack_list *packs);
void fr_packs_free(fr_pack_list *packs);
// Whether the pack, which may be NULL, has the record's bytes, and they are of this size.
bool fr_pack_holds(const fr_pack *pack, const fr_index_record *record, size_t size);

typedef struct fr_index_additions {
    fr_form_list forms; // they get sorted
    const fr_key *engines;
    size_t engine_count;
    bool always_share;
    fr_pack_list *sharing; // gets the packs that pages were taken from, which must stay open while those are read
} fr_index_additions;

// Adds the forms and engines that the model's index lacks, and writes those forms to a new pack. It then maps the
// packs' pages over the forms' private memory, so that processes share one copy. It does that only if it costs no
// speed, if another process wrote the pack, or if `always_share` is set. Fails with FERRULE_LIMIT_EXCEEDED if the forms
// do not fit in the store.
fr_status fr_index_update(const fr_blob_store *store, fr_key model_key, const fr_index_additions *additions,
                          const fr_executor *executor);

#endif

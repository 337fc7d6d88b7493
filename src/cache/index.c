#include "cache/index.h"

#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"

#define MAX_ENGINE_RECORDS 4096

void fr_index_load(const fr_blob_store *store, fr_key model_key, fr_index *index) {
    *index = (fr_index){0};
    if (!fr_blob_open(store, model_key, FR_BLOB_INDEX, &(fr_effort){0}, &index->blob)) return;
    index->records = index->blob.bytes;
    index->count = index->blob.size / sizeof *index->records;
    for (size_t i = 0; i < index->count; i++) {
        if (fr_map_put(&index->by_key, index->records[i].key, (void *)&index->records[i])) continue;
        fr_index_free(index);
        return;
    }
}

void fr_index_free(fr_index *index) {
    fr_blob_close(&index->blob);
    fr_map_free(&index->by_key);
    *index = (fr_index){0};
}

const fr_pack *fr_packs_find(const fr_pack_list *packs, fr_key key) {
    for (size_t i = 0; i < packs->count; i++) {
        if (fr_key_equal(packs->items[i].key, key)) return &packs->items[i];
    }
    return NULL;
}

const fr_pack *fr_packs_add(fr_pack_list *packs, fr_pack pack) {
    if (fr_packs_find(packs, pack.key) || !FR_PUSH(NULL, *packs, pack)) fr_blob_close(&pack.blob);
    return fr_packs_find(packs, pack.key);
}

void fr_packs_free(fr_pack_list *packs) {
    for (size_t i = 0; i < packs->count; i++) fr_blob_close(&packs->items[i].blob);
    fr_free(packs->items);
    *packs = (fr_pack_list){0};
}

bool fr_pack_holds(const fr_pack *pack, const fr_index_record *record, size_t size) {
    return pack && pack->blob.bytes && record->size == size && record->offset % FR_ALIGNMENT == 0 &&
           record->offset <= pack->blob.size && size <= pack->blob.size - record->offset;
}

typedef struct update {
    const fr_blob_store *store;
    const fr_effort *effort;
    fr_key model_key;
    fr_index old;
    fr_pack_list packs;
    FR_LIST(fr_blob_piece) pieces;    // of the new pack
    FR_LIST(fr_index_record) added;   // those of the pieces first
    FR_LIST(fr_index_record) records; // of the new index
} update;

static const fr_pack *open_pack(update *job, fr_key key) {
    const fr_pack *known = fr_packs_find(&job->packs, key);
    if (known) return known;
    fr_pack pack = {key};
    fr_blob_open(job->store, key, FR_BLOB_WEIGHTS, job->effort, &pack.blob);
    return fr_packs_add(&job->packs, pack);
}

// Says whether the store has the form, and if so shares its pages.
static bool share_form(update *job, const fr_index_record *record, const fr_form *form) {
    const fr_pack *pack = record ? open_pack(job, record->pack) : NULL;
    if (!fr_pack_holds(pack, record, form->size)) return false;
    if (form->size >= FR_PAGED_FORM_BYTES) fr_blob_share_pages(&pack->blob, record->offset, form->bytes, form->size);
    return true;
}

static fr_status lay_out_pack(update *job, const fr_form *forms, size_t form_count) {
    size_t end = 0;
    for (const fr_form *form = forms; form < forms + form_count; form++) {
        FR_TRY(fr_effort_check(job->effort));
        if (form->mapped || share_form(job, fr_index_find(&job->old, form->key), form)) continue;
        size_t offset = fr_round_up(end, form->size >= FR_PAGED_FORM_BYTES ? getpagesize() : FR_ALIGNMENT);
        FR_NEED(FR_PUSH(NULL, job->pieces, ((fr_blob_piece){offset, form->size, form->bytes})));
        FR_NEED(FR_PUSH(NULL, job->added, ((fr_index_record){form->key, {0}, offset, form->size})));
        end = offset + form->size;
    }
    return NULL;
}

static fr_status write_pack(update *job) {
    if (job->pieces.count == 0) return NULL;
    const fr_blob_piece *last = &job->pieces.items[job->pieces.count - 1];
    int64_t bytes = last->offset + last->size;
    if (bytes >= job->store->limit) {
        fr_log(FERRULE_LOG_INFO, "%lld bytes of prepared weights do not fit cache_dir_bytes", (long long)bytes);
        job->pieces.count = job->added.count = 0;
        return fr_error(FERRULE_LIMIT_EXCEEDED, "the weights are too large for the disk tier");
    }
    fr_key key = fr_key_bytes(job->model_key, job->added.items, job->added.count * sizeof *job->added.items);
    for (size_t i = 0; i < job->added.count; i++) job->added.items[i].pack = key;
    FR_TRY(fr_blob_store_make_room(job->store, bytes));
    return fr_blob_write(job->store, key, FR_BLOB_WEIGHTS, job->pieces.items, job->pieces.count, job->effort);
}

// The old records, less those of packs that are gone and the oldest of too many engines, then the new ones.
static fr_status write_index(update *job, size_t new_engines) {
    size_t engines = new_engines;
    for (size_t i = 0; i < job->old.count; i++) engines += fr_record_is_engine(&job->old.records[i]);
    fr_key pack = {0};
    bool pack_exists = false;
    for (const fr_index_record *record = job->old.records; record < job->old.records + job->old.count; record++) {
        if (fr_record_is_engine(record)) {
            if (engines-- > MAX_ENGINE_RECORDS) continue;
        } else {
            if (!fr_key_equal(pack, record->pack)) {
                // A pack that was just written again has new records.
                bool rewritten = job->pieces.count && fr_key_equal(record->pack, job->added.items[0].pack);
                pack_exists = !rewritten && fr_blob_exists(job->store, record->pack, FR_BLOB_WEIGHTS);
                pack = record->pack;
            }
            if (!pack_exists) continue;
        }
        FR_NEED(FR_PUSH(NULL, job->records, *record));
    }
    for (size_t i = 0; i < job->added.count; i++) FR_NEED(FR_PUSH(NULL, job->records, job->added.items[i]));
    size_t bytes = job->records.count * sizeof *job->records.items;
    FR_TRY(fr_blob_put(job->store, job->model_key, FR_BLOB_INDEX, job->records.items, bytes));
    return fr_blob_store_make_room(job->store, 0);
}

static fr_status run_update(update *job, const fr_form *forms, size_t form_count, const fr_key *engines,
                            size_t engine_count) {
    FR_TRY(lay_out_pack(job, forms, form_count));
    FR_TRY(write_pack(job));
    for (size_t i = 0; i < engine_count; i++) {
        if (fr_index_find(&job->old, engines[i])) continue;
        FR_NEED(FR_PUSH(NULL, job->added, ((fr_index_record){engines[i]})));
    }
    if (job->added.count == 0) return NULL;
    FR_TRY(write_index(job, job->added.count - job->pieces.count));

    fr_packs_free(&job->packs); // one that was missing may be there now
    for (size_t i = 0; i < job->pieces.count; i++) {
        FR_TRY(fr_effort_check(job->effort));
        const fr_blob_piece *piece = &job->pieces.items[i];
        share_form(job, &job->added.items[i], &(fr_form){.size = piece->size, .bytes = piece->bytes});
    }
    return NULL;
}

fr_status fr_index_update(const fr_blob_store *store, fr_key model_key, const fr_form *forms, size_t form_count,
                          const fr_key *engines, size_t engine_count, const fr_effort *effort) {
    update job = {.store = store, .effort = effort, .model_key = model_key};
    int lock = fr_blob_store_lock(store, model_key, effort);
    fr_index_load(store, model_key, &job.old);
    fr_status status = run_update(&job, forms, form_count, engines, engine_count);
    fr_blob_store_unlock(lock);
    fr_index_free(&job.old);
    fr_packs_free(&job.packs);
    fr_free(job.pieces.items);
    fr_free(job.added.items);
    fr_free(job.records.items);
    return status;
}

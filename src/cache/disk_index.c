#include "cache/disk_index.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/numbers.h"

#define MAX_ENGINE_RECORDS 4096

void fr_index_load(const fr_blob_store *store, fr_key model_key, fr_index *index) {
    *index = (fr_index){0};
    if (!fr_blob_open(store, model_key, FR_BLOB_INDEX, &(fr_executor){0}, &index->blob)) return;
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

static const fr_pack *find_pack(const fr_pack *first, fr_key key) {
    while (first && !fr_key_equal(first->key, key)) first = first->next;
    return first;
}

static void free_pack(fr_pack *pack) {
    fr_blob_close(&pack->blob);
    fr_free(pack);
}

const fr_pack *fr_packs_open(fr_pack_list *packs, const fr_blob_store *store, fr_key key, bool to_read,
                             const fr_executor *executor) {
    fr_pack *first = packs->first;
    const fr_pack *known = find_pack(first, key);
    fr_pack *pack = known ? NULL : fr_alloc(1, sizeof *pack);
    if (!pack) return known;
    pack->key = key;
    pack->is_sound =
        (to_read ? fr_blob_open : fr_blob_open_to_share)(store, key, FR_BLOB_WEIGHTS, executor, &pack->blob);
    for (; !known; known = find_pack(first, key)) {
        pack->next = first;
        if (atomic_compare_exchange_strong(&packs->first, &first, pack)) return pack;
    }
    free_pack(pack); // another thread was quicker
    return known;
}

fr_status fr_packs_check(const fr_pack_list *packs) {
    for (const fr_pack *pack = packs->first; pack; pack = pack->next) FR_TRY(fr_mapping_check(pack->blob.mapping));
    return NULL;
}

void fr_packs_free(fr_pack_list *packs) {
    for (fr_pack *pack = atomic_exchange(&packs->first, NULL), *next; pack; pack = next) {
        next = pack->next;
        free_pack(pack);
    }
}

bool fr_pack_holds(const fr_pack *pack, const fr_index_record *record, size_t size) {
    return pack && pack->is_sound && record->size == size && record->offset % FR_ALIGNMENT == 0 &&
           record->offset <= pack->blob.size && size <= pack->blob.size - record->offset;
}

typedef struct update {
    const fr_blob_store *store;
    const fr_executor *executor;
    fr_key model_key;
    const fr_index_additions *additions;
    fr_index_record *places; // of each form in a pack; zero if it has none
    fr_index old;
    fr_pack_list packs;
    FR_LIST(fr_blob_piece) pieces;    // of the new pack
    FR_LIST(fr_index_record) added;   // those of the pieces first
    FR_LIST(fr_index_record) records; // of the new index
} update;

static const fr_pack *open_pack(update *job, fr_key key) {
    return fr_packs_open(&job->packs, job->store, key, false, job->executor);
}

static int by_address(const void *a, const void *b) {
    uintptr_t first = (uintptr_t)((const fr_form *)a)->bytes, second = (uintptr_t)((const fr_form *)b)->bytes;
    if (first != second) return first < second ? -1 : 1;
    return (((const fr_form *)a)->size > 0) - (((const fr_form *)b)->size > 0);
}

// Whether nothing but padding lies between the two in memory.
static bool adjoins(const fr_form *form, const fr_form *next) {
    return (uintptr_t)next->bytes - (uintptr_t)form->bytes == (uintptr_t)fr_round_up(form->size, FR_ALIGNMENT);
}

static bool is_unplaced(const update *job, size_t index) {
    return !job->additions->forms.items[index].mapped && !fr_record_has_pack(&job->places[index]);
}

static fr_status find_places(update *job) {
    const fr_form_list *forms = &job->additions->forms;
    if (forms->count) qsort(forms->items, forms->count, sizeof *forms->items, by_address);
    FR_NEED(job->places = fr_alloc(forms->count, sizeof *job->places));
    for (size_t i = 0; i < forms->count; i++) {
        const fr_index_record *record = forms->items[i].mapped ? NULL : fr_index_find(&job->old, forms->items[i].key);
        if (record && fr_pack_holds(open_pack(job, record->pack), record, forms->items[i].size))
            job->places[i] = *record;
    }
    return fr_check_cancelled(job->executor);
}

// Lays the pack out as the forms lie in memory, with the same neighbours and the same alignment to huge pages. That
// lets the file's pages be mapped over the memory later.
static fr_status lay_out_pack(update *job) {
    const fr_form_list *forms = &job->additions->forms;
    size_t end = 0;
    for (size_t first = 0, last; first < forms->count; first = last + 1) {
        last = first;
        if (!is_unplaced(job, first)) continue;
        while (last + 1 < forms->count && is_unplaced(job, last + 1) &&
               adjoins(&forms->items[last], &forms->items[last + 1]))
            last++;
        uintptr_t start = (uintptr_t)forms->items[first].bytes;
        size_t size = (uintptr_t)forms->items[last].bytes + forms->items[last].size - start;
        size_t offset = end + (start - end) % (size >= FR_HUGE_PAGE ? FR_HUGE_PAGE : FR_ALIGNMENT);
        FR_NEED(FR_PUSH(NULL, job->pieces, ((fr_blob_piece){offset, size, forms->items[first].bytes})));
        for (const fr_form *form = &forms->items[first]; form <= &forms->items[last]; form++) {
            fr_index_record record = {form->key, {0}, offset + ((uintptr_t)form->bytes - start), form->size};
            FR_NEED(FR_PUSH(NULL, job->added, record));
        }
        end = offset + size;
    }
    return NULL;
}

// Swaps the huge pages that lie wholly within `piece` for the pack's. The pack is listed before its first page is
// taken, so that runs check it from then on.
static fr_status share_piece(update *job, fr_key key, const fr_blob_piece *piece, bool always) {
    if (piece->size < FR_HUGE_PAGE) return NULL;
    const fr_pack *pack = fr_packs_open(job->additions->sharing, job->store, key, false, job->executor);
    if (!pack || !pack->blob.mapping) return NULL;
    for (size_t at = -(uintptr_t)piece->bytes % FR_HUGE_PAGE; at + FR_HUGE_PAGE <= piece->size; at += FR_HUGE_PAGE) {
        FR_TRY(fr_check_cancelled(job->executor));
        fr_mapping_share_page(pack->blob.mapping, piece->offset + at, (const char *)piece->bytes + at, !always);
    }
    return NULL;
}

// Maps the packs of another process that prepared the same forms. It has most likely laid them out in the same way.
static fr_status share_others_packs(update *job) {
    const fr_form_list *forms = &job->additions->forms;
    for (size_t first = 0, last; first < forms->count; first = last + 1) {
        const fr_index_record *place = &job->places[first];
        const char *start = forms->items[first].bytes;
        last = first;
        if (!fr_record_has_pack(place)) continue;
        while (last + 1 < forms->count && adjoins(&forms->items[last], &forms->items[last + 1]) &&
               fr_key_equal(job->places[last + 1].pack, place->pack) &&
               job->places[last + 1].offset - place->offset ==
                   (uintptr_t)forms->items[last + 1].bytes - (uintptr_t)start) {
            last++;
        }
        size_t size = job->places[last].offset + job->places[last].size - place->offset;
        FR_TRY(share_piece(job, place->pack, &(fr_blob_piece){place->offset, size, start}, true));
    }
    return NULL;
}

static fr_status write_pack(update *job) {
    if (job->pieces.count == 0) return NULL;
    const fr_blob_piece *last = &job->pieces.items[job->pieces.count - 1];
    int64_t bytes = last->offset + last->size;
    if (bytes >= job->store->limit) {
        fr_log(FERRULE_LOG_INFO, "%lld bytes of prepared weights do not fit cache_dir_bytes", (long long)bytes);
        return fr_error(FERRULE_LIMIT_EXCEEDED, "the weights are too large for the disk tier");
    }
    fr_key key = fr_key_bytes(job->model_key, job->added.items, job->added.count * sizeof *job->added.items);
    for (size_t i = 0; i < job->added.count; i++) job->added.items[i].pack = key;
    FR_TRY(fr_blob_store_make_room(job->store, bytes));
    return fr_blob_write(job->store, key, FR_BLOB_WEIGHTS, job->pieces.items, job->pieces.count, job->executor);
}

// Writes the old records and then the new ones. It leaves out those whose packs are gone, and the oldest engines if
// there are too many.
static fr_status write_index(update *job, size_t new_engines) {
    size_t engines = new_engines;
    for (size_t i = 0; i < job->old.count; i++) engines += !fr_record_has_pack(&job->old.records[i]);
    fr_key pack = {0};
    bool pack_exists = false;
    for (size_t i = 0; i < job->old.count; i++) {
        const fr_index_record *record = &job->old.records[i];
        if (!fr_record_has_pack(record)) {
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

static fr_status run_update(update *job) {
    FR_TRY(find_places(job));
    FR_TRY(share_others_packs(job));
    FR_TRY(lay_out_pack(job));
    FR_TRY(write_pack(job));
    size_t new_forms = job->added.count;
    for (size_t i = 0; i < job->additions->engine_count; i++) {
        fr_key key = job->additions->engines[i];
        if (!fr_index_find(&job->old, key)) FR_NEED(FR_PUSH(NULL, job->added, (fr_index_record){key}));
    }
    if (job->added.count == 0) return NULL;
    FR_TRY(write_index(job, job->added.count - new_forms));

    for (size_t i = 0; i < job->pieces.count; i++) {
        FR_TRY(share_piece(job, job->added.items[0].pack, &job->pieces.items[i], job->additions->always_share));
    }
    return NULL;
}

fr_status fr_index_update(const fr_blob_store *store, fr_key model_key, const fr_index_additions *additions,
                          const fr_executor *executor) {
    update job = {.store = store, .executor = executor, .model_key = model_key, .additions = additions};
    int lock = fr_blob_store_lock(store, model_key, executor);
    fr_index_load(store, model_key, &job.old);
    fr_status status = run_update(&job);
    fr_blob_store_unlock(lock);
    fr_index_free(&job.old);
    fr_packs_free(&job.packs);
    fr_free(job.places);
    fr_free(job.pieces.items);
    fr_free(job.added.items);
    fr_free(job.records.items);
    return status;
}

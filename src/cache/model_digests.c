#include "cache/model_digests.h"

#include "cache/identity.h"

// Hashing this much costs about as much as looking a note up.
#define SMALL_SOURCE_BYTES ((int64_t)256 << 10)
#define SAMPLE_COUNT 8
#define SAMPLE_BYTES 1024

int64_t fr_model_bytes(const fr_model *model) {
    int64_t bytes = 0;
    for (size_t i = 0; i < model->sources.count; i++) bytes += model->sources.items[i]->size;
    return bytes;
}

static bool is_small(const fr_source *source) {
    return source->size <= SMALL_SOURCE_BYTES;
}

// Whether the file has no checksums yet and could be written to. A change to it would then go unnoticed.
static bool is_exposed(const fr_source *source) {
    return fr_source_has_name(source) && !fr_source_sums(source);
}

// ---- Notes ----

static bool can_be_noted(const fr_source *source) {
    return fr_source_has_name(source) && !source->stated_sums && !is_small(source);
}

static fr_key note_key(const fr_source *source) {
    return fr_key_string(fr_file_identity(&source->file->opened), "chunks");
}

static size_t note_bytes(const fr_source *source) {
    return fr_checksum_chunk_count(source->size) * sizeof(fr_key);
}

static fr_status look_up(fr_source *source, const fr_blob_store *store) {
    fr_blob note;
    if (!fr_blob_open(store, note_key(source), FR_BLOB_DIGEST, &(fr_executor){0}, &note)) return NULL;
    fr_status status = note.size == note_bytes(source) ? fr_source_recall_sums(source, note.bytes) : NULL;
    fr_blob_close(&note);
    return status;
}

static bool has_note(const fr_blob_store *store, fr_key key) {
    fr_blob note;
    bool found = fr_blob_open(store, key, FR_BLOB_DIGEST, &(fr_executor){0}, &note);
    fr_blob_close(&note);
    return found;
}

// A note that cannot be written costs only time, and the folder's faults are reported by the writes that matter.
static void note(const fr_blob_store *store, fr_key key, const void *bytes, size_t size) {
    if (!has_note(store, key)) ferrule_status_free(fr_blob_put(store, key, FR_BLOB_DIGEST, bytes, size));
}

// A cheap fingerprint, which is equal for equal models and seldom for others. It only decides whether hashing the whole
// model is worth while.
static fr_status likeness_key(const fr_model *model, fr_key *key) {
    *key = fr_key_string(fr_library_key(), "likeness");
    for (size_t i = 0; i < model->sources.count; i++) {
        const fr_source *source = model->sources.items[i];
        *key = fr_key_int(*key, source->size);
        for (int sample = 0; sample < SAMPLE_COUNT && !is_small(source); sample++) {
            char bytes[SAMPLE_BYTES];
            FR_TRY(fr_source_read(source, source->size / SAMPLE_COUNT * sample, sizeof bytes, bytes));
            *key = fr_key_bytes(*key, bytes, sizeof bytes);
        }
    }
    return NULL;
}

static bool seen_before(const fr_model *model, const fr_blob_store *store) {
    fr_key key;
    fr_status status = likeness_key(model, &key);
    ferrule_status_free(status);
    return !status && has_note(store, key);
}

// ---- Hashing ----

static fr_status learn_settled(fr_source *source, const fr_executor *executor) {
    if (can_be_noted(source) && !fr_source_sums(source)) {
        fr_file_await_settling(fr_timespec_ns(source->file->opened.st_ctim));
    }
    return fr_source_learn_sums(source, executor);
}

fr_status fr_digests_begin(const fr_model *model, const fr_blob_store *store, const fr_executor *executor,
                           bool *leased) {
    int64_t exposed_bytes = 0;
    for (size_t i = 0; i < model->sources.count; i++) {
        fr_source *source = model->sources.items[i];
        if (store && can_be_noted(source)) FR_TRY(look_up(source, store));
        FR_TRY(fr_source_borrow_sums(source));
        if (is_exposed(source)) exposed_bytes += source->size;
    }
    bool is_little = exposed_bytes <= FR_SMALL_MODEL_BYTES;
    *leased = false;
    for (size_t i = 0; i < model->sources.count; i++) {
        fr_source *source = model->sources.items[i];
        if (!is_exposed(source)) continue;
        // A lease is refused if the file is open for writing. No note may be written for such a file.
        if (!is_small(source) && fr_source_lease(source) && !is_little) {
            *leased = true;
        } else {
            FR_TRY(store && !is_little ? learn_settled(source, executor) : fr_source_learn_sums(source, executor));
        }
    }
    return NULL;
}

bool fr_digests_are_pending(const fr_model *model) {
    for (size_t i = 0; i < model->sources.count; i++)
        if (is_exposed(model->sources.items[i])) return true;
    return false;
}

fr_status fr_digests_learn(const fr_model *model, const fr_executor *executor) {
    fr_status first_failure = NULL; // one file that has gone is no reason to leave the others exposed
    for (size_t i = 0; i < model->sources.count; i++) {
        fr_source *source = model->sources.items[i];
        fr_status status = fr_source_has_name(source) ? learn_settled(source, executor) : NULL;
        if (first_failure) {
            ferrule_status_free(status);
        } else {
            first_failure = status;
        }
    }
    return first_failure;
}

bool fr_digests_recall(const fr_model *model, const fr_blob_store *store, const fr_executor *executor) {
    int64_t unknown_bytes = 0;
    for (size_t i = 0; i < model->sources.count; i++) {
        if (!fr_source_sums(model->sources.items[i])) unknown_bytes += model->sources.items[i]->size;
    }
    if (unknown_bytes > FR_SMALL_MODEL_BYTES && !seen_before(model, store)) return false;
    for (size_t i = 0; i < model->sources.count; i++) {
        fr_status status = fr_source_learn_sums(model->sources.items[i], executor);
        ferrule_status_free(status);
        if (status) return false;
    }
    return true;
}

fr_status fr_digests_complete(const fr_model *model, const fr_blob_store *store, const fr_executor *executor) {
    for (size_t i = 0; i < model->sources.count; i++) {
        fr_source *source = model->sources.items[i];
        FR_TRY(learn_settled(source, executor));
        if (can_be_noted(source) && fr_source_sums_are_settled(source)) {
            note(store, note_key(source), fr_source_sums(source), note_bytes(source));
        }
    }
    if (fr_model_bytes(model) <= FR_SMALL_MODEL_BYTES) return NULL;
    fr_key likeness;
    FR_TRY(likeness_key(model, &likeness));
    note(store, likeness, "", 0);
    return NULL;
}

fr_key fr_digests_key(const fr_model *model) {
    fr_key key = fr_library_key();
    for (size_t i = 0; i < model->sources.count; i++) {
        const fr_source *source = model->sources.items[i];
        fr_key sum = fr_checksum_total(fr_source_sums(source), fr_checksum_chunk_count(source->size));
        key = fr_key_join(fr_key_string(key, source->location), sum);
    }
    return key;
}

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "base/numbers.h"
#include "bundle/bundle.h"
#include "bundle/profiles.h"
#include "cache/identity.h"
#include "onnx/overrides.h"
#include "onnx/source.h"

#define PART_ALIGNMENT 4096

typedef struct writer {
    fr_edition *edition;
    fr_atomic_file *file;
    int64_t end;
    void *buffer;
    fr_json manifest;
    int64_t items_offset;
    FR_LIST(fr_bundled_item) items;
    fr_map written; // the keys of the items
} writer;

fr_key_chars fr_key_text(fr_key key) {
    fr_key_chars text;
    snprintf(text.chars, sizeof text.chars, "%016" PRIx64 "%016" PRIx64, key.high, key.low);
    return text;
}

// `chunk_sums` is NULL, or zeroed room for the checksum of each chunk.
static fr_status append(writer *out, const fr_source *source, int64_t offset, int64_t size, fr_bundle_span *span,
                        fr_key *chunk_sums) {
    *span = (fr_bundle_span){fr_round_up(out->end, size >= PART_ALIGNMENT ? PART_ALIGNMENT : 8), size};
    for (int64_t done = 0; done < size; done += FR_CHECKSUM_CHUNK) {
        size_t count = fr_min(FR_CHECKSUM_CHUNK, size - done);
        FR_TRY(fr_source_read(source, offset + done, count, out->buffer));
        fr_checksum_add(&span->checksum, done, out->buffer, count);
        if (chunk_sums) fr_checksum_add(chunk_sums++, done, out->buffer, count);
        FR_TRY(fr_atomic_file_write(out->file, span->offset + done, out->buffer, count));
    }
    out->end = span->offset + size;
    return NULL;
}

static fr_status append_bytes(writer *out, const void *bytes, size_t size, fr_bundle_span *span) {
    return append(out, &(fr_source){"", "", NULL, bytes, .size = (int64_t)size}, 0, (int64_t)size, span, NULL);
}

static void add_span(fr_json *json, const fr_bundle_span *span) {
    fr_json_number(json, "offset", span->offset);
    fr_json_number(json, "size", span->size);
    fr_json_string(json, "checksum", fr_key_text(span->checksum).chars);
}

static fr_status write_source(writer *out, const fr_source *source) {
    size_t count = fr_checksum_chunk_count(source->size);
    fr_key *chunk_sums = fr_alloc(count, sizeof *chunk_sums);
    FR_NEED(chunk_sums);
    fr_bundle_span span, chunks;
    fr_status status = append(out, source, 0, source->size, &span, chunk_sums);
    if (!status) status = append_bytes(out, chunk_sums, count * sizeof *chunk_sums, &chunks);
    fr_free(chunk_sums);
    FR_TRY(status);
    fr_json_begin_object(&out->manifest, NULL);
    fr_json_string(&out->manifest, "location", source->location);
    add_span(&out->manifest, &span);
    fr_json_begin_object(&out->manifest, "chunks");
    add_span(&out->manifest, &chunks);
    fr_json_end(&out->manifest);
    fr_json_end(&out->manifest);
    return NULL;
}

static fr_status write_sources(writer *out) {
    const fr_model *model = out->edition->session->model;
    fr_json_begin_array(&out->manifest, "sources");
    for (size_t i = 0; i < model->sources.count; i++) FR_TRY(write_source(out, model->sources.items[i]));
    fr_json_end(&out->manifest);
    return NULL;
}

static fr_status list_item(writer *out, fr_key key, const fr_bundle_span *span) {
    fr_bundled_item item = {key, span->checksum, span->offset - out->items_offset, span->size};
    FR_NEED(FR_PUSH(NULL, out->items, item) && fr_map_put(&out->written, key, out));
    return NULL;
}

static fr_status write_item(void *context, fr_key key, const void *bytes, size_t size) {
    writer *out = context;
    if (fr_map_get(&out->written, key)) return NULL;
    fr_bundle_span span;
    FR_TRY(append_bytes(out, bytes, size, &span));
    return list_item(out, key, &span);
}

static fr_status write_forms(writer *out) {
    fr_form_list forms = {0};
    fr_status status = fr_prepared_list(out->edition->prepared, 0, &forms);
    for (size_t i = 0; i < forms.count && !status; i++) {
        status = write_item(out, forms.items[i].key, forms.items[i].bytes, forms.items[i].size);
    }
    fr_free(forms.items);
    return status;
}

// Copies the items of the bundle that the session came from which it has not used, so that saving loses none.
static fr_status carry_items_over(writer *out) {
    const fr_bundled *origin = fr_tier_bundle(fr_cache_tier(out->edition->cache));
    for (size_t i = 0; origin && i < origin->item_count; i++) {
        const fr_bundled_item *item = &origin->items[i];
        if (fr_map_get(&out->written, item->key)) continue;
        fr_bundle_span span;
        FR_TRY(append(out, &origin->part, item->offset, item->size, &span, NULL));
        if (fr_key_equal(span.checksum, item->checksum)) FR_TRY(list_item(out, item->key, &span));
    }
    return NULL;
}

static fr_status write_items(writer *out) {
    out->items_offset = out->end = fr_round_up(out->end, PART_ALIGNMENT);
    FR_TRY(fr_cache_export(out->edition->cache, write_item, out));
    FR_TRY(write_forms(out)); // after the engines, so that none lacks its weights
    FR_TRY(fr_tier_check(fr_cache_tier(out->edition->cache)));
    FR_TRY(carry_items_over(out));
    int64_t size = out->end - out->items_offset;
    fr_bundle_span table;
    FR_TRY(append_bytes(out, out->items.items, out->items.count * sizeof *out->items.items, &table));
    fr_json_begin_object(&out->manifest, "engines");
    fr_json_string(&out->manifest, "library", fr_key_text(fr_library_key()).chars);
    fr_json_number(&out->manifest, "offset", out->items_offset);
    fr_json_number(&out->manifest, "size", size);
    fr_json_begin_object(&out->manifest, "table");
    add_span(&out->manifest, &table);
    fr_json_end(&out->manifest);
    fr_json_end(&out->manifest);
    return NULL;
}

static void add_options(fr_json *json, const fr_setting_list *options) {
    fr_json_begin_object(json, "options");
    for (size_t i = 0; i < options->count; i++) fr_json_string(json, options->items[i].name, options->items[i].value);
    fr_json_end(json);
}

static fr_status write_choices(writer *out) {
    if (fr_choices_are_empty(&out->edition->choices)) return NULL;
    fr_statistics statistics = {0};
    fr_bundle_span span;
    fr_choices_store(&out->edition->choices, &statistics, &out->manifest, "choices");
    fr_status status = append_bytes(out, statistics.items, statistics.count * sizeof(float), &span);
    fr_free(statistics.items);
    FR_TRY(status);
    fr_json_begin_object(&out->manifest, "statistics");
    add_span(&out->manifest, &span);
    fr_json_end(&out->manifest);
    return NULL;
}

static fr_status write_bundle(writer *out) {
    bool is_overridden = fr_model_is_overridden(out->edition->session->model);
    fr_bundle_header header = {.version = is_overridden ? FR_BUNDLE_VERSION_WITH_OVERRIDES : FR_BUNDLE_VERSION};
    memcpy(header.magic, FR_BUNDLE_MAGIC, sizeof header.magic);
    out->end = sizeof header;
    FR_NEED(out->buffer = fr_alloc_aligned(FR_CHECKSUM_CHUNK));
    fr_json_begin_object(&out->manifest, NULL);
    fr_json_string(&out->manifest, "written_by", "ferrule " FERRULE_VERSION);
    FR_TRY(write_sources(out));
    add_options(&out->manifest, &out->edition->session->settings.portable);
    fr_edition_write_profiles(out->edition, &out->manifest, "profiles");
    FR_TRY(write_choices(out));
    FR_TRY(write_items(out));
    fr_json_end(&out->manifest);

    char *text;
    FR_TRY(fr_json_finish(&out->manifest, &text));
    fr_status status = append_bytes(out, text, strlen(text), &header.manifest);
    fr_free(text);
    FR_TRY(status);
    header.file_size = out->end;
    FR_TRY(fr_atomic_file_write(out->file, 0, &header, sizeof header));
    return fsync(out->file->descriptor) == 0 ? NULL : fr_system_error();
}

// Saving over the bundle that the session came from is safe, since the new file is renamed into place and the session
// keeps the old one open. A file that has no name in any folder would be overwritten in place, which is not safe.
static bool would_destroy_model(const fr_model *model, const struct stat *file) {
    for (size_t i = 0; i < model->sources.count; i++) {
        const fr_source *source = model->sources.items[i];
        bool is_in_bundle = source->offset != 0;
        if (!source->file || (is_in_bundle && file->st_nlink > 0)) continue;
        if (source->file->opened.st_dev == file->st_dev && source->file->opened.st_ino == file->st_ino) return true;
    }
    return false;
}

static fr_status fill_file(fr_atomic_file *file, void *edition) {
    writer out = {edition, file};
    fr_status status = write_bundle(&out);
    fr_free(out.buffer);
    fr_json_free(&out.manifest);
    fr_free(out.items.items);
    fr_map_free(&out.written);
    return status;
}

static fr_status save(fr_edition *edition, const char *path) {
    struct stat old;
    if (stat(path, &old) == 0 && would_destroy_model(edition->session->model, &old)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "that is the model's own file; give the bundle another name");
    }
    fr_cache_wait(edition->cache);
    FR_TRY(fr_tier_check(fr_cache_tier(edition->cache)));
    return fr_atomic_file_save(path, fill_file, edition);
}

ferrule_status *ferrule_session_save(ferrule_session *session, const char *path) {
    if (!session || !path) return fr_error(FERRULE_INVALID_ARGUMENT, "a session and a path are needed");
    fr_edition *edition = fr_session_hold(session);
    fr_status status = save(edition, path);
    fr_edition_release(edition);
    return fr_context(status, "cannot save '%s'", path);
}

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "bundle/bundle.h"
#include "bundle/profiles.h"
#include "cache/identity.h"
#include "graph/json_numbers.h"
#include "onnx/source.h"

// A larger source is checked a chunk at a time as it is read, since engines that fit need little of it.
#define CHECKED_AT_ONCE_BYTES ((int64_t)16 << 20)
#define MAX_MANIFEST_BYTES ((int64_t)256 << 20)

typedef struct reader {
    const fr_source *file;
    fr_arena arena;
    cJSON *manifest;
    fr_source *sources;
    size_t source_count;
    fr_bundled *bundled; // NULL if it has no engines for this library
    fr_choices choices;
} reader;

bool fr_source_is_bundle(const fr_source *file) {
    char magic[sizeof FR_BUNDLE_MAGIC - 1];
    if (file->size < (int64_t)sizeof magic) return false;
    fr_status status = fr_source_read(file, 0, sizeof magic, magic);
    ferrule_status_free(status);
    return !status && memcmp(magic, FR_BUNDLE_MAGIC, sizeof magic) == 0;
}

static fr_status damaged(const reader *in, const char *how) {
    return fr_source_damaged(in->file, how);
}

static bool lies_within(int64_t offset, int64_t size, int64_t whole) {
    return offset >= 0 && size >= 0 && offset <= whole && size <= whole - offset;
}

static bool read_place(const reader *in, const cJSON *object, fr_bundle_span *span) {
    return fr_json_read_int(fr_json_member(object, "offset"), &span->offset) &&
           fr_json_read_int(fr_json_member(object, "size"), &span->size) &&
           lies_within(span->offset, span->size, in->file->size);
}

static bool read_span(const reader *in, const cJSON *object, fr_bundle_span *span) {
    const char *digits = cJSON_GetStringValue(fr_json_member(object, "checksum"));
    return read_place(in, object, span) && digits && strlen(digits) == 32 &&
           sscanf(digits, "%16" SCNx64 "%16" SCNx64, &span->checksum.high, &span->checksum.low) == 2;
}

static fr_status check_span(const reader *in, const fr_bundle_span *span, void *into, const char *complaint) {
    fr_key sum;
    FR_TRY(fr_checksum_read(fr_read_source, in->file, span->offset, span->size, into, &(fr_executor){0}, &sum));
    return fr_key_equal(sum, span->checksum) ? NULL : damaged(in, complaint);
}

static fr_status read_manifest(reader *in) {
    fr_bundle_header header;
    if (in->file->size < (int64_t)sizeof header) return damaged(in, "it is cut short");
    FR_TRY(fr_source_read(in->file, 0, sizeof header, &header));
    if (header.version != FR_BUNDLE_VERSION && header.version != FR_BUNDLE_VERSION_WITH_OVERRIDES) {
        return fr_error(FERRULE_UNSUPPORTED,
                        "the bundle '%s' has format version %" PRIu32 ", and this release reads up to %d; use a "
                        "later release",
                        in->file->path, header.version, FR_BUNDLE_VERSION_WITH_OVERRIDES);
    }
    if (header.file_size > in->file->size) return damaged(in, "it is cut short");
    if (!lies_within(header.manifest.offset, header.manifest.size, in->file->size) ||
        header.manifest.size > MAX_MANIFEST_BYTES) {
        return damaged(in, "its header is wrong");
    }
    char *text = fr_arena_alloc(&in->arena, header.manifest.size, 1);
    FR_NEED(text);
    FR_TRY(check_span(in, &header.manifest, text, "its manifest does not match its checksum"));
    ferrule_status_free(fr_json_parse_object(text, header.manifest.size, &in->manifest));
    return in->manifest ? NULL : damaged(in, "its manifest is not a JSON object");
}

static fr_source part_of(const fr_source *file, const fr_bundle_span *span, const char *location) {
    fr_source part = *file;
    part.location = location;
    part.offset += span->offset;
    part.size = span->size;
    return part;
}

// Has the source checked as it is read, if the entry has a sound list of its chunks' checksums.
static fr_status defer_check(reader *in, const cJSON *entry, fr_source *source) {
    fr_bundle_span list;
    size_t count = fr_checksum_chunk_count(source->size);
    if (!read_span(in, fr_json_member(entry, "chunks"), &list) || (size_t)list.size != count * sizeof(fr_key)) {
        return NULL;
    }
    fr_key *sums = fr_arena_alloc(&in->arena, count, sizeof *sums);
    FR_NEED(sums);
    fr_status status = check_span(in, &list, sums, "its list of checksums is wrong");
    if (!status) return fr_source_expect_sums(source, sums, false, &in->arena);
    ferrule_status_free(status);
    return NULL;
}

static fr_status check_at_once(reader *in, const fr_bundle_span *span, fr_source *source) {
    size_t count = fr_checksum_chunk_count(source->size);
    fr_key *sums = fr_arena_alloc(&in->arena, count, sizeof *sums);
    FR_NEED(sums);
    FR_TRY(fr_checksum_chunks(fr_read_source, source, source->size, &(fr_executor){0}, sums));
    if (!fr_key_equal(fr_checksum_total(sums, count), span->checksum)) {
        return damaged(in, "its model does not match its checksum");
    }
    return fr_source_expect_sums(source, sums, true, &in->arena);
}

static fr_status read_sources(reader *in) {
    const cJSON *list = fr_json_member(in->manifest, "sources");
    if (!cJSON_IsArray(list) || !list->child) return damaged(in, "it has no model");
    FR_NEED(in->sources = fr_arena_alloc(&in->arena, cJSON_GetArraySize(list), sizeof *in->sources));
    int64_t bytes = 0;
    for (const cJSON *entry = list->child; entry; entry = entry->next, in->source_count++) {
        const char *location = cJSON_GetStringValue(fr_json_member(entry, "location"));
        fr_bundle_span span;
        if (!location || !read_span(in, entry, &span) || (bytes += span.size) > in->file->size) {
            return damaged(in, "its list of sources is wrong");
        }
        fr_source *source = &in->sources[in->source_count];
        *source = part_of(in->file, &span, location);
        if (span.size > CHECKED_AT_ONCE_BYTES) FR_TRY(defer_check(in, entry, source));
        if (!source->stated_sums) FR_TRY(check_at_once(in, &span, source));
    }
    return NULL;
}

// Makes `part` refer to the span: by a reference to the file, or by a copy if the bundle is in memory.
static fr_status keep_part(const fr_source *file, const fr_bundle_span *span, fr_source *part) {
    *part = part_of(file, span, "");
    part->file = fr_input_file_retain(file->file);
    part->memory = NULL;
    part->reader_checks = true;
    FR_NEED(part->path = fr_strdup(file->path));
    if (part->file) return NULL;
    part->offset = 0;
    FR_NEED(part->memory = fr_alloc_aligned(span->size));
    return fr_source_read(file, span->offset, span->size, (void *)part->memory);
}

static fr_status read_table(reader *in, const cJSON *engines, fr_bundled *bundled) {
    fr_bundle_span part, table;
    if (!read_place(in, engines, &part) || !read_span(in, fr_json_member(engines, "table"), &table)) {
        return damaged(in, "the place of its engines is wrong");
    }
    FR_NEED(bundled->items = fr_alloc(table.size, 1));
    FR_TRY(check_span(in, &table, bundled->items, "its table of engines does not match its checksum"));
    bundled->item_count = table.size / sizeof *bundled->items;
    for (size_t at = 0; at < bundled->item_count; at++) {
        fr_bundled_item *item = &bundled->items[at];
        if (!lies_within(item->offset, item->size, part.size)) return damaged(in, "its table of engines is wrong");
        FR_NEED(fr_map_put(&bundled->by_key, item->key, item));
    }
    return keep_part(in->file, &part, &bundled->part);
}

// The model is enough to rebuild the engines from, so nothing that is wrong with them stops the bundle opening.
static fr_status read_engines(reader *in) {
    const cJSON *engines = fr_json_member(in->manifest, "engines");
    const char *library = cJSON_GetStringValue(fr_json_member(engines, "library"));
    if (!library || strcmp(library, fr_key_text(fr_library_key()).chars) != 0) {
        fr_log(FERRULE_LOG_INFO, "the engines in '%s' are from another release, and will be rebuilt", in->file->path);
        return NULL;
    }
    FR_NEED(in->bundled = fr_alloc(1, sizeof *in->bundled));
    fr_status status = read_table(in, engines, in->bundled);
    if (!status && in->bundled->item_count > 0) return NULL;
    fr_bundled_free(in->bundled);
    in->bundled = NULL;
    if (ferrule_status_code(status) != FERRULE_INVALID_MODEL) return status;
    fr_log(FERRULE_LOG_WARNING, "%s. Meanwhile its engines will be rebuilt", ferrule_status_message(status));
    ferrule_status_free(status);
    return NULL;
}

static fr_status read_statistics(reader *in, fr_statistics *statistics) {
    fr_bundle_span span;
    if (!read_span(in, fr_json_member(in->manifest, "statistics"), &span) || span.size % sizeof(float))
        return damaged(in, "the place of its calibration is wrong");
    statistics->count = span.size / sizeof(float);
    FR_NEED(statistics->items = fr_arena_alloc(&in->arena, statistics->count, sizeof(float)));
    return check_span(in, &span, statistics->items, "its calibration does not match its checksum");
}

// A `precision` that the user names takes the place of the layers' own. Only int8 then has a use for the calibration.
static fr_status read_choices(reader *in, const fr_model *model, const char *named) {
    const cJSON *object = fr_json_member(in->manifest, "choices");
    if (!object || (named && strcasecmp(named, "int8") != 0)) return NULL;
    fr_statistics statistics = {0};
    FR_TRY(read_statistics(in, &statistics));
    fr_status fault = fr_choices_read(object, &statistics, model->graph, &in->choices);
    if (!fault && named) fr_choices_drop_layers(&in->choices);
    ferrule_code code = ferrule_status_code(fault);
    if (!fault || code == FERRULE_OUT_OF_MEMORY) return fault;
    fr_status status = fr_error(code == FERRULE_UNSUPPORTED ? code : FERRULE_INVALID_MODEL,
                                "the choices of precision in the bundle '%s' cannot be used: %s. Build it again, or "
                                "open it without them by naming a precision such as f32",
                                in->file->path, ferrule_status_message(fault));
    ferrule_status_free(fault);
    return status;
}

static fr_status create_session(reader *in, ferrule_runtime *runtime, const ferrule_options *options,
                                ferrule_session **session) {
    const cJSON *object = fr_json_member(in->manifest, "options");
    fr_setting_list stored = {0};
    for (const cJSON *item = cJSON_IsObject(object) ? object->child : NULL; item; item = item->next) {
        if (cJSON_IsString(item)) FR_NEED(FR_PUSH(&in->arena, stored, ((fr_setting){item->string, item->valuestring})));
    }
    fr_model *model;
    FR_TRY(fr_model_open_sources(in->sources, in->source_count, &model));
    fr_status status = read_choices(in, model, fr_option_named(options, "precision"));
    if (status) {
        fr_model_free(model);
        return status;
    }
    return fr_context(fr_session_create(runtime, model, options, &stored, &in->choices, session), "%s", in->file->path);
}

static fr_status restore(reader *in, ferrule_session *session) {
    fr_tier_set_bundle(fr_cache_tier(session->edition->cache), in->bundled);
    in->bundled = NULL;
    const cJSON *profiles = fr_json_member(in->manifest, "profiles");
    fr_status status = profiles ? fr_edition_read_profiles(session->edition, profiles) : NULL;
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return status;
    if (status) {
        fr_log(FERRULE_LOG_WARNING, "ignoring the profiles in '%s': %s", in->file->path,
               ferrule_status_message(status));
        ferrule_status_free(status);
    }
    // A frozen session has no later chance to rebuild the engines that no longer fit.
    return session->settings.compile_mode == FR_COMPILE_FROZEN
               ? fr_cache_build(session->edition->cache, true, NULL, NULL)
               : NULL;
}

static fr_status open_bundle(reader *in, ferrule_runtime *runtime, const ferrule_options *options,
                             ferrule_session **session) {
    FR_TRY(read_manifest(in));
    FR_TRY(read_engines(in));
    FR_TRY(read_sources(in));
    FR_TRY(create_session(in, runtime, options, session));
    fr_status status = restore(in, *session);
    if (status) {
        ferrule_session_release(*session);
        *session = NULL;
    }
    return status;
}

fr_status fr_bundle_open(ferrule_runtime *runtime, const fr_source *file, const ferrule_options *options,
                         ferrule_session **session) {
    reader in = {.file = file};
    fr_status status = open_bundle(&in, runtime, options, session);
    fr_bundled_free(in.bundled);
    fr_choices_free(&in.choices);
    cJSON_Delete(in.manifest);
    fr_arena_free(&in.arena);
    return status;
}

// Bundles: a model with its options, profiles and engines in one file. docs/bundle-format.md has the layout.
#ifndef FR_BUNDLE_BUNDLE_H
#define FR_BUNDLE_BUNDLE_H

#include "session/session.h"

#define FR_BUNDLE_MAGIC "\211FERRULE"
#define FR_BUNDLE_VERSION 1
// That of a bundle whose model has overrides, which a reader of version 1 would not apply.
#define FR_BUNDLE_VERSION_WITH_OVERRIDES 2

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a bundle's structs are written as they lie in memory");

// A checksummed run of the file's bytes.
typedef struct fr_bundle_span {
    int64_t offset, size;
    fr_key checksum;
} fr_bundle_span;

typedef struct fr_bundle_header {
    char magic[8];
    uint32_t version, reserved;
    int64_t file_size;
    fr_bundle_span manifest;
} fr_bundle_header;

// A key in the manifest: 32 hex digits, the high half first.
typedef struct fr_key_chars {
    char chars[33];
} fr_key_chars;

fr_key_chars fr_key_text(fr_key key);

bool fr_source_is_bundle(const fr_source *file);
fr_status fr_bundle_open(ferrule_runtime *runtime, const fr_source *file, const ferrule_options *options,
                         ferrule_session **session);

// A change to a model's graph between loading it and making its session.
typedef struct fr_model_edit {
    fr_status (*apply)(void *context, fr_model *model); // may be NULL
    void *context;
} fr_model_edit;

// As ferrule_session_open. A bundle's model is not edited, because its engines and profiles are for the graph as it is.
fr_status fr_session_open_edited(ferrule_runtime *runtime, const char *path, const ferrule_options *options,
                                 fr_model_edit edit, ferrule_session **session);

#endif

// Opening the files that a model is made of.
#ifndef FR_ONNX_SOURCE_H
#define FR_ONNX_SOURCE_H

#include "base/map.h"
#include "onnx/model.h"

// These add a source to the model, which owns it whether or not they succeed.
fr_status fr_source_add_file(fr_model *model, const char *location, const char *path);
fr_status fr_source_add_copy(fr_model *model, const fr_source *source);
// A file of external data. `advice` leads the message if it cannot be opened.
fr_status fr_source_add_data(fr_model *model, const char *location, const char *path, const char *advice);
void fr_source_close(fr_source *source);
// Has each chunk checked when it is first read from. The sums are copied into the arena.
fr_status fr_source_expect_sums(fr_source *source, const fr_key *chunk_sums, fr_arena *arena);
// The error for a bundle, or a part of one, that cannot be used.
fr_status fr_source_damaged(const fr_source *source, const char *how);

// Finds a model's external data by location.
typedef struct fr_source_finder {
    fr_model *model;
    bool may_open_files; // beside the model's own; otherwise only the sources that it has will do
    fr_map by_location;
} fr_source_finder;

fr_status fr_source_find(fr_source_finder *finder, const char *location, const fr_source **source);

// If the source is a well-known kind of file other than ONNX, what it is and what to do about it; else NULL.
const char *fr_source_diagnose(const fr_source *source);
// The same, but only for what a failed download leaves in a file's place. Any other bytes could be weights.
const char *fr_source_diagnose_download(const fr_source *source);

#endif

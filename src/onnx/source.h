// The files that a model is made of: opening them, and knowing their bytes again after they have been written to.
#ifndef FR_ONNX_SOURCE_H
#define FR_ONNX_SOURCE_H

#include "base/checksum.h"
#include "base/map.h"
#include "onnx/model.h"

// These add a source to the model, which owns it whether or not they succeed.

// Takes `file` over, which may be NULL. NULL if there is no memory.
fr_source *fr_source_add(fr_model *model, const char *location, const char *path, fr_input_file *file);
fr_status fr_source_add_file(fr_model *model, const char *location, const char *path);
fr_status fr_source_add_copy(fr_model *model, const fr_source *source);
// A file of external data that the caller named, and that may therefore be anywhere.
fr_status fr_source_add_data(fr_model *model, const char *location, const char *path);

// Makes `copy`, which may be `source` itself, hold the source's bytes in memory of its own.
fr_status fr_source_hold_in_memory(const fr_source *source, fr_source *copy);
void fr_source_close(fr_source *source);
// False for memory, and for a file that was in no folder when it was opened, such as a memfd.
bool fr_source_has_name(const fr_source *source);
// Whether its file is in no folder now.
bool fr_source_is_deleted(const fr_source *source);
// An fr_read_fn whose context is an fr_source.
fr_status fr_read_source(const void *source, int64_t offset, size_t size, void *bytes);
// Whether a read failed because the file was not as it had been on opening.
bool fr_status_says_changed(fr_status status);
// The error for a bundle, or a part of one, that cannot be used.
fr_status fr_source_damaged(const fr_source *source, const char *how);

// ---- The checksums of a source's chunks. Once it has them, it can read a file that has been written to. ----

// NULL until they are known.
const fr_key *fr_source_sums(const fr_source *source);
// For part of a bundle. The sums are copied into the arena. Unless they `are_checked` already, each chunk is checked
// when it is first read from.
fr_status fr_source_expect_sums(fr_source *source, const fr_key *chunk_sums, bool are_checked, fr_arena *arena);
// Takes a copy of the sums that were noted for a file of this identity.
fr_status fr_source_recall_sums(fr_source *source, const fr_key *chunk_sums);
// Takes a copy of those of another source in this process, if one has the same file. Only before the source is shared.
fr_status fr_source_borrow_sums(fr_source *source);
// Computes them if need be, and then gives up the lease. Any thread may call it.
fr_status fr_source_learn_sums(fr_source *source, const fr_effort *effort);
// Whether they were computed in this process, and late enough to hold for any file of this identity; see
// fr_file_settles_in.
bool fr_source_sums_are_settled(const fr_source *source);
// Until they are known, has them computed before any writer is let in. False if the file cannot be leased.
bool fr_source_lease(fr_source *source);

// ---- External data ----

// A folder that external data may lie within.
typedef struct fr_data_root {
    const char *path; // has no links, and ends in a slash; NULL if it cannot be found
    fr_input_file *folder;
} fr_data_root;

// Finds a model's external data by location.
typedef struct fr_source_finder {
    fr_model *model;
    bool may_open_files; // beside the model's own; otherwise only the sources that it has will do
    fr_map by_location;
    fr_data_root roots[2]; // the folder that the model was named in, and the one that its file is in
} fr_source_finder;

fr_status fr_source_find(fr_source_finder *finder, const char *location, const fr_source **source);
void fr_source_finder_free(fr_source_finder *finder);

// If the source is a well-known kind of file other than ONNX, what it is and what to do about it; else NULL.
const char *fr_source_diagnose(const fr_source *source);
// The same, but only for what a failed download leaves in a file's place. Any other bytes could be weights.
const char *fr_source_diagnose_download(const fr_source *source);

#endif

// The files that a model is made of: opening them, and checking that they still have the same bytes after a write.
#ifndef FR_ONNX_SOURCE_H
#define FR_ONNX_SOURCE_H

#include "base/checksum.h"
#include "base/map.h"
#include "onnx/model.h"

// These add a source to the model, which owns it whether or not they succeed.

// Takes ownership of `file`, which may be NULL. Returns NULL if there is no memory.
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
// Whether the source's file has been deleted.
bool fr_source_is_deleted(const fr_source *source);
// An fr_read_fn whose context is an fr_source.
fr_status fr_read_source(const void *source, int64_t offset, size_t size, void *bytes);
// Whether a read failed because the file was not as it had been on opening.
bool fr_status_says_changed(fr_status status);
// Makes the error for a bundle, or a part of one, that is damaged.
fr_status fr_source_damaged(const fr_source *source, const char *how);

// ---- The checksums of a source's chunks, with which it can still be read after its file is written to ----

// Returns NULL until the checksums are known.
const fr_key *fr_source_sums(const fr_source *source);
// Sets the checksums that a bundle states for this part of it, and copies them into the arena. Unless `are_checked` is
// set, each chunk is verified when it is first read.
fr_status fr_source_expect_sums(fr_source *source, const fr_key *chunk_sums, bool are_checked, fr_arena *arena);
// Sets the checksums to a copy of those that the disk cache recorded for a file with the same fr_file_identity.
fr_status fr_source_recall_sums(fr_source *source, const fr_key *chunk_sums);
// Copies the checksums from another source in this process that has the same file, if there is one. Call it only before
// other threads can use the source.
fr_status fr_source_borrow_sums(fr_source *source);
// Computes the checksums unless they are known, and then drops the lease. Any thread may call it.
fr_status fr_source_learn_sums(fr_source *source, const fr_executor *executor);
// Whether this process computed the checksums after the file had settled (see fr_file_settles_in). If so they hold for
// any file with the same fr_file_identity, and may be cached.
bool fr_source_sums_are_settled(const fr_source *source);
// Leases the file, so that the checksums are computed before any writer is let in. Returns false if it cannot be
// leased.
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
    bool may_open_files; // if false, only the sources that the model already has are searched
    const char *folder;  // NULL, or where the files are if not beside the model
    bool skips_data;     // nothing is looked for, and external weights have only a type and a shape
    fr_map by_location;
    fr_data_root roots[2]; // the folders of the model's path as given, and as resolved
} fr_source_finder;

// Whether a path that a file gives is relative and, to judge by its text, never climbs out of the folder it starts in.
bool fr_stays_inside_folder(const char *location);
fr_status fr_source_find(fr_source_finder *finder, const char *location, const fr_source **source);
void fr_source_finder_free(fr_source_finder *finder);

// If the source is a well-known kind of file other than ONNX, returns what it is and what to do about it. Otherwise
// returns NULL.
const char *fr_source_diagnose(const fr_source *source);
// The same, but recognises only what a failed download leaves behind. This suits external data, in which any other
// bytes could be weights.
const char *fr_source_diagnose_download(const fr_source *source);

#endif

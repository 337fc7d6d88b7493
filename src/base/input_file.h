// A user's file, such as a model, that is read long after it was opened. It may be truncated at any time, so it is read
// with system calls and never through a pointer into a mapping. Any number of threads may read it.
#ifndef FR_BASE_INPUT_FILE_H
#define FR_BASE_INPUT_FILE_H

#include <stdatomic.h>
#include <sys/stat.h>

#include "base/status.h"

typedef struct fr_input_file {
    atomic_int references;
    int descriptor; // -1 once it is parked
    char *name;     // its real path; NULL for a folder, and for a file without a path
    void *pin;      // a mapping that keeps a parked file readable if it is deleted; may be NULL
    struct stat opened;
} fr_input_file;

// Error messages give only the reason. The caller adds the path.

// These two open only regular files. The second takes a relative name without "." or "..", and fails if any component
// is a symbolic link, so the file is inside `folder` even if paths are changed meanwhile. `real` is that file's real
// path.
fr_status fr_input_file_open(const char *path, fr_input_file **file);
fr_status fr_input_file_open_beneath(const fr_input_file *folder, const char *name, const char *real,
                                     fr_input_file **file);
// Opens a folder for fr_input_file_open_beneath. It cannot be read.
fr_status fr_input_folder_open(const char *path, fr_input_file **folder);

fr_input_file *fr_input_file_retain(fr_input_file *file);
void fr_input_file_release(fr_input_file *file);

// Whether input files hold more than their share (an eighth) of the process's limit on descriptors.
bool fr_input_files_are_many(void);
// Parks the file to save a descriptor: closes it, and has each later read reopen it by name. Does nothing to a file
// without a name. Call it only before other threads can use the file.
void fr_input_file_park(fr_input_file *file);
// Whether `name` in `folder` is this very file, and not a symbolic link to it.
bool fr_input_file_is_at(const fr_input_file *file, int folder, const char *name);

typedef enum fr_file_change {
    FR_FILE_UNCHANGED,
    FR_FILE_MAYBE_CHANGED,
    FR_FILE_CUT, // it was truncated, so the bytes could not be read
} fr_file_change;

// Reads bytes, and then reports in `change` whether the file has changed since it was opened.
fr_status fr_input_file_read(const fr_input_file *file, int64_t offset, size_t size, void *bytes,
                             fr_file_change *change);
// Gets the file's present status. Returns false if it is missing.
bool fr_input_file_stat(const fr_input_file *file, struct stat *now);

#endif

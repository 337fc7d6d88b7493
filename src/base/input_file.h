// A file that belongs to the user, and is read long after it was opened. It is never read through a pointer, since it
// may be cut at any time. Any number of threads may read it.
#ifndef FR_BASE_INPUT_FILE_H
#define FR_BASE_INPUT_FILE_H

#include <stdatomic.h>
#include <sys/stat.h>

#include "base/status.h"

typedef struct fr_input_file {
    atomic_int references;
    int descriptor; // -1 once it is parked
    char *name;     // resolved; NULL for a folder, and for a file that has none
    void *pin;      // a mapping that keeps a parked file's contents within reach if its name goes; may be NULL
    struct stat opened;
} fr_input_file;

// Messages give the reason alone; the caller adds the path.

// These two open only regular files. The second takes a relative name with no "." or ".." in it, and fails if any part
// of that is a symbolic link, so what it opens lies within the folder whatever happens to the names meanwhile.
// `real` is the same file's resolved path.
fr_status fr_input_file_open(const char *path, fr_input_file **file);
fr_status fr_input_file_open_beneath(const fr_input_file *folder, const char *name, const char *real,
                                     fr_input_file **file);
// Only for the `folder` arguments here.
fr_status fr_input_folder_open(const char *path, fr_input_file **folder);

fr_input_file *fr_input_file_retain(fr_input_file *file);
void fr_input_file_release(fr_input_file *file);

// Whether these files have taken their share of the process's descriptors.
bool fr_input_files_are_many(void);
// Closes the descriptor, if the file has a name. From then on each read opens it again. Only before the file is shared.
void fr_input_file_park(fr_input_file *file);
// Whether `name`, with no link followed at its end, is this file.
bool fr_input_file_is_at(const fr_input_file *file, int folder, const char *name);

typedef enum fr_file_change {
    FR_FILE_UNCHANGED,
    FR_FILE_MAYBE_CHANGED,
    FR_FILE_CUT, // the bytes could not be read
} fr_file_change;

// Reads, and then says how the file compares with what was opened.
fr_status fr_input_file_read(const fr_input_file *file, int64_t offset, size_t size, void *bytes,
                             fr_file_change *change);
// False if the file is missing.
bool fr_input_file_stat(const fr_input_file *file, struct stat *now);

#endif

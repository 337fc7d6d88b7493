// Atomic writes: a file appears under its name complete, or not at all. Where the file system supports O_TMPFILE, the
// file has no name while it is written, so a process that dies leaves nothing behind.
#ifndef FR_BASE_ATOMIC_FILE_H
#define FR_BASE_ATOMIC_FILE_H

#include <sys/types.h>

#include "base/status.h"

// Without O_TMPFILE, and for a moment while a file is replaced, it is named "ferrule-<32 hex digits>.partial".
#define FR_PARTIAL_SUFFIX "partial"

typedef struct fr_atomic_file {
    int folder; // borrowed
    int descriptor;
    char temporary[64]; // "" while it has no name
} fr_atomic_file;

// Error messages give only the system's reason. The caller adds the path.

// `mode` is as for open, so the umask or the folder's default ACL narrows it.
fr_status fr_atomic_file_begin(int folder, mode_t mode, fr_atomic_file *file);
fr_status fr_atomic_file_write(fr_atomic_file *file, int64_t offset, const void *bytes, size_t size);
// Gives the file its name, replacing any file of that name.
fr_status fr_atomic_file_publish(fr_atomic_file *file, const char *name);
// Must follow every successful fr_atomic_file_begin. A file that was not published is discarded.
void fr_atomic_file_close(fr_atomic_file *file);

typedef fr_status (*fr_file_filler)(fr_atomic_file *file, void *context);

// Writes a file at a path that the user gave, by calling `fill`. Symbolic links are followed, not replaced. The new
// file inherits an existing file's mode and ACL, and its owner and group where the process is allowed to set them, so
// nobody gains access. A file that is in no folder, such as a memfd reached through /proc, cannot be replaced and is
// overwritten in place.
fr_status fr_atomic_file_save(const char *path, fr_file_filler fill, void *context);

#endif

// A file that appears under its name whole or not at all. Where the file system allows, it has no name until
// then, so a process that dies meanwhile leaves nothing behind.
#ifndef FR_BASE_ATOMIC_FILE_H
#define FR_BASE_ATOMIC_FILE_H

#include <sys/types.h>

#include "base/status.h"

// The ending of the temporary names that are used otherwise: "ferrule-", 32 hex digits, and this.
#define FR_PARTIAL_SUFFIX "partial"

typedef struct fr_atomic_file {
    int folder; // borrowed
    int descriptor;
    char temporary[64]; // "" while it has no name
} fr_atomic_file;

// Messages give the system's reason alone; the caller adds the path.

// `mode` is as for open, so the umask or the folder's default ACL narrows it.
fr_status fr_atomic_file_begin(int folder, mode_t mode, fr_atomic_file *file);
fr_status fr_atomic_file_write(fr_atomic_file *file, int64_t offset, const void *bytes, size_t size);
// Replaces whatever has the name.
fr_status fr_atomic_file_publish(fr_atomic_file *file, const char *name);
// Always called after a successful begin. What was not published is discarded.
void fr_atomic_file_close(fr_atomic_file *file);

typedef fr_status (*fr_file_filler)(fr_atomic_file *file, void *context);

// Writes a file that the user named. Symbolic links are followed, and stay. A file that is there already gives the new
// one its mode and ACL, and its owner and group as far as the process may; nobody gains access by the change.
// A file that is in no folder, such as a memfd that is reached through /proc, cannot be replaced, and is written in
// place.
fr_status fr_atomic_file_save(const char *path, fr_file_filler fill, void *context);

#endif

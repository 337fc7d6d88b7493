#include "base/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"

fr_status fr_system_error(void) {
    char buffer[128];
    return fr_error(FERRULE_IO_ERROR, "%s", strerror_r(errno, buffer, sizeof buffer));
}

static void choose_temporary_name(fr_atomic_file *file) {
    snprintf(file->temporary, sizeof file->temporary, "ferrule-%016" PRIx64 "%016" PRIx64 "." FR_PARTIAL_SUFFIX,
             (uint64_t)gettid(), (uint64_t)fr_now_ns());
}

fr_status fr_atomic_file_begin(int folder, fr_atomic_file *file) {
    *file = (fr_atomic_file){.folder = folder, .descriptor = -1};
    // A file without a name gets one through /proc.
    if (access("/proc/self/fd", X_OK) == 0)
        file->descriptor = openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    if (file->descriptor >= 0) return NULL;
    choose_temporary_name(file);
    file->descriptor = openat(folder, file->temporary, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    return file->descriptor < 0 ? fr_system_error() : NULL;
}

fr_status fr_atomic_file_write(fr_atomic_file *file, int64_t offset, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = pwrite(file->descriptor, (const char *)bytes + done, size - done, offset + done);
        if (written < 0 && errno != EINTR) return fr_system_error();
        if (written > 0) done += written;
    }
    return NULL;
}

fr_status fr_atomic_file_publish(fr_atomic_file *file, const char *name) {
    if (!file->temporary[0]) {
        char path[40];
        snprintf(path, sizeof path, "/proc/self/fd/%d", file->descriptor);
        if (linkat(AT_FDCWD, path, file->folder, name, AT_SYMLINK_FOLLOW) == 0) return NULL;
        // A link cannot replace a file, but a rename can.
        choose_temporary_name(file);
        if (linkat(AT_FDCWD, path, file->folder, file->temporary, AT_SYMLINK_FOLLOW) != 0) return fr_system_error();
    }
    if (renameat(file->folder, file->temporary, file->folder, name) != 0) return fr_system_error();
    file->temporary[0] = '\0';
    return NULL;
}

void fr_atomic_file_close(fr_atomic_file *file) {
    if (file->temporary[0]) unlinkat(file->folder, file->temporary, 0);
    close(file->descriptor);
    file->descriptor = -1;
}

#include "base/input_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/descriptor.h"
#include "base/memory.h"

// Opening a named pipe must not block, and opening a terminal must not make it the controlling terminal.
#define READ_FLAGS (O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)
#define FOLDER_FLAGS (O_PATH | O_DIRECTORY | O_CLOEXEC)
// Files that stay open may take this fraction of the limit on descriptors.
#define SHARE_OF_DESCRIPTORS 8

static atomic_size_t open_count;

// ---- Opening ----

static fr_status check_regular(const struct stat *file) {
    if (S_ISREG(file->st_mode)) return NULL;
    return fr_error(FERRULE_IO_ERROR, "it is %s",
                    S_ISDIR(file->st_mode) ? "a folder, not a file" : "not a regular file");
}

// Checks the file's type before opening it, because merely opening a device can have side effects.
static fr_status open_regular(int folder, const char *name, bool follow, int *descriptor) {
    struct stat named;
    if (fstatat(folder, name, &named, follow ? 0 : AT_SYMLINK_NOFOLLOW) != 0) return fr_system_error();
    FR_TRY(check_regular(&named));
    *descriptor = openat(folder, name, READ_FLAGS | (follow ? 0 : O_NOFOLLOW));
    return *descriptor < 0 ? fr_system_error() : NULL;
}

static fr_status open_beneath(int root, const char *name, int *descriptor) {
    int folder = root;
    fr_status status = NULL;
    for (const char *slash; !status && (slash = strchr(name, '/')); name = slash + 1) {
        char part[NAME_MAX + 1] = "";
        if (slash - name <= NAME_MAX) memcpy(part, name, slash - name);
        int inner = openat(folder, part, FOLDER_FLAGS | O_NOFOLLOW);
        if (inner < 0) status = fr_system_error();
        if (folder != root) close(folder);
        folder = inner;
    }
    if (status) return status;
    status = open_regular(folder, name, false, descriptor);
    if (folder != root) close(folder);
    return status;
}

static fr_status adopt(int descriptor, fr_input_file **file) {
    struct stat opened;
    fr_status status = fstat(descriptor, &opened) == 0 ? NULL : fr_system_error();
    *file = status ? NULL : fr_alloc(1, sizeof **file);
    if (!*file) {
        close(descriptor);
        return status ? status : fr_out_of_memory();
    }
    open_count++;
    **file = (fr_input_file){.references = 1, .descriptor = descriptor, .opened = opened};
    return NULL;
}

// File timestamps advance in ticks of a few milliseconds, so a write in the same tick as the previous one leaves them
// unchanged. Waiting for that tick to end before reading ensures that any later write is detected.
static void wait_for_next_tick(int64_t changed_ns) {
    enum { MILLISECOND = 1000000, LONGEST_TICK_MS = 20 };
    for (int waited = 0; waited < LONGEST_TICK_MS; waited++) {
        int64_t now = fr_clock_ns(CLOCK_REALTIME_COARSE);
        if (now > changed_ns || now + (int64_t)LONGEST_TICK_MS * MILLISECOND < changed_ns) return;
        fr_sleep_ns(MILLISECOND);
    }
}

static fr_status adopt_regular(int descriptor, const char *real, fr_input_file **file) {
    FR_TRY(adopt(descriptor, file));
    fr_status status = check_regular(&(*file)->opened);
    if (!status && real && fr_input_file_is_at(*file, AT_FDCWD, real) && !((*file)->name = fr_strdup(real)))
        status = fr_out_of_memory();
    if (status) {
        fr_input_file_release(*file);
        *file = NULL;
        return status;
    }
    wait_for_next_tick(fr_timespec_ns((*file)->opened.st_ctim));
    return NULL;
}

fr_status fr_input_file_open(const char *path, fr_input_file **file) {
    int descriptor = -1;
    FR_TRY(open_regular(AT_FDCWD, path, true, &descriptor));
    char real[PATH_MAX];
    return adopt_regular(descriptor, realpath(path, real), file);
}

fr_status fr_input_file_open_beneath(const fr_input_file *folder, const char *name, const char *real,
                                     fr_input_file **file) {
    int descriptor = -1;
    FR_TRY(open_beneath(folder->descriptor, name, &descriptor));
    return adopt_regular(descriptor, real, file);
}

fr_status fr_input_folder_open(const char *path, fr_input_file **folder) {
    int descriptor = open(path, FOLDER_FLAGS);
    return descriptor < 0 ? fr_system_error() : adopt(descriptor, folder);
}

fr_input_file *fr_input_file_retain(fr_input_file *file) {
    if (file) file->references++;
    return file;
}

static bool is_open(const fr_input_file *file) {
    return file->descriptor >= 0 && fr_descriptor_is_on(file->descriptor, fr_inode_of(&file->opened));
}

static void close_descriptor(fr_input_file *file) {
    fr_descriptor_close(file->descriptor, fr_inode_of(&file->opened));
    file->descriptor = -1;
    open_count--;
}

void fr_input_file_release(fr_input_file *file) {
    if (!file || --file->references > 0) return;
    if (file->descriptor >= 0) close_descriptor(file);
    if (file->pin) munmap(file->pin, file->opened.st_size);
    fr_free(file->name);
    fr_free(file);
}

// ---- Parking ----

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return fr_inode_equal(fr_inode_of(a), fr_inode_of(b));
}

bool fr_input_file_is_at(const fr_input_file *file, int folder, const char *name) {
    struct stat named;
    return fstatat(folder, name, &named, AT_SYMLINK_NOFOLLOW) == 0 && is_same_file(&named, &file->opened);
}

bool fr_input_files_are_many(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && open_count > limit.rlim_cur / SHARE_OF_DESCRIPTORS;
}

void fr_input_file_park(fr_input_file *file) {
    if (!file->name) return;
    void *pin = mmap(NULL, file->opened.st_size, PROT_READ, MAP_SHARED, file->descriptor, 0);
    file->pin = pin == MAP_FAILED ? NULL : pin;
    close_descriptor(file);
}

// ---- Reading ----

static bool is_unchanged(const struct stat *now, const struct stat *then) {
    return is_same_file(now, then) && now->st_size == then->st_size &&
           fr_timespec_ns(now->st_mtim) == fr_timespec_ns(then->st_mtim) &&
           fr_timespec_ns(now->st_ctim) == fr_timespec_ns(then->st_ctim);
}

static fr_status read_from(int descriptor, const fr_input_file *file, int64_t offset, size_t size, void *bytes,
                           fr_file_change *change) {
    *change = FR_FILE_CUT;
    ssize_t got = fr_read_at(descriptor, offset, size, bytes);
    if (got < 0) return fr_system_error();
    if ((size_t)got < size) return NULL;
    struct stat now;
    if (fstat(descriptor, &now) != 0) return fr_system_error();
    *change = is_unchanged(&now, &file->opened) ? FR_FILE_UNCHANGED : FR_FILE_MAYBE_CHANGED;
    return NULL;
}

static fr_status read_by_name(const fr_input_file *file, int64_t offset, size_t size, void *bytes,
                              fr_file_change *change) {
    int descriptor = -1;
    FR_TRY(open_regular(AT_FDCWD, file->name, false, &descriptor));
    fr_status status = read_from(descriptor, file, offset, size, bytes, change);
    close(descriptor);
    return status;
}

fr_status fr_input_file_read(const fr_input_file *file, int64_t offset, size_t size, void *bytes,
                             fr_file_change *change) {
    fr_status status = file->descriptor >= 0 ? read_from(file->descriptor, file, offset, size, bytes, change)
                                             : read_by_name(file, offset, size, bytes, change);
    if ((!status && *change == FR_FILE_UNCHANGED) || !file->name || is_open(file)) return status;
    ferrule_status_free(status);
    *change = FR_FILE_MAYBE_CHANGED;
    if (file->pin && fr_copy_mapped(bytes, (const char *)file->pin + offset, size)) return NULL;
    return read_by_name(file, offset, size, bytes, change);
}

bool fr_input_file_stat(const fr_input_file *file, struct stat *now) {
    if (!file->name || is_open(file)) return fstat(file->descriptor, now) == 0;
    return lstat(file->name, now) == 0;
}

#include "base/input_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "base/blob_store.h"

// A named pipe must not block, and a terminal must not become the process's.
#define READ_FLAGS (O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)
#define FOLDER_FLAGS (O_PATH | O_DIRECTORY | O_CLOEXEC)

// ---- Opening ----

static fr_status check_regular(const struct stat *file) {
    if (S_ISREG(file->st_mode)) return NULL;
    return fr_error(FERRULE_IO_ERROR, "it is %s",
                    S_ISDIR(file->st_mode) ? "a folder, not a file" : "not a regular file");
}

// It looks before it opens, because merely opening a device can have effects.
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
    **file = (fr_input_file){.references = 1, .descriptor = descriptor, .opened = opened};
    return NULL;
}

// File times advance in ticks of a few milliseconds, so a write in the same tick as the last one would leave no
// trace. Reading only once that tick is over closes the gap.
static void wait_for_next_tick(int64_t changed_ns) {
    enum { MILLISECOND = 1000000, LONGEST_TICK_MS = 20 };
    for (int waited = 0; waited < LONGEST_TICK_MS; waited++) {
        struct timespec time;
        clock_gettime(CLOCK_REALTIME_COARSE, &time);
        int64_t now = fr_timespec_ns(time);
        if (now > changed_ns || now + (int64_t)LONGEST_TICK_MS * MILLISECOND < changed_ns) return;
        nanosleep(&(struct timespec){0, MILLISECOND}, NULL);
    }
}

static fr_status adopt_regular(int descriptor, fr_input_file **file) {
    FR_TRY(adopt(descriptor, file));
    fr_status status = check_regular(&(*file)->opened);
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
    return adopt_regular(descriptor, file);
}

fr_status fr_input_file_open_beneath(const fr_input_file *folder, const char *name, fr_input_file **file) {
    int descriptor = -1;
    FR_TRY(open_beneath(folder->descriptor, name, &descriptor));
    return adopt_regular(descriptor, file);
}

fr_status fr_input_folder_open(const char *path, fr_input_file **folder) {
    int descriptor = open(path, FOLDER_FLAGS);
    return descriptor < 0 ? fr_system_error() : adopt(descriptor, folder);
}

fr_input_file *fr_input_file_retain(fr_input_file *file) {
    if (file) file->references++;
    return file;
}

void fr_input_file_release(fr_input_file *file) {
    if (!file || --file->references > 0) return;
    if (file->descriptor >= 0) close(file->descriptor);
    fr_input_file_release(file->folder);
    fr_free(file->name);
    fr_free(file);
}

fr_status fr_input_file_park(fr_input_file *file, fr_input_file *folder, const char *name) {
    FR_NEED(file->name = fr_strdup(name));
    file->folder = fr_input_file_retain(folder);
    close(file->descriptor);
    file->descriptor = -1;
    return NULL;
}

// ---- Reading ----

static bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static fr_file_change compare(const fr_input_file *file, const char *path, const struct stat *now) {
    const struct stat *then = &file->opened;
    if (!is_same_file(now, then) || now->st_size != then->st_size ||
        fr_timespec_ns(now->st_mtim) != fr_timespec_ns(then->st_mtim)) {
        return FR_FILE_MAYBE_CHANGED;
    }
    if (fr_timespec_ns(now->st_ctim) == fr_timespec_ns(then->st_ctim)) return FR_FILE_UNCHANGED;
    struct stat named;
    bool explained = now->st_mode != then->st_mode || now->st_uid != then->st_uid || now->st_gid != then->st_gid ||
                     now->st_nlink != then->st_nlink ||
                     (!file->name && (stat(path, &named) != 0 || !is_same_file(&named, now)));
    return explained ? FR_FILE_LIKELY_UNCHANGED : FR_FILE_MAYBE_CHANGED;
}

static fr_status read_from(int descriptor, const fr_input_file *file, const char *path, int64_t offset, size_t size,
                           void *bytes, fr_file_change *change) {
    *change = FR_FILE_CUT;
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(descriptor, (char *)bytes + done, size - done, offset + (off_t)done);
        if (got == 0) return NULL;
        if (got < 0 && errno != EINTR) return fr_system_error();
        if (got > 0) done += (size_t)got;
    }
    struct stat now;
    if (fstat(descriptor, &now) != 0) return fr_system_error();
    *change = compare(file, path, &now);
    return NULL;
}

fr_status fr_input_file_read(const fr_input_file *file, const char *path, int64_t offset, size_t size, void *bytes,
                             fr_file_change *change) {
    if (!file->name) return read_from(file->descriptor, file, path, offset, size, bytes, change);
    int descriptor = -1;
    FR_TRY(file->folder ? open_beneath(file->folder->descriptor, file->name, &descriptor)
                        : open_regular(AT_FDCWD, file->name, false, &descriptor));
    fr_status status = read_from(descriptor, file, path, offset, size, bytes, change);
    close(descriptor);
    return status;
}

bool fr_input_file_stat(const fr_input_file *file, struct stat *now) {
    if (!file->name) return fstat(file->descriptor, now) == 0;
    return fstatat(file->folder ? file->folder->descriptor : AT_FDCWD, file->name, now, AT_SYMLINK_NOFOLLOW) == 0;
}

#include "base/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/clock.h"

#define ACCESS_ACL "system.posix_acl_access"
#define MAX_LINKS 40

static void choose_temporary_name(fr_atomic_file *file) {
    snprintf(file->temporary, sizeof file->temporary, "ferrule-%016" PRIx64 "%016" PRIx64 "." FR_PARTIAL_SUFFIX,
             (uint64_t)gettid(), (uint64_t)fr_now_ns());
}

fr_status fr_atomic_file_begin(int folder, mode_t mode, fr_atomic_file *file) {
    *file = (fr_atomic_file){.folder = folder, .descriptor = -1};
    // An O_TMPFILE file can be given a name only through /proc, so it is no use where that is not mounted.
    if (access("/proc/self/fd", X_OK) == 0)
        file->descriptor = openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, mode);
    if (file->descriptor >= 0) return NULL;
    choose_temporary_name(file);
    file->descriptor = openat(folder, file->temporary, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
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

// ---- Files that the user named ----

// Follows `path` through symbolic links in its last component, and writes the result to `resolved`. Unlike realpath, it
// also follows a link to a file that does not exist yet.
static fr_status follow_links(const char *path, char resolved[PATH_MAX]) {
    size_t length = (size_t)snprintf(resolved, PATH_MAX, "%s", path);
    for (int links = 0; links < MAX_LINKS && length < PATH_MAX; links++) {
        char target[PATH_MAX];
        ssize_t size = readlink(resolved, target, sizeof target);
        if (size <= 0) return NULL;
        const char *slash = target[0] == '/' ? NULL : strrchr(resolved, '/');
        length = slash ? (size_t)(slash + 1 - resolved) : 0;
        length += (size_t)snprintf(resolved + length, PATH_MAX - length, "%.*s", (int)size, target);
    }
    errno = length < PATH_MAX ? ELOOP : ENAMETOOLONG;
    return fr_system_error();
}

static fr_status copy_acl(const char *path, int descriptor) {
    char acl[XATTR_SIZE_MAX];
    ssize_t size = getxattr(path, ACCESS_ACL, acl, sizeof acl);
    if (size > 0) return fsetxattr(descriptor, ACCESS_ACL, acl, size, 0) == 0 ? NULL : fr_system_error();
    fremovexattr(descriptor, ACCESS_ACL); // the new file may have inherited one from its folder
    return NULL;
}

static fr_status copy_access(const char *path, const struct stat *old, int descriptor) {
    mode_t mode = old->st_mode & ACCESSPERMS;
    bool same_group = fchown(descriptor, old->st_uid, old->st_gid) == 0 || fchown(descriptor, -1, old->st_gid) == 0;
    // If the group could not be kept, the new group's members get no more than they had before, as "others".
    if (!same_group) mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
    FR_TRY(copy_acl(path, descriptor));
    fchmod(descriptor, mode); // may fail on a file system without modes, which is harmless
    return NULL;
}

static fr_status write_in_place(const char *path, fr_file_filler fill, void *context) {
    fr_atomic_file file = {.folder = -1, .descriptor = open(path, O_RDWR | O_TRUNC | O_CLOEXEC)};
    if (file.descriptor < 0) return fr_system_error();
    fr_status status = fill(&file, context);
    fr_atomic_file_close(&file);
    return status;
}

fr_status fr_atomic_file_save(const char *path, fr_file_filler fill, void *context) {
    // stat comes first so that the kernel follows the links itself, and applies its rule against links that another
    // user planted in a shared folder (fs.protected_symlinks).
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (!exists && errno != ENOENT) return fr_system_error();
    if (exists && S_ISREG(old.st_mode) && old.st_nlink == 0) return write_in_place(path, fill, context);
    char resolved[PATH_MAX], folder_path[PATH_MAX] = ".";
    FR_TRY(follow_links(path, resolved));
    const char *slash = strrchr(resolved, '/'), *name = slash ? slash + 1 : resolved;
    // Renaming over a device or a pipe would replace it instead of writing to it.
    if (!name[0] || (exists && !S_ISREG(old.st_mode))) return fr_error(FERRULE_IO_ERROR, "it is not a regular file");

    if (slash) snprintf(folder_path, sizeof folder_path, "%.*s", (int)(name - resolved), resolved);
    int folder = open(folder_path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0) return fr_system_error();
    fr_atomic_file file;
    fr_status status = fr_atomic_file_begin(folder, exists ? 0600 : 0666, &file);
    if (!status) {
        status = fill(&file, context);
        if (!status && exists) status = copy_access(resolved, &old, file.descriptor);
        if (!status) status = fr_atomic_file_publish(&file, name);
        fr_atomic_file_close(&file);
    }
    close(folder);
    return status;
}

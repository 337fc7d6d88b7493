#include "formats/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define ACL_ATTRIBUTE "system.posix_acl_access"
#define MAX_LINKS 40

static ferrule_status *io_error(const char *action, const char *path) {
    return error_of(FERRULE_IO_ERROR, "cannot %s %s: %s", action, path, strerror(errno));
}

static ferrule_status *read_stream(FILE *stream, const char *path, bytes *contents) {
    struct stat facts;
    size_t capacity = 4096;
    if (fstat(fileno(stream), &facts) == 0 && S_ISREG(facts.st_mode)) capacity += (size_t)facts.st_size;
    for (;; capacity *= 2) {
        uint8_t *grown = realloc(contents->data, capacity + 1);
        if (!grown) return error_context(out_of_memory(), "%s", path);
        contents->data = grown;
        contents->size += fread(grown + contents->size, 1, capacity - contents->size, stream);
        grown[contents->size] = 0;
        if (contents->size < capacity) return ferror(stream) ? io_error("read", path) : NULL;
    }
}

ferrule_status *file_read(const char *path, bytes *contents) {
    *contents = (bytes){0};
    FILE *stream = fopen(path, "rb");
    if (!stream) return io_error("open", path);
    ferrule_status *status = read_stream(stream, path, contents);
    fclose(stream);
    if (status) {
        free(contents->data);
        *contents = (bytes){0};
    }
    return status;
}

static ferrule_status *write_and_close(FILE *stream, const char *path, bool sync, file_writer write,
                                       const void *context) {
    if (!stream) return io_error("write", path);
    ferrule_status *status = write(stream, context);
    if (!status && (fflush(stream) != 0 || ferror(stream) || (sync && fsync(fileno(stream)) != 0)))
        status = io_error("write", path);
    if (fclose(stream) != 0 && !status) status = io_error("write", path);
    return status;
}

// Lets nobody use the new file who could not use `target`, whose facts these are.
static bool inherit_access(int descriptor, const char *target, const struct stat *old) {
    static char acl[XATTR_SIZE_MAX];
    bool same_group =
        fchown(descriptor, old->st_uid, old->st_gid) == 0 || fchown(descriptor, (uid_t)-1, old->st_gid) == 0;
    fremovexattr(descriptor, ACL_ATTRIBUTE); // which the folder may have given it
    ssize_t size = same_group ? getxattr(target, ACL_ATTRIBUTE, acl, sizeof acl) : 0;
    if (size > 0) return fsetxattr(descriptor, ACL_ATTRIBUTE, acl, (size_t)size, 0) == 0; // which sets the mode too
    fchmod(descriptor, old->st_mode & (same_group ? 0777 : 0707)); // a file system without modes may refuse
    return true;
}

// Its name is short, so that it fits wherever the target's does.
static int create_beside(const char *target, mode_t mode, char temporary[PATH_MAX]) {
    const char *slash = strrchr(target, '/');
    int folder_length = slash ? (int)(slash + 1 - target) : 0;
    for (unsigned attempt = 0;; attempt++) {
        if (snprintf(temporary, PATH_MAX, "%.*sferrule-%d-%u.partial", folder_length, target, getpid(), attempt) >=
            PATH_MAX) {
            errno = ENAMETOOLONG;
            return -1;
        }
        int descriptor = open(temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
        if (descriptor >= 0 || errno != EEXIST) return descriptor;
    }
}

// `old` is NULL if there is no file yet.
static ferrule_status *replace(const char *target, const char *path, const struct stat *old, file_writer write,
                               const void *context) {
    char temporary[PATH_MAX];
    int descriptor = create_beside(target, old ? 0600 : 0666, temporary);
    if (descriptor < 0) return io_error("write", path);
    FILE *stream = !old || inherit_access(descriptor, target, old) ? fdopen(descriptor, "wb") : NULL;
    ferrule_status *status = write_and_close(stream, path, true, write, context);
    if (!stream) close(descriptor);
    if (!status && rename(temporary, target) != 0) status = io_error("write", path);
    if (status) unlink(temporary);
    return status;
}

// Where a chain of symbolic links ends, whether or not there is a file there. From malloc; NULL if there is no memory.
static char *follow_links(const char *path) {
    char *target = strdup(path), next[PATH_MAX];
    for (int links = 0; target && links < MAX_LINKS; links++) {
        ssize_t length = readlink(target, next, sizeof next);
        if (length < 0) break;
        char *link = target, *slash = next[0] == '/' ? NULL : strrchr(link, '/');
        if (asprintf(&target, "%.*s%.*s", slash ? (int)(slash + 1 - link) : 0, link, (int)length, next) < 0)
            target = NULL;
        free(link);
    }
    return target;
}

ferrule_status *file_write(const char *path, file_writer write, const void *context) {
    struct stat facts;
    bool exists = stat(path, &facts) == 0;
    if (!exists && errno != ENOENT) return io_error("write", path);
    if (exists && (!S_ISREG(facts.st_mode) || !facts.st_nlink))
        return write_and_close(fopen(path, "wb"), path, false, write, context);
    char *target = follow_links(path);
    ferrule_status *status = target ? replace(target, path, exists ? &facts : NULL, write, context) : out_of_memory();
    free(target);
    return status;
}

static ferrule_status *write_line(FILE *stream, const void *text) {
    fprintf(stream, "%s\n", (const char *)text);
    return NULL;
}

ferrule_status *file_write_text(const char *path, const char *text) {
    return file_write(path, write_line, text);
}

bool file_is_same(const char *path, const char *other) {
    struct stat a, b;
    return stat(path, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

bool bytes_start_with(const uint8_t *data, size_t size, const char *prefix) {
    return size >= strlen(prefix) && memcmp(data, prefix, strlen(prefix)) == 0;
}

uint64_t load_little_endian(const uint8_t *data, int width) {
    uint64_t value = 0;
    while (width--) value = value << 8 | data[width];
    return value;
}

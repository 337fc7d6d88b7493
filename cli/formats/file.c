#include "formats/file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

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

static mode_t default_permissions(void) {
    mode_t mask = umask(0);
    umask(mask);
    return 0666 & ~mask;
}

static ferrule_status *replace(const char *target, const char *path, mode_t permissions, file_writer write,
                               const void *context) {
    char *temporary;
    if (asprintf(&temporary, "%s.XXXXXX", target) < 0) return out_of_memory();
    int descriptor = mkstemp(temporary);
    ferrule_status *status = descriptor < 0 ? io_error("write", path) : NULL;
    if (!status) {
        fchmod(descriptor, permissions);
        FILE *stream = fdopen(descriptor, "wb");
        status = write_and_close(stream, path, true, write, context);
        if (!stream) close(descriptor);
        if (!status && rename(temporary, target) != 0) status = io_error("write", path);
        if (status) unlink(temporary);
    }
    free(temporary);
    return status;
}

ferrule_status *file_write(const char *path, file_writer write, const void *context) {
    struct stat facts;
    if (stat(path, &facts) != 0) return replace(path, path, default_permissions(), write, context);
    if (!S_ISREG(facts.st_mode)) return write_and_close(fopen(path, "wb"), path, false, write, context);
    char *target = realpath(path, NULL); // a symbolic link stays one
    if (!target) return io_error("write", path);
    ferrule_status *status = replace(target, path, facts.st_mode & 0777, write, context);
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

#include "formats/file.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/atomic_file.h"

static ferrule_status *io_error(const char *action, const char *path) {
    return fr_context(fr_system_error(), "cannot %s %s", action, path);
}

static ferrule_status *read_stream(FILE *stream, const char *path, bytes *contents) {
    struct stat facts;
    size_t capacity = 4096;
    if (fstat(fileno(stream), &facts) == 0 && S_ISREG(facts.st_mode)) capacity += (size_t)facts.st_size;
    for (;; capacity *= 2) {
        uint8_t *grown = realloc(contents->data, capacity + 1);
        if (!grown) return fr_context(out_of_memory(), "%s", path);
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

typedef struct write_job {
    file_writer write;
    const void *context;
} write_job;

// `stream` is NULL if it could not be opened.
static ferrule_status *write_and_close(FILE *stream, const write_job *job) {
    if (!stream) return fr_system_error();
    ferrule_status *status = job->write(stream, job->context);
    if (!status && (fflush(stream) != 0 || ferror(stream))) status = fr_system_error();
    if (fclose(stream) != 0 && !status) status = fr_system_error();
    return status;
}

static ferrule_status *fill_atomic_file(fr_atomic_file *file, void *job) {
    int descriptor = dup(file->descriptor);
    if (descriptor < 0) return fr_system_error();
    FILE *stream = fdopen(descriptor, "wb");
    ferrule_status *status = write_and_close(stream, job);
    if (!stream) close(descriptor);
    return !status && fsync(file->descriptor) != 0 ? fr_system_error() : status;
}

ferrule_status *file_write(const char *path, file_writer write, const void *context) {
    write_job job = {write, context};
    struct stat info;
    bool is_stream = stat(path, &info) == 0 && !S_ISREG(info.st_mode);
    return fr_context(is_stream ? write_and_close(fopen(path, "wb"), &job)
                                : fr_atomic_file_save(path, fill_atomic_file, &job),
                      "cannot write %s", path);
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

#include "onnx/source.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/checksum.h"
#include "base/numbers.h"

// External files up to this size are held in memory, as a model may have one for each of thousands of tensors.
#define SMALL_FILE_BYTES (256 << 10)

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

static fr_status system_error(const char *action, const char *path) {
    char buffer[128];
    const char *reason = strerror_r(errno, buffer, sizeof buffer);
    return fr_error(FERRULE_IO_ERROR, "cannot %s '%s': %s", action, path, reason);
}

static fr_status changed_error(const fr_source *source) {
    return fr_error(FERRULE_IO_ERROR, "'%s' has changed since the model was opened; open the model again",
                    source->path);
}

static fr_key access_of(const struct stat *file) {
    uint64_t facts[] = {file->st_mode, file->st_uid, file->st_gid, file->st_nlink};
    return fr_key_bytes((fr_key){0}, facts, sizeof facts);
}

// Deleting, linking, renaming, chmod and chown move a file's change time but leave its bytes. Where none of them
// explains it, the file was written and its modification time put back.
static bool only_metadata_changed(const fr_source *source, const struct stat *now) {
    struct stat named;
    return !fr_key_equal(access_of(now), source->file_access) || stat(source->path, &named) != 0 ||
           named.st_ino != now->st_ino;
}

static fr_status check_unchanged(const fr_source *source) {
    struct stat now;
    if (fstat(source->descriptor, &now) != 0) return system_error("read", source->path);
    bool same = now.st_size == source->file_size && nanoseconds(now.st_mtim) == source->modified_ns &&
                (nanoseconds(now.st_ctim) == source->changed_ns || only_metadata_changed(source, &now));
    return same ? NULL : changed_error(source);
}

static fr_status read_unchecked(const fr_source *source, int64_t offset, size_t size, void *bytes) {
    if (offset < 0 || offset > source->size || size > (uint64_t)(source->size - offset)) {
        return fr_error(FERRULE_INVALID_MODEL, "a read goes past the end of '%s'", source->path);
    }
    if (size == 0) return NULL;
    if (source->descriptor < 0) {
        memcpy(bytes, (const char *)source->memory + source->offset + offset, size);
        return NULL;
    }
    for (size_t done = 0; done < size;) {
        ssize_t got =
            pread(source->descriptor, (char *)bytes + done, size - done, source->offset + offset + (off_t)done);
        if (got == 0) return changed_error(source);
        if (got < 0 && errno != EINTR) return system_error("read", source->path);
        if (got > 0) done += (size_t)got;
    }
    return check_unchanged(source);
}

fr_status fr_source_damaged(const fr_source *source, const char *how) {
    return fr_error(FERRULE_INVALID_MODEL, "the bundle '%s' is damaged: %s; copy or build it again", source->path, how);
}

// `bytes` were just read from `offset`. They are used if they hold the whole chunk.
static fr_status check_chunk(const fr_source *source, size_t chunk, size_t offset, size_t size, const char *bytes) {
    size_t begin = chunk * FR_CHECKSUM_CHUNK, length = fr_min(FR_CHECKSUM_CHUNK, source->size - begin);
    fr_key sum = {0};
    if (begin >= offset && begin + length <= offset + size) {
        fr_checksum_add(&sum, begin, bytes + (begin - offset), length);
    } else {
        void *whole = fr_alloc_aligned(length);
        FR_NEED(whole);
        fr_status status = read_unchecked(source, (int64_t)begin, length, whole);
        if (!status) fr_checksum_add(&sum, begin, whole, length);
        fr_free(whole);
        FR_TRY(status);
    }
    if (!fr_key_equal(sum, source->chunk_sums[chunk])) {
        return fr_source_damaged(source, "its model does not match its checksum");
    }
    source->chunk_is_sound[chunk] = true;
    return NULL;
}

fr_status fr_source_read(const fr_source *source, int64_t offset, size_t size, void *bytes) {
    FR_TRY(read_unchecked(source, offset, size, bytes));
    if (!source->chunk_sums || size == 0) return NULL;
    for (size_t chunk = offset / FR_CHECKSUM_CHUNK; chunk * FR_CHECKSUM_CHUNK < offset + size; chunk++) {
        if (!source->chunk_is_sound[chunk]) FR_TRY(check_chunk(source, chunk, offset, size, bytes));
    }
    return NULL;
}

fr_status fr_source_expect_sums(fr_source *source, const fr_key *chunk_sums, fr_arena *arena) {
    size_t count = fr_checksum_chunk_count(source->size);
    FR_NEED(source->chunk_is_sound = fr_arena_alloc(arena, count, sizeof *source->chunk_is_sound));
    FR_NEED(source->chunk_sums = fr_arena_copy(arena, chunk_sums, count, sizeof *chunk_sums));
    return NULL;
}

void fr_source_close(fr_source *source) {
    if (source->descriptor >= 0) close(source->descriptor);
    fr_free((void *)source->memory);
    source->descriptor = -1;
    source->memory = NULL;
}

// NULL if there is no memory.
static fr_source *add_source(fr_model *model, const char *location, const char *path) {
    fr_source *source = fr_arena_alloc(&model->arena, 1, sizeof *source);
    if (!source) return NULL;
    source->descriptor = -1;
    source->location = fr_arena_string(&model->arena, location, strlen(location));
    source->path = fr_arena_string(&model->arena, path, strlen(path));
    return source->location && source->path && FR_PUSH(&model->arena, model->sources, source) ? source : NULL;
}

// File times advance in ticks of a few milliseconds, so a write in the same tick as the last one would leave no
// trace. Reading only once that tick is over closes the gap.
static void wait_for_next_tick(int64_t changed_ns) {
    enum { MILLISECOND = 1000000, LONGEST_TICK_MS = 20 };
    for (int waited = 0; waited < LONGEST_TICK_MS; waited++) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME_COARSE, &now);
        if (nanoseconds(now) > changed_ns || nanoseconds(now) + (int64_t)LONGEST_TICK_MS * MILLISECOND < changed_ns) {
            return;
        }
        nanosleep(&(struct timespec){0, MILLISECOND}, NULL);
    }
}

fr_status fr_source_add_file(fr_model *model, const char *location, const char *path) {
    fr_source *source = add_source(model, location, path);
    FR_NEED(source);
    source->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a named pipe must not block
    struct stat file;
    if (source->descriptor < 0 || fstat(source->descriptor, &file) != 0) return system_error("open", path);
    if (!S_ISREG(file.st_mode)) {
        return fr_error(FERRULE_IO_ERROR, "cannot open '%s': it is %s", path,
                        S_ISDIR(file.st_mode) ? "a folder, not a file" : "not a regular file");
    }
    source->size = source->file_size = file.st_size;
    source->modified_ns = nanoseconds(file.st_mtim);
    source->changed_ns = nanoseconds(file.st_ctim);
    source->file_device = file.st_dev;
    source->file_inode = file.st_ino;
    source->file_access = access_of(&file);
    wait_for_next_tick(source->changed_ns);
    return NULL;
}

// Makes `copy`, which may be `source` itself, hold the source's bytes in memory of its own.
static fr_status hold_in_memory(const fr_source *source, fr_source *copy) {
    void *memory = fr_alloc_aligned((size_t)source->size);
    FR_NEED(memory);
    fr_status status = fr_source_read(source, 0, (size_t)source->size, memory);
    fr_source_close(copy);
    *copy = (fr_source){copy->location, copy->path, -1, memory, .size = source->size};
    return status;
}

fr_status fr_source_add_copy(fr_model *model, const fr_source *source) {
    fr_source *copy = add_source(model, source->location ? source->location : "", source->path ? source->path : "");
    FR_NEED(copy);
    if (source->descriptor < 0) return hold_in_memory(source, copy);
    fr_source duplicate = *source;
    duplicate.location = copy->location;
    duplicate.path = copy->path;
    duplicate.memory = NULL;
    duplicate.descriptor = fcntl(source->descriptor, F_DUPFD_CLOEXEC, 0);
    *copy = duplicate;
    if (copy->descriptor < 0) return system_error("open", copy->path);
    return source->chunk_sums ? fr_source_expect_sums(copy, source->chunk_sums, &model->arena) : NULL;
}

// ---- External data ----

static bool stays_inside_folder(const char *location) {
    if (location[0] == '/') return false;
    int depth = 0;
    for (const char *part = location; *part; part += strspn(part, "/")) {
        size_t length = strcspn(part, "/");
        if (length == 2 && part[0] == '.' && part[1] == '.') {
            if (--depth < 0) return false;
        } else if (length != 1 || part[0] != '.') {
            depth++;
        }
        part += length;
    }
    return true;
}

static const char *path_beside(fr_arena *arena, const char *file, const char *location) {
    const char *slash = strrchr(file, '/');
    return fr_arena_format(arena, "%.*s%s", slash ? (int)(slash + 1 - file) : 0, file, location);
}

// Beside the model as it was named, which is how a download cache lays out its links; or else beside the file
// that the model's name is a link to.
static const char *external_path(fr_model *model, const char *location) {
    const char *model_path = model->sources.items[0]->path, *path = path_beside(&model->arena, model_path, location);
    if (!path || access(path, F_OK) == 0) return path;
    char *target = realpath(model_path, NULL);
    if (!target) return path;
    const char *other = path_beside(&model->arena, target, location);
    free(target);
    return !other || access(other, F_OK) == 0 ? other : path;
}

fr_status fr_source_add_data(fr_model *model, const char *location, const char *path, const char *advice) {
    FR_TRY(fr_context(fr_source_add_file(model, location, path), "%s", advice));
    fr_source *source = model->sources.items[model->sources.count - 1];
    if (source->size <= SMALL_FILE_BYTES) FR_TRY(hold_in_memory(source, source));
    const char *diagnosis = fr_source_diagnose_download(source);
    return diagnosis ? fr_error(FERRULE_INVALID_MODEL, "the external data file '%s' is %s", path, diagnosis) : NULL;
}

// Indexes the sources that were added since the last call. The first is the model itself.
static fr_status index_sources(fr_source_finder *finder) {
    for (size_t i = finder->by_location.count + 1; i < finder->model->sources.count; i++) {
        fr_source *source = finder->model->sources.items[i];
        FR_NEED(fr_map_put(&finder->by_location, fr_name_key(source->location), source));
    }
    return NULL;
}

fr_status fr_source_find(fr_source_finder *finder, const char *location, const fr_source **source) {
    if (!location[0]) return fr_error(FERRULE_INVALID_MODEL, "its external data has no location");
    if (!stays_inside_folder(location)) {
        return fr_error(FERRULE_INVALID_MODEL, "the external data location '%s' is outside the model's folder",
                        location);
    }
    FR_TRY(index_sources(finder));
    *source = fr_map_get(&finder->by_location, fr_name_key(location));
    if (*source) return NULL;
    if (!finder->may_open_files) {
        return fr_error(FERRULE_INVALID_MODEL,
                        "its elements are in the external data file '%s', so open the model by its path", location);
    }
    const char *path = external_path(finder->model, location);
    FR_NEED(path);
    FR_TRY(fr_source_add_data(finder->model, location, path, "the model needs its external data file beside it"));
    *source = finder->model->sources.items[finder->model->sources.count - 1];
    return NULL;
}

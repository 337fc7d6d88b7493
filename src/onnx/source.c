// Reading a model's files, which the user may overwrite while the session is open. New timestamps show only that a file
// may have changed, since `touch` and a second export of the same bytes look like any other write. So the checksum of
// each chunk is recorded, and once the timestamps have changed, each read is verified against them.
#include "onnx/source.h"

#include <string.h>

#include "base/blob_store.h"
#include "base/clock.h"
#include "base/monitor.h"
#include "base/numbers.h"

// A file that is shorter than it was, and was written to this recently, is taken to be in the middle of a copy.
#define WRITER_PAUSE_NS FR_SECOND_NS
#define WRITER_TIMEOUT_NS (10 * FR_SECOND_NS)
#define RETRY_NS (FR_SECOND_NS / 500)
#define CHANGED "has changed since the model was opened; open the model again"

struct fr_learned_sums {
    bool are_settled;
    bool are_lent; // they are in the list `lending`, for other sessions to copy
    fr_key identity;
    fr_learned_sums *next;
    fr_key chunks[];
};

// The checksums of the large files that are open in this process, so that a second session need not hash them again.
static struct {
    fr_monitor monitor;
    fr_learned_sums *first;
} lending;

static fr_status changed_error(const fr_source *source) {
    return fr_error(FERRULE_IO_ERROR, "'%s' " CHANGED, source->path);
}

bool fr_status_says_changed(fr_status status) {
    return ferrule_status_code(status) == FERRULE_IO_ERROR && strstr(ferrule_status_message(status), CHANGED);
}

fr_status fr_source_damaged(const fr_source *source, const char *how) {
    return fr_error(FERRULE_INVALID_MODEL, "the bundle '%s' is damaged: %s; copy or build it again", source->path, how);
}

// ---- Checksums ----

const fr_key *fr_source_sums(const fr_source *source) {
    const fr_learned_sums *learned = source->learned_sums;
    return learned ? learned->chunks : source->stated_sums;
}

bool fr_source_sums_are_settled(const fr_source *source) {
    const fr_learned_sums *learned = source->learned_sums;
    return learned && learned->are_settled;
}

fr_status fr_source_expect_sums(fr_source *source, const fr_key *chunk_sums, bool are_checked, fr_arena *arena) {
    size_t count = fr_checksum_chunk_count(source->size);
    source->chunk_is_sound = NULL;
    if (!are_checked) FR_NEED(source->chunk_is_sound = fr_arena_alloc(arena, count, sizeof *source->chunk_is_sound));
    FR_NEED(source->stated_sums = fr_arena_copy(arena, chunk_sums, count, sizeof *chunk_sums));
    return NULL;
}

static fr_learned_sums *allocate_sums(const fr_source *source) {
    return fr_alloc(1, sizeof(fr_learned_sums) + fr_checksum_chunk_count(source->size) * sizeof(fr_key));
}

static void keep_sums(fr_source *source, fr_learned_sums *sums) {
    fr_learned_sums *none = NULL;
    if (!atomic_compare_exchange_strong(&source->learned_sums, &none, sums)) fr_free(sums);
}

fr_status fr_source_recall_sums(fr_source *source, const fr_key *chunk_sums) {
    fr_learned_sums *sums = allocate_sums(source);
    FR_NEED(sums);
    memcpy(sums->chunks, chunk_sums, fr_checksum_chunk_count(source->size) * sizeof *chunk_sums);
    keep_sums(source, sums);
    return NULL;
}

static void init_lending(void) {
    fr_monitor_init(&lending.monitor);
}

static void enter_lending(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_lending);
    fr_monitor_enter(&lending.monitor);
}

static bool is_worth_lending(const fr_source *source) {
    return fr_source_has_name(source) && fr_checksum_chunk_count(source->size) > 1;
}

static void lend_sums(const fr_source *source) {
    if (!fr_source_sums_are_settled(source) || !is_worth_lending(source)) return;
    fr_learned_sums *sums = source->learned_sums;
    enter_lending();
    if (!sums->are_lent) {
        sums->are_lent = true;
        sums->identity = fr_file_identity(&source->file->opened);
        sums->next = lending.first;
        lending.first = sums;
    }
    fr_monitor_leave(&lending.monitor);
}

static void free_sums(fr_learned_sums *sums) {
    if (sums && sums->are_lent) {
        enter_lending();
        fr_learned_sums **place = &lending.first;
        while (*place != sums) place = &(*place)->next;
        *place = sums->next;
        fr_monitor_leave(&lending.monitor);
    }
    fr_free(sums);
}

fr_status fr_source_borrow_sums(fr_source *source) {
    if (fr_source_sums(source) || !is_worth_lending(source)) return NULL;
    fr_key identity = fr_file_identity(&source->file->opened);
    enter_lending();
    const fr_learned_sums *lent = lending.first;
    while (lent && !fr_key_equal(lent->identity, identity)) lent = lent->next;
    fr_status status = lent ? fr_source_recall_sums(source, lent->chunks) : NULL;
    fr_monitor_leave(&lending.monitor);
    if (lent && !status) source->learned_sums->are_settled = true;
    lend_sums(source);
    return status;
}

fr_status fr_read_source(const void *source, int64_t offset, size_t size, void *bytes) {
    return fr_source_read(source, offset, size, bytes);
}

static fr_status compute_sums(fr_source *source, const fr_executor *executor) {
    if (fr_source_sums(source)) return NULL;
    fr_learned_sums *sums = allocate_sums(source);
    FR_NEED(sums);
    sums->are_settled =
        source->file && !source->has_writer && fr_file_settles_in(fr_timespec_ns(source->file->opened.st_ctim)) == 0;
    fr_status status = fr_checksum_chunks(fr_read_source, source, source->size, executor, sums->chunks);
    if (status) {
        fr_free(sums);
        return status;
    }
    keep_sums(source, sums);
    return NULL;
}

fr_status fr_source_learn_sums(fr_source *source, const fr_executor *executor) {
    FR_TRY(compute_sums(source, executor));
    fr_lease_drop(&source->lease);
    lend_sums(source);
    return NULL;
}

static void learn_before_the_writer(void *source) {
    ferrule_status_free(compute_sums(source, &(fr_executor){0}));
}

bool fr_source_lease(fr_source *source) {
    const fr_input_file *file = source->file;
    if (file->descriptor < 0) return false;
    source->lease.ends_at_fork = true; // a child might never hash the file and drop its lease
    if (!fr_lease_take(&source->lease, file->descriptor, learn_before_the_writer, source)) {
        source->has_writer = source->lease.met_writer;
        return false;
    }
    // The lease proves that the bytes are the original ones only if the file has not changed since it was opened.
    fr_file_change change = FR_FILE_CUT;
    ferrule_status_free(fr_input_file_read(file, 0, 0, NULL, &change));
    source->lease_vouches = change == FR_FILE_UNCHANGED;
    if (!source->lease_vouches) fr_lease_drop(&source->lease);
    return source->lease_vouches;
}

// ---- Reading ----

// Reads bytes without verifying them. Sets `intact` if the timestamps or the lease show that they are the original
// ones.
static fr_status read_bytes(const fr_source *source, int64_t offset, size_t size, void *bytes, bool *intact) {
    *intact = true;
    if (!source->file) {
        memcpy(bytes, (const char *)source->memory + source->offset + offset, size);
        return NULL;
    }
    fr_file_change change;
    FR_TRY(fr_context(fr_input_file_read(source->file, source->offset + offset, size, bytes, &change),
                      "cannot read '%s'", source->path));
    if (change == FR_FILE_CUT) return changed_error(source);
    // The lease is tested before the checksums are looked for, because they are stored before the lease ends.
    *intact = change == FR_FILE_UNCHANGED || (source->lease_vouches && fr_lease_holds(&source->lease));
    if (source->has_writer && fr_source_sums(source)) *intact = false;
    return NULL;
}

// Verifies one chunk of `bytes`, which were just read from `offset`. If they cover only part of the chunk, the whole
// chunk is read and that part is copied from it, so that the bytes that are verified are the ones that are used.
static fr_status check_chunk(const fr_source *source, size_t chunk, size_t offset, size_t size, char *bytes,
                             bool intact) {
    size_t begin = chunk * FR_CHECKSUM_CHUNK, length = fr_min(FR_CHECKSUM_CHUNK, source->size - begin);
    fr_key sum = {0};
    if (begin >= offset && begin + length <= offset + size) {
        fr_checksum_add(&sum, begin, bytes + (begin - offset), length);
    } else {
        char *whole = fr_alloc_aligned(length);
        FR_NEED(whole);
        fr_status status = read_bytes(source, (int64_t)begin, length, whole, &intact);
        size_t from = fr_max(begin, offset), to = fr_min(begin + length, offset + size);
        if (!status) {
            fr_checksum_add(&sum, begin, whole, length);
            memcpy(bytes + (from - offset), whole + (from - begin), to - from);
        }
        fr_free(whole);
        FR_TRY(status);
    }
    if (!fr_key_equal(sum, fr_source_sums(source)[chunk])) {
        bool is_damaged = intact && source->stated_sums;
        return is_damaged ? fr_source_damaged(source, "its model does not match its checksum") : changed_error(source);
    }
    if (source->chunk_is_sound) source->chunk_is_sound[chunk] = true;
    return NULL;
}

// Once a file's timestamps have changed, every read of it is verified, because a write that is still in progress does
// not update them again.
static fr_status read_checked(const fr_source *source, int64_t offset, size_t size, void *bytes) {
    bool intact;
    FR_TRY(read_bytes(source, offset, size, bytes, &intact));
    if (source->reader_checks || (intact && !source->chunk_is_sound)) return NULL;
    if (!fr_source_sums(source)) return changed_error(source);
    for (size_t chunk = offset / FR_CHECKSUM_CHUNK; chunk * FR_CHECKSUM_CHUNK < offset + size; chunk++) {
        if (!intact || !source->chunk_is_sound[chunk]) FR_TRY(check_chunk(source, chunk, offset, size, bytes, intact));
    }
    return NULL;
}

static bool is_at_rest(const fr_input_file *file, const struct stat *now) {
    int64_t changed_ns = fr_timespec_ns(now->st_ctim), age_ns = fr_clock_ns(CLOCK_REALTIME) - changed_ns;
    if (age_ns > WRITER_PAUSE_NS || age_ns < -WRITER_PAUSE_NS) return true; // a server's clock may be ahead
    return now->st_size >= file->opened.st_size && fr_file_settles_in(changed_ns) == 0;
}

// Retries a failed read. Saving over a file truncates it first, and the same bytes may be about to come back, so a
// failure is final only if nobody is writing the file. Takes ownership of `status`.
static fr_status read_after_writer(const fr_source *source, int64_t offset, size_t size, void *bytes,
                                   fr_status status) {
    int64_t deadline_ns = fr_now_ns() + WRITER_TIMEOUT_NS;
    for (struct stat before, after; fr_input_file_stat(source->file, &before) && fr_now_ns() < deadline_ns;) {
        bool at_rest = is_at_rest(source->file, &before);
        ferrule_status_free(status);
        status = read_checked(source, offset, size, bytes);
        if (ferrule_status_code(status) != FERRULE_IO_ERROR) break;
        if (at_rest && fr_input_file_stat(source->file, &after) &&
            fr_timespec_ns(after.st_ctim) == fr_timespec_ns(before.st_ctim)) {
            break;
        }
        fr_sleep_ns(RETRY_NS);
    }
    return status;
}

fr_status fr_source_read(const fr_source *source, int64_t offset, size_t size, void *bytes) {
    if (offset < 0 || offset > source->size || size > (uint64_t)(source->size - offset)) {
        return fr_error(FERRULE_INVALID_MODEL, "a read goes past the end of '%s'", source->path);
    }
    if (size == 0) return NULL;
    fr_status status = read_checked(source, offset, size, bytes);
    bool may_retry = ferrule_status_code(status) == FERRULE_IO_ERROR && source->file &&
                     (source->reader_checks || fr_source_sums(source));
    return may_retry ? read_after_writer(source, offset, size, bytes, status) : status;
}

// ---- Opening and closing ----

void fr_source_close(fr_source *source) {
    fr_lease_drop(&source->lease);
    fr_input_file_release(source->file);
    fr_free((void *)source->memory);
    free_sums(source->learned_sums);
    *source = (fr_source){source->location, source->path};
}

fr_source *fr_source_add(fr_model *model, const char *location, const char *path, fr_input_file *file) {
    fr_source *source = fr_arena_alloc(&model->arena, 1, sizeof *source);
    if (source) {
        source->location = fr_arena_string(&model->arena, location, strlen(location));
        source->path = fr_arena_string(&model->arena, path, strlen(path));
    }
    if (!source || !source->location || !source->path || !FR_PUSH(&model->arena, model->sources, source)) {
        fr_input_file_release(file);
        return NULL;
    }
    source->file = file;
    source->size = file ? file->opened.st_size : 0;
    return source;
}

fr_status fr_source_add_file(fr_model *model, const char *location, const char *path) {
    fr_input_file *file = NULL;
    FR_TRY(fr_context(fr_input_file_open(path, &file), "cannot open '%s'", path));
    FR_NEED(fr_source_add(model, location, path, file));
    if (fr_input_files_are_many()) fr_input_file_park(file);
    return NULL;
}

fr_status fr_source_hold_in_memory(const fr_source *source, fr_source *copy) {
    int64_t size = source->size;
    void *memory = fr_alloc_aligned((size_t)size);
    FR_NEED(memory);
    fr_status status = fr_source_read(source, 0, (size_t)size, memory);
    fr_source_close(copy);
    copy->memory = memory;
    copy->size = size;
    return status;
}

fr_status fr_source_add_copy(fr_model *model, const fr_source *source) {
    fr_source *copy = fr_source_add(model, source->location ? source->location : "", source->path ? source->path : "",
                                    fr_input_file_retain(source->file));
    FR_NEED(copy);
    if (!source->file) return fr_source_hold_in_memory(source, copy);
    copy->offset = source->offset;
    copy->size = source->size;
    if (!source->stated_sums) return NULL;
    return fr_source_expect_sums(copy, source->stated_sums, !source->chunk_is_sound, &model->arena);
}

bool fr_source_has_name(const fr_source *source) {
    return source->file && source->file->opened.st_nlink > 0;
}

bool fr_source_is_deleted(const fr_source *source) {
    struct stat now;
    return source->file && (!fr_input_file_stat(source->file, &now) || now.st_nlink == 0);
}

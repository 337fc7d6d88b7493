// The layout of a file:
//
//     [the blob's bytes][magic][size][key][checksum]
//
// The metadata is a trailer, not a header, so that the bytes start on a page boundary and a truncated file is noticed.
#include "base/blob_store.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"

// Writing a huge page at a time lets the kernel cache the file in huge pages, and later map it with them.
#define WRITE_BYTES FR_HUGE_PAGE
// How long a file takes to settle, where timestamps have fractions of a second and where they do not (as on FAT).
#define FINE_SETTLING_NS (FR_SECOND_NS / 40)
#define COARSE_SETTLING_NS (3 * FR_SECOND_NS)
#define LOCK_TIMEOUT_NS (20 * FR_SECOND_NS)
#define LOCK_RETRY_NS (FR_SECOND_NS / 200)

typedef struct trailer {
    char magic[8];
    uint64_t size;
    fr_key key, checksum;
} trailer;

static const char magic[8] = {'F', 'R', 'B', 'L', 'O', 'B', '0', '1'};

static fr_key boot_key;

static void read_boot_key(void) {
    char id[64];
    int descriptor = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return;
    ssize_t size = read(descriptor, id, sizeof id);
    if (size > 0) boot_key = fr_key_bytes(boot_key, id, size);
    close(descriptor);
}

fr_key fr_file_identity(const struct stat *file) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_boot_key);
    uint64_t facts[] = {file->st_dev, file->st_ino, file->st_size, fr_timespec_ns(file->st_mtim),
                        fr_timespec_ns(file->st_ctim)};
    return fr_key_bytes(boot_key, facts, sizeof facts);
}

int64_t fr_file_settles_in(int64_t changed_ns) {
    int64_t margin = changed_ns % FR_SECOND_NS ? FINE_SETTLING_NS : COARSE_SETTLING_NS;
    return fr_max(0, changed_ns + margin - fr_clock_ns(CLOCK_REALTIME));
}

bool fr_file_await_settling(int64_t changed_ns) {
    int64_t remaining = fr_file_settles_in(changed_ns);
    if (remaining > 0 && remaining <= FINE_SETTLING_NS) fr_sleep_ns(remaining);
    return fr_file_settles_in(changed_ns) == 0;
}

static bool path_of(const fr_blob_store *store, fr_key key, fr_blob_kind kind, char path[PATH_MAX]) {
    char name[FR_BLOB_NAME_SIZE];
    fr_blob_name(key, kind, name);
    return snprintf(path, PATH_MAX, "%s/%s", store->folder, name) < PATH_MAX;
}

// ---- Reading ----

// In this section, FERRULE_INVALID_MODEL means that the file is damaged.
static fr_status read_trailer(int descriptor, const struct stat *file, fr_key key, trailer *end) {
    if (file->st_size < (off_t)sizeof *end) return fr_error(FERRULE_INVALID_MODEL, "it is cut short");
    size_t size = file->st_size - sizeof *end;
    FR_TRY(fr_blob_read_exactly(&descriptor, size, sizeof *end, end));
    if (memcmp(end->magic, magic, sizeof magic) == 0 && end->size == size && fr_key_equal(end->key, key)) return NULL;
    return fr_error(FERRULE_INVALID_MODEL, "its ending is wrong");
}

static fr_status read_small(int descriptor, const trailer *end, fr_blob *blob) {
    void *bytes = fr_alloc_aligned(end->size);
    FR_NEED(bytes);
    fr_status status = fr_blob_check_bytes(descriptor, end->size, end->checksum, bytes, &(fr_executor){0});
    if (status) {
        fr_free(bytes);
        return status;
    }
    futimens(descriptor, NULL); // records the use, for eviction
    *blob = (fr_blob){bytes, end->size};
    return NULL;
}

typedef struct found_file {
    char path[PATH_MAX];
    int descriptor;
    struct stat facts;
    trailer end;
} found_file;

static fr_status find_file(const fr_blob_store *store, fr_key key, fr_blob_kind kind, found_file *file) {
    int flags = O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
    file->descriptor = path_of(store, key, kind, file->path) ? open(file->path, flags) : -1;
    if (file->descriptor < 0 || fstat(file->descriptor, &file->facts) != 0) return fr_system_error();
    if (!S_ISREG(file->facts.st_mode)) return fr_error(FERRULE_IO_ERROR, "it is not a file");
    return read_trailer(file->descriptor, &file->facts, key, &file->end);
}

// Closes the file, removes it if `status` says that it is damaged, and returns whether `status` is success.
static bool close_and_drop_if_damaged(found_file *file, fr_status status) {
    if (ferrule_status_code(status) == FERRULE_INVALID_MODEL) {
        fr_log(FERRULE_LOG_INFO, "dropping the cache file %s: %s", file->path, ferrule_status_message(status));
        unlink(file->path);
    }
    if (file->descriptor >= 0) close(file->descriptor);
    ferrule_status_free(status);
    return !status;
}

static bool is_sealed(const fr_blob_store *store, fr_key key, fr_key identity) {
    found_file file = {0};
    fr_blob seal = {0};
    fr_status status = find_file(store, key, FR_BLOB_SEAL, &file);
    if (!status && file.end.size == sizeof identity) status = read_small(file.descriptor, &file.end, &seal);
    bool sealed =
        close_and_drop_if_damaged(&file, status) && seal.bytes && memcmp(seal.bytes, &identity, sizeof identity) == 0;
    fr_blob_close(&seal);
    return sealed;
}

// Verifies a large blob, unless its seal shows that it has been verified before. The mapping owns `descriptor`.
static fr_status check_large(const fr_blob_store *store, const found_file *file, int descriptor, fr_mapping *mapping,
                             const fr_executor *executor) {
    struct stat leased; // the file may have been written to before it was leased
    if (fstat(descriptor, &leased) != 0) return fr_system_error();
    fr_key identity = fr_file_identity(&leased);
    if (!fr_key_equal(identity, fr_file_identity(&file->facts))) return fr_error(FERRULE_IO_ERROR, "it is changing");
    bool sealed = is_sealed(store, file->end.key, identity);
    bool settled = fr_file_settles_in(fr_timespec_ns(leased.st_ctim)) == 0;
    if (fr_mapping_view(mapping) && !fr_mapping_is_leased(mapping)) {
        fr_log(FERRULE_LOG_INFO, "reading the cache file %s into memory, since it cannot be leased", file->path);
        FR_TRY(fr_mapping_make_private(mapping, executor));
    } else if (!sealed) {
        FR_TRY(fr_mapping_check_file(mapping, executor));
    }
    if (!fr_mapping_is_leased(mapping)) fr_mapping_close_file(mapping);
    if (!sealed && settled)
        ferrule_status_free(fr_blob_put(store, file->end.key, FR_BLOB_SEAL, &identity, sizeof identity));
    return fr_mapping_check(mapping);
}

static fr_status map_large(const fr_blob_store *store, found_file *file, bool viewed, const fr_executor *executor,
                           fr_blob *blob) {
    int descriptor = file->descriptor;
    file->descriptor = -1;
    FR_TRY(fr_mapping_create(descriptor, file->end.size, file->end.checksum, viewed, &blob->mapping));
    blob->bytes = fr_mapping_view(blob->mapping);
    blob->size = file->end.size;
    fr_status status = check_large(store, file, descriptor, blob->mapping, executor);
    if (status) fr_blob_close(blob);
    return status;
}

static bool open_blob(const fr_blob_store *store, fr_key key, fr_blob_kind kind, bool viewed,
                      const fr_executor *executor, fr_blob *blob) {
    found_file file = {0};
    *blob = (fr_blob){0};
    fr_status status = find_file(store, key, kind, &file);
    if (!status) {
        status = file.end.size < FR_MAPPED_BLOB_BYTES ? read_small(file.descriptor, &file.end, blob)
                                                      : map_large(store, &file, viewed, executor, blob);
    }
    return close_and_drop_if_damaged(&file, status);
}

bool fr_blob_open(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_executor *executor,
                  fr_blob *blob) {
    return open_blob(store, key, kind, true, executor, blob);
}

bool fr_blob_open_to_share(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_executor *executor,
                           fr_blob *blob) {
    bool sound = open_blob(store, key, kind, false, executor, blob);
    fr_free((void *)blob->bytes);
    blob->bytes = NULL;
    return sound;
}

void fr_blob_close(fr_blob *blob) {
    if (blob->mapping) {
        fr_mapping_free(blob->mapping);
    } else {
        fr_free((void *)blob->bytes);
    }
    *blob = (fr_blob){0};
}

bool fr_blob_exists(const fr_blob_store *store, fr_key key, fr_blob_kind kind) {
    char path[PATH_MAX];
    return path_of(store, key, kind, path) && access(path, R_OK) == 0;
}

// ---- Writing ----

// Makes the folder and its parents if they are missing, for this user alone, since weights may be private.
static int open_folder(const char *folder) {
    int descriptor = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0 || errno != ENOENT) return descriptor;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/", folder);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(path, 0700) != 0 && errno != EEXIST) return -1;
        *slash = '/';
    }
    return open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

// Only a file's owner may use it, unless the folder is set up for sharing. A folder with a default ACL passes that ACL
// on, and a folder with the setgid bit gives its group the same access to the file as to itself. The umask is ignored,
// because few people choose theirs with a cache in mind.
static fr_status begin_file(int folder, fr_atomic_file *file) {
    struct stat facts;
    if (fstat(folder, &facts) != 0) return fr_system_error();
    bool has_acl = fgetxattr(folder, "system.posix_acl_default", NULL, 0) > 0;
    mode_t shared = has_acl ? 0066 : facts.st_mode & S_ISGID ? 0060 : 0;
    mode_t mode = 0600 | (facts.st_mode & shared);
    FR_TRY(fr_atomic_file_begin(folder, mode, file));
    if (shared && !has_acl) fchmod(file->descriptor, mode);
    return NULL;
}

// Fills `buffer` with the blob's bytes from `position`, and moves `piece` past the pieces that end there.
static void gather(const fr_blob_piece **piece, const fr_blob_piece *last, size_t position, size_t size, char *buffer) {
    size_t filled = 0;
    for (; *piece < last && (*piece)->offset < position + size; ++*piece) {
        size_t piece_end = (*piece)->offset + (*piece)->size;
        size_t from = fr_max((*piece)->offset, position), to = fr_min(piece_end, position + size);
        if (to == from) continue;
        memset(buffer + filled, 0, from - position - filled);
        memcpy(buffer + from - position, (const char *)(*piece)->bytes + from - (*piece)->offset, to - from);
        filled = to - position;
        if (to < piece_end) break;
    }
    memset(buffer + filled, 0, size - filled);
}

static fr_status write_pieces(fr_atomic_file *file, const fr_blob_piece *pieces, size_t piece_count,
                              const fr_executor *executor, trailer *end) {
    const fr_blob_piece *last = pieces + piece_count;
    char *buffer = fr_alloc_aligned(fr_min(WRITE_BYTES, end->size));
    FR_NEED(buffer);
    fr_status status = NULL;
    for (size_t position = 0; position < end->size && !status; position += WRITE_BYTES) {
        size_t size = fr_min(WRITE_BYTES, end->size - position);
        gather(&pieces, last, position, size, buffer);
        fr_checksum_add(&end->checksum, position, buffer, size);
        status = fr_check_cancelled(executor);
        if (!status) status = fr_atomic_file_write(file, position, buffer, size);
    }
    fr_free(buffer);
    return status ? status : fr_atomic_file_write(file, end->size, end, sizeof *end);
}

// Publishes the file. For a large one that nobody else can have written to, it also sets `identity`, so that the caller
// can seal the file without reading it back.
static fr_status publish(fr_atomic_file *file, const trailer *end, fr_blob_kind kind, fr_key *identity) {
    char name[FR_BLOB_NAME_SIZE];
    fr_blob_name(end->key, kind, name);
    struct stat before, after;
    if (end->size < FR_MAPPED_BLOB_BYTES || fstat(file->descriptor, &before) != 0) {
        return fr_atomic_file_publish(file, name);
    }
    // Backdating the file makes any later write visible in its mtime, even one within the same clock tick.
    before.st_mtim.tv_sec -= 2;
    futimens(file->descriptor, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, before.st_mtim});
    FR_TRY(fr_atomic_file_publish(file, name));
    if (fstat(file->descriptor, &after) == 0 && fr_timespec_ns(after.st_mtim) == fr_timespec_ns(before.st_mtim)) {
        fr_file_await_settling(fr_timespec_ns(after.st_ctim));
        *identity = fr_file_identity(&after);
    }
    return NULL;
}

static fr_status write_file(int folder, fr_key key, fr_blob_kind kind, const fr_blob_piece *pieces, size_t piece_count,
                            const fr_executor *executor, fr_key *identity) {
    trailer end = {.key = key, .size = piece_count ? pieces[piece_count - 1].offset + pieces[piece_count - 1].size : 0};
    memcpy(end.magic, magic, sizeof magic);
    fr_atomic_file file;
    FR_TRY(begin_file(folder, &file));
    fr_status status = write_pieces(&file, pieces, piece_count, executor, &end);
    if (!status) status = publish(&file, &end, kind, identity);
    fr_atomic_file_close(&file);
    return status;
}

fr_status fr_blob_write(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_blob_piece *pieces,
                        size_t piece_count, const fr_executor *executor) {
    int folder = open_folder(store->folder);
    if (folder < 0) return fr_system_error();
    fr_key identity = {0};
    fr_status status = write_file(folder, key, kind, pieces, piece_count, executor, &identity);
    if (!fr_key_equal(identity, (fr_key){0})) {
        fr_blob_piece seal = {0, sizeof identity, &identity};
        status = write_file(folder, key, FR_BLOB_SEAL, &seal, 1, executor, &(fr_key){0});
    }
    close(folder);
    return status;
}

fr_status fr_blob_put(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const void *bytes, size_t size) {
    return fr_blob_write(store, key, kind, &(fr_blob_piece){0, size, bytes}, 1, &(fr_executor){0});
}

// A folder cannot be opened for writing, so it takes only read locks. Each contender therefore read-locks a byte chosen
// by the key, and backs off if anyone else has locked that byte too. If locks do not work here, it goes ahead.
static bool try_lock(int folder, fr_key key) {
    struct flock mine = {.l_type = F_RDLCK, .l_start = (off_t)(key.low >> 34), .l_len = 1}, other = mine;
    other.l_type = F_WRLCK;
    if (fcntl(folder, F_OFD_SETLK, &mine) != 0 || fcntl(folder, F_OFD_GETLK, &other) != 0) return true;
    if (other.l_type == F_UNLCK) return true;
    mine.l_type = F_UNLCK;
    fcntl(folder, F_OFD_SETLK, &mine);
    return false;
}

int fr_blob_store_lock(const fr_blob_store *store, fr_key key, const fr_executor *executor) {
    int folder = open_folder(store->folder);
    int64_t deadline = fr_now_ns() + LOCK_TIMEOUT_NS;
    while (folder >= 0 && !try_lock(folder, key) && fr_now_ns() < deadline) {
        if (executor->stopping && *executor->stopping) break;
        fr_sleep_ns(LOCK_RETRY_NS + fr_now_ns() % LOCK_RETRY_NS); // jittered, so that contenders stop colliding
    }
    return folder;
}

void fr_blob_store_unlock(int lock) {
    if (lock < 0) return;
    // Closing is not enough if a fork has copied the descriptor.
    fcntl(lock, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    close(lock);
}

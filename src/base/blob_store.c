// A file is the blob's bytes and then a trailer, so the bytes start on a page and a cut file has no trailer.
#include "base/blob_store.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/numbers.h"

// Writes of a huge page each let the system keep, and later map, the file in huge pages.
#define WRITE_BYTES FR_HUGE_PAGE
#define LEAST_PREFETCH_BYTES ((size_t)64 << 10)
#define SECOND_NS INT64_C(1000000000)
#define FINE_SETTLING_NS (SECOND_NS / 40)
#define COARSE_SETTLING_NS (3 * SECOND_NS)
#define LOCK_PATIENCE_NS (20 * SECOND_NS)
#define LOCK_RETRY_NS (SECOND_NS / 200)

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

fr_key fr_file_identity(uint64_t device, uint64_t inode, int64_t size, int64_t modified_ns, int64_t changed_ns) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_boot_key);
    uint64_t facts[] = {device, inode, size, modified_ns, changed_ns};
    return fr_key_bytes(boot_key, facts, sizeof facts);
}

static fr_key identity_of(const struct stat *file) {
    return fr_file_identity(file->st_dev, file->st_ino, file->st_size, fr_timespec_ns(file->st_mtim),
                            fr_timespec_ns(file->st_ctim));
}

int64_t fr_file_settles_in(int64_t changed_ns) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    int64_t margin = changed_ns % SECOND_NS ? FINE_SETTLING_NS : COARSE_SETTLING_NS;
    return fr_max(0, changed_ns + margin - fr_timespec_ns(now));
}

static void sleep_ns(int64_t duration) {
    nanosleep(&(struct timespec){.tv_nsec = duration}, NULL);
}

bool fr_file_await_settling(int64_t changed_ns) {
    int64_t remaining = fr_file_settles_in(changed_ns);
    if (remaining > 0 && remaining <= FINE_SETTLING_NS) sleep_ns(remaining);
    return fr_file_settles_in(changed_ns) == 0;
}

static bool path_of(const fr_blob_store *store, fr_key key, fr_blob_kind kind, char path[PATH_MAX]) {
    char name[FR_BLOB_NAME_SIZE];
    fr_blob_name(key, kind, name);
    return snprintf(path, PATH_MAX, "%s/%s", store->folder, name) < PATH_MAX;
}

// ---- Reading ----

static fr_status read_exactly(const void *descriptor, int64_t offset, size_t size, void *bytes) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(*(const int *)descriptor, (char *)bytes + done, size - done, offset + done);
        if (got == 0) return fr_error(FERRULE_INVALID_MODEL, "it is cut short");
        if (got < 0 && errno != EINTR) return fr_system_error();
        if (got > 0) done += got;
    }
    return NULL;
}

// Damage is FERRULE_INVALID_MODEL, here and below.
static fr_status read_trailer(int descriptor, const struct stat *file, fr_key key, trailer *end) {
    if (file->st_size < (off_t)sizeof *end) return fr_error(FERRULE_INVALID_MODEL, "it is cut short");
    size_t size = file->st_size - sizeof *end;
    FR_TRY(read_exactly(&descriptor, size, sizeof *end, end));
    if (memcmp(end->magic, magic, sizeof magic) == 0 && end->size == size && fr_key_equal(end->key, key)) return NULL;
    return fr_error(FERRULE_INVALID_MODEL, "its ending is wrong");
}

static fr_status check_bytes(int descriptor, const trailer *end, void *into, const fr_effort *effort) {
    fr_key sum;
    FR_TRY(fr_checksum_read(read_exactly, &descriptor, 0, end->size, into, effort, &sum));
    return fr_key_equal(sum, end->checksum) ? NULL : fr_error(FERRULE_INVALID_MODEL, "its checksum is wrong");
}

static fr_status read_small(int descriptor, const trailer *end, fr_blob *blob) {
    void *bytes = fr_alloc_aligned(end->size);
    FR_NEED(bytes);
    fr_status status = check_bytes(descriptor, end, bytes, &(fr_effort){0});
    if (status) {
        fr_free(bytes);
        return status;
    }
    futimens(descriptor, NULL); // marks it as used
    *blob = (fr_blob){bytes, end->size, -1};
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

// Closes the file, removes it if it is damaged, and says whether all went well.
static bool conclude(found_file *file, fr_status status) {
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
    bool sealed = conclude(&file, status) && seal.bytes && memcmp(seal.bytes, &identity, sizeof identity) == 0;
    fr_blob_close(&seal);
    return sealed;
}

// At the start of a huge page. NULL on failure.
static char *map_aligned(int descriptor, size_t offset, size_t size) {
    char *room = mmap(NULL, size + FR_HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t before = -(uintptr_t)room % FR_HUGE_PAGE;
    if (mmap(room + before, size, PROT_READ, MAP_SHARED | MAP_FIXED, descriptor, offset) == MAP_FAILED) {
        munmap(room, size + FR_HUGE_PAGE);
        return NULL;
    }
    if (before) munmap(room, before);
    munmap(room + before + fr_round_up(size, getpagesize()), FR_HUGE_PAGE - before);
    madvise(room + before, size, MADV_HUGEPAGE); // only advice
    return room + before;
}

static fr_status check_large(const fr_blob_store *store, const found_file *file, const fr_blob *blob,
                             const fr_effort *effort) {
    fr_key identity = identity_of(&file->facts);
    if (is_sealed(store, file->end.key, identity)) return NULL;
    bool settled = fr_file_settles_in(fr_timespec_ns(file->facts.st_ctim)) == 0;
    // What comes from the disk through the mapping is cached in huge pages, and what comes through pread is not.
    for (size_t offset = 0; offset < blob->size; offset += FR_HUGE_PAGE) {
        size_t size = fr_min(FR_HUGE_PAGE, blob->size - offset);
        FR_TRY(fr_effort_check(effort));
        fr_blob_prefetch(blob, offset, size);
        madvise((char *)blob->bytes + offset, size, MADV_DONTNEED);
    }
    FR_TRY(check_bytes(file->descriptor, &file->end, NULL, effort));
    if (settled) ferrule_status_free(fr_blob_put(store, file->end.key, FR_BLOB_SEAL, &identity, sizeof identity));
    return NULL;
}

static fr_status map_large(const fr_blob_store *store, found_file *file, const fr_effort *effort, fr_blob *blob) {
    fr_blob mapped = {map_aligned(file->descriptor, 0, file->end.size), file->end.size, file->descriptor};
    if (!mapped.bytes) return fr_system_error();
    fr_status status = check_large(store, file, &mapped, effort);
    file->descriptor = -1;
    *blob = mapped;
    if (status) fr_blob_close(blob);
    return status;
}

bool fr_blob_open(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_effort *effort, fr_blob *blob) {
    found_file file = {0};
    *blob = (fr_blob){0};
    fr_status status = find_file(store, key, kind, &file);
    if (!status) {
        status = file.end.size < FR_MAPPED_BLOB_BYTES ? read_small(file.descriptor, &file.end, blob)
                                                      : map_large(store, &file, effort, blob);
    }
    return conclude(&file, status);
}

static bool is_mapped(const fr_blob *blob) {
    return blob->bytes && blob->descriptor >= 0;
}

void fr_blob_close(fr_blob *blob) {
    if (is_mapped(blob)) {
        munmap((void *)blob->bytes, blob->size);
        close(blob->descriptor);
    } else {
        fr_free((void *)blob->bytes);
    }
    *blob = (fr_blob){0};
}

bool fr_blob_exists(const fr_blob_store *store, fr_key key, fr_blob_kind kind) {
    char path[PATH_MAX];
    return path_of(store, key, kind, path) && access(path, R_OK) == 0;
}

void fr_blob_prefetch(const fr_blob *blob, size_t offset, size_t size) {
#ifdef MADV_POPULATE_READ
    size_t lead = offset % getpagesize();
    if (!is_mapped(blob) || size < LEAST_PREFETCH_BYTES) return;
    madvise((char *)blob->bytes + offset - lead, size + lead, MADV_POPULATE_READ);
#else
    (void)blob, (void)offset, (void)size;
#endif
}

static long page_faults(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) == 0 ? usage.ru_minflt + usage.ru_majflt : 0;
}

// A fresh mapping is one huge page if a single fault brings in both its ends.
static bool is_one_page(const volatile char *mapping) {
    long before = page_faults();
    (void)mapping[0];
    (void)mapping[FR_HUGE_PAGE - 1];
    return page_faults() == before + 1;
}

void fr_blob_share_page(const fr_blob *blob, size_t offset, const void *page, bool if_still_huge) {
    if (!is_mapped(blob) || offset % getpagesize() || offset + FR_HUGE_PAGE > blob->size) return;
    // Mapped elsewhere first, so that readers find it ready, and a failure changes nothing.
    char *shared = map_aligned(blob->descriptor, offset, FR_HUGE_PAGE);
    if (!shared) return;
    bool moved = (!if_still_huge || is_one_page(shared)) && memcmp(shared, page, FR_HUGE_PAGE) == 0 &&
                 mremap(shared, FR_HUGE_PAGE, FR_HUGE_PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)page) != MAP_FAILED;
    if (!moved) munmap(shared, FR_HUGE_PAGE);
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
                              const fr_effort *effort, trailer *end) {
    const fr_blob_piece *last = pieces + piece_count;
    char *buffer = fr_alloc_aligned(fr_min(WRITE_BYTES, end->size));
    FR_NEED(buffer);
    fr_status status = NULL;
    for (size_t position = 0; position < end->size && !status; position += WRITE_BYTES) {
        size_t size = fr_min(WRITE_BYTES, end->size - position);
        gather(&pieces, last, position, size, buffer);
        fr_checksum_add(&end->checksum, position, buffer, size);
        status = fr_effort_check(effort);
        if (!status) status = fr_atomic_file_write(file, position, buffer, size);
    }
    fr_free(buffer);
    return status ? status : fr_atomic_file_write(file, end->size, end, sizeof *end);
}

// Sets `identity` if the file is large, and can be vouched for without reading it back.
static fr_status publish(fr_atomic_file *file, const trailer *end, fr_blob_kind kind, fr_key *identity) {
    char name[FR_BLOB_NAME_SIZE];
    fr_blob_name(end->key, kind, name);
    struct stat before, after;
    if (end->size < FR_MAPPED_BLOB_BYTES || fstat(file->descriptor, &before) != 0) {
        return fr_atomic_file_publish(file, name);
    }
    // With its time set back, even a write within the same tick of the clock shows.
    before.st_mtim.tv_sec -= 2;
    futimens(file->descriptor, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, before.st_mtim});
    FR_TRY(fr_atomic_file_publish(file, name));
    if (fstat(file->descriptor, &after) == 0 && fr_timespec_ns(after.st_mtim) == fr_timespec_ns(before.st_mtim)) {
        fr_file_await_settling(fr_timespec_ns(after.st_ctim));
        *identity = identity_of(&after);
    }
    return NULL;
}

static fr_status write_file(int folder, fr_key key, fr_blob_kind kind, const fr_blob_piece *pieces, size_t piece_count,
                            const fr_effort *effort, fr_key *identity) {
    trailer end = {.key = key, .size = piece_count ? pieces[piece_count - 1].offset + pieces[piece_count - 1].size : 0};
    memcpy(end.magic, magic, sizeof magic);
    fr_atomic_file file;
    FR_TRY(fr_atomic_file_begin(folder, &file));
    fr_status status = write_pieces(&file, pieces, piece_count, effort, &end);
    if (!status) status = publish(&file, &end, kind, identity);
    fr_atomic_file_close(&file);
    return status;
}

fr_status fr_blob_write(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const fr_blob_piece *pieces,
                        size_t piece_count, const fr_effort *effort) {
    int folder = open_folder(store->folder);
    if (folder < 0) return fr_system_error();
    fr_key identity = {0};
    fr_status status = write_file(folder, key, kind, pieces, piece_count, effort, &identity);
    if (!fr_key_equal(identity, (fr_key){0})) {
        fr_blob_piece seal = {0, sizeof identity, &identity};
        status = write_file(folder, key, FR_BLOB_SEAL, &seal, 1, effort, &(fr_key){0});
    }
    close(folder);
    return status;
}

fr_status fr_blob_put(const fr_blob_store *store, fr_key key, fr_blob_kind kind, const void *bytes, size_t size) {
    return fr_blob_write(store, key, kind, &(fr_blob_piece){0, size, bytes}, 1, &(fr_effort){0});
}

// A folder takes only shared locks, so each holder puts one on the key's byte, then looks for anyone else's.
static bool try_lock(int folder, fr_key key) {
    struct flock mine = {.l_type = F_RDLCK, .l_start = (off_t)(key.low >> 34), .l_len = 1}, other = mine;
    other.l_type = F_WRLCK;
    if (fcntl(folder, F_OFD_SETLK, &mine) != 0 || fcntl(folder, F_OFD_GETLK, &other) != 0) return true;
    if (other.l_type == F_UNLCK) return true;
    mine.l_type = F_UNLCK;
    fcntl(folder, F_OFD_SETLK, &mine);
    return false;
}

int fr_blob_store_lock(const fr_blob_store *store, fr_key key, const fr_effort *effort) {
    int folder = open_folder(store->folder);
    int64_t deadline = fr_now_ns() + LOCK_PATIENCE_NS;
    while (folder >= 0 && !try_lock(folder, key) && fr_now_ns() < deadline) {
        if (effort->stopping && *effort->stopping) break;
        sleep_ns(LOCK_RETRY_NS + fr_now_ns() % LOCK_RETRY_NS); // uneven, so that two rivals fall out of step
    }
    return folder;
}

void fr_blob_store_unlock(int lock) {
    if (lock < 0) return;
    // Closing is not enough if a fork has copied the descriptor.
    fcntl(lock, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
    close(lock);
}

// The store of blobs on disk, and the store of prepared weights that it backs.
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "backend/prepared.h"
#include "base/blob_store.h"
#include "base/monitor.h"
#include "support/cache_mock.h"

#define LARGE (FR_MAPPED_BLOB_BYTES + 12345)

static const fr_executor alone = {0};

static unsigned char *pattern(size_t size) {
    unsigned char *bytes = fr_pages_alloc(size);
    for (size_t i = 0; i < size; i++) bytes[i] = (unsigned char)(i % 251 + 1);
    return bytes;
}

static int open_file(fr_key key, fr_blob_kind kind) {
    char name[FR_BLOB_NAME_SIZE], path[400];
    fr_blob_name(key, kind, name);
    snprintf(path, sizeof path, "%s/%s", mock_folder(), name);
    return open(path, O_RDWR);
}

static bool can_open(const fr_blob_store *store, fr_key key) {
    fr_blob blob;
    bool opened = fr_blob_open(store, key, FR_BLOB_WEIGHTS, &alone, &blob);
    fr_blob_close(&blob);
    return opened;
}

static void pieces_come_back_with_zeros_between(void **state) {
    (void)state;
    fr_blob_store store = {mock_folder(), INT64_MAX};
    unsigned char *bytes = pattern(LARGE), *expected = fr_alloc(2 * LARGE, 1);
    const fr_blob_piece pieces[] = {{3, 10, bytes}, {64, 0, bytes}, {4096, LARGE, bytes}, {2 * LARGE - 7, 7, bytes}};
    for (size_t i = 0; i < FR_COUNT_OF(pieces); i++) memcpy(expected + pieces[i].offset, bytes, pieces[i].size);
    assert_ok(fr_blob_write(&store, (fr_key){1}, FR_BLOB_WEIGHTS, pieces, FR_COUNT_OF(pieces), &alone));

    fr_blob blob;
    assert_true(fr_blob_open(&store, (fr_key){1}, FR_BLOB_WEIGHTS, &alone, &blob));
    assert_int_equal(blob.size, 2 * LARGE);
    assert_int_equal(memcmp(blob.bytes, expected, blob.size), 0);
    fr_blob_close(&blob);
    assert_true(fr_blob_open_to_share(&store, (fr_key){1}, FR_BLOB_WEIGHTS, &alone, &blob));
    fr_mapping_share_page(blob.mapping, 4096, bytes + FR_HUGE_PAGE, false); // where the bytes differ
    fr_mapping_share_page(blob.mapping, 4096, bytes, false);
    assert_ok(fr_blob_store_clear(&store));
    assert_int_equal(memcmp(bytes, expected + 4096, LARGE), 0);
    fr_blob_close(&blob);
    fr_pages_free(bytes, LARGE);
    fr_free(expected);
}

static void a_flipped_byte_or_a_cut_is_a_miss_even_with_the_times_put_back(void **state) {
    (void)state;
    fr_blob_store store = {mock_folder(), INT64_MAX};
    unsigned char *bytes = pattern(LARGE);
    const size_t sizes[] = {1000, LARGE};
    for (int round = 0; round < 6; round++) {
        size_t size = sizes[round % 2];
        assert_ok(fr_blob_put(&store, (fr_key){1}, FR_BLOB_WEIGHTS, bytes, size));
        assert_true(can_open(&store, (fr_key){1}));
        int file = open_file((fr_key){1}, FR_BLOB_WEIGHTS);
        struct stat before;
        assert_int_equal(fstat(file, &before), 0);
        if (round < 4) {
            assert_int_equal(pwrite(file, "", 1, round < 2 ? size / 2 : size + 1), 1);
        } else {
            assert_int_equal(ftruncate(file, before.st_size - 1), 0);
        }
        futimens(file, (struct timespec[]){before.st_atim, before.st_mtim});
        close(file);
        assert_false(can_open(&store, (fr_key){1}));
        assert_false(fr_blob_exists(&store, (fr_key){1}, FR_BLOB_WEIGHTS));
    }
    fr_pages_free(bytes, LARGE);
}

static void the_least_recently_used_make_room(void **state) {
    (void)state;
    fr_blob_store store = {mock_folder(), 3500};
    static const char bytes[1000];
    for (uint64_t i = 1; i <= 3; i++) {
        assert_ok(fr_blob_put(&store, (fr_key){i}, FR_BLOB_WEIGHTS, bytes, sizeof bytes));
        int file = open_file((fr_key){i}, FR_BLOB_WEIGHTS);
        futimens(file, (struct timespec[]){{(time_t)i}, {(time_t)i}});
        close(file);
    }
    assert_true(can_open(&store, (fr_key){1}));
    assert_ok(fr_blob_store_make_room(&store, 1000));
    for (uint64_t i = 1; i <= 3; i++) assert_int_equal(can_open(&store, (fr_key){i}), i != 2);
}

static void a_write_that_is_stopped_leaves_nothing(void **state) {
    (void)state;
    fr_blob_store store = {mock_folder(), INT64_MAX};
    atomic_bool stopping = true;
    assert_fails(fr_blob_write(&store, (fr_key){1}, FR_BLOB_WEIGHTS, &(fr_blob_piece){0, 1, "x"}, 1,
                               &(fr_executor){.stopping = &stopping}),
                 FERRULE_CANCELLED, "");
    fr_blob_list list;
    assert_ok(fr_blob_store_list(&store, &list));
    assert_int_equal(list.count, 0);
}

// ---- Prepared weights ----

typedef struct filler {
    fr_prepared *store;
    sem_t begun, may_end;
    const void *bytes;
} filler;

static fr_status fill_with_ones(const void *size, void *bytes) {
    for (size_t i = 0; i < *(const size_t *)size; i++) {
        if (((char *)bytes)[i]++) return fr_error(FERRULE_INTERNAL_ERROR, "the room is not zeroed");
    }
    return NULL;
}

static fr_status fill_and_fail(const void *size, void *bytes) {
    FR_TRY(fill_with_ones(size, bytes));
    return fr_error(FERRULE_IO_ERROR, "half done");
}

static fr_status fill_slowly(const void *context, void *bytes) {
    filler *self = (filler *)context;
    sem_post(&self->begun);
    sem_wait(&self->may_end);
    return fill_with_ones(&(size_t){8}, bytes);
}

static void *fill_in_background(void *argument) {
    filler *self = argument;
    fr_thread_set_background();
    return fr_prepared_get(self->store, (fr_key){1}, 8, fill_slowly, self, &self->bytes);
}

static void a_form_is_filled_once_and_a_failed_fill_is_tried_again(void **state) {
    (void)state;
    fr_prepared *store;
    assert_ok(fr_prepared_create(&store));
    const size_t sizes[] = {0, 1, 100000, 300000, 33 << 20};
    for (size_t i = 0; i < FR_COUNT_OF(sizes); i++) {
        const void *first, *second;
        assert_fails(fr_prepared_get(store, (fr_key){i}, sizes[i], fill_and_fail, &sizes[i], &first), FERRULE_IO_ERROR,
                     "half done");
        assert_ok(fr_prepared_get(store, (fr_key){i}, sizes[i], fill_with_ones, &sizes[i], &first));
        assert_ok(fr_prepared_get(store, (fr_key){i}, sizes[i], fill_and_fail, &sizes[i], &second));
        assert_ptr_equal(first, second);
        assert_int_equal((uintptr_t)first % FR_ALIGNMENT, 0);
    }
    fr_prepared_free(store);
}

static void a_request_does_not_wait_for_a_background_fill(void **state) {
    (void)state;
    filler slow = {0};
    assert_ok(fr_prepared_create(&slow.store));
    sem_init(&slow.begun, 0, 0);
    sem_init(&slow.may_end, 0, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, fill_in_background, &slow);
    sem_wait(&slow.begun);
    const void *bytes;
    assert_ok(fr_prepared_get(slow.store, (fr_key){1}, 8, fill_with_ones, &(size_t){8}, &bytes));
    sem_post(&slow.may_end);
    void *status;
    pthread_join(thread, &status);
    assert_ok(status);
    assert_ptr_equal(slow.bytes, bytes);
    fr_prepared_free(slow.store);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        MOCK_TEST(pieces_come_back_with_zeros_between),
        MOCK_TEST(a_flipped_byte_or_a_cut_is_a_miss_even_with_the_times_put_back),
        MOCK_TEST(the_least_recently_used_make_room),
        MOCK_TEST(a_write_that_is_stopped_leaves_nothing),
        MOCK_TEST(a_form_is_filled_once_and_a_failed_fill_is_tried_again),
        MOCK_TEST(a_request_does_not_wait_for_a_background_fill),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// Mapped blobs whose files are written to: in time for the lease, and after it has lapsed.
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/blob_store.h"
#include "support/cache_mock.h"

#define SIZE (FR_MAPPED_BLOB_BYTES + 12345)
#define KEY ((fr_key){1})

typedef struct scene {
    fr_blob_store store;
    char path[400];
    unsigned char *expected;
    fr_blob blob;
} scene;

static void begin(scene *s) {
    *s = (scene){{mock_folder(), INT64_MAX}, .expected = fr_pages_alloc(SIZE)};
    for (size_t i = 0; i < SIZE; i++) s->expected[i] = (unsigned char)(i % 251 + 1);
    char name[FR_BLOB_NAME_SIZE];
    fr_blob_name(KEY, FR_BLOB_WEIGHTS, name);
    snprintf(s->path, sizeof s->path, "%s/%s", mock_folder(), name);
    assert_ok(fr_blob_put(&s->store, KEY, FR_BLOB_WEIGHTS, s->expected, SIZE));
    assert_true(fr_blob_open(&s->store, KEY, FR_BLOB_WEIGHTS, &(fr_executor){0}, &s->blob));
    assert_true(fr_mapping_is_leased(s->blob.mapping));
}

static void end(scene *s) {
    fr_blob_close(&s->blob);
    fr_pages_free(s->expected, SIZE);
}

static void *cut(void *path) {
    return truncate(path, 0) == 0 ? path : NULL;
}

static void a_reader_goes_on_while_the_file_is_cut(void **state) {
    (void)state;
    scene s;
    begin(&s);
    pthread_t writer;
    assert_int_equal(pthread_create(&writer, NULL, cut, s.path), 0);
    struct stat file;
    do {
        assert_int_equal(stat(s.path, &file), 0);
        assert_int_equal(memcmp(s.blob.bytes, s.expected, SIZE), 0);
        assert_ok(fr_mapping_check(s.blob.mapping));
    } while (file.st_size > 0);
    pthread_join(writer, NULL);
    end(&s);
}

// Takes the lease away with no signal, as the kernel does from a process that has been stopped for too long.
static void lapse(const scene *s) {
    struct stat wanted, file;
    assert_int_equal(stat(s->path, &wanted), 0);
    int count = 0;
    for (int descriptor = 0; descriptor < 1024; descriptor++) {
        if (fstat(descriptor, &file) != 0 || file.st_ino != wanted.st_ino) continue;
        count += fcntl(descriptor, F_SETLEASE, F_UNLCK) == 0;
    }
    assert_int_equal(count, 1);
}

static void after_a_lapse_the_same_bytes_are_kept(void **state) {
    (void)state;
    scene s;
    begin(&s);
    lapse(&s);
    assert_ok(fr_mapping_check(s.blob.mapping));
    assert_non_null(cut(s.path));
    assert_int_equal(memcmp(s.blob.bytes, s.expected, SIZE), 0);
    end(&s);
}

static void after_a_lapse_other_bytes_are_an_error(void **state) {
    (void)state;
    for (int cuts = 0; cuts < 2; cuts++) {
        scene s;
        begin(&s);
        lapse(&s);
        int descriptor = open(s.path, O_WRONLY | (cuts ? O_TRUNC : 0));
        assert_int_equal(write(descriptor, "", 1), 1);
        close(descriptor);
        assert_fails(fr_mapping_check(s.blob.mapping), FERRULE_IO_ERROR, "open the model again");
        assert_int_equal(((const char *)s.blob.bytes)[SIZE - 1], 0); // a run that is under way does not crash
        end(&s);
    }
}

static void without_memory_for_a_copy_it_is_an_error(void **state) {
    (void)state;
    scene s;
    begin(&s);
    fr_fail_allocation_after(0);
    assert_non_null(cut(s.path));
    assert_false(fr_fail_allocation_after(-1));
    assert_fails(fr_mapping_check(s.blob.mapping), FERRULE_IO_ERROR, "out of memory");
    end(&s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        MOCK_TEST(a_reader_goes_on_while_the_file_is_cut),
        MOCK_TEST(after_a_lapse_the_same_bytes_are_kept),
        MOCK_TEST(after_a_lapse_other_bytes_are_an_error),
        MOCK_TEST(without_memory_for_a_copy_it_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

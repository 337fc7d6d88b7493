// A model's file that is touched between its parsing and its hashing.
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "support/cache_mock.h"

typedef struct disturbance {
    char path[400];
    int touches;
} disturbance;

// The warning about the model's IR version comes at just that moment.
static void touch(void *context, ferrule_log_level level, const char *message) {
    (void)level, (void)message;
    disturbance *job = context;
    if (job->touches-- > 0) utimensat(AT_FDCWD, job->path, NULL, 0);
}

static void copy_with_unknown_ir_version(const char *path) {
    char bytes[8192];
    FILE *from = fopen(SOURCE_DIR "/tests/c/data/medley.onnx", "rb"), *to = fopen(path, "wb");
    assert_true(from && to);
    fwrite(bytes, 1, fread(bytes, 1, sizeof bytes, from), to);
    fputs("\x08\x63", to); // field 1 is 99
    assert_int_equal(fclose(from) | fclose(to), 0);
}

static void opening_starts_again_but_not_for_ever(void **state) {
    (void)state;
    disturbance job = {.touches = 2};
    snprintf(job.path, sizeof job.path, "%s/model.onnx", mock_folder());
    copy_with_unknown_ir_version(job.path);
    ferrule_set_logger(touch, &job, FERRULE_LOG_WARNING);
    ferrule_session *session;
    assert_ok(ferrule_session_open(NULL, job.path, NULL, &session));
    assert_int_equal(job.touches, -1);
    ferrule_session_release(session);
    job.touches = 1000;
    assert_fails(ferrule_session_open(NULL, job.path, NULL, &session), FERRULE_IO_ERROR, "has changed");
    ferrule_set_logger(NULL, NULL, FERRULE_LOG_WARNING);
}

int main(void) {
    const struct CMUnitTest tests[] = {MOCK_TEST(opening_starts_again_but_not_for_ever)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

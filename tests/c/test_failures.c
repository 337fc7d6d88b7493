// Makes each allocation, each start of a thread and each write fail in turn, through the whole life of a session. A
// step must then give a clear error or the right result, and must work when it is tried again. AddressSanitizer finds
// the leaks. Arguments are more models, whose allocations are failed instead of the usual ones'.
#include <errno.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/status.h"
#include "ferrule/precision.h"
#include "support/cache_mock.h"
#include "support/exercise.h"

// ---- Faults ----

static atomic_long threads_until_failure = -1, writes_until_failure = -1;

static bool is_due(atomic_long *countdown) {
    return *countdown >= 0 && atomic_fetch_sub(countdown, 1) == 0;
}

static bool write_fails(void) {
    if (!is_due(&writes_until_failure)) return false;
    errno = ENOSPC;
    return true;
}

// The linker's --wrap gives these names their meaning.
__typeof__(pthread_create) __wrap_pthread_create, __real_pthread_create;
__typeof__(pwrite) __wrap_pwrite, __real_pwrite;
__typeof__(fsync) __wrap_fsync;
__typeof__(linkat) __wrap_linkat, __real_linkat;
__typeof__(renameat) __wrap_renameat, __real_renameat;

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *), void *context) {
    bool fails = threads_until_failure == 0; // and goes on failing, as it does at a limit
    if (threads_until_failure > 0) threads_until_failure--;
    return fails ? EAGAIN : __real_pthread_create(thread, attributes, run, context);
}

ssize_t __wrap_pwrite(int descriptor, const void *bytes, size_t size, off_t offset) {
    return write_fails() ? -1 : __real_pwrite(descriptor, bytes, size, offset);
}

int __wrap_fsync(int descriptor) {
    (void)descriptor;
    return write_fails() ? -1 : 0;
}

int __wrap_linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    return write_fails() ? -1 : __real_linkat(from_folder, from, to_folder, to, flags);
}

int __wrap_renameat(int from_folder, const char *from, int to_folder, const char *to) {
    return write_fails() ? -1 : __real_renameat(from_folder, from, to_folder, to);
}

// Each lets `count` calls succeed, and says whether the failure that was asked for before was still to come.
static bool fail_thread_after(int64_t count) {
    return atomic_exchange(&threads_until_failure, count) > 0;
}

static bool fail_write_after(int64_t count) {
    return atomic_exchange(&writes_until_failure, count) >= 0;
}

// ---- A session's life ----

typedef struct life {
    const char *model;
    char bundle[PATH_MAX];
    const char *choices; // may be NULL
    double expected[2];  // for two sizes
    ferrule_options *options;
    ferrule_runtime *runtime;
    ferrule_session *session, *reopened;
} life;

static fr_status check_run(const life *l, ferrule_session *session, int which) {
    double digest, expected = l->expected[which];
    FR_TRY(exercise(session, which ? 200 : 2, 0, false, &digest));
    assert_true(fabs(digest - expected) <= 1e-4 * (1 + fabs(expected)) || !isfinite(expected));
    return NULL;
}

static fr_status open_model(life *l) {
    if (!l->runtime) FR_TRY(ferrule_runtime_create(&l->runtime));
    return ferrule_session_open(l->runtime, l->model, l->options, &l->session);
}

static fr_status run_and_record(life *l) {
    ferrule_session_record(l->session, true);
    FR_TRY(check_run(l, l->session, 0));
    return check_run(l, l->session, 1);
}

static fr_status build(life *l) {
    FR_TRY(ferrule_session_build(l->session, "range", NULL, NULL));
    ferrule_session_wait(l->session);
    return NULL;
}

static fr_status choose(life *l) {
    return l->choices ? ferrule_session_set_choices(l->session, l->choices) : NULL;
}

static fr_status summarise(life *l) {
    char *text;
    FR_TRY(ferrule_session_summary(l->session, &text));
    ferrule_string_free(text);
    return NULL;
}

static fr_status save(life *l) {
    return ferrule_session_save(l->session, l->bundle);
}

static fr_status run_bundle(life *l) {
    if (!l->reopened) FR_TRY(ferrule_session_open(l->runtime, l->bundle, l->options, &l->reopened));
    return check_run(l, l->reopened, 0);
}

static life begin_life(const char *model) {
    life l = {model};
    assert_ok(ferrule_options_create(&l.options));
    // A bundle may have choices that round, which `reference` does not follow.
    assert_ok(ferrule_options_set(l.options, "backends", strstr(model, ".ferrule") ? "cpu" : "reference"));
    assert_ok(open_model(&l));
    for (int which = 0; which < 2; which++)
        assert_ok(exercise(l.session, which ? 200 : 2, 0, false, &l.expected[which]));
    ferrule_session_release(l.session);
    ferrule_runtime_release(l.runtime);
    assert_ok(ferrule_options_set(l.options, "backends", "cpu"));
    assert_ok(ferrule_options_set(l.options, "threads", "1"));
    assert_ok(ferrule_options_set(l.options, "compile_mode", "strict"));
    snprintf(l.bundle, sizeof l.bundle, "%s/model.ferrule", mock_folder());
    return l;
}

// Returns how many of the failures were reported, as `code`, rather than worked round.
static int64_t fail_each(life *l, bool (*fail_after)(int64_t count), ferrule_code code) {
    fr_status (*const steps[])(life *) = {open_model, run_and_record, build, choose, summarise, save, run_bundle};
    int64_t errors = 0;
    for (int64_t count = 0;; count++) {
        l->runtime = NULL;
        l->session = l->reopened = NULL;
        assert_ok(ferrule_disk_cache_clear(l->options));
        fail_after(count);
        for (size_t i = 0; i < FR_COUNT_OF(steps); i++) {
            fr_status status = steps[i](l);
            if (!status) continue;
            if (ferrule_status_code(status) != code) print_error("failure %lld, in step %zu\n", (long long)count, i);
            assert_fails(status, code, code == FERRULE_IO_ERROR ? "No space left" : "");
            assert_ok(steps[i](l));
            errors++;
        }
        ferrule_session_release(l->reopened);
        ferrule_session_release(l->session);
        ferrule_runtime_release(l->runtime);
        if (fail_after(-1)) break;
    }
    ferrule_options_free(l->options);
    return errors;
}

#define DIGITS SOURCE_DIR "/examples/digits/digits.onnx"

static char **models = (char *[]){DIGITS, SOURCE_DIR "/tests/c/data/medley.onnx", NULL};

static void each_allocation_may_fail(void **state) {
    (void)state;
    for (char **model = models; *model; model++) {
        life l = begin_life(*model);
        assert_true(fail_each(&l, fr_fail_allocation_after, FERRULE_OUT_OF_MEMORY) > 50);
    }
}

static void each_allocation_for_the_disk_tier_may_fail(void **state) {
    (void)state;
    life l = begin_life(DIGITS);
    assert_ok(ferrule_options_set(l.options, "cache_dir", mock_folder()));
    assert_ok(ferrule_options_set(l.options, "compile_mode", "background"));
    assert_true(fail_each(&l, fr_fail_allocation_after, FERRULE_OUT_OF_MEMORY) > 50);
}

static void each_allocation_for_choices_may_fail(void **state) {
    (void)state;
    life l = begin_life(DIGITS);
    l.choices = "{\"layers\": {\"/0/0.9/Gemm\": \"f32\"}, \"calibration\": [{\"value\": \"image\", \"axis\": 1, "
                "\"lowest\": [0], \"highest\": [1], \"mean\": [0], \"rms\": [1]}]}";
    assert_true(fail_each(&l, fr_fail_allocation_after, FERRULE_OUT_OF_MEMORY) > 50);
}

static void runs_go_on_without_threads(void **state) {
    (void)state;
    life l = begin_life(DIGITS);
    const char *settings[][2] = {
        {"threads", "3"}, {"batch_split", "2"}, {"compile_mode", "background"}, {"cache_dir", mock_folder()}};
    for (size_t i = 0; i < FR_COUNT_OF(settings); i++)
        assert_ok(ferrule_options_set(l.options, settings[i][0], settings[i][1]));
    assert_int_equal(fail_each(&l, fail_thread_after, FERRULE_OK), 0);
}

// It comes first, before the process has any worker.
static void a_request_says_that_it_has_no_thread(void **state) {
    (void)state;
    ferrule_session *session = mock_session("");
    ferrule_request *request;
    assert_ok(ferrule_request_create(session, &request));
    fail_thread_after(0);
    assert_fails(ferrule_request_start(request, NULL, NULL), FERRULE_OUT_OF_MEMORY, "cannot start a thread");
    fail_thread_after(-1);
    assert_ok(ferrule_request_start(request, NULL, NULL));
    assert_fails(ferrule_request_wait(request, -1), FERRULE_INVALID_ARGUMENT, "input");
    ferrule_request_release(request);
    ferrule_session_release(session);
}

static void each_write_may_fail(void **state) {
    (void)state;
    life l = begin_life(DIGITS);
    assert_ok(ferrule_options_set(l.options, "cache_dir", mock_folder()));
    assert_true(fail_each(&l, fail_write_after, FERRULE_IO_ERROR) > 5);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        MOCK_TEST(a_request_says_that_it_has_no_thread),
        MOCK_TEST(runs_go_on_without_threads),
        MOCK_TEST(each_allocation_may_fail),
        MOCK_TEST(each_allocation_for_the_disk_tier_may_fail),
        MOCK_TEST(each_allocation_for_choices_may_fail),
        MOCK_TEST(each_write_may_fail),
    };
    if (argc > 1) {
        models = argv + 1;
        cmocka_set_test_filter("each_allocation_may_fail");
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}

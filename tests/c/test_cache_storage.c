// Profiles, the disk tier and bundles, with a backend whose engines are ranged and saved.
#include <stdio.h>

#include "base/memory.h"
#include "support/cache_mock.h"

static void record(ferrule_session *session, const int64_t *lengths, size_t count) {
    ferrule_session_record(session, true);
    for (size_t i = 0; i < count; i++) assert_ok(mock_run(session, lengths[i]));
    ferrule_session_record(session, false);
}

static ferrule_session *session_with_folder(const char *options) {
    char all[400];
    snprintf(all, sizeof all, "cache_dir=%s %s", mock_folder(), options);
    return mock_session(all);
}

static const char *bundle_path(void) {
    static char path[300];
    snprintf(path, sizeof path, "%s/neg.ferrule", mock_folder());
    return path;
}

static void count_progress(void *context, size_t done, size_t total, const char *what) {
    size_t *calls = context;
    assert_int_equal(done, (*calls)++);
    assert_int_equal(total, 4);
    assert_non_null(what);
}

static void a_range_is_one_engine_tuned_for_the_commonest(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=wide,cpu compile_mode=frozen");
    record(session, (int64_t[]){20, 5, 8, 8}, 4);
    assert_ok(ferrule_session_build(session, "range", NULL, NULL));
    assert_int_equal(mock.compiles, 1);
    assert_true(mock.range[0] == 5 && mock.range[1] == 8 && mock.range[2] == 20);
    for (int length = 4; length <= 21; length++) assert_ok(mock_run(session, length));
    assert_int_equal(mock.runs, 16);
    ferrule_session_release(session);
}

static void the_tightest_profile_wins(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=wide,cpu compile_mode=frozen");
    record(session, (int64_t[]){20, 5, 8}, 3);
    size_t calls = 0;
    assert_ok(ferrule_session_build(session, "range+optimal", count_progress, &calls));
    assert_int_equal(calls, 5);
    assert_int_equal(mock.compiles, 4);
    assert_ok(mock_run(session, 8));
    assert_int_equal(mock.range_of_last_run, 8);
    assert_ok(mock_run(session, 9));
    assert_int_equal(mock.range_of_last_run, 20);
    assert_fails(ferrule_session_build(session, "best", NULL, NULL), FERRULE_INVALID_ARGUMENT, "range+optimal");
    ferrule_session_release(session);
}

static void an_input_outside_every_profile_follows_the_mode(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=wide compile_mode=strict");
    assert_ok(ferrule_session_set_profiles(session, "{\"inputs\": {\"input_0\": {\"min\": [2], \"max\": [9]}}}"));
    assert_ok(mock_run(session, 3));
    assert_int_equal(mock.range_of_last_run, 9);
    assert_ok(mock_run(session, 10));
    assert_ok(mock_run(session, 11));
    assert_int_equal(mock.compiles, 2);
    ferrule_session_release(session);
}

static void deliberate_builds_do_not_make_a_segment_megamorphic(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_mode=frozen");
    for (int64_t length = 1; length <= 30; length++) record(session, &length, 1);
    assert_ok(ferrule_session_build(session, "optimal", NULL, NULL));
    assert_int_equal(mock.compiles, 30);
    assert_false(mock_stat(session, "megamorphic"));
    ferrule_session_release(session);
}

static void serve_once(const char *options, int compiles, int disk_hits) {
    ferrule_session *session = session_with_folder(options);
    assert_ok(mock_run(session, 3));
    ferrule_session_wait(session);
    assert_int_equal(mock_stat(session, "compiles"), compiles);
    assert_int_equal(mock_stat(session, "disk_hits"), disk_hits);
    if (disk_hits) assert_int_equal(mock_stat(session, "stand_in_runs"), 0);
    ferrule_session_release(session);
}

static void a_saved_engine_is_loaded_only_for_the_same_version_and_options(void **state) {
    (void)state;
    serve_once("backends=wide,cpu", 1, 0);
    serve_once("backends=wide,cpu", 0, 1);
    serve_once("backends=wide compile_mode=frozen wide.library=/elsewhere", 0, 1);
    serve_once("backends=wide precision=bf16", 1, 0);
    serve_once("backends=wide wide.tuning=more", 1, 0);
    assert_int_equal(mock.loads, 2);
}

static void a_blob_that_the_backend_rejects_is_a_miss(void **state) {
    (void)state;
    serve_once("backends=wide", 1, 0);
    mock.rejects_blobs = true;
    serve_once("backends=wide,cpu", 1, 0);
    assert_int_equal(mock.compiles, 2);
}

static void each_range_engine_is_stored_and_bundled(void **state) {
    (void)state;
    for (mock.rank = 1; mock.rank <= 2; mock.rank++) serve_once("backends=ranked", 1, 0);
    ferrule_session *session = session_with_folder("backends=ranked compile_mode=frozen");
    for (mock.rank = 1; mock.rank <= 2; mock.rank++) assert_ok(mock_run(session, 7));
    assert_ok(ferrule_session_save(session, bundle_path()));
    ferrule_session_release(session);

    session = mock_open_bundle(bundle_path(), "");
    for (mock.rank = 1; mock.rank <= 2; mock.rank++) assert_ok(mock_run(session, 9));
    assert_int_equal(mock_stat(session, "disk_hits"), 2);
    assert_int_equal(mock.compiles, 2);
    ferrule_session_release(session);
}

static void frozen_compiles_a_range_engine_only_where_a_hint_was_wrong(void **state) {
    (void)state;
    ferrule_session *session = session_with_folder("backends=ranked compile_mode=frozen");
    assert_ok(ferrule_session_set_profiles(session, "{\"inputs\": {\"input_0\": {\"min\": [2], \"max\": [9]}}}"));
    assert_ok(ferrule_session_build(session, "range", NULL, NULL));
    assert_fails(mock_run(session, 10), FERRULE_UNSUPPORTED, "no engine for input_0: float32[10]");
    ferrule_session_release(session);

    serve_once("backends=ranked", 1, 0); // stores an engine for every size of rank 1
    mock.rank = 2;
    serve_once("backends=ranked compile_mode=frozen", 1, 0);
}

static void save_ranged_bundle(void) {
    ferrule_session *session = mock_session("backends=wide compile_mode=frozen");
    assert_ok(ferrule_session_set_profiles(session, "{\"inputs\": {\"input_0\": {\"min\": [2], \"max\": [9]}}}"));
    assert_ok(ferrule_session_build(session, "range", NULL, NULL));
    assert_ok(ferrule_session_save(session, bundle_path()));
    ferrule_session_release(session);
}

static void a_bundle_brings_its_options_profiles_and_engines(void **state) {
    (void)state;
    save_ranged_bundle();
    ferrule_session *session = mock_open_bundle(bundle_path(), "");
    assert_ok(ferrule_session_save(session, bundle_path())); // over itself, before any engine is loaded
    ferrule_session_release(session);

    session = mock_open_bundle(bundle_path(), "");
    assert_ok(mock_run(session, 5));
    assert_fails(mock_run(session, 10), FERRULE_UNSUPPORTED, "frozen");
    assert_int_equal(mock.compiles, 1);
    assert_int_equal(mock.loads, 1);
    ferrule_session_release(session);
}

static void a_frozen_bundle_rebuilds_on_opening_for_another_version(void **state) {
    (void)state;
    save_ranged_bundle();
    mock.version = "2.0";
    ferrule_session *session = mock_open_bundle(bundle_path(), "");
    assert_int_equal(mock.compiles, 2);
    assert_ok(mock_run(session, 5));
    assert_int_equal(mock.loads, 0);
    ferrule_session_release(session);
}

static ferrule_status *use_everything(ferrule_session *session) {
    char *text = NULL;
    ferrule_session_record(session, true);
    ferrule_status *status = mock_run(session, 3);
    if (!status) status = mock_run(session, 6);
    if (!status) status = ferrule_session_build(session, "range+optimal", NULL, NULL);
    if (!status) status = ferrule_session_profiles(session, &text);
    if (!status) status = ferrule_session_set_profiles(session, text);
    ferrule_string_free(text);
    if (!status)
        status = ferrule_session_set_profiles(session, "{\"inputs\": {\"input_0\": {\"min\": [2], \"max\": [9]}}}");
    if (!status) status = mock_run(session, 4);
    return status ? status : ferrule_session_save(session, bundle_path());
}

static void each_allocation_may_fail(void **state) {
    (void)state;
    const char *const options[] = {"backends=wide compile_mode=strict", "backends=cpu compile_mode=lazy",
                                   "backends=ranked compile_mode=strict"};
    for (int variant = 0; variant < 3; variant++) {
        for (int64_t count = 0, reached = true; reached; count++) {
            ferrule_session *session = session_with_folder(options[variant]);
            fr_fail_allocation_after(count);
            ferrule_status *status = use_everything(session);
            reached = !fr_fail_allocation_after(-1);
            if (status) assert_fails(status, FERRULE_OUT_OF_MEMORY, "");
            assert_ok(mock_run(session, 3));
            ferrule_session_release(session);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        MOCK_TEST(a_range_is_one_engine_tuned_for_the_commonest),
        MOCK_TEST(the_tightest_profile_wins),
        MOCK_TEST(an_input_outside_every_profile_follows_the_mode),
        MOCK_TEST(deliberate_builds_do_not_make_a_segment_megamorphic),
        MOCK_TEST(a_saved_engine_is_loaded_only_for_the_same_version_and_options),
        MOCK_TEST(a_blob_that_the_backend_rejects_is_a_miss),
        MOCK_TEST(each_range_engine_is_stored_and_bundled),
        MOCK_TEST(frozen_compiles_a_range_engine_only_where_a_hint_was_wrong),
        MOCK_TEST(a_bundle_brings_its_options_profiles_and_engines),
        MOCK_TEST(a_frozen_bundle_rebuilds_on_opening_for_another_version),
        MOCK_TEST(each_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// When the engine cache compiles, who waits for it, and what it keeps.
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "ferrule/precision.h"
#include "session/session.h"
#include "support/cache_mock.h"

#define MIB (1 << 20)

static void run_times(ferrule_session *session, int64_t length, int times) {
    for (int i = 0; i < times; i++) assert_ok(mock_run(session, length));
}

typedef struct runner {
    pthread_t thread;
    ferrule_session *session;
    int64_t length;
    int times, spread; // lengths go round from `length` to `length + spread`
    ferrule_status *status;
} runner;

static void *run_in_thread(void *argument) {
    runner *self = argument;
    for (int i = 0; i < self->times && !self->status; i++) {
        self->status = mock_run(self->session, self->length + i % (self->spread + 1));
    }
    return NULL;
}

static void start(runner *self, ferrule_session *session, int64_t length, int times, int spread) {
    *self = (runner){.session = session, .length = length, .times = times, .spread = spread};
    assert_int_equal(pthread_create(&self->thread, NULL, run_in_thread, self), 0);
}

static void finish(runner *self) {
    pthread_join(self->thread, NULL);
    assert_ok(self->status);
}

static void strict_compiles_each_signature_once(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_mode=strict");
    run_times(session, 3, 2);
    run_times(session, 4, 3);
    assert_int_equal(mock.compiles, 2);
    assert_int_equal(mock.runs, 5);
    assert_int_equal(mock_stat(session, "hits"), 3);
    assert_int_equal(mock_stat(session, "misses"), 2);
    assert_int_equal(mock_stat(session, "stand_in_runs"), 0);
    assert_true(mock_stats_say(session, "input_0: float32[4]"));
    ferrule_session_release(session);
}

static void lazy_compiles_the_first_run_and_then_at_the_threshold(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_mode=lazy compile_threshold=3");
    run_times(session, 3, 1);
    assert_int_equal(mock.runs, 1);
    run_times(session, 4, 2);
    assert_int_equal(mock.compiles, 1);
    assert_int_equal(mock_stat(session, "stand_in_runs"), 2);
    run_times(session, 4, 1);
    assert_int_equal(mock.compiles, 2);
    assert_int_equal(mock.runs, 2);
    ferrule_session_release(session);
}

static void no_run_waits_for_a_background_compile(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu");
    mock_close_gate(0);
    run_times(session, 900, 1);
    mock_await_arrival();
    const int64_t lengths[] = {900, 600, 1400, 300};
    for (int i = 0; i < 4; i++) run_times(session, lengths[i], 2);
    assert_int_equal(mock_stat(session, "stand_in_runs"), 9);
    mock_open_gate();
    ferrule_session_wait(session);
    for (int i = 0; i < 4; i++) run_times(session, lengths[i], 1);
    assert_int_equal(mock.compiles, 4);
    assert_int_equal(mock.runs, 4);
    ferrule_session_release(session);
}

static void *adopt_in_thread(void *session) {
    return ferrule_session_set_choices(session,
                                       "{\"outcome\": {\"max_error\": 0, \"error\": 0, \"gain\": 1, \"samples\": 1}}");
}

static void the_last_run_under_old_choices_does_not_wait_for_their_compile(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu");
    mock_close_gate(0);
    run_times(session, 900, 1);
    mock_await_arrival();
    fr_edition *old = fr_session_hold(session); // as a run in flight does
    pthread_t adopter;
    assert_int_equal(pthread_create(&adopter, NULL, adopt_in_thread, session), 0);
    while (session->edition == old || old->holders > 2) sched_yield();
    fr_edition_release(old);
    run_times(session, 3, 1);
    mock_open_gate();
    void *status;
    pthread_join(adopter, &status);
    assert_ok(status);
    assert_int_equal(old->holders, 0);
    ferrule_session_release(session);
}

static void the_background_queue_is_bounded(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_threshold=1");
    mock_close_gate(0);
    for (int length = 1; length <= 200; length++) run_times(session, length, 1);
    mock_open_gate();
    ferrule_session_wait(session);
    assert_in_range(mock.compiles, 2, 20);
    ferrule_session_release(session);
}

static void frozen_never_compiles(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_mode=frozen");
    run_times(session, 3, 100);
    ferrule_session_wait(session);
    assert_int_equal(mock.compiles, 0);
    assert_int_equal(mock_stat(session, "stand_in_runs"), 100);
    ferrule_session_release(session);

    session = mock_session("backends=exact compile_mode=frozen");
    assert_fails(mock_run(session, 3), FERRULE_UNSUPPORTED, "no engine for input_0: float32[3]");
    ferrule_session_release(session);
}

static void without_a_stand_in_a_run_waits(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact");
    run_times(session, 3, 1);
    run_times(session, 4, 1);
    assert_int_equal(mock.runs, 2);
    ferrule_session_release(session);
}

static void callers_share_a_compile_and_others_pass_it(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact compile_mode=strict");
    mock_close_gate(7);
    runner runners[4];
    for (int i = 0; i < 4; i++) start(&runners[i], session, 7, 1, 0);
    mock_await_arrival();
    run_times(session, 8, 1);
    mock_open_gate();
    for (int i = 0; i < 4; i++) finish(&runners[i]);
    assert_int_equal(mock.compiles, 2);
    ferrule_session_release(session);
}

static void a_failed_compile_is_remembered(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact require_full=true");
    mock.failure = FERRULE_BACKEND_ERROR;
    mock.failing_length = 3;
    for (int i = 0; i < 3; i++) assert_fails(mock_run(session, 3), FERRULE_BACKEND_ERROR, "the mock gave up");
    assert_int_equal(mock.compiles, 1);
    run_times(session, 4, 1);
    ferrule_session_release(session);
}

static void a_backend_that_never_builds_loses_the_segment(void **state) {
    (void)state;
    const char *const options[] = {"backends=exact,cpu compile_mode=strict", "backends=exact,cpu", "backends=wide"};
    for (int i = 0; i < 3; i++) {
        ferrule_session *session = mock_session(options[i]);
        mock.failure = FERRULE_UNSUPPORTED;
        mock.compiles = 0;
        for (int length = 1; length < 5; length++) {
            run_times(session, length, 3);
            ferrule_session_wait(session);
        }
        assert_int_equal(mock.compiles, 1);
        assert_true(mock_report_says(session, "the mock gave up"));
        assert_true(mock_stats_say(session, i < 2 ? "\"backend\":\"cpu\"" : "\"backend\":\"reference\""));
        ferrule_session_release(session);
    }
}

static void one_odd_shape_falls_back_alone(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_mode=strict");
    mock.failure = FERRULE_BACKEND_ERROR;
    mock.failing_length = 4;
    for (int length = 3; length <= 5; length++) run_times(session, length, 2);
    assert_int_equal(mock.compiles, 3);
    assert_int_equal(mock.runs, 4);
    assert_true(mock_stats_say(session, "\"backend\":\"exact\""));
    ferrule_session_release(session);
}

static void wrong_inputs_and_lack_of_memory_do_not_move_the_segment(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_mode=strict");
    mock.failure = FERRULE_INVALID_ARGUMENT;
    assert_fails(mock_run(session, 3), FERRULE_INVALID_ARGUMENT, "the mock gave up");
    mock.failure = FERRULE_OUT_OF_MEMORY;
    assert_fails(mock_run(session, 4), FERRULE_OUT_OF_MEMORY, "the mock gave up");
    mock.failure = FERRULE_OK;
    run_times(session, 4, 1);
    assert_int_equal(mock.runs, 1);
    assert_false(mock_report_says(session, "the mock gave up"));
    ferrule_session_release(session);
}

static void a_hot_signature_earns_an_engine_in_a_megamorphic_segment(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_mode=lazy");
    for (int length = 1; length <= 100; length++) run_times(session, length, 2);
    assert_int_equal(mock.compiles, 11);
    assert_true(mock_stat(session, "megamorphic"));
    run_times(session, 500, 60);
    assert_int_equal(mock.compiles, 12);
    assert_int_equal(mock.range_of_last_run, 500);
    run_times(session, 500, 400);
    assert_false(mock_stat(session, "megamorphic"));
    ferrule_session_release(session);
}

static void the_least_recently_used_engine_is_evicted(void **state) {
    (void)state;
    mock.engine_bytes = 10 * MIB;
    ferrule_session *session = mock_session("backends=exact cache_bytes=25M");
    const int64_t lengths[] = {1, 2, 1, 3, 1};
    for (int i = 0; i < 5; i++) run_times(session, lengths[i], 1);
    assert_int_equal(mock.compiles, 3);
    assert_int_equal(mock.live_engines, 2);
    assert_int_equal(mock_stat(session, "evictions"), 1);
    ferrule_session_trim(session, 15 * MIB);
    assert_int_equal(mock.live_engines, 1);
    ferrule_session_trim(session, 0);
    assert_int_equal(mock.live_engines, 0);
    assert_int_equal(mock_stat(session, "bytes"), 0);
    run_times(session, 1, 1);
    ferrule_session_release(session);
}

static void an_engine_larger_than_the_budget_is_not_compiled_for_every_run(void **state) {
    (void)state;
    mock.engine_bytes = 100 * MIB;
    ferrule_session *session = mock_session("backends=wide cache_bytes=1M");
    for (int length = 1; length < 10; length++) run_times(session, length, 1);
    assert_int_equal(mock.compiles, 1);
    ferrule_session_release(session);
}

static void range_engines_follow_the_mode_and_the_budget(void **state) {
    (void)state;
    mock.engine_bytes = 10 * MIB;
    ferrule_session *session = mock_session("backends=ranked,cpu compile_mode=lazy cache_bytes=25M");
    for (int length = 1; length < 5; length++) run_times(session, length, 1);
    assert_int_equal(mock_stat(session, "compiles"), 1);
    assert_int_equal(mock_stat(session, "hits"), 3);
    for (mock.rank = 2; mock.rank <= 3; mock.rank++) {
        run_times(session, 5, 1); // below compile_threshold
        assert_int_equal(mock_stat(session, "stand_in_runs"), mock.rank - 1);
        run_times(session, 6, 1); // another shape of the same range reaches it
        assert_int_equal(mock_stat(session, "compiles"), mock.rank);
    }
    assert_int_equal(mock_stat(session, "evictions"), 1);
    assert_int_equal(mock.live_engines, 2);
    ferrule_session_release(session);
}

static void shapes_seen_once_stay_within_the_budget(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu compile_mode=lazy cache_bytes=256K");
    for (int length = 1; length <= 3000; length++) {
        run_times(session, length, 1);
        if (length % 100 == 0) assert_in_range(mock_stat(session, "bytes"), 1, 256 << 10);
    }
    run_times(session, 7, 2);
    assert_int_equal(mock.compiles, 2);
    ferrule_session_release(session);
}

static void scratch_comes_back_after_a_huge_batch(void **state) {
    (void)state;
    mock.scratch_per_element = 64 << 10;
    ferrule_session *session = mock_session("backends=wide cache_bytes=100M");
    run_times(session, 1000, 1);
    assert_true(mock_stat(session, "scratch_bytes") >= 60 * MIB);
    run_times(session, 1, 10);
    assert_in_range(mock_stat(session, "scratch_bytes"), 1, MIB);
    run_times(session, 2000, 1); // more than the budget
    assert_in_range(mock_stat(session, "bytes"), 1, MIB);
    ferrule_session_release(session);
}

static void scratch_stays_if_large_batches_keep_coming(void **state) {
    (void)state;
    mock.scratch_per_element = 64 << 10;
    ferrule_session *session = mock_session("backends=wide");
    for (int round = 0; round < 6; round++) {
        run_times(session, 1000, 1);
        run_times(session, 1, 10);
    }
    assert_true(mock_stat(session, "scratch_bytes") >= 60 * MIB);
    ferrule_session_release(session);
}

static void threads_with_many_shapes_share_room_for_one_engine(void **state) {
    (void)state;
    const char *const options[] = {"backends=exact cache_bytes=15M", "backends=exact,cpu cache_bytes=15M",
                                   "backends=cpu cache_bytes=1"};
    mock.engine_bytes = 10 * MIB;
    mock.scratch_per_element = 64;
    for (int variant = 0; variant < 3; variant++) {
        ferrule_session *session = mock_session(options[variant]);
        runner runners[8];
        for (int i = 0; i < 8; i++) start(&runners[i], session, i + 1, 200, 3);
        for (int i = 0; i < 20; i++) {
            ferrule_session_record(session, i % 2 == 0);
            if (i % 2) assert_ok(ferrule_session_build(session, "range+optimal", NULL, NULL));
            ferrule_session_trim(session, 0);
            sched_yield();
        }
        for (int i = 0; i < 8; i++) finish(&runners[i]);
        ferrule_session_wait(session);
        assert_int_equal(mock_stat(session, "runs"), 1600);
        assert_true(mock.live_engines <= 1);
        ferrule_session_release(session);
    }
}

static void hit_without_memory(const char *options) {
    ferrule_session *session = mock_session(options);
    run_times(session, 3, 2);
    ferrule_value *input, *output;
    assert_ok(ferrule_tensor_create(FERRULE_FLOAT32, &(int64_t){3}, 1, &input));
    assert_ok(ferrule_tensor_create(FERRULE_FLOAT32, &(int64_t){3}, 1, &output));
    for (int i = 0; i < 3; i++) ((float *)ferrule_tensor_data(input))[i] = 1;
    fr_fail_allocation_after(0);
    ferrule_status *status = ferrule_session_run(session, NULL, &input, 1, NULL, &output, 1);
    assert_true(fr_fail_allocation_after(-1));
    assert_ok(status);
    ferrule_value_release(input);
    ferrule_value_release(output);
    ferrule_session_release(session);
}

static void a_hit_allocates_only_its_output(void **state) {
    (void)state;
    hit_without_memory("backends=exact");
    hit_without_memory("backends=ranked");
}

#ifndef __SANITIZE_THREAD__ // which cannot follow threads started in the child of a fork
static void the_child_of_a_fork_compiles_what_its_parent_was_compiling(void **state) {
    (void)state;
    ferrule_session *session = mock_session("backends=exact,cpu");
    mock_close_gate(3);
    run_times(session, 3, 1);
    mock_await_arrival();
    pid_t child = fork();
    if (child == 0) {
        alarm(30);
        mock_forget_gate();
        bool right = true;
        for (int i = 0; i < 2; i++) right &= !mock_run(session, 3);
        ferrule_session_wait(session);
        mock.runs = 0;
        right = right && !mock_run(session, 3) && mock.runs == 1;
        ferrule_session_release(session);
        _exit(!right);
    }
    int result;
    assert_int_equal(waitpid(child, &result, 0), child);
    mock_open_gate();
    assert_int_equal(result, 0);
    ferrule_session_release(session);
}
#endif

int main(void) {
    const struct CMUnitTest tests[] = {
        MOCK_TEST(strict_compiles_each_signature_once),
        MOCK_TEST(lazy_compiles_the_first_run_and_then_at_the_threshold),
        MOCK_TEST(no_run_waits_for_a_background_compile),
        MOCK_TEST(the_last_run_under_old_choices_does_not_wait_for_their_compile),
        MOCK_TEST(the_background_queue_is_bounded),
        MOCK_TEST(frozen_never_compiles),
        MOCK_TEST(without_a_stand_in_a_run_waits),
        MOCK_TEST(callers_share_a_compile_and_others_pass_it),
        MOCK_TEST(a_failed_compile_is_remembered),
        MOCK_TEST(a_backend_that_never_builds_loses_the_segment),
        MOCK_TEST(one_odd_shape_falls_back_alone),
        MOCK_TEST(wrong_inputs_and_lack_of_memory_do_not_move_the_segment),
        MOCK_TEST(a_hot_signature_earns_an_engine_in_a_megamorphic_segment),
        MOCK_TEST(the_least_recently_used_engine_is_evicted),
        MOCK_TEST(an_engine_larger_than_the_budget_is_not_compiled_for_every_run),
        MOCK_TEST(range_engines_follow_the_mode_and_the_budget),
        MOCK_TEST(shapes_seen_once_stay_within_the_budget),
        MOCK_TEST(scratch_comes_back_after_a_huge_batch),
        MOCK_TEST(scratch_stays_if_large_batches_keep_coming),
        MOCK_TEST(threads_with_many_shapes_share_room_for_one_engine),
        MOCK_TEST(a_hit_allocates_only_its_output),
#ifndef __SANITIZE_THREAD__
        MOCK_TEST(the_child_of_a_fork_compiles_what_its_parent_was_compiling),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

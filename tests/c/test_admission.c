// Admission: who has a core and who waits, with threads that stand for runs, and then with sessions.
#include <limits.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/admission.h"
#include "base/histogram.h"
#include "base/pool.h"
#include "session/session.h"
#include "support/offload.h"

#define MUCH_WORK 1e9
#define LONG_VECTOR (1 << 20) // negating it is enough work to need a core

#define AWAIT(condition) \
    while (!(condition)) usleep(200)

static cpu_set_t own_processors;

static void use_cores(int count) {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    for (int i = 0; i < CPU_SETSIZE && CPU_COUNT(&mask) < count; i++) {
        if (CPU_ISSET(i, &own_processors)) CPU_SET(i, &mask);
    }
    assert_int_equal(sched_setaffinity(0, sizeof mask, &mask), 0);
    fr_admission_count_cores();
}

// ---- A thread that takes a core, and keeps it until it is told ----

typedef struct runner {
    fr_account *account;
    int64_t arrival_ns, deadline_ns;
    void (*while_computing)(void);
    atomic_bool cancelled, may_end;
    atomic_int place; // among those that were admitted, from 1
    ferrule_code code;
    pthread_t thread;
} runner;

static atomic_int admissions, computing, most_computing;

static void begin_computing(void) {
    int count = ++computing, most = most_computing;
    while (count > most && !atomic_compare_exchange_weak(&most_computing, &most, count)) continue;
}

static void *run(void *argument) {
    runner *self = argument;
    fr_turn turn = {self->account, self->arrival_ns, {&self->cancelled, self->deadline_ns}, .takes_helpers = true};
    fr_turn_begin(&turn);
    fr_turn_expect(MUCH_WORK);
    fr_status status = fr_turn_check();
    self->code = ferrule_status_code(status);
    ferrule_status_free(status);
    if (!status) {
        begin_computing();
        self->place = ++admissions;
        for (; !self->may_end; usleep(200)) {
            if (self->while_computing) self->while_computing();
        }
        computing--;
    }
    fr_turn_end(&turn);
    return NULL;
}

static void start(runner *self) {
    if (!self->arrival_ns) self->arrival_ns = fr_now_ns();
    assert_int_equal(pthread_create(&self->thread, NULL, run, self), 0);
}

static void start_computing(runner *self) {
    start(self);
    AWAIT(self->place);
}

static void start_waiting(runner *self) {
    size_t before = fr_account_waiting(self->account);
    start(self);
    AWAIT(fr_account_waiting(self->account) > before);
}

static void finish(runner *self) {
    self->may_end = true;
    pthread_join(self->thread, NULL);
}

static int set_up(void **state) {
    admissions = most_computing = 0;
    use_cores(1);
    return offload_set_up(state);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, offload_tear_down)

// ---- The queue ----

static void runs_are_admitted_in_order_of_arrival(void **state) {
    (void)state;
    fr_account account = {0};
    runner first = {&account}, others[5];
    const int arrivals[] = {2, 3, 1, 5, 4};
    start_computing(&first);
    for (int i = 0; i < 5; i++) {
        others[i] = (runner){&account, arrivals[i], .may_end = true};
        start_waiting(&others[i]);
    }
    finish(&first);
    for (int i = 0; i < 5; i++) {
        finish(&others[i]);
        assert_int_equal(others[i].place, 1 + arrivals[i]);
    }
    assert_int_equal(most_computing, 1);
}

static void as_many_compute_as_there_are_cores_and_none_gets_helpers(void **state) {
    (void)state;
    enum { MOST = 4 };
    use_cores(MOST);
    int cores = fr_available_cpus();
    fr_account accounts[MOST + 1] = {0};
    runner runners[MOST + 1];
    for (int i = 0; i <= cores; i++) {
        runners[i] = (runner){&accounts[i]};
        (i < cores ? start_computing : start_waiting)(&runners[i]);
        int running = i < cores ? i + 1 : cores;
        assert_int_equal(fr_admission_allowance().workers, running == 1 ? INT_MAX : cores - running);
    }
    for (int i = 0; i <= cores; i++) finish(&runners[i]);
    assert_int_equal(most_computing, cores);
    assert_int_equal(fr_admission_allowance().helpers, INT_MAX);
}

static void a_thread_that_is_pinned_elsewhere_brings_its_core(void **state) {
    (void)state;
    use_cores(2);
    if (fr_available_cpus() < 2) return;
    cpu_set_t both, first, second;
    sched_getaffinity(0, sizeof both, &both);
    use_cores(1);
    sched_getaffinity(0, sizeof first, &first);
    CPU_XOR(&second, &both, &first);
    fr_account account = {0};
    runner here = {&account}, elsewhere = {&account};
    start_computing(&here);
    assert_int_equal(sched_setaffinity(0, sizeof second, &second), 0);
    start_computing(&elsewhere);
    finish(&here);
    finish(&elsewhere);
}

static void a_wait_ends_on_cancellation_or_at_the_deadline(void **state) {
    (void)state;
    fr_account account = {0};
    runner first = {&account}, cancelled = {&account}, last = {&account};
    start_computing(&first);
    start_waiting(&cancelled);
    start_waiting(&last);
    runner late = {&account, .deadline_ns = fr_now_ns() + 1000000};
    start(&late);
    finish(&late);
    cancelled.cancelled = true;
    finish(&cancelled);
    assert_true(late.code == FERRULE_LIMIT_EXCEEDED && cancelled.code == FERRULE_CANCELLED);
    assert_int_equal(fr_account_waiting(&account), 1);
    finish(&first);
    finish(&last);
    assert_int_equal(last.place, 2);
}

static void check_between_steps(void) {
    ferrule_status_free(fr_turn_check());
}

static void a_long_run_and_its_queue_give_way_to_another_session(void **state) {
    (void)state;
    fr_account busy = {0}, cheap = {0};
    runner first = {&busy, .while_computing = check_between_steps}, queued = {&busy}, guest = {&cheap};
    start_computing(&first);
    start_waiting(&queued);
    start_computing(&guest);
    assert_int_equal(fr_account_waiting(&busy), 2);
    finish(&guest);
    AWAIT(fr_account_waiting(&busy) == 1);
    assert_int_equal(queued.place, 0); // the run that gave way has its place back
    finish(&first);
    finish(&queued);
}

static void take_a_trip(void) {
    fr_turn_renew();
    fr_turn_expect(MUCH_WORK);
    check_between_steps();
}

static void an_endless_loop_lets_its_own_session_in(void **state) {
    (void)state;
    fr_account account = {0};
    runner loop = {&account, .while_computing = take_a_trip}, other = {&account};
    start_computing(&loop);
    start_computing(&other);
    assert_int_equal(fr_account_waiting(&account), 1);
    finish(&other);
    finish(&loop);
}

// Deadlines fall about when cores are passed on. Returns NULL if the thread's affinity has changed.
static void *come_and_go(void *account) {
    cpu_set_t before, after;
    sched_getaffinity(0, sizeof before, &before);
    for (int i = 0; i < 200; i++) {
        int64_t now = fr_now_ns();
        fr_turn turn = {account, now, {.deadline_ns = i % 4 ? now + i % 50 * 10000 : 0}};
        fr_turn_begin(&turn);
        fr_turn_expect(MUCH_WORK);
        fr_status status = fr_turn_check();
        if (!status) {
            begin_computing();
            usleep(1);
            computing--;
        }
        ferrule_status_free(status);
        fr_turn_end(&turn);
    }
    sched_getaffinity(0, sizeof after, &after);
    return CPU_EQUAL(&before, &after) ? account : NULL;
}

static void a_crowd_loses_no_core_and_keeps_its_affinity(void **state) {
    (void)state;
    use_cores(2);
    fr_account accounts[3] = {0};
    pthread_t threads[9];
    for (int i = 0; i < 9; i++) assert_int_equal(pthread_create(&threads[i], NULL, come_and_go, &accounts[i % 3]), 0);
    for (int i = 0; i < 9; i++) {
        void *kept;
        pthread_join(threads[i], &kept);
        assert_non_null(kept);
    }
    int cores = fr_available_cpus();
    assert_true(most_computing <= cores);
    runner runners[2] = {{accounts}, {accounts}};
    for (int i = 0; i < cores; i++) start_computing(&runners[i]);
    for (int i = 0; i < cores; i++) finish(&runners[i]);
}

// ---- Sessions, while another thread has the only core ----

static ferrule_request *start_request(ferrule_session *session, int64_t length) {
    ferrule_request *request;
    assert_ok(ferrule_request_create(session, &request));
    ferrule_value *input = offload_vector(length);
    assert_ok(ferrule_request_set_input(request, "i0", input));
    ferrule_value_release(input);
    assert_ok(ferrule_request_start(request, NULL, NULL));
    return request;
}

static void end_request(ferrule_request *request, ferrule_code code) {
    assert_fails(ferrule_request_wait(request, -1), code, "");
    ferrule_request_release(request);
}

static double stat_of(ferrule_session *session, const char *name, const char *member) {
    char *json;
    assert_ok(ferrule_session_stats(session, &json));
    cJSON *stats = cJSON_Parse(json), *item = cJSON_GetObjectItem(stats, name);
    double number = cJSON_GetNumberValue(member ? cJSON_GetObjectItem(item, member) : item);
    cJSON_Delete(stats);
    ferrule_string_free(json);
    return number;
}

static void only_a_run_with_much_to_compute_on_the_host_waits(void **state) {
    (void)state;
    fr_account account = {0};
    runner holder = {&account};
    start_computing(&holder);
    ferrule_session *elsewhere = offload_open("x: a = Neg x: a", "backends=loose compile_mode=strict");
    ferrule_value_release(offload_run(elsewhere, LONG_VECTOR));
    ferrule_session_release(elsewhere);
    ferrule_session *sessions[] = {offload_open("x: a = Neg x: a", "backends=cpu"),
                                   offload_open("x: a = Neg x: a", "backends=reference")};
    ferrule_request *requests[2];
    for (int i = 0; i < 2; i++) {
        assert_string_equal(offload_answer(sessions[i], 2), "1.5 0.5");
        assert_true(stat_of(sessions[i], "wait_seconds", "count") == 0);
        ferrule_request *cancelled = start_request(sessions[i], LONG_VECTOR);
        requests[i] = start_request(sessions[i], LONG_VECTOR);
        AWAIT(stat_of(sessions[i], "waiting", NULL) == 2);
        assert_true(stat_of(sessions[i], "scratch_bytes", NULL) < LONG_VECTOR);
        ferrule_request_cancel(cancelled);
        end_request(cancelled, FERRULE_CANCELLED);
    }
    finish(&holder);
    for (int i = 0; i < 2; i++) {
        end_request(requests[i], FERRULE_OK);
        assert_true(stat_of(sessions[i], "latency_seconds", "count") == 3);
        assert_true(stat_of(sessions[i], "wait_seconds", "count") == 2);
        assert_true(stat_of(sessions[i], "wait_seconds", "max") <= stat_of(sessions[i], "latency_seconds", "max"));
        ferrule_session_release(sessions[i]);
    }
}

static void run_seconds_counts_the_wait(void **state) {
    (void)state;
    fr_account account = {0};
    runner holder = {&account};
    start_computing(&holder);
    ferrule_session *session = offload_open("x: a = Neg x: a", "backends=cpu run_seconds=0.02");
    end_request(start_request(session, LONG_VECTOR), FERRULE_LIMIT_EXCEEDED);
    ferrule_session_release(session);
    finish(&holder);
}

static void a_run_in_another_backend_has_no_core(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x; b = Abs a; c = Neg b: c",
                                            "backends=cpu placement=b=loose compile_mode=strict min_segment_size=1");
    offload.holds_runs = true;
    ferrule_request *requests[3];
    for (int i = 0; i < 3; i++) requests[i] = start_request(session, LONG_VECTOR);
    AWAIT(offload.held == 3);
    offload.holds_runs = false;
    for (int i = 0; i < 3; i++) end_request(requests[i], FERRULE_OK);
    ferrule_session_release(session);
}

static void the_parts_of_a_batch_share_one_core(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a", "backends=cpu batch_split=3");
    ferrule_request *requests[6];
    for (int i = 0; i < 6; i++) requests[i] = start_request(session, 3 * LONG_VECTOR);
    for (int i = 0; i < 6; i++) end_request(requests[i], FERRULE_OK);
    assert_true(stat_of(session, "runs", NULL) == 18);
    ferrule_session_release(session);
}

typedef struct nested {
    ferrule_session *session;
    float memory[LONG_VECTOR];
} nested;

static void *run_and_allocate(void *context, ferrule_dtype dtype, const int64_t *dims, size_t rank) {
    (void)dtype, (void)dims, (void)rank;
    nested *inner = context;
    end_request(start_request(inner->session, LONG_VECTOR), FERRULE_OK);
    ferrule_value_release(offload_run(inner->session, LONG_VECTOR));
    return inner->memory;
}

static void a_callback_may_wait_for_another_run(void **state) {
    (void)state;
    static nested inner;
    inner.session = offload_open("x: a = Neg x; b = Neg a: b", "backends=cpu placement=a=reference");
    ferrule_value *input = offload_vector(LONG_VECTOR), *output;
    for (int i = 0; i < 2; i++) { // the second time, no compile has made it give up its core already
        assert_ok(ferrule_tensor_defer(run_and_allocate, &inner, &output));
        assert_ok(ferrule_session_run(inner.session, NULL, &input, 1, NULL, &output, 1));
        assert_memory_equal(inner.memory, ferrule_tensor_data(input), sizeof inner.memory);
        ferrule_value_release(output);
    }
    ferrule_value_release(input);
    ferrule_session_release(inner.session);
}

static void the_child_of_a_fork_has_every_core(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a", "backends=cpu compile_mode=strict");
    runner holder = {&session->account}, waiter = {&session->account};
    start_computing(&holder);
    start_waiting(&waiter);
    pid_t child = fork();
    if (!child) _exit(!offload_run(session, LONG_VECTOR) || fr_account_waiting(&session->account));
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    finish(&holder);
    finish(&waiter);
    ferrule_session_release(session);
}

// ---- Percentiles ----

static void percentiles_are_within_a_bucket(void **state) {
    (void)state;
    static fr_histogram histogram;
    assert_int_equal(fr_histogram_percentile(&histogram, 99, 0), 0);
    for (int64_t i = 1; i <= 1000; i++) fr_histogram_add(&histogram, i * i * i);
    assert_int_equal(fr_histogram_count(&histogram), 1000);
    for (int64_t percent = 1; percent <= 100; percent++) {
        double exact = (double)(1000 * percent * percent * percent);
        assert_float_equal((double)fr_histogram_percentile(&histogram, (int)percent, 0) / exact, 1, 1.0 / 32);
    }
    assert_int_equal(fr_histogram_percentile(&histogram, 50, 1000), 0);
    assert_float_equal((double)fr_histogram_percentile(&histogram, 75, 1000) / 125e6, 1, 1.0 / 32);
    fr_histogram_add(&histogram, INT64_C(1) << 60);
    assert_int_equal(fr_histogram_count(&histogram), 1001);
}

int main(void) {
    sched_getaffinity(0, sizeof own_processors, &own_processors);
    const struct CMUnitTest tests[] = {
        TEST(runs_are_admitted_in_order_of_arrival),
        TEST(as_many_compute_as_there_are_cores_and_none_gets_helpers),
        TEST(a_thread_that_is_pinned_elsewhere_brings_its_core),
        TEST(a_wait_ends_on_cancellation_or_at_the_deadline),
        TEST(a_long_run_and_its_queue_give_way_to_another_session),
        TEST(an_endless_loop_lets_its_own_session_in),
        TEST(a_crowd_loses_no_core_and_keeps_its_affinity),
        TEST(only_a_run_with_much_to_compute_on_the_host_waits),
        TEST(run_seconds_counts_the_wait),
        TEST(a_run_in_another_backend_has_no_core),
        TEST(the_parts_of_a_batch_share_one_core),
        TEST(a_callback_may_wait_for_another_run),
        TEST(the_child_of_a_fork_has_every_core),
        cmocka_unit_test(percentiles_are_within_a_bucket),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

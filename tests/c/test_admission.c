// Admission: who has a core and who waits, with threads that stand for runs, and then with sessions.
#include <glob.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/admission.h"
#include "base/histogram.h"
#include "base/pool.h"
#include "session/session.h"
#include "support/offload.h"

#define SOME_WORK 2e7         // enough to need a core
#define LONG_VECTOR (1 << 20) // so is negating this

#define AWAIT(condition) \
    while (!(condition)) usleep(200)

// ---- A machine with any number of processors: these two take the C library's place ----

static atomic_int processor_count = 1;
static _Thread_local int own_processor;

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *cpuset) {
    CPU_ZERO_S(size, cpuset);
    for (int i = 0; i < processor_count; i++) CPU_SET_S(i, size, cpuset);
    if (!pid) CPU_SET_S(own_processor, size, cpuset);
    return 0;
}

int sched_getcpu(void) {
    return own_processor;
}

static void use_cores(int count) {
    processor_count = count;
    fr_admission_count_cores(INT_MAX);
}

// ---- A thread that takes a core, and keeps it until it is told ----

typedef struct runner {
    fr_lane *lane;
    int64_t arrival_ns, deadline_ns;
    int threads, processor;
    _Atomic double more_work; // than SOME_WORK
    void (*while_computing)(struct runner *self);
    atomic_bool cancelled, may_end;
    atomic_int place; // among those that were admitted, from 1
    _Atomic fr_worker_range helpers;
    atomic_int steps;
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
    own_processor = self->processor;
    fr_turn turn = {self->lane, self->arrival_ns, {&self->cancelled, self->deadline_ns}, self->threads};
    fr_turn_begin(&turn);
    fr_turn_expect(SOME_WORK + self->more_work);
    fr_status status = fr_turn_check();
    self->code = ferrule_status_code(status);
    ferrule_status_free(status);
    if (!status) {
        begin_computing();
        self->place = ++admissions;
        for (; !self->may_end; usleep(200)) {
            fr_turn_expect(SOME_WORK + self->more_work);
            ferrule_status_free(fr_turn_check());
            self->helpers = fr_admission_helpers();
            if (self->while_computing) self->while_computing(self);
            self->steps++;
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
    size_t before = fr_lane_waiting(self->lane);
    start(self);
    AWAIT(fr_lane_waiting(self->lane) > before);
}

static void finish(runner *self) {
    self->may_end = true;
    pthread_join(self->thread, NULL);
}

// As it is after all that has happened so far.
static fr_worker_range helpers_of(runner *self) {
    int before = self->steps;
    AWAIT(self->steps > before + 1);
    return self->helpers;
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
    fr_lane lane = {0};
    runner first = {&lane}, others[5];
    const int arrivals[] = {2, 3, 1, 5, 4};
    start_computing(&first);
    for (int i = 0; i < 5; i++) {
        others[i] = (runner){&lane, arrivals[i], .may_end = true};
        start_waiting(&others[i]);
    }
    finish(&first);
    for (int i = 0; i < 5; i++) {
        finish(&others[i]);
        assert_int_equal(others[i].place, 1 + arrivals[i]);
    }
    assert_int_equal(most_computing, 1);
}

static void as_many_compute_as_there_are_cores(void **state) {
    (void)state;
    enum { CORES = 4 };
    use_cores(CORES);
    fr_lane lane = {0};
    runner runners[CORES + 1];
    for (int i = 0; i <= CORES; i++) {
        runners[i] = (runner){&lane, .threads = CORES};
        (i < CORES ? start_computing : start_waiting)(&runners[i]);
        assert_int_equal(fr_admission_spare_cores(), i == 0 ? INT_MAX : i < CORES ? CORES - 1 - i : 0);
    }
    assert_int_equal(helpers_of(&runners[0]).count, 0);
    for (int i = 0; i <= CORES; i++) finish(&runners[i]);
    assert_int_equal(most_computing, CORES);
    assert_int_equal(fr_admission_helpers().count, INT_MAX);
}

static void runs_divide_the_spare_cores(void **state) {
    (void)state;
    use_cores(64);
    fr_lane lane = {0};
    const int threads[] = {1, 4, 64, 64, 64}, counts[] = {0, 3, 19, 19, 18};
    runner runners[5];
    for (int i = 0; i < 5; i++) {
        runners[i] = (runner){&lane, .threads = threads[i]};
        start_computing(&runners[i]);
    }
    for (int i = 0, first = 0; i < 5; first += counts[i++]) {
        fr_worker_range range = helpers_of(&runners[i]);
        assert_true(range.first == first && range.count == counts[i]);
    }
    for (int i = 0; i < 5; i++) finish(&runners[i]);
}

static fr_pool *pool;

static void do_nothing(const void *context, int64_t task, int thread) {
    (void)context, (void)task, (void)thread;
}

static void run_a_parallel_loop(runner *self) {
    fr_pool_for(pool, self->threads, 100, do_nothing, NULL);
}

static size_t count_workers(void) {
    glob_t names;
    size_t count = 0;
    assert_int_equal(glob("/proc/self/task/*/comm", 0, NULL, &names), 0);
    for (size_t i = 0; i < names.gl_pathc; i++) {
        char name[32];
        FILE *file = fopen(names.gl_pathv[i], "re");
        count += file && fgets(name, sizeof name, file) && !strcmp(name, "ferrule-compute\n");
        if (file) fclose(file);
    }
    globfree(&names);
    return count;
}

static void no_more_workers_start_than_the_runs_may_use(void **state) {
    (void)state;
    use_cores(64);
    assert_ok(fr_pool_create(&pool));
    size_t before = count_workers();
    fr_lane lane = {0};
    runner runners[3];
    for (int i = 0; i < 3; i++) {
        runners[i] = (runner){&lane, .threads = 3, .while_computing = run_a_parallel_loop};
        start_computing(&runners[i]);
    }
    for (int i = 0; i < 3; i++) helpers_of(&runners[i]);
    assert_int_equal(count_workers() - before, 6);
    for (int i = 0; i < 3; i++) finish(&runners[i]);
    fr_pool_free(pool);
}

static void a_thread_that_is_pinned_elsewhere_brings_its_core(void **state) {
    (void)state;
    fr_lane lane = {0};
    runner here = {&lane}, elsewhere = {&lane, .processor = 5}, third = {&lane};
    start_computing(&here);
    start_computing(&elsewhere);
    start_waiting(&third);
    finish(&here);
    finish(&elsewhere);
    finish(&third);
}

// Processor 1 stays busy. The first to wait slept there, and the others on processor 0.
static int place_of_the_first_to_wait(int64_t apart_ns) {
    admissions = 0;
    fr_lane lane = {0};
    runner holders[] = {{&lane}, {&lane, .processor = 1}}, others[5];
    for (int i = 0; i < 2; i++) start_computing(&holders[i]);
    for (int i = 0; i < 5; i++) {
        others[i] = (runner){&lane, 1 + i * apart_ns, .processor = i == 0, .may_end = true};
        start_waiting(&others[i]);
    }
    finish(&holders[0]);
    for (int i = 0; i < 5; i++) finish(&others[i]);
    finish(&holders[1]);
    return others[0].place - 2;
}

static void only_runs_that_arrive_together_swap_places_and_not_often(void **state) {
    (void)state;
    use_cores(2);
    assert_int_equal(place_of_the_first_to_wait(5000000), 1);
    assert_int_equal(place_of_the_first_to_wait(1000), 3);
}

static void a_wait_ends_on_cancellation_or_at_the_deadline(void **state) {
    (void)state;
    fr_lane lane = {0};
    runner first = {&lane}, cancelled = {&lane}, last = {&lane};
    start_computing(&first);
    start_waiting(&cancelled);
    start_waiting(&last);
    runner late = {&lane, .deadline_ns = fr_now_ns() + 1000000};
    start(&late);
    finish(&late);
    cancelled.cancelled = true;
    finish(&cancelled);
    assert_true(late.code == FERRULE_LIMIT_EXCEEDED && cancelled.code == FERRULE_CANCELLED);
    assert_int_equal(fr_lane_waiting(&lane), 1);
    finish(&first);
    finish(&last);
    assert_int_equal(last.place, 2);
}

static void a_session_gets_its_share_at_once_and_the_busy_one_pays_it_back(void **state) {
    (void)state;
    use_cores(4);
    fr_lane busy = {0}, other = {0};
    runner firsts[5], guests[3];
    for (int i = 0; i < 5; i++) {
        firsts[i] = (runner){&busy};
        (i < 4 ? start_computing : start_waiting)(&firsts[i]);
    }
    for (int i = 0; i < 3; i++) {
        guests[i] = (runner){&other};
        (i < 2 ? start_computing : start_waiting)(&guests[i]);
    }
    finish(&firsts[0]);
    finish(&firsts[1]);
    assert_true(fr_lane_waiting(&busy) == 1 && fr_lane_waiting(&other) == 1);
    finish(&firsts[2]);
    assert_true(fr_lane_waiting(&busy) == 0 && fr_lane_waiting(&other) == 1);
    for (int i = 3; i < 5; i++) finish(&firsts[i]);
    for (int i = 0; i < 3; i++) finish(&guests[i]);
}

static void short_runs_pass_far_longer_ones_one_at_a_time(void **state) {
    (void)state;
    fr_lane lane = {0};
    runner longs[] = {{&lane, .more_work = 1e12}, {&lane, .more_work = 1e12}}, shorts[] = {{&lane}, {&lane}, {&lane}};
    start_computing(&longs[0]);
    start_waiting(&longs[1]);
    start_computing(&shorts[0]);
    start_waiting(&shorts[1]);
    start_waiting(&shorts[2]);
    finish(&shorts[0]);
    AWAIT(shorts[1].place);
    finish(&longs[0]);
    finish(&shorts[1]);
    AWAIT(longs[1].place); // a stream of short runs does not keep it out
    finish(&shorts[2]);
    finish(&longs[1]);
    assert_int_equal(most_computing, 2);
}

static void a_run_that_comes_to_a_far_longer_segment_lets_others_in(void **state) {
    (void)state;
    fr_lane lane = {0};
    runner first = {&lane}, second = {&lane};
    start_computing(&first);
    start_waiting(&second);
    first.more_work = 1e12;
    AWAIT(second.place);
    finish(&second);
    finish(&first);
}

static void take_a_trip(runner *self) {
    (void)self;
    fr_turn_renew();
}

static void an_endless_loop_lets_its_own_session_in(void **state) {
    (void)state;
    fr_lane lane = {0};
    runner loop = {&lane, .while_computing = take_a_trip}, other = {&lane};
    start_computing(&loop);
    start_computing(&other);
    AWAIT(fr_lane_waiting(&lane) == 1);
    finish(&other);
    finish(&loop);
}

// Deadlines fall about when cores are passed on.
static void *come_and_go(void *lane) {
    for (int i = 0; i < 200; i++) {
        int64_t now = fr_now_ns();
        own_processor = i % 3;
        fr_turn turn = {lane, now, {.deadline_ns = i % 4 ? now + i % 50 * 20000 : 0}, .threads = 2};
        fr_turn_begin(&turn);
        fr_turn_expect(i % 7 ? SOME_WORK : 1e12);
        fr_status status = fr_turn_check();
        if (!status) usleep(100);
        ferrule_status_free(status);
        fr_turn_end(&turn);
    }
    return NULL;
}

static void a_crowd_neither_loses_a_core_nor_gains_one(void **state) {
    (void)state;
    use_cores(3);
    fr_lane lanes[2] = {0};
    pthread_t threads[16];
    for (int i = 0; i < 16; i++) assert_int_equal(pthread_create(&threads[i], NULL, come_and_go, &lanes[i % 2]), 0);
    for (int i = 0; i < 16; i++) pthread_join(threads[i], NULL);
    runner runners[4] = {{lanes}, {lanes}, {lanes}, {lanes}};
    for (int i = 0; i < 4; i++) (i < 3 ? start_computing : start_waiting)(&runners[i]);
    for (int i = 0; i < 4; i++) finish(&runners[i]);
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

// The session has had one run before.
static void wait_behind(runner *holder, ferrule_session *session) {
    ferrule_request *cancelled = start_request(session, LONG_VECTOR), *request = start_request(session, LONG_VECTOR);
    AWAIT(stat_of(session, "waiting", NULL) == 2);
    assert_true(stat_of(session, "scratch_bytes", NULL) < LONG_VECTOR);
    ferrule_request_cancel(cancelled);
    end_request(cancelled, FERRULE_CANCELLED);
    finish(holder);
    end_request(request, FERRULE_OK);
    assert_true(stat_of(session, "latency_seconds", "count") == 3);
    assert_true(stat_of(session, "wait_seconds", "count") == 2);
    assert_true(stat_of(session, "wait_seconds", "max") <= stat_of(session, "latency_seconds", "max"));
}

static void only_a_run_with_much_to_compute_on_the_host_waits(void **state) {
    (void)state;
    const char *options[] = {"backends=cpu", "backends=reference", "backends=loose compile_mode=strict"};
    for (int i = 0; i < 3; i++) {
        ferrule_session *session = offload_open("x: a = Neg x: a", options[i]);
        runner holder = {&session->lane};
        start_computing(&holder);
        assert_string_equal(offload_answer(session, 2), "1.5 0.5");
        if (i == 2) ferrule_value_release(offload_run(session, LONG_VECTOR));
        assert_true(stat_of(session, "wait_seconds", "count") == 0);
        if (i == 2) {
            finish(&holder);
        } else {
            wait_behind(&holder, session);
        }
        ferrule_session_release(session);
    }
}

static void run_seconds_counts_the_wait(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a", "backends=cpu run_seconds=0.02");
    runner holder = {&session->lane};
    start_computing(&holder);
    end_request(start_request(session, LONG_VECTOR), FERRULE_LIMIT_EXCEEDED);
    finish(&holder);
    ferrule_session_release(session);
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
    runner holder = {&session->lane}, waiter = {&session->lane};
    start_computing(&holder);
    start_waiting(&waiter);
    pid_t child = fork();
    if (!child) _exit(!offload_run(session, LONG_VECTOR) || fr_lane_waiting(&session->lane));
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
    const struct CMUnitTest tests[] = {
        TEST(runs_are_admitted_in_order_of_arrival),
        TEST(as_many_compute_as_there_are_cores),
        TEST(runs_divide_the_spare_cores),
        TEST(no_more_workers_start_than_the_runs_may_use),
        TEST(only_runs_that_arrive_together_swap_places_and_not_often),
        TEST(a_thread_that_is_pinned_elsewhere_brings_its_core),
        TEST(a_wait_ends_on_cancellation_or_at_the_deadline),
        TEST(a_session_gets_its_share_at_once_and_the_busy_one_pays_it_back),
        TEST(short_runs_pass_far_longer_ones_one_at_a_time),
        TEST(a_run_that_comes_to_a_far_longer_segment_lets_others_in),
        TEST(an_endless_loop_lets_its_own_session_in),
        TEST(a_crowd_neither_loses_a_core_nor_gains_one),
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

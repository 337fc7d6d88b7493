// A plug-in's device memory, streams and events, on the mock in tests/plugin. test_plugin.py has the rest.
#include <math.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "mock.h"
#include "support/offload.h"

#define LENGTH 4
#define THREADS 4
#define CHAIN 100
#define ON_MOCK "device=mock require_full=true "
#define DOUBLE_AND_NEGATE "x: a = Add x x; b = Neg a: b"

static const int64_t length = LENGTH;
static const float numbers[LENGTH] = {1, 2, 3, 4};
static ferrule_stream *users_stream;

static int set_up(void **state) {
    offload_set_up(state);
    memset(&mock_state, 0, sizeof mock_state);
    assert_ok(ferrule_plugin_init(offload.runtime));
    assert_ok(mock_driver.create_stream(NULL, &users_stream));
    return 0;
}

static int tear_down(void **state) {
    mock_driver.destroy_stream(users_stream);
    assert_int_equal(mock_state.live, 0);
    return offload_tear_down(state);
}

static ferrule_value *on_device(ferrule_session *session) {
    ferrule_value *tensor;
    assert_ok(ferrule_device_tensor_create(session, "mock", FERRULE_FLOAT32, &length, 1, &tensor));
    return tensor;
}

// A tensor whose elements, `numbers`, arrive only when the user's stream runs.
static ferrule_value *written_later(ferrule_session *session) {
    ferrule_value *tensor = on_device(session);
    assert_ok(mock_driver.upload(users_stream, ferrule_tensor_address(tensor), numbers, sizeof numbers));
    return tensor;
}

static ferrule_status *run_on(ferrule_stream *stream, ferrule_session *session, ferrule_value *input,
                              ferrule_value **output) {
    ferrule_request *request = NULL;
    ferrule_status *status = ferrule_request_create(session, &request);
    if (!status && stream) status = ferrule_request_set_stream(request, "mock", stream);
    if (!status) status = ferrule_request_set_input(request, "i0", input);
    if (!status && *output) status = ferrule_request_set_output(request, "o0", *output);
    if (!status) status = ferrule_request_set_output_device(request, "o0", "mock");
    if (!status) status = ferrule_request_run(request);
    if (!status && !*output) status = ferrule_request_output(request, "o0", output);
    ferrule_request_release(request);
    return status;
}

static void assert_times(const float *found, float factor) {
    for (int i = 0; i < LENGTH; i++) assert_true(found[i] == factor * numbers[i]);
}

static ferrule_status *read_back(const ferrule_value *tensor, float *found) {
    ferrule_value *view;
    assert_ok(ferrule_tensor_wrap(FERRULE_FLOAT32, &length, 1, found, sizeof numbers, NULL, NULL, &view));
    ferrule_status *status = ferrule_tensor_copy(view, tensor);
    ferrule_value_release(view);
    return status;
}

static void assert_holds(const ferrule_value *tensor, float factor) {
    float found[LENGTH];
    assert_ok(read_back(tensor, found));
    assert_times(found, factor);
}

static void release_all(ferrule_session *session, ferrule_value **values, size_t count) {
    assert_ok(mock_driver.synchronize(users_stream));
    ferrule_session_release(session);
    for (size_t i = 0; i < count; i++) ferrule_value_release(values[i]);
}

static void runs_on_a_lent_stream_never_block_the_host(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *values[4] = {written_later(session), NULL, on_device(session)};
    for (int i = 0; i < 3; i++) assert_ok(run_on(users_stream, session, values[i], &values[i + 1]));
    float found[LENGTH];
    assert_ok(mock_driver.download(users_stream, found, ferrule_tensor_address(values[3]), sizeof found));
    assert_int_equal(mock_state.host_waits, 0);
    assert_int_equal(mock_state.most_ahead, 6);
    assert_ok(mock_driver.synchronize(users_stream));
    assert_times(found, -8);
    release_all(session, values, 4);
}

static void a_tensor_is_kept_until_the_work_on_it_is_over(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *input = written_later(session), *values[2] = {0};
    void *memory = ferrule_tensor_address(input).memory;
    assert_ok(run_on(users_stream, session, input, &values[0]));
    ferrule_value_release(input);
    values[1] = on_device(session);
    assert_ptr_not_equal(ferrule_tensor_address(values[1]).memory, memory);
    assert_holds(values[0], -2);
    release_all(session, values, 2);
}

static void a_write_waits_for_queued_reads(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *values[3] = {written_later(session), NULL, offload_vector(LENGTH)};
    assert_ok(run_on(users_stream, session, values[0], &values[1]));
    assert_ok(ferrule_tensor_copy(values[0], values[2]));
    assert_holds(values[1], -2);
    release_all(session, values, 3);
}

static void the_hosts_memory_is_free_once_a_run_returns(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *values[2] = {offload_vector(LENGTH)};
    memcpy(ferrule_tensor_data(values[0]), numbers, sizeof numbers);
    assert_ok(run_on(users_stream, session, values[0], &values[1]));
    memset(ferrule_tensor_data(values[0]), 0, sizeof numbers);
    assert_holds(values[1], -2);
    release_all(session, values, 2);
}

typedef struct other_run {
    ferrule_session *session;
    ferrule_value *input, *output;
    ferrule_status *status;
    ferrule_stream *stream;
} other_run;

static void *run_plainly(void *context) {
    other_run *run = context;
    run->status = run_on(NULL, run->session, run->input, &run->output);
    return NULL;
}

static void another_thread_or_session_waits_for_a_queued_result(void **state) {
    (void)state;
    const char *options[] = {NULL, ON_MOCK, "backends=cpu"};
    for (size_t i = 0; i < 3; i++) {
        ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
        ferrule_value *values[3] = {written_later(session)};
        assert_ok(run_on(users_stream, session, values[0], &values[1]));
        other_run run = {options[i] ? offload_open(DOUBLE_AND_NEGATE, options[i]) : session, values[1]};
        int stream_waits = mock_state.stream_waits;
        pthread_t thread;
        assert_int_equal(pthread_create(&thread, NULL, run_plainly, &run), 0);
        pthread_join(thread, NULL);
        assert_ok(run.status);
        assert_int_equal(mock_state.stream_waits > stream_waits, !options[i]);
        assert_holds(values[2] = run.output, 4);
        if (options[i]) ferrule_session_release(run.session);
        release_all(session, values, 3);
    }
}

// Every third run is not lent the stream, and so waits.
static void *run_a_chain(void *context) {
    other_run *run = context;
    run->output = ferrule_value_retain(run->input);
    for (int i = 0; i < CHAIN && !run->status; i++) {
        ferrule_value *previous = run->output;
        run->output = NULL;
        run->status = run_on(i % 3 == 2 ? NULL : run->stream, run->session, previous, &run->output);
        ferrule_value_release(previous);
    }
    return NULL;
}

static void threads_share_a_session_each_with_its_own_stream(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *values[THREADS + 1] = {[THREADS] = written_later(session)};
    assert_ok(mock_driver.synchronize(users_stream));
    other_run runs[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        runs[i] = (other_run){session, values[THREADS]};
        assert_ok(mock_driver.create_stream(NULL, &runs[i].stream));
        assert_int_equal(pthread_create(&threads[i], NULL, run_a_chain, &runs[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        assert_ok(runs[i].status);
        assert_holds(values[i] = runs[i].output, ldexpf(1, CHAIN));
        assert_ok(mock_driver.synchronize(runs[i].stream));
    }
    release_all(session, values, THREADS + 1);
    for (int i = 0; i < THREADS; i++) mock_driver.destroy_stream(runs[i].stream);
}

static void a_late_failure_spoils_all_that_follows_from_it(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *values[5] = {written_later(session)};
    assert_ok(run_on(users_stream, session, values[0], &values[1]));
    assert_ok(run_on(users_stream, session, values[1], &values[2]));
    mock_state.failing_kernels = 1;
    float found[LENGTH];
    assert_fails(read_back(values[2], found), FERRULE_BACKEND_ERROR, "a tensor on mock failed");
    assert_fails(read_back(values[1], found), FERRULE_BACKEND_ERROR, "a tensor on mock failed");
    assert_fails(run_on(NULL, session, values[1], &values[3]), FERRULE_BACKEND_ERROR, "a tensor on mock failed");
    assert_ok(run_on(NULL, session, values[0], &values[1]));
    assert_holds(values[1], -2);

    mock_state.failing_kernels = 1;
    assert_fails(run_on(NULL, session, values[0], &values[4]), FERRULE_BACKEND_ERROR, "a kernel crashed");

    // A run whose output is on the host learns of the failure only after it has queued its own work.
    assert_ok(run_on(users_stream, session, values[0], &values[1]));
    mock_state.failing_kernels = 1;
    assert_fails(ferrule_session_run(session, NULL, &values[1], 1, NULL, &values[4], 1), FERRULE_BACKEND_ERROR,
                 "a tensor on mock failed");
    release_all(session, values, 5);
}

static void writing_a_spoiled_tensor_again_does_not_clear_what_was_made_from_it(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *values[3] = {written_later(session)};
    assert_ok(run_on(users_stream, session, values[0], &values[1]));
    assert_ok(run_on(users_stream, session, values[1], &values[2]));
    mock_state.failing_kernels = 1;
    float found[LENGTH];
    assert_fails(read_back(values[1], found), FERRULE_BACKEND_ERROR, "a tensor on mock failed");
    assert_ok(run_on(users_stream, session, values[0], &values[1]));
    assert_fails(read_back(values[2], found), FERRULE_BACKEND_ERROR, "a tensor on mock failed");
    assert_holds(values[1], -2);
    release_all(session, values, 3);
}

static void lent_runs_that_never_reach_the_device_pile_nothing_up(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Relu x: a", "device=mock");
    ferrule_value *input = offload_vector(LENGTH);
    ferrule_request *request;
    assert_ok(ferrule_request_create(session, &request));
    assert_ok(ferrule_request_set_stream(request, "mock", users_stream));
    assert_ok(ferrule_request_set_input(request, "i0", input));
    assert_ok(ferrule_request_run(request));
    int live = mock_state.live;
    for (int i = 0; i < CHAIN; i++) assert_ok(ferrule_request_run(request));
    assert_int_equal(mock_state.live, live);
    ferrule_request_release(request);
    release_all(session, &input, 1);
}

static bool is_unavailable(ferrule_status *status) {
    bool matches = ferrule_status_code(status) == FERRULE_UNAVAILABLE;
    ferrule_status_free(status);
    return matches;
}

static void the_child_of_a_fork_gets_no_device_tensor(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *tensor = on_device(session);
    void *pooled = ferrule_tensor_device_memory(tensor);
    ferrule_value_release(tensor);
    pid_t child = fork();
    if (!child) {
        int successes =
            !is_unavailable(ferrule_device_tensor_create(session, "mock", FERRULE_FLOAT32, &length, 1, &tensor));
        successes += !is_unavailable(ferrule_device_tensor_wrap(session, "mock", FERRULE_FLOAT32, &length, 1, pooled,
                                                                sizeof numbers, NULL, NULL, &tensor));
        _exit(successes);
    }
    int outcome;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_int_equal(outcome, 0);
    ferrule_session_release(session);
}

static ferrule_status *refuse_segment(const ferrule_device *device, ferrule_graph *segment) {
    (void)device, (void)segment;
    return ferrule_status_create(FERRULE_UNSUPPORTED, "it is not to my taste");
}

static void a_segment_that_prepare_refuses_goes_to_the_next_backend(void **state) {
    (void)state;
    ferrule_backend backend = mock_inspector;
    backend.name = "picky";
    backend.prepare = refuse_segment;
    assert_ok(ferrule_runtime_add_backend(offload.runtime, &backend));
    ferrule_session *session = offload_open("x: a = Relu x: a", "backends=picky,cpu compile_mode=strict");
    assert_string_equal(offload_answer(session, 3), "0 0 0.5");
    assert_summary_has(session, "not to my taste");
    ferrule_session_release(session);
}

static void a_driver_without_events_is_always_waited_for(void **state) {
    (void)state;
    ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK "mock.driver=no_events");
    ferrule_value *values[2] = {written_later(session)};
    assert_fails(run_on(users_stream, session, values[0], &values[1]), FERRULE_UNSUPPORTED, "cannot be lent a stream");
    assert_ok(mock_driver.synchronize(users_stream));
    assert_ok(run_on(NULL, session, values[0], &values[1]));
    assert_times(mock_pointer(ferrule_tensor_address(values[1])), -2);
    release_all(session, values, 2);
}

static void typed_buffers_are_not_pooled(void **state) {
    (void)state;
    for (int is_typed = 0; is_typed < 2; is_typed++) {
        ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, is_typed ? ON_MOCK "mock.driver=typed" : ON_MOCK);
        mock_state.allocations = 0;
        for (int i = 0; i < 3; i++) ferrule_value_release(on_device(session));
        assert_int_equal(mock_state.allocations, is_typed ? 3 : 1);
        assert_int_equal(mock_state.typed_buffers, is_typed ? 3 : 0);
        ferrule_session_release(session);
    }
}

static void a_driver_is_checked(void **state) {
    (void)state;
    ferrule_session *session;
    assert_fails(offload_try_open(DOUBLE_AND_NEGATE, ON_MOCK "mock.driver=incomplete", &session),
                 FERRULE_INVALID_ARGUMENT, "all of those for events or none");
    session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
    ferrule_value *tensor;
    assert_fails(ferrule_device_tensor_create(session, "mock", FERRULE_INT8, (int64_t[]){1 << 21}, 1, &tensor),
                 FERRULE_OUT_OF_MEMORY, "its limit is 1048576");
    ferrule_session_release(session);
}

static ferrule_status *scalar_shapes(const ferrule_node *node, const ferrule_view *const *inputs,
                                     ferrule_view *outputs) {
    (void)node, (void)inputs;
    outputs[0].shape.rank = 0;
    return NULL;
}

static void a_custom_operator_is_checked(void **state) {
    (void)state;
    ferrule_operator rules = {sizeof rules, "test", "Odd", .inputs = 30, .optional_inputs = 3};
    ferrule_backend backend = mock_inspector;
    backend.name = "odd";
    backend.operators = (const ferrule_operator *const[]){&rules, NULL};
    assert_fails(ferrule_runtime_add_backend(offload.runtime, &backend), FERRULE_INVALID_ARGUMENT, "name and shapes");
    rules.shapes = scalar_shapes;
    assert_fails(ferrule_runtime_add_backend(offload.runtime, &backend), FERRULE_INVALID_ARGUMENT, "from 0 to 32");
}

static void every_allocation_of_a_queued_run_may_fail(void **state) {
    (void)state;
    bool reached = true;
    for (int64_t count = 0; reached; count++) {
        ferrule_session *session = offload_open(DOUBLE_AND_NEGATE, ON_MOCK);
        ferrule_value *values[2] = {written_later(session)};
        fr_fail_allocation_after(count);
        ferrule_status *status = run_on(users_stream, session, values[0], &values[1]);
        reached = !fr_fail_allocation_after(-1);
        if (status) assert_fails(status, FERRULE_OUT_OF_MEMORY, "");
        if (!status) assert_holds(values[1], -2);
        release_all(session, values, 2);
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(runs_on_a_lent_stream_never_block_the_host),
        TEST(a_tensor_is_kept_until_the_work_on_it_is_over),
        TEST(a_write_waits_for_queued_reads),
        TEST(the_hosts_memory_is_free_once_a_run_returns),
        TEST(another_thread_or_session_waits_for_a_queued_result),
        TEST(threads_share_a_session_each_with_its_own_stream),
        TEST(a_late_failure_spoils_all_that_follows_from_it),
        TEST(writing_a_spoiled_tensor_again_does_not_clear_what_was_made_from_it),
        TEST(lent_runs_that_never_reach_the_device_pile_nothing_up),
        TEST(the_child_of_a_fork_gets_no_device_tensor),
        TEST(a_segment_that_prepare_refuses_goes_to_the_next_backend),
        TEST(a_driver_without_events_is_always_waited_for),
        TEST(typed_buffers_are_not_pooled),
        TEST(a_driver_is_checked),
        TEST(a_custom_operator_is_checked),
        TEST(every_allocation_of_a_queued_run_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

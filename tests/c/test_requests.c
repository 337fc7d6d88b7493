// Runs through the C interface: who owns what, and asynchronous requests.
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "support/offload.h"

#define NEGATE "x: a = Neg x: a"

static float *floats(const ferrule_value *tensor) {
    return ferrule_tensor_data(tensor);
}

static bool is_negated(const ferrule_value *tensor, int64_t length) {
    bool right = ferrule_tensor_count(tensor) == (size_t)length;
    for (int64_t i = 0; right && i < length; i++) right = floats(tensor)[i] == 1.5f - (float)i;
    return right;
}

// ---- Ownership ----

static void outputs_share_no_memory(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a a x", "");
    ferrule_value *input = offload_vector(3), *outputs[4] = {0};
    assert_ok(ferrule_session_run(session, NULL, &input, 1, (const char *[]){"o0", "o1", "o2", "o0"}, outputs, 4));
    assert_true(is_negated(outputs[0], 3) && is_negated(outputs[1], 3) && is_negated(outputs[3], 3));
    assert_memory_equal(floats(outputs[2]), floats(input), 3 * sizeof(float));
    for (int i = 0; i < 4; i++) {
        assert_ptr_not_equal(floats(outputs[i]), floats(input));
        for (int j = 0; j < i; j++) assert_ptr_not_equal(floats(outputs[i]), floats(outputs[j]));
    }
    for (int i = 0; i < 4; i++) ferrule_value_release(outputs[i]);
    ferrule_value_release(input);
    ferrule_session_release(session);
}

typedef struct lender {
    float memory[4];
    int calls;
} lender;

static void *lend(void *context, ferrule_dtype dtype, const int64_t *dims, size_t rank) {
    lender *from = context;
    from->calls++;
    return dtype == FERRULE_FLOAT32 && rank == 1 && dims[0] && dims[0] <= 4 ? from->memory : NULL;
}

static void a_deferred_tensor_asks_for_memory_once(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a a x", "");
    for (int64_t length = 0; length <= 5; length++) {
        lender lenders[3] = {0};
        ferrule_value *input = offload_vector(length), *outputs[3];
        for (int i = 0; i < 3; i++) assert_ok(ferrule_tensor_defer(lend, &lenders[i], &outputs[i]));
        ferrule_status *status = ferrule_session_run(session, NULL, &input, 1, NULL, outputs, 3);
        assert_int_equal(ferrule_status_code(status), length <= 4 ? FERRULE_OK : FERRULE_OUT_OF_MEMORY);
        assert_true(status || (is_negated(outputs[0], length) && is_negated(outputs[1], length)));
        for (int i = 0; i < 3; i++) {
            assert_true(status || (lenders[i].calls == 1 && (!length || floats(outputs[i]) == lenders[i].memory)));
            ferrule_value_release(outputs[i]);
        }
        if (!status) assert_memory_equal(lenders[2].memory, floats(input), length * sizeof(float));
        ferrule_status_free(status);
        ferrule_value_release(input);
    }
    ferrule_session_release(session);
}

static void a_deferred_tensor_may_lie_over_an_input(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a x", "");
    lender lenders[2] = {0};
    ferrule_value *original = offload_vector(4), *input, *outputs[2];
    memcpy(lenders[0].memory, floats(original), 4 * sizeof(float));
    assert_ok(ferrule_tensor_wrap(FERRULE_FLOAT32, &(int64_t){4}, 1, lenders[0].memory, 4 * sizeof(float), NULL, NULL,
                                  &input));
    for (int i = 0; i < 2; i++) assert_ok(ferrule_tensor_defer(lend, &lenders[i], &outputs[i]));
    assert_ok(ferrule_session_run(session, NULL, &input, 1, NULL, outputs, 2));
    assert_true(lenders[0].calls == 1 && floats(outputs[0]) == lenders[0].memory && is_negated(outputs[0], 4));
    assert_memory_equal(lenders[1].memory, floats(original), 4 * sizeof(float));
    for (int i = 0; i < 2; i++) ferrule_value_release(outputs[i]);
    ferrule_value_release(input);
    ferrule_value_release(original);
    ferrule_session_release(session);
}

static void the_callers_tensors_are_filled(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x: a x", "");
    ferrule_value *input = offload_vector(3), *given = offload_vector(3), *wrong = offload_vector(2);
    ferrule_value *outputs[2] = {given, NULL};
    assert_ok(ferrule_session_run(session, NULL, &input, 1, NULL, outputs, 2));
    assert_true(outputs[0] == given && is_negated(given, 3));
    ferrule_value_release(outputs[1]);

    outputs[0] = wrong, outputs[1] = NULL;
    assert_fails(ferrule_session_run(session, NULL, &input, 1, NULL, outputs, 2), FERRULE_INVALID_ARGUMENT,
                 "output 'o0' is float32 [3], but the tensor given for it is float32 [2]");
    assert_true(outputs[0] == wrong && !outputs[1]);

    // In place: the second output is the input as it was.
    outputs[0] = input, outputs[1] = given;
    assert_ok(ferrule_session_run(session, NULL, &input, 1, NULL, outputs, 2));
    assert_true(is_negated(input, 3) && floats(given)[0] == -1.5f);
    ferrule_value_release(input);
    ferrule_value_release(given);
    ferrule_value_release(wrong);
    ferrule_session_release(session);
}

static void a_warm_run_into_the_callers_tensor_allocates_nothing(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Abs x; b = Neg a; c = Add b x: c", "");
    ferrule_value *input = offload_vector(3), *output = offload_vector(3);
    for (int run = 0; run < 3; run++) {
        if (run == 2) fr_fail_allocation_after(0);
        assert_ok(ferrule_session_run(session, (const char *[]){"i0"}, &input, 1, NULL, &output, 1));
    }
    assert_true(fr_fail_allocation_after(-1));
    assert_true(floats(output)[0] == -3);
    ferrule_value_release(input);
    ferrule_value_release(output);
    ferrule_session_release(session);
}

static void wrong_calls_leave_the_session_usable(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x y: a = Sub x y: a", "");
    ferrule_value *vector = offload_vector(2), *inputs[] = {vector, vector, vector}, *output = NULL;
    assert_fails(ferrule_session_run(session, NULL, inputs, 1, NULL, &output, 1), FERRULE_INVALID_ARGUMENT,
                 "missing input 'i1' (float32); got 'i0'");
    assert_fails(ferrule_session_run(session, NULL, inputs, 3, NULL, &output, 1), FERRULE_INVALID_ARGUMENT,
                 "got 3 inputs");
    assert_fails(ferrule_session_run(session, (const char *[]){"i0", "i0"}, inputs, 2, NULL, &output, 1),
                 FERRULE_INVALID_ARGUMENT, "'i0' is fed twice");
    assert_fails(ferrule_session_run(session, NULL, inputs, 2, (const char *[]){"o1"}, &output, 1),
                 FERRULE_INVALID_ARGUMENT, "no output 'o1' (did you mean 'o0'?)");
    assert_fails(ferrule_session_run(session, NULL, inputs, 2, NULL, &output, 0), FERRULE_INVALID_ARGUMENT,
                 "room for 0");
    assert_fails(ferrule_session_run(NULL, NULL, inputs, 2, NULL, &output, 1), FERRULE_INVALID_ARGUMENT, "NULL");
    assert_null(output);
    assert_string_equal(offload_answer(session, 2), "0 0");
    ferrule_value_release(vector);
    ferrule_session_release(session);
}

// Each allocation of an opening, a report, a dry run and a split run fails in turn.
static void a_failed_allocation_is_an_error_and_nothing_more(void **state) {
    (void)state;
    ferrule_value *input = offload_vector(5);
    for (bool reached = true; reached;) {
        ferrule_session *session;
        ferrule_value *output = NULL;
        char *summary = NULL, *verdict = NULL;
        offload.failing_allocation++;
        ferrule_status *status =
            offload_try_open("x: s = Shape x; a = Neg x; b = Reshape a s: b",
                             "backends=rigid exclude_ops=Neg min_segment_size=1 batch_split=rigid,loose", &session);
        if (!status) status = ferrule_session_summary(session, &summary);
        if (!status) status = ferrule_session_verify(session, NULL, &input, 1, 0, &verdict);
        if (!status) status = ferrule_session_dry_run(session);
        if (!status) status = ferrule_session_run(session, NULL, &input, 1, NULL, &output, 1);
        reached = !fr_fail_allocation_after(-1);
        assert_true(status ? ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY && !output : is_negated(output, 5));
        if (session) assert_string_equal(offload_answer(session, 3), "1.5 0.5 -0.5");
        ferrule_status_free(status);
        ferrule_string_free(summary);
        ferrule_string_free(verdict);
        ferrule_value_release(output);
        ferrule_session_release(session);
    }
    ferrule_value_release(input);
}

static void a_failed_allocation_spoils_no_run_of_some_outputs(void **state) {
    (void)state;
    ferrule_value *input = offload_vector(5);
    int64_t allocations = 0;
    for (bool reached = true; reached;) {
        ferrule_session *session =
            offload_open("x: a = Abs x; b = Neg x; c = Add a b: b c", "placement=a=loose compile_mode=strict");
        for (int run = 0; run < 2; run++) {
            ferrule_value *output = NULL;
            if (run == 0) fr_fail_allocation_after(allocations++);
            ferrule_status *status = ferrule_session_run(session, NULL, &input, 1, (const char *[]){"o0"}, &output, 1);
            if (run == 0) reached = !fr_fail_allocation_after(-1);
            assert_true(status ? run == 0 && ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY
                               : is_negated(output, 5));
            ferrule_status_free(status);
            ferrule_value_release(output);
        }
        ferrule_session_release(session);
    }
    assert_int_equal(offload.runs, 0);
    ferrule_value_release(input);
}

// ---- Requests ----

static ferrule_request *request_for(ferrule_session *session, int64_t length) {
    ferrule_request *request;
    assert_ok(ferrule_request_create(session, &request));
    ferrule_value *input = offload_vector(length);
    assert_ok(ferrule_request_set_input(request, "i0", input));
    ferrule_value_release(input);
    return request;
}

static bool gave_negated(ferrule_request *request, int64_t length) {
    ferrule_value *output;
    ferrule_status_free(ferrule_request_output(request, "o0", &output));
    bool right = is_negated(output, length);
    ferrule_value_release(output);
    return right;
}

typedef struct outcome {
    int64_t length;
    ferrule_session *session_to_release;
    int restarts;
    atomic_int calls, right, code;
} outcome;

static void note_outcome(void *context, ferrule_request *request, const ferrule_status *status) {
    outcome *seen = context;
    seen->code = (int)ferrule_status_code(status);
    seen->right += gave_negated(request, seen->length);
    ferrule_session_release(seen->session_to_release);
    if (++seen->calls <= seen->restarts) ferrule_status_free(ferrule_request_start(request, note_outcome, seen));
}

static void await_held(int count) {
    while (offload.held < count) usleep(200);
}

static void a_wait_times_out_and_a_run_can_be_cancelled(void **state) {
    (void)state;
    ferrule_session *session = offload_open(NEGATE, "backends=loose");
    ferrule_request *request = request_for(session, 3);
    outcome seen = {3};
    assert_fails(ferrule_request_wait(request, 0), FERRULE_INVALID_ARGUMENT, "not been started");
    offload.holds_runs = true;
    assert_ok(ferrule_request_start(request, note_outcome, &seen));
    await_held(1);
    assert_fails(ferrule_request_wait(request, 0.005), FERRULE_TIMED_OUT, "still going");
    assert_fails(ferrule_request_start(request, note_outcome, &seen), FERRULE_INVALID_ARGUMENT, "still running");
    assert_fails(ferrule_request_set_input(request, "i0", NULL), FERRULE_INVALID_ARGUMENT, "still running");
    ferrule_request_cancel(request);
    assert_fails(ferrule_request_wait(request, -1), FERRULE_CANCELLED, "cancelled");
    assert_true(seen.calls == 1 && seen.code == FERRULE_CANCELLED && !seen.right);

    offload.holds_runs = false;
    assert_ok(ferrule_request_run(request));
    assert_true(gave_negated(request, 3));
    ferrule_request_release(request);
    ferrule_session_release(session);
}

static void a_request_gives_the_outputs_that_it_selects_or_has_tensors_for(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x; b = Abs x; c = Neg b: a b c", "");
    ferrule_request *request = request_for(session, 3);
    ferrule_value *given = offload_vector(3), *output;
    assert_ok(ferrule_request_select_outputs(request, (const char *[]){"o0"}, 1));
    assert_fails(ferrule_request_select_outputs(request, (const char *[]){"o1", "o9"}, 2), FERRULE_INVALID_ARGUMENT,
                 "no output 'o9'");
    assert_ok(ferrule_request_set_output(request, "o2", given));
    assert_ok(ferrule_request_run(request));
    assert_true(gave_negated(request, 3) && floats(given)[2] == -0.5f);
    assert_fails(ferrule_request_output(request, "o1", &output), FERRULE_INVALID_ARGUMENT, "did not select it");

    assert_ok(ferrule_request_select_outputs(request, NULL, 0));
    assert_ok(ferrule_request_run(request));
    assert_ok(ferrule_request_output(request, "o1", &output));
    assert_true(floats(output)[0] == 1.5f);
    ferrule_value_release(output);
    ferrule_value_release(given);
    ferrule_request_release(request);
    ferrule_session_release(session);
}

static void a_callback_may_restart_its_request(void **state) {
    (void)state;
    ferrule_session *session = offload_open(NEGATE, "");
    ferrule_request *request = request_for(session, 3);
    outcome seen = {3, .restarts = 50};
    assert_ok(ferrule_request_start(request, note_outcome, &seen));
    assert_ok(ferrule_request_wait(request, -1));
    assert_true(seen.calls == 51 && seen.right == 51);
    ferrule_request_release(request);
    ferrule_session_release(session);
}

static void eight_requests_share_room_for_one_engine(void **state) {
    (void)state;
    offload.holds_runs = true;
    ferrule_session *session =
        offload_open("x: a = Neg x; b = Neg a; c = Neg b: c", "placement=a=rigid,b=loose cache_bytes=1");
    ferrule_request *requests[8];
    outcome seen[8] = {[5].session_to_release = session};
    for (int i = 0; i < 8; i++) requests[i] = request_for(session, seen[i].length = i + 1);
    for (int i = 0; i < 8; i++) assert_ok(ferrule_request_start(requests[i], note_outcome, &seen[i]));
    await_held(8);
    ferrule_request_cancel(requests[2]);
    assert_fails(ferrule_request_wait(requests[2], -1), FERRULE_CANCELLED, "");
    offload.holds_runs = false;
    for (int i = 0; i < 8; i++) {
        if (i != 2) assert_ok(ferrule_request_wait(requests[i], -1));
        ferrule_request_release(requests[i]);
        assert_int_equal(seen[i].calls, 1);
        assert_int_equal(seen[i].right, i != 2);
    }
    assert_int_equal(offload.open_devices, 0);
}

static void a_released_request_still_completes(void **state) {
    (void)state;
    offload.holds_runs = true;
    ferrule_session *session = offload_open(NEGATE, "backends=loose");
    ferrule_request *request = request_for(session, 3);
    outcome seen = {3};
    assert_ok(ferrule_request_start(request, note_outcome, &seen));
    ferrule_request_release(request);
    ferrule_session_release(session);
    offload.holds_runs = false;
    while (offload.open_devices) usleep(200);
    assert_true(seen.calls == 1 && seen.right == 1);
}

static void a_full_queue_holds_up_neither_another_session_nor_a_wait(void **state) {
    (void)state;
    enum { COUNT = 300 };
    offload.holds_runs = true;
    ferrule_session *held = offload_open(NEGATE, "backends=loose"), *free_running = offload_open(NEGATE, "");
    ferrule_request *requests[COUNT], *urgent = request_for(held, 2), *other = request_for(free_running, 2);
    for (int i = 0; i < COUNT; i++) assert_ok(ferrule_request_start(requests[i] = request_for(held, 2), NULL, NULL));
    await_held(8);
    outcome seen = {2};
    assert_ok(ferrule_request_start(other, note_outcome, &seen));
    while (!seen.calls) usleep(200); // nobody waits for it
    assert_ok(ferrule_request_wait(other, -1));
    assert_int_equal(seen.right, 1);
    ferrule_request_release(other);
    assert_ok(ferrule_request_start(urgent, NULL, NULL));
    ferrule_request_cancel(urgent);
    assert_fails(ferrule_request_wait(urgent, -1), FERRULE_CANCELLED, "");
    offload.holds_runs = false;
    for (int i = 0; i < COUNT; i++) {
        assert_ok(ferrule_request_wait(requests[i], -1));
        assert_true(gave_negated(requests[i], 2));
        ferrule_request_release(requests[i]);
    }
    ferrule_request_release(urgent);
    ferrule_session_release(held);
    ferrule_session_release(free_running);
}

static bool works_in_child(ferrule_session *session, ferrule_request *left_behind) {
    offload.holds_runs = false;
    bool right = ferrule_status_code(ferrule_request_wait(left_behind, -1)) == FERRULE_CANCELLED;
    right = right && !ferrule_request_start(left_behind, NULL, NULL) && !ferrule_request_wait(left_behind, -1);
    right = right && gave_negated(left_behind, 3) && !strcmp(offload_answer(session, 2), "1.5 0.5");
    ferrule_request_release(left_behind);
    ferrule_session_release(session);
    return right;
}

static void both_sides_of_a_fork_work(void **state) {
    (void)state;
    ferrule_session *session = offload_open(NEGATE, "backends=loose batch_split=2");
    ferrule_request *request = request_for(session, 3);
    assert_ok(ferrule_request_run(request));
    offload.holds_runs = true;
    assert_ok(ferrule_request_start(request, NULL, NULL));
    await_held(2);
    pid_t child = fork();
    if (!child) _exit(!works_in_child(session, request));
    offload.holds_runs = false;
    assert_ok(ferrule_request_wait(request, -1));
    assert_true(gave_negated(request, 3));
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    ferrule_request_release(request);
    ferrule_session_release(session);
}

static void a_trace_has_a_step_for_each_segment(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: a = Neg x; b = Abs a: b", "placement=a=loose,b=rigid");
    ferrule_request *request = request_for(session, 3);
    ferrule_request_set_tracing(request, true);
    for (int run = 0; run < 2; run++) assert_ok(ferrule_request_run(request));
    char *json;
    assert_ok(ferrule_request_trace(request, &json));
    cJSON *steps = cJSON_Parse(json);
    assert_int_equal(cJSON_GetArraySize(steps), 2);
    assert_string_equal(cJSON_GetObjectItem(cJSON_GetArrayItem(steps, 1), "segment")->valuestring, "segment_1");
    assert_string_equal(cJSON_GetObjectItem(cJSON_GetArrayItem(steps, 1), "backend")->valuestring, "rigid");
    cJSON_Delete(steps);
    ferrule_string_free(json);
    ferrule_request_release(request);
    ferrule_session_release(session);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        OFFLOAD_TEST(outputs_share_no_memory),
        OFFLOAD_TEST(a_deferred_tensor_asks_for_memory_once),
        OFFLOAD_TEST(a_deferred_tensor_may_lie_over_an_input),
        OFFLOAD_TEST(the_callers_tensors_are_filled),
        OFFLOAD_TEST(a_warm_run_into_the_callers_tensor_allocates_nothing),
        OFFLOAD_TEST(wrong_calls_leave_the_session_usable),
        OFFLOAD_TEST(a_failed_allocation_is_an_error_and_nothing_more),
        OFFLOAD_TEST(a_wait_times_out_and_a_run_can_be_cancelled),
        OFFLOAD_TEST(a_request_gives_the_outputs_that_it_selects_or_has_tensors_for),
        OFFLOAD_TEST(a_failed_allocation_spoils_no_run_of_some_outputs),
        OFFLOAD_TEST(a_callback_may_restart_its_request),
        OFFLOAD_TEST(eight_requests_share_room_for_one_engine),
        OFFLOAD_TEST(a_released_request_still_completes),
        OFFLOAD_TEST(a_full_queue_holds_up_neither_another_session_nor_a_wait),
        OFFLOAD_TEST(both_sides_of_a_fork_work),
        OFFLOAD_TEST(a_trace_has_a_step_for_each_segment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

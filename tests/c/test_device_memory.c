// The C API's device memory, on `cuda` with the test double, whose folder is beside this program.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "support/check.h"

#define DOUBLE_FOLDER "./cuda_double"
#define SIDE 32 // of the matrices, which are large enough for cuBLASLt

static const int64_t dims[] = {SIDE, SIDE};
#define FIND(function, name) (*(void **)&(function) = dlsym(library, name))

static void *library;
static const char *(*violations)(void);
static long (*live)(const char *kind);

static ferrule_status *open_product(const char *device, ferrule_session **session) {
    const char *settings[][2] = {
        {"cuda.library", DOUBLE_FOLDER}, {"device", device}, {"compile_mode", "strict"}, {"require_full", "true"}};
    ferrule_options *options = NULL;
    ferrule_status *status = ferrule_options_create(&options);
    for (size_t i = 0; !status && i < sizeof settings / sizeof *settings; i++)
        status = ferrule_options_set(options, settings[i][0], settings[i][1]);
    const char *description = "{\"op\": \"MatMul\", \"inputs\": [\"float32\", \"float32\"]}";
    if (!status) status = ferrule_session_open_operator(NULL, description, options, session);
    ferrule_options_free(options);
    return status;
}

static ferrule_status *filled(ferrule_session *session, const char *device, float number, ferrule_value **tensor) {
    float numbers[SIDE * SIDE];
    for (int i = 0; i < SIDE * SIDE; i++) numbers[i] = number;
    ferrule_value *source = NULL;
    ferrule_status *status =
        ferrule_tensor_wrap(FERRULE_FLOAT32, dims, 2, numbers, sizeof numbers, NULL, NULL, &source);
    if (!status) status = ferrule_device_tensor_create(session, device, FERRULE_FLOAT32, dims, 2, tensor);
    if (!status) status = ferrule_tensor_copy(*tensor, source);
    ferrule_value_release(source);
    return status;
}

static void assert_all(const ferrule_value *tensor, float number) {
    ferrule_value *copy;
    assert_ok(ferrule_tensor_create(FERRULE_FLOAT32, dims, 2, &copy));
    assert_ok(ferrule_tensor_copy(copy, tensor));
    for (int i = 0; i < SIDE * SIDE; i++) assert_true(((float *)ferrule_tensor_data(copy))[i] == number);
    ferrule_value_release(copy);
}

static void any_place_can_feed_and_be_filled(void **state) {
    (void)state;
    const char *places[] = {"cpu", "cuda:0", "cuda:1"};
    for (int each = 0; each < 2 * 3 * 3; each++) {
        ferrule_session *session = NULL;
        ferrule_value *input = NULL, *output = NULL;
        assert_ok(open_product(places[each / 9], &session));
        assert_ok(filled(session, places[each / 3 % 3], 2, &input));
        assert_ok(filled(session, places[each % 3], -1, &output));
        assert_ok(ferrule_session_run(session, NULL, (ferrule_value *[]){input, input}, 2, NULL, &output, 1));
        assert_all(input, 2);
        assert_ok(ferrule_session_run(session, NULL, (ferrule_value *[]){input, output}, 2, NULL, &input, 1));
        ferrule_session_release(session);
        assert_all(output, 4 * SIDE);
        assert_all(input, 8 * SIDE * SIDE);
        ferrule_value_release(input);
        ferrule_value_release(output);
    }
}

static void count_release(void *count) {
    ++*(int *)count;
}

static void the_callers_memory_is_checked_and_given_back(void **state) {
    (void)state;
    ferrule_session *session = NULL;
    ferrule_value *owner = NULL, *view = NULL, *sequence = NULL;
    assert_ok(open_product("cuda:0", &session));
    assert_ok(filled(session, "cuda", 3, &owner));
    assert_string_equal(ferrule_tensor_device(owner), "cuda:0");
    assert_null(ferrule_tensor_data(owner));
    void *memory = ferrule_tensor_device_memory(owner);
    size_t bytes = sizeof(float) * SIDE * SIDE;
    int releases = 0;
#define WRAP(device, dtype, address, size) \
    ferrule_device_tensor_wrap(session, device, dtype, dims, 2, address, size, count_release, &releases, &view)
    assert_fails(WRAP("cuda:1", FERRULE_FLOAT32, memory, bytes), FERRULE_INVALID_ARGUMENT, "not memory of cuda:1");
    assert_fails(WRAP("cuda:0", FERRULE_FLOAT32, &bytes, bytes), FERRULE_INVALID_ARGUMENT, "not memory of cuda:0");
    assert_fails(WRAP("cuda:0", FERRULE_FLOAT64, memory, 2 * bytes), FERRULE_INVALID_ARGUMENT, "not memory of cuda:0");
    assert_fails(WRAP("cuda:0", FERRULE_FLOAT32, memory, 8), FERRULE_INVALID_ARGUMENT, "needs 4096 bytes");
    assert_fails(WRAP("cuda:0", FERRULE_FLOAT32, NULL, bytes), FERRULE_INVALID_ARGUMENT, "NULL");
    assert_fails(WRAP(NULL, FERRULE_FLOAT32, memory, bytes), FERRULE_INVALID_ARGUMENT, "a device's name");
    assert_ok(WRAP("cuda:0", FERRULE_FLOAT32, memory, bytes));
    assert_all(view, 3);
    assert_fails(ferrule_sequence_create(&view, 1, &sequence), FERRULE_INVALID_ARGUMENT, "item 0 is on cuda:0");
    assert_int_equal(releases, 0);
    ferrule_value_release(view);
    assert_int_equal(releases, 1);

    assert_ok(ferrule_device_tensor_create(session, "cuda:0", FERRULE_FLOAT32, dims, 1, &view));
    assert_fails(ferrule_tensor_copy(view, owner), FERRULE_INVALID_ARGUMENT, "[32, 32] cannot be copied into");
    ferrule_value_release(view);
    ferrule_value_release(owner);
    ferrule_session_release(session);
}

static ferrule_status *square_on_device(ferrule_value **output) {
    ferrule_session *session = NULL;
    ferrule_request *request = NULL;
    ferrule_value *input = NULL;
    ferrule_status *status = open_product("cuda:0", &session);
    if (!status) status = filled(session, "cuda:1", 2, &input);
    if (!status) status = ferrule_request_create(session, &request);
    for (size_t i = 0; !status && i < 2; i++)
        status = ferrule_request_set_input(request, ferrule_session_input(session, i)->name, input);
    const char *name = status ? NULL : ferrule_session_output(session, 0)->name;
    if (!status) status = ferrule_request_set_output_device(request, name, "cuda:0");
    if (!status) status = ferrule_request_run(request);
    if (!status) status = ferrule_request_output(request, name, output);
    ferrule_request_release(request);
    ferrule_value_release(input);
    ferrule_session_release(session);
    return status;
}

static void every_allocation_may_fail(void **state) {
    (void)state;
    bool reached = true;
    for (int64_t count = 0; reached; count++) {
        ferrule_value *output = NULL;
        fr_fail_allocation_after(count);
        ferrule_status *status = square_on_device(&output);
        reached = !fr_fail_allocation_after(-1);
        if (status) {
            assert_true(reached);
            assert_fails(status, FERRULE_OUT_OF_MEMORY, "");
            continue;
        }
        assert_string_equal(ferrule_tensor_device(output), "cuda:0");
        assert_all(output, 4 * SIDE);
        ferrule_value_release(output);
    }
}

// The double runs nothing until it is waited for, so the output is right only if each side waits for the other.
static void a_run_is_ordered_on_a_lent_stream(void **state) {
    (void)state;
    int (*upload)(void *, const void *, size_t, void *), (*download)(void *, void *, size_t, void *);
    int (*retain)(void **, int), (*get)(int *, int), (*push)(void *), (*pop)(void **);
    int (*create)(void **, unsigned), (*synchronize)(void *), (*destroy)(void *);
    int (*begin_capture)(void *, int), (*end_capture)(void *, void **), (*destroy_graph)(void *);
    long (*calls)(const char *, int);
    FIND(upload, "cuMemcpyHtoDAsync_v2"), FIND(download, "cuMemcpyDtoHAsync_v2"), FIND(calls, "double_calls");
    FIND(retain, "cuDevicePrimaryCtxRetain"), FIND(get, "cuDeviceGet");
    FIND(push, "cuCtxPushCurrent_v2"), FIND(pop, "cuCtxPopCurrent_v2");
    FIND(create, "cuStreamCreate"), FIND(synchronize, "cuStreamSynchronize"), FIND(destroy, "cuStreamDestroy_v2");
    FIND(begin_capture, "cuStreamBeginCapture_v2"), FIND(end_capture, "cuStreamEndCapture"),
        FIND(destroy_graph, "cuGraphDestroy");
    enum { NON_BLOCKING = 1, THREAD_LOCAL = 1, RUNS = 3 };

    ferrule_session *session = NULL;
    ferrule_request *request = NULL;
    ferrule_value *input = NULL, *output = NULL;
    assert_ok(open_product("cuda:0", &session));
    assert_ok(filled(session, "cuda:0", 0, &input));
    assert_ok(filled(session, "cuda:0", 0, &output));
    assert_ok(ferrule_request_create(session, &request));
    for (size_t i = 0; i < 2; i++)
        assert_ok(ferrule_request_set_input(request, ferrule_session_input(session, i)->name, input));
    assert_ok(ferrule_request_set_output(request, ferrule_session_output(session, 0)->name, output));
    void *context = NULL, *stream = NULL, *graph = NULL;
    int device;
    assert_false(get(&device, 0) || retain(&context, device) || push(context) || create(&stream, NON_BLOCKING));
    assert_ok(ferrule_request_set_stream(request, "cuda:0", stream));

    static float given[RUNS][SIDE * SIDE], found[RUNS][SIDE * SIDE];
    long waits = calls("cuStreamSynchronize", 0) + calls("cuEventSynchronize", 0);
    for (int run = 0; run < RUNS; run++) {
        for (int i = 0; i < SIDE * SIDE; i++) given[run][i] = (float)run + 1;
        assert_false(upload(ferrule_tensor_device_memory(input), given[run], sizeof *given, stream));
        assert_ok(ferrule_request_run(request));
        assert_false(download(found[run], ferrule_tensor_device_memory(output), sizeof *found, stream));
    }
    assert_int_equal(calls("cuStreamSynchronize", 0) + calls("cuEventSynchronize", 0), waits);
    assert_false(synchronize(stream));
    for (int run = 0; run < RUNS; run++) {
        for (int i = 0; i < SIDE * SIDE; i++) assert_true(found[run][i] == (float)((run + 1) * (run + 1) * SIDE));
    }

    assert_false(begin_capture(stream, THREAD_LOCAL));
    assert_fails(ferrule_request_run(request), FERRULE_UNSUPPORTED, "the lent stream is being captured");
    assert_false(end_capture(stream, &graph) || destroy_graph(graph) || destroy(stream) || pop(&context));

    assert_ok(ferrule_request_set_stream(request, "cuda:0", NULL));
    assert_ok(ferrule_request_run(request));
    assert_all(output, RUNS * RUNS * SIDE);
    assert_fails(ferrule_request_set_stream(request, "cpu", NULL), FERRULE_UNSUPPORTED, "cannot be lent a stream");
    ferrule_request_release(request);
    ferrule_value_release(input);
    ferrule_value_release(output);
    ferrule_session_release(session);
}

static int check_double(void **state) {
    (void)state;
    assert_string_equal(violations(), "");
    assert_int_equal(live(""), 0);
    return 0;
}

int main(void) {
    library = dlopen(DOUBLE_FOLDER "/libcuda_double.so", RTLD_NOW);
    if (!library) {
        printf("skipped, since there is no double of CUDA: %s\n", dlerror());
        const char *required = getenv("FERRULE_REQUIRE_BACKENDS");
        return required && !strcmp(required, "1");
    }
    FIND(violations, "double_violations");
    FIND(live, "double_live");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(any_place_can_feed_and_be_filled, check_double),
        cmocka_unit_test_teardown(the_callers_memory_is_checked_and_given_back, check_double),
        cmocka_unit_test_teardown(a_run_is_ordered_on_a_lent_stream, check_double),
        cmocka_unit_test_teardown(every_allocation_may_fail, check_double),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// The parts of ferrule/host.h that Python does not reach. AddressSanitizer finds the leaks.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/status.h"
#include "ferrule/host.h"
#include "support/check.h"

#define NAMES(...) (const char *[]){__VA_ARGS__}, sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *)
#define WIDTH 5000 // so that a weight is too large to be part of the model

static const ferrule_host_tensor row = {FERRULE_FLOAT32, 1, (const int64_t[]){WIDTH}};
static float counting[WIDTH];

static fr_status add_step(ferrule_host_graph *graph, const char *op, const char *const *inputs, size_t count,
                          const char *output) {
    FR_TRY(ferrule_host_add_value(graph, output, &row));
    FR_TRY(ferrule_host_add_node(graph, op, false, inputs, count, &output, 1));
    return ferrule_host_add_operator(graph, "", op, inputs, count, &output, 1);
}

// y = LeakyRelu(Mystery(Neg(x)) - w), with a slope of 0.25
static fr_status describe(ferrule_host_graph *graph, const ferrule_host_tensor *weight) {
    FR_TRY(ferrule_host_add_opset(graph, "", 21));
    FR_TRY(ferrule_host_add_value(graph, "x", &row));
    FR_TRY(ferrule_host_add_weight(graph, "w", weight));
    FR_TRY(add_step(graph, "Neg", NAMES("x"), "a"));
    FR_TRY(add_step(graph, "Mystery", NAMES("a"), "b"));
    FR_TRY(add_step(graph, "Sub", NAMES("b", "w"), "c"));
    FR_TRY(add_step(graph, "LeakyRelu", NAMES("c"), "y"));
    FR_TRY(ferrule_host_add_attribute(graph, "alpha", FERRULE_ATTRIBUTE_FLOAT, &(float){0.25f}, sizeof(float)));
    return ferrule_host_add_output(graph, "y");
}

static void check_groups(const ferrule_host_graph *graph) {
    const ferrule_host_group *last = ferrule_host_group_at(graph, 2);
    assert_true(ferrule_host_group_at(graph, 0)->is_supported && !ferrule_host_group_at(graph, 1)->is_supported);
    assert_true(last->is_supported && last->node_count == 2 && last->input_count == 1 && last->output_count == 1);
    assert_string_equal(last->inputs[0], "b");
    assert_string_equal(last->outputs[0], "y");
    assert_null(ferrule_host_group_at(graph, 3));
    assert_string_equal(ferrule_host_reason(graph, 1), "Ferrule does not know the operator");
    assert_null(ferrule_host_reason(graph, 0));
    assert_null(ferrule_host_reason(graph, 99));
}

// The graph is gone by the time that the session is used.
static fr_status open_last_group(const ferrule_host_tensor *weight, ferrule_session **session) {
    ferrule_options *options = NULL;
    ferrule_host_graph *graph = NULL;
    fr_status status = ferrule_options_create(&options);
    if (!status) status = ferrule_options_set(options, "backends", "cpu");
    if (!status) status = ferrule_options_set(options, "compile_mode", "strict");
    if (!status) status = ferrule_host_graph_create(&graph);
    if (!status) status = describe(graph, weight);
    if (!status) status = ferrule_host_partition(graph, NULL, options, 0);
    if (!status) check_groups(graph);
    if (!status) status = ferrule_host_open(graph, 2, NULL, options, session);
    ferrule_host_graph_free(graph);
    ferrule_options_free(options);
    return status;
}

static void check_and_release(ferrule_session *session) {
    static float zeros[WIDTH], results[WIDTH];
    ferrule_value *input, *output;
    memset(results, 0, sizeof results);
    assert_ok(ferrule_tensor_wrap(FERRULE_FLOAT32, row.dims, 1, zeros, sizeof zeros, NULL, NULL, &input));
    assert_ok(ferrule_tensor_wrap(FERRULE_FLOAT32, row.dims, 1, results, sizeof results, NULL, NULL, &output));
    assert_ok(ferrule_session_run(session, NULL, &input, 1, NULL, &output, 1));
    for (int i = 0; i < WIDTH; i++) assert_true(results[i] == -0.25f * (float)i);
    ferrule_value_release(input);
    ferrule_value_release(output);
    ferrule_session_release(session);
}

static void each_allocation_may_fail(void **state) {
    (void)state;
    ferrule_host_tensor weight = {FERRULE_FLOAT32, 1, row.dims, .data = counting, .bytes = sizeof counting};
    int errors = 0;
    for (int64_t count = 0, was_reached = true; was_reached; count++) {
        ferrule_session *session = NULL;
        fr_fail_allocation_after(count);
        fr_status status = open_last_group(&weight, &session);
        was_reached = !fr_fail_allocation_after(-1);
        errors += status != NULL;
        if (status) assert_fails(status, FERRULE_OUT_OF_MEMORY, "");
        if (session) check_and_release(session);
    }
    assert_true(errors > 20);
}

static void a_weight_may_be_in_the_hosts_file_alone(void **state) {
    (void)state;
    FILE *file = tmpfile();
    assert_int_equal(pwrite(fileno(file), counting, sizeof counting, 100), sizeof counting);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fileno(file));
    ferrule_host_tensor weight = {FERRULE_FLOAT32, 1, row.dims, .bytes = sizeof counting, .path = path, .offset = 100};
    ferrule_session *session;
    assert_ok(open_last_group(&weight, &session));
    check_and_release(session);
    weight.offset++;
    assert_fails(open_last_group(&weight, &session), FERRULE_INVALID_MODEL, "'w'");
    fclose(file);
}

#define assert_refused(call, words) assert_fails(call, FERRULE_INVALID_ARGUMENT, words)

static void bad_arguments_are_refused_and_change_nothing(void **state) {
    (void)state;
    ferrule_host_graph *graph;
    ferrule_session *session;
    int64_t number = 1;
    assert_refused(ferrule_host_graph_create(NULL), "a place for the graph");
    assert_ok(ferrule_host_graph_create(&graph));
    assert_refused(ferrule_host_keep_node(graph, "why"), "no node has been added");
    assert_refused(ferrule_host_add_onnx(graph, "", 0), "no node has been added");
    assert_ok(describe(graph, &row));
    assert_refused(ferrule_host_open(graph, 0, NULL, NULL, &session), "has no groups");
    assert_ok(ferrule_host_partition(graph, NULL, NULL, 0));

    assert_refused(ferrule_host_add_opset(graph, NULL, 1), "needs a domain");
    assert_refused(ferrule_host_add_value(graph, "q", NULL), "a type");
    assert_refused(ferrule_host_add_value(graph, "q", &(ferrule_host_tensor){FERRULE_FLOAT32, 2}), "no sizes");
    assert_refused(ferrule_host_add_value(graph, "q", &(ferrule_host_tensor){FERRULE_FLOAT32, -2}), "rank is -2");
    assert_refused(ferrule_host_add_weight(graph, "q", &(ferrule_host_tensor){FERRULE_FLOAT32, -1}), "needs a shape");
    ferrule_host_tensor misplaced = {FERRULE_INT8, .bytes = 1, .path = "file", .offset = -1};
    assert_refused(ferrule_host_add_weight(graph, "q", &misplaced), "offset is negative");
    assert_refused(ferrule_host_add_output(graph, NULL), "name");
    assert_refused(ferrule_host_add_node(graph, "n", false, NULL, 1, NULL, 0), "the names of its values");
    assert_refused(ferrule_host_add_node(graph, "n", false, NAMES("x", NULL), NULL, 0), "name");
    assert_refused(ferrule_host_add_node(graph, "n", false, NULL, 0, NAMES("x", "x")), "writes 'x' too");
    assert_refused(ferrule_host_keep_node(graph, NULL), "needs a reason");
    assert_refused(ferrule_host_add_onnx(graph, NULL, 3), "bytes");
    assert_refused(ferrule_host_add_operator(graph, "", "Neg", NAMES("x"), NAMES(NULL)), "the names of its values");
    assert_refused(ferrule_host_add_attribute(graph, "k", FERRULE_ATTRIBUTE_GRAPH, &number, 8), "its kind");
    assert_refused(ferrule_host_add_attribute(graph, "k", (ferrule_attribute_kind)99, &number, 8), "its kind");
    assert_refused(ferrule_host_add_attribute(graph, "k", FERRULE_ATTRIBUTE_INT, &number, 4), "cannot have 4 bytes");
    assert_refused(ferrule_host_add_attribute(graph, "k", FERRULE_ATTRIBUTE_INTS, &number, 7), "cannot have 7 bytes");
    assert_refused(ferrule_host_add_attribute(graph, "k", FERRULE_ATTRIBUTE_INTS, NULL, 8), "no value");
    assert_refused(ferrule_host_add_attribute(graph, "k", FERRULE_ATTRIBUTE_TENSOR, &row, sizeof row), "no elements");
    assert_refused(ferrule_host_partition(NULL, NULL, NULL, 0), "a graph");
    assert_refused(ferrule_host_open(graph, 3, NULL, NULL, &session), "there is no group 3");
    assert_refused(ferrule_host_open(graph, 0, NULL, NULL, NULL), "a place for the session");

    check_groups(graph);
    assert_ok(ferrule_host_partition(graph, NULL, NULL, 0));
    check_groups(graph);
    ferrule_host_graph_free(graph);
    ferrule_host_graph_free(NULL);
}

int main(void) {
    for (int i = 0; i < WIDTH; i++) counting[i] = (float)i;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(a_weight_may_be_in_the_hosts_file_alone),
        cmocka_unit_test(bad_arguments_are_refused_and_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

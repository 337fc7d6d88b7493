// Declarations: which converter gets a node, why none does, and what cannot be registered.
#include <stdio.h>
#include <string.h>

#include "backend/converter.h"
#include "ops/builder.h"
#include "ops/op.h"
#include "session/runtime.h"
#include "support/offload.h"

#define CONVERTER(...) (&(ferrule_converter){sizeof(ferrule_converter), __VA_ARGS__})
#define FLOATS FERRULE_BIT(FERRULE_FLOAT32)
#define INTEGERS (FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_INT64))

static ferrule_status *never_compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    (void)device, (void)job, (void)engine;
    return ferrule_status_create(FERRULE_BACKEND_ERROR, "it compiles nothing");
}

static ferrule_status *never_run(void *engine, ferrule_run *run) {
    (void)engine, (void)run;
    return ferrule_status_create(FERRULE_BACKEND_ERROR, "it runs nothing");
}

static ferrule_backend empty_backend(const char *name) {
    static const ferrule_converter *const none[] = {NULL};
    return (ferrule_backend){sizeof(ferrule_backend), FERRULE_BACKEND_ABI,      name,
                             .converters = none,      .compile = never_compile, .run = never_run};
}

static int set_up(void **state) {
    offload_set_up(state);
    ferrule_backend backend = empty_backend("table");
    assert_ok(ferrule_runtime_add_backend(offload.runtime, &backend));
    return 0;
}

static ferrule_status *add(const ferrule_converter *converter) {
    return ferrule_runtime_add_converter(offload.runtime, "table", converter);
}

// The `ops` of the converter that takes Div(x, x), or the reason that none does.
static const char *choice(const char *version, int opset, ferrule_dtype dtype, fr_shape shape) {
    static char reason[FR_REASON_SIZE];
    fr_edge edge = {.name = "x", .type = {.dtype = dtype}, .shape = shape};
    fr_node node = {.domain = "",
                    .op_type = "Div",
                    .opcode = OP_Div,
                    .opset = opset,
                    .inputs = (fr_edge *[]){&edge, &edge},
                    .input_count = 2};
    node.op = fr_op_find("", "Div", opset);
    fr_registered registered;
    fr_converter_set *set;
    assert_ok(fr_registry_find(offload.runtime->registry, "table", &registered));
    assert_ok(fr_converter_set_create(&registered, version, &set));
    const ferrule_converter *converter = fr_device_converter(&(ferrule_device){.converters = set}, &node, reason);
    fr_converter_set_free(set);
    return converter ? converter->ops : reason;
}

static const fr_shape vector = {1, {4}};

static void types_choose_between_converters(void **state) {
    (void)state;
    assert_string_equal(choice("", 14, FERRULE_FLOAT32, vector), "no converter for Div");
    assert_ok(add(CONVERTER("Div Floats", .dtypes = FLOATS)));
    assert_ok(add(CONVERTER("Div Integers", .dtypes = INTEGERS, .min_opset = 7, .max_opset = 14)));
    assert_string_equal(choice("", 14, FERRULE_FLOAT32, vector), "Div Floats");
    assert_string_equal(choice("", 14, FERRULE_INT64, vector), "Div Integers");
    assert_string_equal(choice("", 14, FERRULE_UINT8, vector), "its input is uint8, which the converter does not take");
}

static const char *objects(const ferrule_device *device, const ferrule_node *node) {
    (void)device;
    return ferrule_edge_dims(ferrule_node_input(node, 0))[0] == 7 ? "it dislikes sevens" : NULL;
}

static void each_restriction_has_its_reason(void **state) {
    (void)state;
    assert_ok(add(CONVERTER("Div", .min_opset = 7, .max_opset = 13, .ranks = FERRULE_BIT(1) | FERRULE_BIT(2),
                            .dynamic_dims = FERRULE_BIT(0) | FERRULE_BIT(1), .check = objects)));
    assert_string_equal(choice("", 6, FERRULE_FLOAT32, vector), "it is at opset 6, and the converter starts at 7");
    assert_string_equal(choice("", 14, FERRULE_FLOAT32, vector), "it is at opset 14, and the converter ends at 13");
    assert_non_null(strstr(choice("", 13, FERRULE_FLOAT32, (fr_shape){3, {1, 2, 3}}), "has rank 3"));
    assert_non_null(strstr(choice("", 13, FERRULE_FLOAT32, (fr_shape){2, {-1, -1}}), "has 2 dynamic dimensions"));
    assert_string_equal(choice("", 13, FERRULE_FLOAT32, (fr_shape){1, {7}}), "it dislikes sevens");
    assert_string_equal(choice("", 13, FERRULE_FLOAT32, (fr_shape){2, {-1, 3}}), "Div");
    assert_ok(add(CONVERTER("Div", .min_opset = 14, .constant_inputs = FERRULE_BIT(1))));
    assert_string_equal(choice("", 14, FERRULE_FLOAT32, vector), "its input 1 ('x') is not constant");
}

static void overlaps_are_refused_and_priority_overrides(void **state) {
    (void)state;
    assert_ok(add(CONVERTER("Add Div", .dtypes = FLOATS | INTEGERS)));
    assert_fails(add(CONVERTER("Div", .dtypes = FLOATS)), FERRULE_INVALID_ARGUMENT,
                 "two converters for Div overlap at priority 0");
    assert_fails(add(CONVERTER("*", .domain = "*")), FERRULE_INVALID_ARGUMENT, "overlap");
    assert_ok(add(CONVERTER("Div", .domain = "com.example")));
    assert_ok(add(CONVERTER("*", .priority = -1)));
    assert_ok(add(CONVERTER("Div Better", .dtypes = FLOATS, .priority = 1)));
    assert_string_equal(choice("", 14, FERRULE_FLOAT32, vector), "Div Better");
    assert_string_equal(choice("", 14, FERRULE_INT32, vector), "Add Div");
    assert_string_equal(choice("", 14, FERRULE_UINT8, vector), "*");
}

static void remember_line(void *context, ferrule_log_level level, const char *message) {
    (void)level;
    snprintf(context, 256, "%s", message);
}

static void the_library_version_leaves_converters_out(void **state) {
    (void)state;
    assert_ok(add(CONVERTER("Div Old", .max_version = "2025.9")));
    assert_ok(add(CONVERTER("Div New", .min_version = "2025.10")));
    assert_fails(add(CONVERTER("Div", .min_version = "2025.9.2", .max_version = "2025.9.4")), FERRULE_INVALID_ARGUMENT,
                 "overlap");
    char line[256] = "";
    ferrule_set_logger(remember_line, line, FERRULE_LOG_INFO);
    assert_string_equal(choice("2025.9.3-rc1", 14, FERRULE_FLOAT32, vector), "Div Old");
    ferrule_set_logger(NULL, NULL, FERRULE_LOG_WARNING);
    assert_non_null(strstr(line, "leaving out the converter for Div New"));
    assert_string_equal(choice("2026.0", 14, FERRULE_FLOAT32, vector), "Div New");
}

static void malformed_backends_are_refused(void **state) {
    (void)state;
    ferrule_backend backend = empty_backend("table");
    assert_fails(ferrule_runtime_add_backend(offload.runtime, &backend), FERRULE_INVALID_ARGUMENT, "already a backend");
    backend.name = "a:b";
    assert_fails(ferrule_runtime_add_backend(offload.runtime, &backend), FERRULE_INVALID_ARGUMENT, "cannot name");
    backend = empty_backend("other");
    backend.abi++;
    assert_fails(ferrule_runtime_add_backend(offload.runtime, &backend), FERRULE_UNSUPPORTED, "version 2 of backend.h");
    backend = empty_backend("other");
    backend.size = offsetof(ferrule_backend, run);
    assert_fails(ferrule_runtime_add_backend(offload.runtime, &backend), FERRULE_INVALID_ARGUMENT, "needs its size");
    assert_fails(add(CONVERTER(NULL)), FERRULE_INVALID_ARGUMENT, "needs its size and its ops");
    assert_fails(ferrule_runtime_load_plugin(offload.runtime, "./no-such.so"), FERRULE_UNAVAILABLE,
                 "plug-in ./no-such.so");
    assert_fails(ferrule_runtime_load_plugin(offload.runtime, "libm.so.6"), FERRULE_INVALID_ARGUMENT,
                 "ferrule_plugin_init");
}

static void the_api_says_whether_a_node_is_supported(void **state) {
    (void)state;
    assert_ok(add(CONVERTER("Neg")));
    ferrule_session *session = offload_open("x: a = Neg x; b = Relu a: b", "");
    char *reason;
    assert_ok(ferrule_session_supports(session, "table", "a", &reason));
    assert_null(reason);
    assert_ok(ferrule_session_supports(session, "table", "b", &reason));
    assert_string_equal(reason, "no converter for Relu");
    ferrule_string_free(reason);
    assert_fails(ferrule_session_supports(session, "table", "c", &reason), FERRULE_INVALID_ARGUMENT, "no node 'c'");
    ferrule_session_release(session);
}

static bool refuses_three_elements(const char *backend, const ferrule_node *node) {
    (void)backend;
    const ferrule_edge *input = ferrule_node_input(node, 0);
    return ferrule_edge_rank(input) == 1 && ferrule_edge_dims(input)[0] == 3;
}

static void a_node_is_checked_again_with_its_real_shape(void **state) {
    (void)state;
    offload.refuses = refuses_three_elements;
    ferrule_session *session = offload_open("x: a = Neg x: a", "backends=rigid,cpu");
    assert_string_equal(offload_layout(session), "rigid(a)");
    assert_string_equal(offload_answer(session, 3), "1.5 0.5 -0.5");
    assert_int_equal(offload.runs, 0);
    assert_summary_has(session, "node 'a' (Neg): it was told to refuse");
    ferrule_session_release(session);
}

static ferrule_status *missing_library(const ferrule_device *device, ferrule_device_list *list) {
    (void)device, (void)list;
    return ferrule_status_create(FERRULE_UNAVAILABLE, "libabsent.so was not found");
}

static void an_unavailable_backend_says_why(void **state) {
    (void)state;
    ferrule_backend backend = empty_backend("absent");
    backend.list_devices = missing_library;
    assert_ok(ferrule_runtime_add_backend(offload.runtime, &backend));
    ferrule_session *session;
    assert_fails(offload_try_open("x: a = Neg x: a", "backends=absent", &session), FERRULE_UNAVAILABLE,
                 "backend 'absent' is unavailable: libabsent.so was not found; the available devices are ");
    char *json;
    assert_ok(ferrule_runtime_devices(offload.runtime, NULL, &json));
    assert_non_null(strstr(json, "\"available\":false,\"reason\":\"libabsent.so was not found\""));
    assert_non_null(strstr(json, "{\"name\":\"loose:1\",\"backend\":\"loose\",\"available\":true"));
    ferrule_string_free(json);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, offload_tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(types_choose_between_converters),
        TEST(each_restriction_has_its_reason),
        TEST(overlaps_are_refused_and_priority_overrides),
        TEST(the_library_version_leaves_converters_out),
        TEST(malformed_backends_are_refused),
        TEST(the_api_says_whether_a_node_is_supported),
        TEST(a_node_is_checked_again_with_its_real_shape),
        TEST(an_unavailable_backend_says_why),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// Opening a model with overrides: wrong ones, and each allocation failing in turn.
#include <string.h>

#include "base/memory.h"
#include "base/status.h"
#include "ferrule/model.h"
#include "support/cache_mock.h"

#define DIGITS SOURCE_DIR "/examples/digits/digits.onnx"

static fr_status open_digits(const ferrule_override *overrides, size_t count, ferrule_session **session) {
    return ferrule_session_open_overridden(NULL, DIGITS, NULL, 0, overrides, count, NULL, session);
}

static void wrong_overrides_are_named(void **state) {
    (void)state;
    ferrule_value *bytes;
    assert_ok(ferrule_tensor_create(FERRULE_UINT8, (int64_t[]){0}, 1, &bytes));
    const struct {
        ferrule_override override;
        const char *message;
    } cases[] = {
        {{FERRULE_OVERRIDE_DIMENSION, NULL}, "a name"},
        {{(ferrule_override_kind)7, "batch"}, "a known kind"},
        {{FERRULE_OVERRIDE_DIMENSION, "batch", .size = -1}, "negative"},
        {{FERRULE_OVERRIDE_WEIGHT, "0.9.bias"}, "a tensor"},
        {{FERRULE_OVERRIDE_WEIGHT, "nothing", bytes}, "no initializer 'nothing'"},
        {{FERRULE_OVERRIDE_DATA_FILE, "/weight/0.9.bias", bytes}, "cannot be the location"},
    };
    ferrule_session *session;
    for (size_t i = 0; i < FR_COUNT_OF(cases); i++)
        assert_fails(open_digits(&cases[i].override, 1, &session), FERRULE_INVALID_ARGUMENT, cases[i].message);
    assert_fails(open_digits(NULL, 1, &session), FERRULE_INVALID_ARGUMENT, "overrides");
    ferrule_value_release(bytes);
}

static void each_allocation_may_fail(void **state) {
    (void)state;
    static float zeros[10][512];
    ferrule_value *weight;
    assert_ok(ferrule_tensor_wrap(FERRULE_FLOAT32, (int64_t[]){10, 512}, 2, zeros, sizeof zeros, NULL, NULL, &weight));
    const ferrule_override overrides[] = {{FERRULE_OVERRIDE_WEIGHT, "0.9.weight", weight},
                                          {FERRULE_OVERRIDE_DIMENSION, "batch", .size = 2},
                                          {FERRULE_OVERRIDE_DIMENSION, "batch", .size = 3}};
    int64_t count = 0;
    for (bool is_done = false; !is_done; count++) {
        ferrule_session *session = NULL;
        char *outputs = NULL;
        fr_fail_allocation_after(count);
        fr_status status = open_digits(overrides, FR_COUNT_OF(overrides), &session);
        if (!status) status = ferrule_session_infer_outputs(session, &outputs);
        is_done = fr_fail_allocation_after(-1);
        if (status)
            assert_fails(status, FERRULE_OUT_OF_MEMORY, "");
        else
            assert_non_null(strstr(outputs, "[3,10]"));
        ferrule_string_free(outputs);
        ferrule_session_release(session);
    }
    assert_true(count > 20);
    ferrule_value_release(weight);
}

int main(void) {
    const struct CMUnitTest tests[] = {MOCK_TEST(wrong_overrides_are_named), MOCK_TEST(each_allocation_may_fail)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

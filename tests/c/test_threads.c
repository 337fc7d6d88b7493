// Many threads on one session while engines are compiled, evicted, recorded, replaced and saved. It is meant for
// ThreadSanitizer.
#include <cJSON.h>

#include "support/cache_mock.h"
#include "support/traffic.h"

static void withstand(const char *model, const char *mode) {
    char *text;
    traffic plan = {model, 48, mock_folder(), mode, .callers = 6, .turns = 150, .trims = true, .adopts = true};
    assert_ok(send_traffic(&plan, &text));
    cJSON *stats = cJSON_Parse(text);
    assert_true(cJSON_GetNumberValue(cJSON_GetObjectItem(stats, "evictions")) > 0);
    assert_true(cJSON_GetNumberValue(cJSON_GetObjectItem(stats, "hits")) > 0);
    cJSON_Delete(stats);
    ferrule_string_free(text);
}

static void a_network_in_background_mode(void **state) {
    (void)state;
    withstand(SOURCE_DIR "/examples/digits/digits.onnx", "background");
}

static void a_network_in_strict_mode(void **state) {
    (void)state;
    withstand(SOURCE_DIR "/examples/digits/digits.onnx", "strict");
}

static void control_flow_in_lazy_mode(void **state) {
    (void)state;
    withstand(SOURCE_DIR "/tests/c/data/medley.onnx", "lazy");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        MOCK_TEST(a_network_in_background_mode),
        MOCK_TEST(a_network_in_strict_mode),
        MOCK_TEST(control_flow_in_lazy_mode),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// The table of options: values, suggestions, which source wins, and its page in the manual.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "session/options.h"
#include "support/check.h"

static ferrule_status *resolve(const char *name, const char *value, const fr_setting_list *stored,
                               fr_settings *settings) {
    ferrule_options *options;
    assert_ok(ferrule_options_create(&options));
    ferrule_status *status = name ? ferrule_options_set(options, name, value) : NULL;
    if (!status) status = fr_settings_resolve(options, stored, settings);
    ferrule_options_free(options);
    return status;
}

static void check_refused(const char *name, const char *value, const char *words) {
    fr_settings settings;
    assert_fails(resolve(name, value, NULL, &settings), FERRULE_INVALID_ARGUMENT, words);
}

static void mistakes_get_the_nearest_name(void **state) {
    (void)state;
    check_refused("thread", "2", "unknown option 'thread' (did you mean 'threads'?)");
    check_refused("compile_mode", "lasy", "did you mean 'lazy'?");
    check_refused("cpu_isa", "avx-512", "did you mean 'avx512'?");
    check_refused("threads", "-1", "option threads: '-1' is not a whole number");
    check_refused("threads", "100000", "more than the limit");
    check_refused("compile_threshold", "0", "1 or more");
    check_refused("winograd", "maybe", "true or false");
    check_refused("placement", "conv*", "GLOB=DEVICE");
    check_refused("batch_axes", "x=first", "'first' is not a whole number");
    check_refused("cache_bytes", "12 parsecs", "a size such as");
    check_refused("cache_bytes", "9999999999T", "a size such as");
}

static void sizes_take_suffixes(void **state) {
    (void)state;
    static const struct {
        const char *text;
        int64_t bytes;
    } cases[] = {{"0", 0}, {"4096", 4096}, {"12B", 12}, {"512k", 524288}, {"64 MiB", 67108864}, {"1.5GB", 1610612736}};
    for (size_t i = 0; i < FR_COUNT_OF(cases); i++) {
        fr_settings settings = {0};
        assert_ok(resolve("cache_bytes", cases[i].text, NULL, &settings));
        assert_int_equal(settings.cache_bytes, cases[i].bytes);
        fr_settings_free(&settings);
    }
}

static fr_compile_mode mode_from(const char *argument, const char *environment, const char *stored) {
    if (environment) setenv("FERRULE_COMPILE_MODE", environment, 1);
    fr_settings settings = {0};
    fr_setting_list kept = {&(fr_setting){"compile_mode", stored}, stored ? 1 : 0};
    assert_ok(resolve(argument ? "compile_mode" : NULL, argument, &kept, &settings));
    unsetenv("FERRULE_COMPILE_MODE");
    fr_compile_mode mode = settings.compile_mode;
    fr_settings_free(&settings);
    return mode;
}

static void an_argument_beats_the_environment_which_beats_a_bundle(void **state) {
    (void)state;
    assert_int_equal(mode_from("strict", "lazy", "frozen"), FR_COMPILE_STRICT);
    assert_int_equal(mode_from(NULL, "lazy", "frozen"), FR_COMPILE_LAZY);
    assert_int_equal(mode_from(NULL, "", "frozen"), FR_COMPILE_FROZEN);
    assert_int_equal(mode_from(NULL, NULL, "of a later release"), FR_COMPILE_BACKGROUND);
    setenv("FERRULE_THREADS", "many", 1);
    check_refused(NULL, NULL, "FERRULE_THREADS: 'many'");
    unsetenv("FERRULE_THREADS");
}

static void a_bundle_cannot_name_code_to_load_or_a_folder(void **state) {
    (void)state;
    fr_setting stored[] = {{"plugins", "a.so"}, {"openvino.library", "a.so"}, {"cache_dir", "elsewhere"}};
    fr_settings settings = {0};
    assert_ok(resolve("precision", "f16", &(fr_setting_list){stored, FR_COUNT_OF(stored)}, &settings));
    assert_int_equal(settings.plugins.count, 0);
    for (size_t i = 0; i < settings.backend_settings.count; i++)
        assert_string_not_equal(settings.backend_settings.items[i].value, "a.so");
    assert_string_not_equal(settings.cache_dir, "elsewhere");
    assert_int_equal(settings.portable.count, 1);
    fr_settings_free(&settings);
}

static bool changes_the_key(const char *name, const char *value) {
    fr_settings plain = {0}, changed = {0};
    assert_ok(resolve(NULL, NULL, NULL, &plain));
    assert_ok(resolve(name, value, NULL, &changed));
    bool differs = !fr_key_equal(plain.key, changed.key);
    fr_settings_free(&plain);
    fr_settings_free(&changed);
    return differs;
}

static void only_options_that_change_engines_enter_cache_keys(void **state) {
    (void)state;
    assert_true(changes_the_key("precision", "f16"));
    assert_true(changes_the_key("flush_subnormals", "on"));
    assert_true(changes_the_key("winograd", "no"));
    assert_true(changes_the_key("padding", "zero"));
    assert_true(changes_the_key("cpu_isa", "portable"));
    assert_false(changes_the_key("threads", "7"));
    assert_false(changes_the_key("compile_mode", "strict"));
    // A default gives the same key however it is spelled.
    assert_false(changes_the_key("precision", "F32"));
    assert_false(changes_the_key("flush_subnormals", "0"));
    assert_false(changes_the_key("winograd", "yes"));
    assert_false(changes_the_key("padding", "compute"));
}

static void the_manual_has_every_row(void **state) {
    (void)state;
    static char page[1 << 14];
    FILE *file = fopen(SOURCE_DIR "/docs/options.md", "r");
    assert_non_null(file);
    assert_in_range(fread(page, 1, sizeof page - 1, file), 1, sizeof page - 2);
    fclose(file);
    const ferrule_option_info *info;
    for (size_t i = 0; (info = ferrule_option_at(i)); i++) {
        char syntax[128], row[512];
        snprintf(syntax, sizeof syntax, "%s", info->syntax);
        for (char *bar; (bar = strchr(syntax, '|'));) *bar = '/';
        snprintf(row, sizeof row, "| `%s` | `%s` | %s | %s |", info->name, syntax, info->default_text, info->help);
        if (!strstr(page, row)) fail_msg("docs/options.md lacks this row:\n%s", row);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(mistakes_get_the_nearest_name),
        cmocka_unit_test(sizes_take_suffixes),
        cmocka_unit_test(an_argument_beats_the_environment_which_beats_a_bundle),
        cmocka_unit_test(a_bundle_cannot_name_code_to_load_or_a_folder),
        cmocka_unit_test(only_options_that_change_engines_enter_cache_keys),
        cmocka_unit_test(the_manual_has_every_row),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// Names from a model cannot forge lines in statuses or in the log.
#include <string.h>

#include "base/escape.h"
#include "base/log.h"
#include "base/suggest.h"
#include "support/check.h"

static void each_kind_of_character_is_escaped_once(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"a\\n \xC3\xA9\xE5\xAD\x97\xF0\x9F\x98\x80", "a\\n \xC3\xA9\xE5\xAD\x97\xF0\x9F\x98\x80"},
        {"\n\r\t\x01\x1B\x7F", "\\n\\r\\t\\u0001\\u001b\\u007f"},
        {"\xC2\x85\xC2\x9F\xC2\xA0", "\\u0085\\u009f\xC2\xA0"},
        {"\xE2\x80\xA8\xE2\x80\x8F\xD8\x9C", "\\u2028\\u200f\\u061c"},
        {"\x9B\xFF\xE5\xAD", "\\x9b\\xff\\xe5\\xad"},          // stray bytes, and a character cut short
        {"\xC0\x8A\xED\xA0\x80", "\\xc0\\x8a\\xed\\xa0\\x80"}, // a line break spelt long, and a surrogate
        {"\xF4\x90\x80\x80", "\\xf4\\x90\\x80\\x80"},
    };
    for (size_t i = 0; i < FR_COUNT_OF(cases); i++) {
        for (int again = 0; again < 2; again++) {
            char out[64];
            assert_int_equal(fr_escape(out, sizeof out, cases[i][again]), strlen(cases[i][1]));
            assert_string_equal(out, cases[i][1]);
        }
    }
    char small[6];
    assert_int_equal(fr_escape(small, sizeof small, "ab\x1Bz"), 9);
    assert_string_equal(small, "ab");
}

static void a_status_has_only_the_lines_that_we_gave_it(void **state) {
    (void)state;
    fr_text text = {0};
    fr_text_add(&text, "one %s", "a\nb");
    fr_text_break_line(&text);
    fr_text_add(&text, "two");
    fr_status status = fr_context(fr_text_error(FERRULE_UNSUPPORTED, &text), "node '%s'", "c\nd");
    assert_fails(fr_status_copy(status), FERRULE_UNSUPPORTED, "node 'c\\nd': one a\\nb\ntwo");
    ferrule_status_free(status);
    assert_fails(fr_error(FERRULE_BACKEND_ERROR, "%999s", "x\ny"), FERRULE_BACKEND_ERROR, " x\\ny");
}

static void keep_line(void *context, ferrule_log_level level, const char *message) {
    (void)level;
    fr_text_add(context, "%s", message);
}

static void a_log_line_is_one_line(void **state) {
    (void)state;
    fr_text line = {0};
    ferrule_set_logger(keep_line, &line, FERRULE_LOG_INFO);
    fr_log(FERRULE_LOG_INFO, "node '%s'", "a\nb");
    ferrule_set_logger(NULL, NULL, FERRULE_LOG_INFO);
    assert_string_equal(line.chars, "node 'a\\nb'");
    fr_text_free(&line);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_kind_of_character_is_escaped_once),
        cmocka_unit_test(a_status_has_only_the_lines_that_we_gave_it),
        cmocka_unit_test(a_log_line_is_one_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

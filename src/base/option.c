// Parsing options' values.
#include "base/option.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/pool.h"
#include "base/suggest.h"

static fr_status bad_value(const char *text, const char *expected) {
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is not %s", text, expected);
}

static char *trimmed(fr_arena *arena, const char *begin, const char *end) {
    while (begin < end && isspace((unsigned char)*begin)) begin++;
    while (begin < end && isspace((unsigned char)end[-1])) end--;
    return fr_arena_string(arena, begin, (size_t)(end - begin));
}

static fr_status split(fr_arena *arena, const char *text, char separator, fr_name_list *list) {
    *list = (fr_name_list){0};
    while (*text) {
        const char *end = strchrnul(text, separator);
        const char *item = trimmed(arena, text, end);
        FR_NEED(item);
        if (*item) FR_NEED(FR_PUSH(arena, *list, item));
        text = *end ? end + 1 : end;
    }
    return NULL;
}

static bool read_count(const char *text, int64_t *count, char **rest) {
    if (!isdigit((unsigned char)*text)) return false;
    errno = 0;
    *count = strtoll(text, rest, 10);
    return errno == 0;
}

fr_status fr_parse_count(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    (void)option, (void)settings;
    char *rest;
    return read_count(text, field, &rest) && !*rest ? NULL : bad_value(text, "a whole number of 0 or more");
}

fr_status fr_parse_positive(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    (void)option, (void)settings;
    char *rest;
    int64_t *count = field;
    return read_count(text, count, &rest) && !*rest && *count ? NULL : bad_value(text, "a whole number of 1 or more");
}

fr_status fr_parse_threads(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    int64_t count = 0;
    FR_TRY(fr_parse_count(option, text, settings, &count));
    if (count > FR_MAX_THREADS) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "%s is more than the limit of %d", text, FR_MAX_THREADS);
    }
    *(int *)field = (int)count;
    return NULL;
}

// Digits with an optional fraction and exponent, whatever the locale.
fr_status fr_parse_seconds(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    (void)option, (void)settings;
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", (locale_t)0);
    FR_NEED(plain);
    char *rest;
    double seconds = strtod_l(text, &rest, plain);
    freelocale(plain);
    if (rest == text || *rest || !(seconds >= 0)) return bad_value(text, "a number of seconds, such as 30 or 0.25");
    *(int64_t *)field = seconds < 1e9 ? (int64_t)ceil(seconds * 1e9) : 0;
    return NULL;
}

fr_status fr_parse_bytes(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    (void)option, (void)settings;
    static const char units[] = "KMGT";
    static const char expected[] = "a size such as 4096, 512K, 64MiB or 1.5G";
    int64_t whole;
    char *rest;
    if (!read_count(text, &whole, &rest)) return bad_value(text, expected);
    double fraction = 0;
    if (*rest == '.') {
        double place = 1;
        while (isdigit((unsigned char)*++rest)) fraction += (*rest - '0') * (place /= 10);
    }
    while (*rest == ' ') rest++;
    const char *unit = *rest ? strchr(units, toupper((unsigned char)*rest)) : NULL;
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    if (unit) rest += tolower((unsigned char)rest[1]) == 'i' ? 2 : 1;
    if (toupper((unsigned char)*rest) == 'B') rest++;
    if (*rest || whole > INT64_MAX >> shift) return bad_value(text, expected);
    *(int64_t *)field = (whole << shift) + (int64_t)(fraction * (double)(INT64_C(1) << shift));
    return NULL;
}

fr_status fr_parse_bool(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    (void)option, (void)settings;
    static const char *const spellings[] = {"false", "true", "off", "on", "no", "yes", "0", "1"};
    for (size_t i = 0; i < FR_COUNT_OF(spellings); i++) {
        if (strcasecmp(text, spellings[i]) != 0) continue;
        *(bool *)field = i % 2;
        return NULL;
    }
    return bad_value(text, "true or false");
}

static fr_status parse_text(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    (void)option;
    FR_NEED(*(const char **)field = fr_arena_string(&settings->arena, text, strlen(text)));
    return NULL;
}

// Expands a leading "~", since no shell does that for a value that comes from an API call or a service's environment.
fr_status fr_parse_folder(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    const char *home = secure_getenv("HOME");
    if (text[0] != '~' || (text[1] && text[1] != '/') || !home || !*home)
        return parse_text(option, text, settings, field);
    FR_NEED(*(const char **)field = fr_arena_format(&settings->arena, "%s%s", home, text + 1));
    return NULL;
}

fr_status fr_parse_device(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    *(const char **)field = NULL;
    return *text ? parse_text(option, text, settings, field) : NULL;
}

fr_status fr_parse_names(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    (void)option;
    return split(&settings->arena, text, ',', field);
}

fr_status fr_parse_pairs(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    fr_arena *arena = &settings->arena;
    fr_setting_list *pairs = field;
    fr_name_list items;
    *pairs = (fr_setting_list){0};
    FR_TRY(split(arena, text, ',', &items));
    for (size_t i = 0; i < items.count; i++) {
        const char *item = items.items[i], *equals = strrchr(item, '=');
        if (!equals || equals == item || !equals[1]) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' does not have the form %s", item, option->info.syntax);
        }
        fr_setting pair = {trimmed(arena, item, equals), trimmed(arena, equals + 1, item + strlen(item))};
        FR_NEED(pair.name && pair.value && FR_PUSH(arena, *pairs, pair));
    }
    return NULL;
}

fr_status fr_parse_axes(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    FR_TRY(fr_parse_pairs(option, text, settings, field));
    const fr_setting_list *pairs = field;
    for (size_t i = 0; i < pairs->count; i++) {
        int64_t axis;
        FR_TRY(fr_parse_count(option, pairs->items[i].value, settings, &axis));
    }
    return NULL;
}

fr_status fr_parse_batch_split(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    settings->batch_devices = (fr_name_list){0};
    *(int64_t *)field = 0;
    if (!*text || !strcasecmp(text, "off") || !strcasecmp(text, "false")) return NULL;
    if (isalpha((unsigned char)*text)) {
        FR_TRY(split(&settings->arena, text, ',', &settings->batch_devices));
        *(int64_t *)field = (int64_t)settings->batch_devices.count;
    } else {
        FR_TRY(fr_parse_count(option, text, settings, field));
    }
    if (*(int64_t *)field <= FR_MAX_THREADS) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "%s is more than the limit of %d", text, FR_MAX_THREADS);
}

// Finds `text` among the choices that the option's syntax lists.
static fr_status choose(const fr_option *option, const char *text, fr_arena *arena, int *index, const char **choice) {
    fr_name_list choices;
    FR_TRY(split(arena, option->info.syntax, '|', &choices));
    fr_suggestion suggestion = {.wanted = text};
    for (*index = 0; *index < (int)choices.count; ++*index) {
        *choice = choices.items[*index];
        if (!strcasecmp(text, *choice)) return NULL;
        fr_suggest(&suggestion, *choice);
    }
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is not one of %s (did you mean '%s'?)", text, option->info.syntax,
                    suggestion.nearest);
}

fr_status fr_parse_choice(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    int index;
    return choose(option, text, &settings->arena, &index, field);
}

fr_status fr_parse_enum(const fr_option *option, const char *text, fr_settings *settings, void *field) {
    _Static_assert(sizeof(fr_compile_mode) == sizeof(int), "an enum is stored as an int");
    const char *choice;
    return choose(option, text, &settings->arena, field, &choice);
}

fr_status fr_option_number(const fr_option *option, const char *text, int *number) {
    fr_settings scratch = {0};
    bool flag = false, is_bool = option->parse == fr_parse_bool;
    fr_status status =
        is_bool ? fr_parse_bool(option, text, &scratch, &flag) : fr_parse_enum(option, text, &scratch, number);
    if (is_bool) *number = flag;
    fr_arena_free(&scratch.arena);
    return status;
}

int fr_backend_option(const fr_settings *settings, const fr_option *option) {
    for (size_t i = 0; i < settings->backend_options.count; i++) {
        if (settings->backend_options.items[i].option == option) return settings->backend_options.items[i].number;
    }
    return 0;
}

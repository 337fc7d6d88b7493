#include "support.h"

#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/suggest.h"
#include "terminal.h"

#define MAX_NAMES_LISTED 12

// Skips exit handlers, since the library's threads may still be at work.
static _Noreturn void stop(exit_code code, const char *message) {
    print_diagnostic(STYLE_BAD, "error", message);
    _exit((int)code);
}

void fail(exit_code code, const char *format, ...) {
    va_list values;
    va_start(values, format);
    const char *message = printable(text_of_list(format, values));
    va_end(values);
    stop(code, message);
}

static exit_code exit_code_of(ferrule_code code) {
    switch (code) {
    case FERRULE_INVALID_ARGUMENT: return EXIT_BAD_INPUT;
    case FERRULE_INVALID_MODEL: return EXIT_BAD_MODEL;
    case FERRULE_UNSUPPORTED: return EXIT_UNSUPPORTED;
    case FERRULE_IO_ERROR: return EXIT_FILE;
    case FERRULE_UNAVAILABLE: return EXIT_UNAVAILABLE;
    case FERRULE_OUT_OF_MEMORY:
    case FERRULE_LIMIT_EXCEEDED: return EXIT_LIMIT;
    default: return EXIT_RUN_FAILED;
    }
}

void check(ferrule_status *status) {
    if (status) stop(exit_code_of(ferrule_status_code(status)), ferrule_status_message(status));
}

// ---- Memory and text ----

// The blocks are kept in a list, so that a leak checker does not report them as lost.
typedef struct kept_block {
    struct kept_block *previous;
    alignas(max_align_t) char contents[];
} kept_block;

static kept_block *volatile newest_block;

void *keep(size_t count, size_t size) {
    kept_block *block = count <= SIZE_MAX / 2 / size ? calloc(1, sizeof *block + count * size) : NULL;
    if (!block) stop(EXIT_LIMIT, "out of memory");
    block->previous = newest_block;
    newest_block = block;
    return block->contents;
}

void *keep_room(void *items, size_t count, size_t size) {
    if (count & (count - 1)) return items; // capacities are powers of two
    void *larger = keep(count ? 2 * count : 1, size);
    return count ? memcpy(larger, items, count * size) : larger;
}

char *text_of_list(const char *format, va_list values) {
    char *formatted;
    int length = vasprintf(&formatted, format, values);
    if (length < 0) stop(EXIT_LIMIT, "out of memory");
    char *text = memcpy(keep((size_t)length + 1, 1), formatted, (size_t)length);
    free(formatted);
    return text;
}

char *text_of(const char *format, ...) {
    va_list values;
    va_start(values, format);
    char *text = text_of_list(format, values);
    va_end(values);
    return text;
}

const char *suggest(const char *wanted, const char *prefix, const char *const *names, size_t count) {
    const char *nearest = NULL;
    size_t length = strlen(wanted), best = (size_t)fr_min(length, 3 + length / 5);
    for (size_t i = 0; i < count; i++) {
        size_t distance =
            length > 1 && !strncmp(names[i], wanted, length) ? 1 : (size_t)fr_edit_distance(wanted, names[i]);
        if (distance >= best) continue;
        best = distance;
        nearest = names[i];
    }
    return nearest ? text_of(" (did you mean '%s%s'?)", prefix, nearest) : "";
}

const char *join_names(const char *const *names, size_t count) {
    const char *text = count ? names[0] : "none";
    for (size_t i = 1; i < (size_t)fr_min(count, MAX_NAMES_LISTED); i++) text = text_of("%s, %s", text, names[i]);
    return count > MAX_NAMES_LISTED ? text_of("%s and %zu more", text, count - MAX_NAMES_LISTED) : text;
}

// ---- Times ----

double seconds_now(void) {
    return 1e-9 * (double)fr_now_ns();
}

static int compare_numbers(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

void sort_numbers(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_numbers);
}

double percentile(const double *sorted, size_t count, double percent) {
    double position = (double)(count - 1) * percent / 100;
    size_t below = (size_t)position, above = (size_t)fr_min(below + 1, count - 1);
    return sorted[below] + (sorted[above] - sorted[below]) * (position - (double)below);
}

// ---- JSON ----

cJSON *json_take(ferrule_status *status, char **json) {
    check(status);
    cJSON *parsed = cJSON_Parse(*json);
    ferrule_string_free(*json);
    *json = NULL;
    if (!parsed) stop(EXIT_RUN_FAILED, "the library gave malformed JSON");
    return parsed;
}

const cJSON *json_member(const cJSON *object, const char *key) {
    return cJSON_GetObjectItemCaseSensitive(object, key);
}

const char *json_text(const cJSON *object, const char *key) {
    const cJSON *member = json_member(object, key);
    return cJSON_IsString(member) ? member->valuestring : "";
}

double json_number(const cJSON *object, const char *key) {
    const cJSON *member = json_member(object, key);
    return cJSON_IsNumber(member) ? member->valuedouble : 0;
}

// Helpers for every command. The process is short-lived, so small allocations are never freed, and an error ends it.
#ifndef FR_CLI_SUPPORT_H
#define FR_CLI_SUPPORT_H

#include <cJSON.h>
#include <stdarg.h>

#include "formats/error.h"

typedef enum exit_code {
    EXIT_OK = 0,
    EXIT_DIFFERENCE = 1,
    EXIT_USAGE = 2,
    EXIT_BAD_INPUT = 3,
    EXIT_BAD_MODEL = 4,
    EXIT_UNSUPPORTED = 5,
    EXIT_FILE = 6,
    EXIT_UNAVAILABLE = 7,
    EXIT_LIMIT = 8,
    EXIT_RUN_FAILED = 9,
} exit_code;

_Noreturn void fail(exit_code code, const char *format, ...) FR_PRINTF(2, 3);
// Prints the error, if there is one, and exits with its code.
void check(ferrule_status *status);

// Allocates zeroed memory that lasts until the process exits.
void *keep(size_t count, size_t size);
// Returns `items`, or a larger copy, with room for one more than `count`. `items` is NULL or an earlier result.
void *keep_room(void *items, size_t count, size_t size);
#define APPEND(items, count, item) \
    ((items) = keep_room((void *)(items), (count), sizeof *(items)), (items)[(count)++] = (item))
char *text_of(const char *format, ...) FR_PRINTF(1, 2);
char *text_of_list(const char *format, va_list values);

// Returns " (did you mean 'PREFIXname'?)" for the nearest of `names`, or "" if none is near.
const char *suggest(const char *wanted, const char *prefix, const char *const *names, size_t count);
// Returns "a, b, c", which ends with "and N more" if there are many names.
const char *join_names(const char *const *names, size_t count);

double seconds_now(void);
// Sorts the values, of which there is at least one, in place.
void sort_numbers(double *values, size_t count);
// Interpolates between sorted values.
double percentile(const double *sorted, size_t count, double percent);

// ---- The library's JSON ----

// Checks `status`, and then parses and frees `*json`. The caller deletes the result. `json` is passed by address so
// that one expression can do it all: json_take(ferrule_session_report(session, &json), &json).
cJSON *json_take(ferrule_status *status, char **json);
const cJSON *json_member(const cJSON *object, const char *key);
// These return "" and 0 if there is no such member.
const char *json_text(const cJSON *object, const char *key);
double json_number(const cJSON *object, const char *key);

#endif

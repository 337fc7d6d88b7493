#include "support/check.h"

#include <string.h>

void check_status(ferrule_status *status, ferrule_code code, const char *words, const char *file, int line) {
    const char *message = status ? ferrule_status_message(status) : "";
    bool expected = ferrule_status_code(status) == code && strstr(message, words);
    if (!expected) {
        print_error("expected code %d with \"%s\", got code %d with \"%s\"\n", code, words, ferrule_status_code(status),
                    message);
    }
    ferrule_status_free(status);
    if (!expected) _fail(file, line);
}

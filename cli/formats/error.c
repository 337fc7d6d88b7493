#include "formats/error.h"

#include <stdarg.h>
#include <stdio.h>

#define MESSAGE_BYTES 8192

ferrule_status *error_of(ferrule_code code, const char *format, ...) {
    char message[MESSAGE_BYTES];
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return ferrule_status_create(code, message);
}

ferrule_status *error_context(ferrule_status *status, const char *format, ...) {
    if (!status) return NULL;
    char context[MESSAGE_BYTES / 2];
    va_list values;
    va_start(values, format);
    vsnprintf(context, sizeof context, format, values);
    va_end(values);
    ferrule_status *result = error_of(ferrule_status_code(status), "%s: %s", context, ferrule_status_message(status));
    ferrule_status_free(status);
    return result;
}

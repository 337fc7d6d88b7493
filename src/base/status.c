#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "ferrule/backend.h"

struct ferrule_status {
    ferrule_code code;
    const char *message; // follows the struct in its allocation
};

static ferrule_status out_of_memory = {FERRULE_OUT_OF_MEMORY, "out of memory"};

fr_status fr_out_of_memory(void) {
    return &out_of_memory;
}

// The formatted text, then ": " and `cause` unless that is NULL. NULL if there is no memory.
static fr_status compose(ferrule_code code, const char *cause, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    if (length < 0) return NULL;

    size_t size = (size_t)length + (cause ? strlen(cause) + 2 : 0) + 1;
    ferrule_status *status = fr_alloc(1, sizeof *status + size);
    if (!status) return NULL;
    char *message = (char *)(status + 1);
    vsnprintf(message, size, format, arguments);
    if (cause) snprintf(message + length, size - (size_t)length, ": %s", cause);
    *status = (ferrule_status){code, message};
    return status;
}

fr_status fr_error(ferrule_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fr_status status = compose(code, NULL, format, arguments);
    va_end(arguments);
    return status ? status : &out_of_memory;
}

fr_status fr_context(fr_status status, const char *format, ...) {
    if (!status) return NULL;
    va_list arguments;
    va_start(arguments, format);
    fr_status longer = compose(status->code, status->message, format, arguments);
    va_end(arguments);
    if (!longer) return status;
    ferrule_status_free(status);
    return longer;
}

fr_status fr_status_copy(const ferrule_status *status) {
    return status ? fr_error(status->code, "%s", status->message) : NULL;
}

ferrule_status *ferrule_status_create(ferrule_code code, const char *message) {
    return code == FERRULE_OK ? NULL : fr_error(code, "%s", message ? message : "");
}

ferrule_code ferrule_status_code(const ferrule_status *status) {
    return status ? status->code : FERRULE_OK;
}

const char *ferrule_status_message(const ferrule_status *status) {
    return status ? status->message : "";
}

void ferrule_status_free(ferrule_status *status) {
    if (status != &out_of_memory) fr_free(status);
}

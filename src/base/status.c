#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/escape.h"
#include "base/memory.h"

struct ferrule_status {
    ferrule_code code;
    const char *message; // follows the struct in its allocation
};

static ferrule_status out_of_memory = {FERRULE_OUT_OF_MEMORY, "out of memory"};

fr_status fr_out_of_memory(void) {
    return &out_of_memory;
}

// The message has room for `length` bytes and a NUL, and is zeroed. NULL if there is no memory.
static fr_status allocate(ferrule_code code, size_t length, char **message) {
    ferrule_status *status = fr_alloc(1, sizeof *status + length + 1);
    if (!status) return NULL;
    *message = (char *)(status + 1);
    *status = (ferrule_status){code, *message};
    return status;
}

// Makes the message "text: cause", or only "text" if `cause` is NULL. `text` is escaped here, and `cause` already is.
static fr_status join(ferrule_code code, const char *text, const char *cause) {
    size_t length = fr_escape(NULL, 0, text), rest = cause ? strlen(cause) + 2 : 0;
    char *message;
    fr_status status = allocate(code, length + rest, &message);
    if (!status) return NULL;
    fr_escape(message, length + 1, text);
    if (cause) snprintf(message + length, rest + 1, ": %s", cause);
    return status;
}

// NULL if there is no memory.
static fr_status compose(ferrule_code code, const char *cause, const char *format, va_list arguments) {
    char usual[256];
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(usual, sizeof usual, format, again);
    va_end(again);
    if (length < 0) return NULL;
    if ((size_t)length < sizeof usual) return join(code, usual, cause);

    char *text = fr_alloc((size_t)length + 1, 1);
    if (!text) return NULL;
    vsnprintf(text, (size_t)length + 1, format, arguments);
    fr_status status = join(code, text, cause);
    fr_free(text);
    return status;
}

fr_status fr_error_of_lines(ferrule_code code, const char *lines, size_t size) {
    size_t length = 0;
    for (const char *line = lines; line <= lines + size; line += strlen(line) + 1) {
        length += (line > lines) + fr_escape(NULL, 0, line);
    }
    char *message;
    fr_status status = allocate(code, length, &message);
    FR_NEED(status);
    size_t written = 0;
    for (const char *line = lines; line <= lines + size; line += strlen(line) + 1) {
        if (line > lines) message[written++] = '\n';
        written += fr_escape(message + written, length + 1 - written, line);
    }
    return status;
}

ferrule_status *ferrule_status_format(ferrule_code code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fr_status status = compose(code, NULL, format, arguments);
    va_end(arguments);
    return status ? status : &out_of_memory;
}

ferrule_status *ferrule_status_context(fr_status status, const char *format, ...) {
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
    if (!status) return NULL;
    size_t length = strlen(status->message);
    char *message;
    fr_status copy = allocate(status->code, length, &message);
    FR_NEED(copy);
    memcpy(message, status->message, length + 1);
    return copy;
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

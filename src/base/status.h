// Errors that gather context on their way up. NULL is success. Messages are escaped as they are made (see fr_escape),
// so names from a model and messages from a vendor may be put in as they are.
#ifndef FR_BASE_STATUS_H
#define FR_BASE_STATUS_H

#include <errno.h>
#include <string.h>

#include "ferrule/backend.h"

typedef ferrule_status *fr_status;

#define FR_PRINTF(format_index, first_index) __attribute__((format(printf, format_index, first_index)))
#define FR_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

// The library's short names for what backend.h declares.
#define fr_error ferrule_status_format
#define fr_context ferrule_status_context
#define FR_TRY FERRULE_TRY

// Returns "out of memory" from the enclosing function if an allocation gave NULL (or false).
#define FR_NEED(allocated)                           \
    do {                                             \
        if (!(allocated)) return fr_out_of_memory(); \
    } while (0)

// Makes a message of several lines, which fr_error cannot do because it escapes line breaks. Each line in `lines` ends
// with a NUL, and `size` does not count the last NUL.
fr_status fr_error_of_lines(ferrule_code code, const char *lines, size_t size) __attribute__((returns_nonnull));
// Returns a static status, so it cannot itself run out of memory.
fr_status fr_out_of_memory(void) __attribute__((returns_nonnull));
fr_status fr_status_copy(const ferrule_status *status);

// Stores `status` in `first`, or frees it if that holds a failure already. Returns whether there has been none.
static inline bool fr_keep_first_failure(fr_status *first, fr_status status) {
    if (*first)
        ferrule_status_free(status);
    else
        *first = status;
    return !*first;
}

// Returns a FERRULE_IO_ERROR whose message describes errno.
static inline fr_status fr_system_error(void) {
    char buffer[128];
    return fr_error(FERRULE_IO_ERROR, "%s", strerror_r(errno, buffer, sizeof buffer));
}

#endif

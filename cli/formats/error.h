// The tool's own errors are statuses like the library's.
#ifndef FR_CLI_ERROR_H
#define FR_CLI_ERROR_H

#include "ferrule/backend.h"

#define PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define MAX_RANK 32

// Returns the call's error, if any, from the enclosing function.
#define TRY(call)                         \
    do {                                  \
        ferrule_status *failure = (call); \
        if (failure) return failure;      \
    } while (0)

ferrule_status *error_of(ferrule_code code, const char *format, ...) PRINTF(2) __attribute__((returns_nonnull));
#define bad_input(...) error_of(FERRULE_INVALID_ARGUMENT, __VA_ARGS__)
#define out_of_memory() error_of(FERRULE_OUT_OF_MEMORY, "out of memory")
// Puts "context: " before the message. Takes `status` over, and passes NULL through.
ferrule_status *error_context(ferrule_status *status, const char *format, ...) PRINTF(2);

#endif

// The tool reports its own errors as statuses, like the library.
#ifndef FR_CLI_ERROR_H
#define FR_CLI_ERROR_H

#include "base/status.h"

// NumPy's limit. It is above the library's, so that the library gives the error for a rank that it cannot take.
#define MAX_RANK 32

#define bad_input(...) fr_error(FERRULE_INVALID_ARGUMENT, __VA_ARGS__)
#define out_of_memory() fr_error(FERRULE_OUT_OF_MEMORY, "out of memory")

#endif

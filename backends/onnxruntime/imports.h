// Changing which function a loaded library gets for one that it imports. No other library is affected.
#ifndef FR_ONNXRUNTIME_IMPORTS_H
#define FR_ONNXRUNTIME_IMPORTS_H

#include <ferrule/backend.h>

typedef void (*fr_any_function)(void);

// Swaps `*function` with the one that the library calls as `name`, so a second swap undoes the first. If the library
// does not import `name`, nothing changes.
ferrule_status *fr_ort_swap_import(void *handle, const char *name, fr_any_function *function);

#endif

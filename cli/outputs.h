// Showing and saving what a run gave.
#ifndef FR_CLI_OUTPUTS_H
#define FR_CLI_OUTPUTS_H

#include "terminal.h"

// Its type and shape, and up to `top` of its values.
void output_print(const char *name, ferrule_value *value, size_t top);
// As a .npz file. The tensors inside a container are named NAME.0, NAME.1 and so on, or NAME.keys and NAME.values.
void outputs_save(const char *path, const char *const *names, ferrule_value *const *values, size_t count);

#endif

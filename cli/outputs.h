// Showing what a run gave.
#ifndef FR_CLI_OUTPUTS_H
#define FR_CLI_OUTPUTS_H

#include "terminal.h"

// Prints the output's type and shape, and up to `top` of its values.
void output_print(const char *name, ferrule_value *value, size_t top);
// The items of a container are named NAME.0, NAME.1 and so on, or NAME.keys and NAME.values.
const char *output_item_name(const char *name, const ferrule_value *container, size_t index);

#endif

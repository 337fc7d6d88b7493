// Saving what a run gave, in the format that the file's name asks for.
#ifndef FR_CLI_SAVING_H
#define FR_CLI_SAVING_H

#include "terminal.h"

// Does not return if the session's outputs cannot be saved under that name.
void saving_check(const char *path, const ferrule_session *session);
void saving_write(const char *path, const char *const *names, ferrule_value *const *values, size_t count);

#endif

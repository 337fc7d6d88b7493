// Text from a model or a vendor, made safe to show. It then cannot start a line, move a cursor or reorder other text.
#ifndef FR_BASE_ESCAPE_H
#define FR_BASE_ESCAPE_H

#include <stddef.h>

// Writes `text` with each control character, line separator and mark of direction as \n, \t, \r or \uXXXX, and each
// byte that is not UTF-8 as \xXX. Backslashes stay as they are, so escaping a second time changes nothing.
// Like snprintf, it ends `out` with a NUL unless `room` is 0, and returns the length that the whole result has.
size_t fr_escape(char *out, size_t room, const char *text);

#endif

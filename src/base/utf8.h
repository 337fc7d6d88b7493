// UTF-8, one character at a time.
#ifndef FR_BASE_UTF8_H
#define FR_BASE_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FR_UTF8_REPLACEMENT 0xFFFDu

// Reads the character that starts `text`, and returns its length in bytes. `size` is at least 1. A byte that starts no
// valid character has length 1 and gives FR_UTF8_REPLACEMENT.
size_t fr_utf8_decode(const char *text, size_t size, uint32_t *character);
// Returns the length in bytes, or 0 if there is no such character.
size_t fr_utf8_encode(uint32_t character, char text[4]);
// Whether the character can start a line, move the cursor or reorder the text around it.
bool fr_is_control_character(uint32_t character);

#endif

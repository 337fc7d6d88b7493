// UTF-8, one character at a time.
#ifndef FR_CLI_UTF8_H
#define FR_CLI_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UTF8_REPLACEMENT 0xFFFDu

// Reads the character that starts `text`, and returns its length in bytes. `size` is at least 1. A byte that starts no
// valid character has length 1 and gives UTF8_REPLACEMENT.
size_t utf8_decode(const char *text, size_t size, uint32_t *character);
// Returns the length in bytes, or 0 if there is no such character.
size_t utf8_encode(uint32_t character, char text[4]);
// Controls, line separators, the marks that reorder text, and what stands for a byte that is not UTF-8.
bool utf8_is_unsafe(uint32_t c);

#endif

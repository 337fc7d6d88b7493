#include "base/escape.h"

#include <stdio.h>
#include <string.h>

#include "base/utf8.h"

#define PIECE_BYTES 8

// Consumes one character of `text`, writes it or its escape to `piece`, and returns the length of that.
static size_t next_piece(const char **text, char piece[PIECE_BYTES]) {
    static const char letters[] = {['\t'] = 't', ['\n'] = 'n', ['\r'] = 'r'};
    const char *start = *text;
    uint32_t character;
    size_t length = fr_utf8_decode(start, strnlen(start, 4), &character);
    *text += length;
    if (character == FR_UTF8_REPLACEMENT && length == 1)
        return (size_t)snprintf(piece, PIECE_BYTES, "\\x%02x", (unsigned char)*start);
    if (character < sizeof letters && letters[character])
        return (size_t)snprintf(piece, PIECE_BYTES, "\\%c", letters[character]);
    if (fr_is_control_character(character)) return (size_t)snprintf(piece, PIECE_BYTES, "\\u%04x", character & 0xFFFF);
    memcpy(piece, start, length);
    return length;
}

size_t fr_escape(char *out, size_t room, const char *text) {
    size_t total = 0, written = 0;
    while (*text) {
        char piece[PIECE_BYTES];
        size_t length = next_piece(&text, piece);
        total += length;
        if (total >= room) continue; // a piece is written whole or not at all
        memcpy(out + written, piece, length);
        written = total;
    }
    if (room) out[written] = '\0';
    return total;
}

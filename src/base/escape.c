#include "base/escape.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define PIECE_BYTES 8

// The length of the well-formed character that starts `bytes`, or 0 if none does.
static int read_character(const unsigned char *bytes, uint32_t *character) {
    static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    *character = bytes[0];
    if (bytes[0] < 0x80) return 1;
    int length = 0;
    while (bytes[0] & (0x80 >> length)) length++;
    if (length < 2 || length > 4) return 0;
    *character &= 0x7FU >> length;
    for (int i = 1; i < length; i++) {
        if (bytes[i] >> 6 != 2) return 0;
        *character = *character << 6 | (bytes[i] & 0x3F);
    }
    bool is_surrogate = *character >> 11 == 0xD800 >> 11;
    return *character >= least[length] && *character <= 0x10FFFF && !is_surrogate ? length : 0;
}

static bool needs_escape(uint32_t character) {
    static const uint32_t ranges[][2] = {
        {0x00, 0x1F},     {0x7F, 0x9F},     // C0, DEL and C1
        {0x061C, 0x061C}, {0x200E, 0x200F}, // marks of direction
        {0x2028, 0x202E},                   // line and paragraph separators, embeddings and overrides
        {0x2066, 0x2069},                   // isolates
    };
    for (size_t i = 0; i < sizeof ranges / sizeof *ranges && character >= ranges[i][0]; i++) {
        if (character <= ranges[i][1]) return true;
    }
    return false;
}

// Consumes a character, and returns the length of what stands for it.
static size_t next_piece(const char **text, char piece[PIECE_BYTES]) {
    static const char letters[] = {['\t'] = 't', ['\n'] = 'n', ['\r'] = 'r'};
    const char *start = *text;
    uint32_t character;
    int length = read_character((const unsigned char *)start, &character);
    *text += length ? length : 1;
    if (!length) return (size_t)snprintf(piece, PIECE_BYTES, "\\x%02x", (unsigned char)*start);
    if (character < sizeof letters && letters[character])
        return (size_t)snprintf(piece, PIECE_BYTES, "\\%c", letters[character]);
    if (needs_escape(character)) return (size_t)snprintf(piece, PIECE_BYTES, "\\u%04x", character & 0xFFFF);
    memcpy(piece, start, (size_t)length);
    return (size_t)length;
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

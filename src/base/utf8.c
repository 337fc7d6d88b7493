#include "base/utf8.h"

// Returns the character's length in UTF-8, or 0 for a surrogate or a number past the end of Unicode.
static size_t encoded_length(uint32_t character) {
    if (character > 0x10FFFF || (character >= 0xD800 && character <= 0xDFFF)) return 0;
    return character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
}

size_t fr_utf8_decode(const char *text, size_t size, uint32_t *character) {
    const uint8_t *units = (const uint8_t *)text;
    *character = units[0] < 0x80 ? units[0] : FR_UTF8_REPLACEMENT;
    size_t length = units[0] >= 0xF0 ? 4 : units[0] >= 0xE0 ? 3 : 2;
    if (units[0] < 0xC0 || units[0] >= 0xF8 || length > size) return 1;
    uint32_t value = units[0] & (0x7Fu >> length);
    for (size_t i = 1; i < length; i++) {
        if ((units[i] & 0xC0) != 0x80) return 1;
        value = value << 6 | (units[i] & 0x3F);
    }
    if (encoded_length(value) != length) return 1;
    *character = value;
    return length;
}

size_t fr_utf8_encode(uint32_t character, char text[4]) {
    static const uint8_t lead[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t length = encoded_length(character);
    for (size_t i = length; i > 1; i--, character >>= 6) text[i - 1] = (char)(0x80 | (character & 0x3F));
    text[0] = (char)(lead[length] | character);
    return length;
}

bool fr_is_control_character(uint32_t character) {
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

#include "formats/utf8.h"

// 0 for a surrogate, or past the end of Unicode.
static size_t encoded_length(uint32_t character) {
    if (character > 0x10FFFF || (character >= 0xD800 && character <= 0xDFFF)) return 0;
    return character < 0x80 ? 1 : character < 0x800 ? 2 : character < 0x10000 ? 3 : 4;
}

size_t utf8_decode(const char *text, size_t size, uint32_t *character) {
    const uint8_t *units = (const uint8_t *)text;
    *character = units[0] < 0x80 ? units[0] : UTF8_REPLACEMENT;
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

size_t utf8_encode(uint32_t character, char text[4]) {
    static const uint8_t lead[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t length = encoded_length(character);
    for (size_t i = length; i > 1; i--, character >>= 6) text[i - 1] = (char)(0x80 | (character & 0x3F));
    text[0] = (char)(lead[length] | character);
    return length;
}

bool utf8_is_unsafe(uint32_t c) {
    return c < 0x20 || (c >= 0x7F && c <= 0x9F) || c == 0x61C || c == 0x200E || c == 0x200F ||
           (c >= 0x2028 && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069) || c == UTF8_REPLACEMENT;
}

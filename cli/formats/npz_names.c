#include "formats/npz_names.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

static bool starts_escape(const char *text) {
    return text[0] == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2]);
}

// Whether the byte at `at` has a meaning in a path, or to NumPy.
static bool is_special(const char *name, const char *at) {
    char before = at > name ? at[-1] : '/';
    switch (*at) {
    case '\\': return true;
    case '%': return starts_escape(at);
    case '/': return before == '/';
    case ':': return at == name + 1 && !isdigit((unsigned char)at[1]); // a drive, but not TensorFlow's "y:0"
    case '_': return at == name && !strncmp(at, "__MACOSX/", strlen("__MACOSX/")); // readers skip that folder
    case '.':
        // NumPy takes the key "a.npy" for the array "a", if there is one.
        return before == '.' || at[1] == '.' || (before == '/' && (at[1] == '/' || !at[1])) || !strcmp(at, ".npy");
    default: return false;
    }
}

char *npz_name_encode(const char *name) {
    char *key = calloc(strlen(name) + 1, 3), *end = key;
    for (const char *at = name; key && *at;) {
        uint32_t character;
        size_t length = fr_utf8_decode(at, strnlen(at, 4), &character);
        bool plain = !fr_is_control_character(character) && character != FR_UTF8_REPLACEMENT && !is_special(name, at);
        for (; length; length--, at++)
            end += plain ? sprintf(end, "%c", *at) : sprintf(end, "%%%02X", (unsigned char)*at);
    }
    return key;
}

char *npz_name_decode(const char *key) {
    char *name = calloc(strlen(key) + 1, 1);
    for (char *end = name; name && *key; end++) {
        long byte = starts_escape(key) ? strtol((char[]){key[1], key[2], 0}, NULL, 16) : 0;
        *end = (char)(byte ? byte : *key);
        key += byte ? 3 : 1;
    }
    return name;
}

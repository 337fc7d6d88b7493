#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/escape.h"
#include "base/memory.h"

// Makes room for `size` more bytes and a NUL.
static bool reserve(fr_text *text, size_t size) {
    if (text->failed) return false;
    if (size < text->capacity - text->length) return true;
    size_t capacity = text->length + size + text->capacity + 64;
    char *chars = size < SIZE_MAX / 2 ? fr_realloc(text->chars, capacity, 1) : NULL;
    text->failed = !chars;
    if (!chars) return false;
    text->chars = chars;
    text->capacity = capacity;
    return true;
}

void fr_text_add(fr_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (length < 0) text->failed = true;
    if (!reserve(text, (size_t)length)) return;
    va_start(arguments, format);
    vsnprintf(text->chars + text->length, (size_t)length + 1, format, arguments);
    va_end(arguments);
    text->length += (size_t)length;
}

void fr_text_add_bytes(fr_text *text, const void *bytes, size_t size) {
    if (!reserve(text, size)) return;
    if (size) memcpy(text->chars + text->length, bytes, size);
    text->length += size;
    text->chars[text->length] = '\0';
}

void fr_text_add_escaped(fr_text *text, const char *string) {
    size_t length = fr_escape(NULL, 0, string);
    if (reserve(text, length)) text->length += fr_escape(text->chars + text->length, length + 1, string);
}

fr_status fr_text_finish(fr_text *text, char **string) {
    fr_text_add_bytes(text, "", 0);
    if (text->failed) {
        fr_text_free(text);
        *string = NULL;
        return fr_out_of_memory();
    }
    *string = text->chars;
    *text = (fr_text){0};
    return NULL;
}

void fr_text_free(fr_text *text) {
    fr_free(text->chars);
    *text = (fr_text){0};
}

bool fr_next_word(const char **cursor, ferrule_string *word) {
    word->bytes = *cursor + strspn(*cursor, " ");
    word->length = strcspn(word->bytes, " ");
    *cursor = word->bytes + word->length;
    return word->length > 0;
}

bool fr_word_is(ferrule_string word, const char *text) {
    return word.length == strlen(text) && !memcmp(word.bytes, text, word.length);
}

bool fr_has_word(const char *words, const char *wanted) {
    for (ferrule_string word; words && fr_next_word(&words, &word);) {
        if (fr_word_is(word, wanted)) return true;
    }
    return false;
}

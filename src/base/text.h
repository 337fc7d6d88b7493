// Building strings, and reading lists of words.
#ifndef FR_BASE_TEXT_H
#define FR_BASE_TEXT_H

#include "base/status.h"

// A zeroed struct is empty. A failed allocation is remembered, and reported by fr_text_finish.
typedef struct fr_text {
    char *chars;
    size_t length, capacity;
    bool failed;
} fr_text;

void fr_text_add(fr_text *text, const char *format, ...) FR_PRINTF(2, 3);
void fr_text_add_bytes(fr_text *text, const void *bytes, size_t size);
// Adds the string with its control characters escaped, as fr_escape does.
void fr_text_add_escaped(fr_text *text, const char *string);
// Hands the string over, to be freed by fr_free, and leaves `text` empty.
fr_status fr_text_finish(fr_text *text, char **string);
void fr_text_free(fr_text *text);

// Takes the next of some words that spaces separate, and moves `cursor` past it. Returns false at the end.
bool fr_next_word(const char **cursor, ferrule_string *word);
bool fr_word_is(ferrule_string word, const char *text);
// Whether `words`, which may be NULL, has this one.
bool fr_has_word(const char *words, const char *wanted);

#endif

// "Did you mean" hints.
#ifndef FR_BASE_SUGGEST_H
#define FR_BASE_SUGGEST_H

#include <string.h>

#include "base/text.h"

// Returns the Levenshtein distance between two names, ignoring case.
int fr_edit_distance(const char *a, const char *b);

// Finds the nearest name. Set `wanted` and zero the rest, call fr_suggest with each candidate, and then read `nearest`,
// which is NULL if there were no candidates.
typedef struct fr_suggestion {
    const char *wanted;
    const char *nearest;
    int distance;
} fr_suggestion;

static inline void fr_suggest(fr_suggestion *suggestion, const char *candidate) {
    int distance = fr_edit_distance(suggestion->wanted, candidate);
    if (suggestion->nearest && distance >= suggestion->distance) return;
    suggestion->nearest = candidate;
    suggestion->distance = distance;
}

// Whether the nearest candidate is close enough to be what was meant.
static inline bool fr_suggestion_is_close(const fr_suggestion *suggestion) {
    return suggestion->nearest && (size_t)suggestion->distance <= 1 + strlen(suggestion->wanted) / 2;
}

// Adds " (did you mean 'NAME'?)" if there is a close candidate.
static inline void fr_text_add_suggestion(fr_text *text, const fr_suggestion *suggestion) {
    if (fr_suggestion_is_close(suggestion)) fr_text_add(text, " (did you mean '%s'?)", suggestion->nearest);
}

// Starts a new line of a message for fr_text_error, which escapes every other line break.
static inline void fr_text_break_line(fr_text *text) {
    fr_text_add_bytes(text, "", 1);
}

// Turns the text into an error, and frees the text.
static inline fr_status fr_text_error(ferrule_code code, fr_text *text) {
    fr_status status =
        text->failed || !text->chars ? fr_out_of_memory() : fr_error_of_lines(code, text->chars, text->length);
    fr_text_free(text);
    return status;
}

#endif

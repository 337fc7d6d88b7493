#include "ops/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/arena_cleanup.h"

// PCRE2's backtracking matcher, compiled to machine code where the system allows, is ten times as fast as its DFA
// matcher on ordinary texts. It gets this many attempts, and then the DFA matcher, which never backtracks, takes over.
#define MOST_BACKTRACKING 2000

struct fr_pattern {
    const char *source;
    pcre2_code *code;
};

struct fr_matcher {
    fr_arena *arena;
    pcre2_match_context *limits;
    pcre2_match_data *match;
    int *workspace;
    size_t workspace_size;
};

// PCRE2 takes all its memory from an arena, so only its machine code needs freeing.
static void *allocate(size_t size, void *arena) {
    return fr_arena_alloc(arena, size, 1);
}

static void release(void *memory, void *arena) {
    (void)memory;
    (void)arena;
}

static void free_code(void *code) {
    pcre2_code_free(code);
}

static fr_status pattern_error(int error, const fr_pattern *pattern) {
    if (error == PCRE2_ERROR_NOMEMORY || error == PCRE2_ERROR_HEAP_FAILED) return fr_out_of_memory();
    char message[200] = "";
    pcre2_get_error_message(error, (PCRE2_UCHAR *)message, sizeof message);
    return fr_error(FERRULE_INVALID_MODEL, "pattern '%.100s': %s", pattern->source, message);
}

fr_status fr_pattern_compile(fr_string source, bool matches_whole, fr_arena *arena, const fr_pattern **result) {
    fr_pattern *pattern = fr_arena_alloc(arena, 1, sizeof *pattern);
    FR_NEED(*result = pattern);
    FR_NEED(pattern->source = fr_arena_string(arena, source.bytes, source.length));
    pcre2_general_context *general = pcre2_general_context_create(allocate, release, arena);
    pcre2_compile_context *context = general ? pcre2_compile_context_create(general) : NULL;
    FR_NEED(context);
    uint32_t options = PCRE2_UTF | PCRE2_NEVER_BACKSLASH_C | PCRE2_DOLLAR_ENDONLY, references = 0;
    if (matches_whole) options |= PCRE2_ANCHORED | PCRE2_ENDANCHORED;
    int error = 0;
    pattern->code = pcre2_compile((PCRE2_SPTR)pattern->source, source.length, options, &error, &(size_t){0}, context);
    if (!pattern->code) return pattern_error(error, pattern);
    pcre2_pattern_info(pattern->code, PCRE2_INFO_BACKREFMAX, &references);
    if (references) return pattern_error(PCRE2_ERROR_DFA_UITEM, pattern);
    if (!matches_whole) return NULL;
    FR_NEED(fr_arena_add_cleanup(arena, free_code, pattern->code));
    pcre2_jit_compile(pattern->code, PCRE2_JIT_COMPLETE); // if this fails, the pattern is interpreted
    return NULL;
}

fr_status fr_matcher_create(fr_arena *arena, fr_matcher **result) {
    fr_matcher *matcher = *result = fr_arena_alloc(arena, 1, sizeof *matcher);
    pcre2_general_context *general = pcre2_general_context_create(allocate, release, arena);
    FR_NEED(matcher && general);
    *matcher = (fr_matcher){arena, pcre2_match_context_create(general), pcre2_match_data_create(1, general),
                            .workspace_size = 1024};
    matcher->workspace = fr_arena_alloc(arena, matcher->workspace_size, sizeof(int));
    FR_NEED(matcher->limits && matcher->match && matcher->workspace);
    return NULL;
}

static PCRE2_SPTR subject_of(fr_string text) {
    return (PCRE2_SPTR)(text.length ? text.bytes : "");
}

// The longest match comes first in the matcher's results.
static int match_by_dfa(fr_matcher *matcher, const fr_pattern *pattern, fr_string text, size_t start) {
    pcre2_set_match_limit(matcher->limits, UINT32_MAX);
    for (;;) {
        int result = pcre2_dfa_match(pattern->code, subject_of(text), text.length, start, PCRE2_NO_UTF_CHECK,
                                     matcher->match, matcher->limits, matcher->workspace, matcher->workspace_size);
        if (result != PCRE2_ERROR_DFA_WSSIZE) return result;
        matcher->workspace_size *= 4;
        matcher->workspace = fr_arena_alloc(matcher->arena, matcher->workspace_size, sizeof(int));
        if (!matcher->workspace) return PCRE2_ERROR_NOMEMORY;
    }
}

fr_status fr_match_whole(fr_matcher *matcher, const fr_pattern *pattern, fr_string text, bool *matches) {
    pcre2_set_match_limit(matcher->limits, MOST_BACKTRACKING);
    int result = pcre2_match(pattern->code, subject_of(text), text.length, 0, 0, matcher->match, matcher->limits);
    if (result == PCRE2_ERROR_MATCHLIMIT || result == PCRE2_ERROR_JIT_STACKLIMIT)
        result = match_by_dfa(matcher, pattern, text, 0);
    *matches = result >= 0 && pcre2_get_ovector_pointer(matcher->match)[1] == text.length;
    bool answered =
        result >= PCRE2_ERROR_NOMATCH || (result <= PCRE2_ERROR_UTF8_ERR1 && result >= PCRE2_ERROR_UTF8_ERR21);
    return answered ? NULL : pattern_error(result, pattern);
}

fr_status fr_match_next(fr_matcher *matcher, const fr_pattern *pattern, fr_string text, size_t start,
                        fr_string *match) {
    int result = match_by_dfa(matcher, pattern, text, start);
    const size_t *ends = pcre2_get_ovector_pointer(matcher->match);
    *match = result >= 0 ? (fr_string){(const char *)subject_of(text) + ends[0], ends[1] - ends[0]} : (fr_string){0};
    return result >= PCRE2_ERROR_NOMATCH ? NULL : pattern_error(result, pattern);
}

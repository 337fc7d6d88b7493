// RegexFullMatch. ONNX's patterns are in RE2's syntax, which PCRE2 reads too. Like RE2, PCRE2's DFA matcher never
// backtracks, so no pattern takes exponential time.
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "ops/rules.h"

// PCRE2 takes all its memory from the call's scratch arena, so nothing of it needs freeing.
static void *allocate(size_t size, void *arena) {
    return fr_arena_alloc(arena, size, 1);
}

static void release(void *memory, void *arena) {
    (void)memory;
    (void)arena;
}

static fr_status pattern_error(int error, const char *pattern) {
    if (error == PCRE2_ERROR_NOMEMORY || error == PCRE2_ERROR_HEAP_FAILED) return fr_out_of_memory();
    char message[200] = "";
    pcre2_get_error_message(error, (PCRE2_UCHAR *)message, sizeof message);
    return fr_error(FERRULE_INVALID_MODEL, "pattern '%.100s': %s", pattern, message);
}

typedef struct matcher {
    const char *pattern;
    pcre2_code *code;
    pcre2_match_data *match;
    int *workspace;
    size_t workspace_size;
} matcher;

static fr_status start_matcher(const fr_call *call, matcher *work) {
    const fr_attribute *given = ferrule_node_find_attribute(call->node, "pattern", FERRULE_ATTRIBUTE_STRING);
    *work = (matcher){.pattern = ferrule_node_string(call->node, "pattern", ""), .workspace_size = 1024};
    pcre2_general_context *general = pcre2_general_context_create(allocate, release, call->scratch);
    FR_NEED(general);
    pcre2_compile_context *context = pcre2_compile_context_create(general);
    work->match = pcre2_match_data_create(1, general);
    work->workspace = fr_arena_alloc(call->scratch, work->workspace_size, sizeof(int));
    FR_NEED(context && work->match && work->workspace);
    int error = 0;
    uint32_t options = PCRE2_UTF | PCRE2_ANCHORED | PCRE2_DOLLAR_ENDONLY | PCRE2_NO_AUTO_POSSESS;
    work->code = pcre2_compile((PCRE2_SPTR)work->pattern, given ? given->strings[0].length : 0, options, &error,
                               &(size_t){0}, context);
    return work->code ? NULL : pattern_error(error, work->pattern);
}

static fr_status match_whole(matcher *work, fr_string text, fr_arena *arena, bool *matches) {
    PCRE2_SPTR subject = (PCRE2_SPTR)(text.length ? text.bytes : "");
    int result;
    while ((result = pcre2_dfa_match(work->code, subject, text.length, 0, 0, work->match, NULL, work->workspace,
                                     work->workspace_size)) == PCRE2_ERROR_DFA_WSSIZE) {
        work->workspace_size *= 4;
        FR_NEED(work->workspace = fr_arena_alloc(arena, work->workspace_size, sizeof(int)));
    }
    // The longest match comes first. Text that is not UTF-8 matches nothing.
    *matches = result >= 0 && pcre2_get_ovector_pointer(work->match)[1] == text.length;
    bool answered =
        result >= PCRE2_ERROR_NOMATCH || (result <= PCRE2_ERROR_UTF8_ERR1 && result >= PCRE2_ERROR_UTF8_ERR21);
    return answered ? NULL : pattern_error(result, work->pattern);
}

static fr_status evaluate(fr_call *call) {
    matcher work;
    FR_TRY(start_matcher(call, &work));
    const fr_string *texts = call->in[0]->data;
    bool *matches = call->out[0].data;
    for (int64_t i = 0, count = fr_shape_count(&call->in[0]->shape); i < count; i++) {
        FR_TRY(match_whole(&work, texts[i], call->scratch, &matches[i]));
    }
    return NULL;
}

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_BOOL);
    return fr_expect_dtype(node, 0, FR_STRINGS);
}

FR_OPERATOR(RegexFullMatch, 20, FR_INPUTS(1, 1), .flags = FR_OP_ELEMENTWISE, .types = types,
            .shapes = fr_shapes_like_input, .evaluate = evaluate, FR_ATTRIBUTES({"pattern", ATTR_STRING}));

// RegexFullMatch. ONNX's patterns are RE2's, which PCRE2 reads too; its automaton matcher never backtracks.
// The library is loaded on first use, so that only models with this operator need it.
#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "ops/rules.h"

#define LIBRARY "libpcre2-8.so.0"

// From PCRE2's stable binary interface.
#define OPTION_DOLLAR_ENDONLY 0x00000010u
#define OPTION_NO_AUTO_POSSESS 0x00004000u
#define OPTION_UTF 0x00080000u
#define OPTION_ANCHORED 0x80000000u
enum { NO_MATCH = -1, FIRST_UTF8_ERROR = -3, LAST_UTF8_ERROR = -23, WORKSPACE_TOO_SMALL = -43, NO_MEMORY = -48 };
enum { NO_MEMORY_TO_COMPILE = 121 };

static struct {
    void *(*general_context_create)(void *(*allocate)(size_t, void *), void (*release)(void *, void *), void *data);
    void *(*compile_context_create)(void *general);
    void *(*compile)(const char *pattern, size_t length, uint32_t options, int *error, size_t *offset, void *context);
    void *(*match_data_create)(uint32_t pairs, void *general);
    int (*dfa_match)(const void *code, const char *text, size_t length, size_t start, uint32_t options, void *match,
                     void *context, int *workspace, size_t workspace_size);
    size_t *(*get_ovector_pointer)(void *match);
    int (*get_error_message)(int error, char *buffer, size_t size);
    bool loaded;
} pcre;

static bool find(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    memcpy(function, (const void *)&symbol, sizeof symbol);
    return symbol != NULL;
}

static void load_library(void) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
#define FIND(name) find(library, "pcre2_" #name "_8", (void *)&pcre.name)
    pcre.loaded = library && FIND(general_context_create) && FIND(compile_context_create) && FIND(compile) &&
                  FIND(match_data_create) && FIND(dfa_match) && FIND(get_ovector_pointer) && FIND(get_error_message);
}

// PCRE2 takes all its memory from the call's scratch arena, so nothing of it needs freeing.
static void *allocate(size_t size, void *arena) {
    return fr_arena_alloc(arena, size, 1);
}

static void release(void *memory, void *arena) {
    (void)memory;
    (void)arena;
}

static fr_status pattern_error(int error, const char *pattern) {
    if (error == NO_MEMORY || error == NO_MEMORY_TO_COMPILE) return fr_out_of_memory();
    char message[200] = "";
    pcre.get_error_message(error, message, sizeof message);
    return fr_error(FERRULE_INVALID_MODEL, "pattern '%.100s': %s", pattern, message);
}

typedef struct matcher {
    const char *pattern;
    void *code, *match;
    int *workspace;
    size_t workspace_size;
} matcher;

static fr_status start_matcher(const fr_call *call, matcher *work) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_library);
    if (!pcre.loaded) return fr_error(FERRULE_UNAVAILABLE, "it needs " LIBRARY " (PCRE2), which is not installed");
    const fr_attribute *given = fr_node_attribute(call->node, "pattern", FR_ATTRIBUTE_STRING);
    *work = (matcher){.pattern = ferrule_node_string(call->node, "pattern", ""), .workspace_size = 1024};
    void *general = pcre.general_context_create(allocate, release, call->scratch);
    FR_NEED(general);
    void *context = pcre.compile_context_create(general);
    work->match = pcre.match_data_create(1, general);
    work->workspace = fr_arena_alloc(call->scratch, work->workspace_size, sizeof(int));
    FR_NEED(context && work->match && work->workspace);
    int error = 0;
    uint32_t options = OPTION_UTF | OPTION_ANCHORED | OPTION_DOLLAR_ENDONLY | OPTION_NO_AUTO_POSSESS;
    work->code =
        pcre.compile(work->pattern, given ? given->strings[0].length : 0, options, &error, &(size_t){0}, context);
    return work->code ? NULL : pattern_error(error, work->pattern);
}

static fr_status match_whole(matcher *work, fr_string text, fr_arena *arena, bool *matches) {
    int result;
    while ((result = pcre.dfa_match(work->code, text.length ? text.bytes : "", text.length, 0, 0, work->match, NULL,
                                    work->workspace, work->workspace_size)) == WORKSPACE_TOO_SMALL) {
        work->workspace_size *= 4;
        FR_NEED(work->workspace = fr_arena_alloc(arena, work->workspace_size, sizeof(int)));
    }
    // The longest match comes first. Text that is not UTF-8 matches nothing.
    *matches = result >= 0 && pcre.get_ovector_pointer(work->match)[1] == text.length;
    bool answered = result >= NO_MATCH || (result <= FIRST_UTF8_ERROR && result >= LAST_UTF8_ERROR);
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

const fr_op fr_regex_ops[] = {
    {.name = "RegexFullMatch",
     .since = 20,
     .min_inputs = 1,
     .max_inputs = 1,
     .flags = FR_OP_ELEMENTWISE,
     .types = types,
     .shapes = fr_shapes_like_input,
     .evaluate = evaluate},
    {0},
};

// The operators that apply regular expressions: RegexFullMatch, and com.microsoft's Tokenizer.
#include "base/utf8.h"
#include "ops/pattern.h"
#include "ops/rules.h"

// ---- RegexFullMatch ----

static fr_status match_table(const fr_node *node, fr_arena *arena, const void **table) {
    const fr_attribute *given = ferrule_node_find_attribute(node, "pattern", FERRULE_ATTRIBUTE_STRING);
    const fr_pattern *pattern;
    FR_TRY(fr_pattern_compile(given ? given->strings[0] : (fr_string){0}, true, arena, &pattern));
    *table = pattern;
    return NULL;
}

static fr_status match_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_BOOL);
    return fr_expect_dtype(node, 0, FR_STRINGS);
}

static fr_status match_evaluate(fr_call *call) {
    fr_matcher *matcher;
    FR_TRY(fr_matcher_create(call->scratch, &matcher));
    const fr_string *texts = call->in[0]->data;
    bool *matches = call->out[0].data;
    for (int64_t i = 0, count = fr_shape_count(&call->in[0]->shape); i < count; i++)
        FR_TRY(fr_match_whole(matcher, call->node->table, texts[i], &matches[i]));
    return NULL;
}

// ---- Tokenizer, which scikit-learn's text vectorisers are exported with ----

// With no patterns, each character is a token.
typedef struct tokenizer {
    const fr_pattern **patterns;
    size_t pattern_count;
    bool patterns_separate; // they match what lies between tokens, and are applied one after another
    bool marks_ends;
    int64_t least_characters;
    fr_string padding;
} tokenizer;

typedef struct tokenizing {
    const tokenizer *settings;
    fr_arena arena;
    fr_matcher *matcher;
    FR_LIST(fr_string) tokens; // of all texts
} tokenizing;

static fr_status tokenizer_table(const fr_node *node, fr_arena *arena, const void **table) {
    const fr_attribute *separators = ferrule_node_find_attribute(node, "separators", FERRULE_ATTRIBUTE_STRINGS);
    const fr_attribute *expression = ferrule_node_find_attribute(node, "tokenexp", FERRULE_ATTRIBUTE_STRING);
    const fr_attribute *padding = ferrule_node_find_attribute(node, "pad_value", FERRULE_ATTRIBUTE_STRING);
    FR_CHECK_MODEL(padding, "attribute 'pad_value' is missing");
    FR_CHECK_MODEL(separators ? separators->count : expression && expression->strings[0].length,
                   "it needs attribute 'separators' or 'tokenexp'");
    tokenizer *settings = fr_arena_alloc(arena, 1, sizeof *settings);
    FR_NEED(*table = settings);
    *settings = (tokenizer){.pattern_count = separators ? separators->count : 1,
                            .patterns_separate = separators,
                            .marks_ends = ferrule_node_int(node, "mark", 0),
                            .least_characters = ferrule_node_int(node, "mincharnum", 0),
                            .padding = padding->strings[0]};
    const fr_string *sources = (separators ? separators : expression)->strings;
    if (settings->pattern_count == 1 && !strcmp(sources[0].bytes, separators ? "" : ".")) settings->pattern_count = 0;
    FR_CHECK_MODEL(settings->least_characters == 1 || (settings->least_characters > 1 && settings->pattern_count),
                   "attribute 'mincharnum' must be positive, and 1 where each character is a token");
    FR_NEED(settings->patterns = fr_arena_alloc(arena, settings->pattern_count, sizeof *settings->patterns));
    for (size_t i = 0; i < settings->pattern_count; i++)
        FR_TRY(fr_pattern_compile(sources[i], false, arena, &settings->patterns[i]));
    return NULL;
}

static fr_status tokenizer_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    return fr_types_alike(node, FR_STRINGS);
}

static bool is_utf8(fr_string text) {
    for (size_t at = 0, used; at < text.length; at += used) {
        uint32_t character = (uint8_t)text.bytes[at];
        used = character < 0x80 ? 1 : fr_utf8_decode(text.bytes + at, text.length - at, &character);
        if (used == 1 && character == FR_UTF8_REPLACEMENT) return false;
    }
    return true;
}

// Where the character after the one at `at` starts, in valid UTF-8.
static size_t next_character(fr_string text, size_t at) {
    do at++;
    while (at < text.length && (text.bytes[at] & 0xC0) == 0x80);
    return at;
}

static bool is_long_enough(const tokenizer *settings, fr_string token) {
    int64_t characters = 0;
    for (size_t at = 0; at < token.length && characters < settings->least_characters; characters++)
        at = next_character(token, at);
    return characters == settings->least_characters;
}

static fr_status add_characters(tokenizing *work, fr_string text) {
    for (size_t at = 0, end; at < text.length; at = end) {
        end = next_character(text, at);
        FR_NEED(FR_PUSH(&work->arena, work->tokens, ((fr_string){text.bytes + at, end - at})));
    }
    return NULL;
}

static fr_status add_matches(tokenizing *work, fr_string text) {
    for (size_t at = 0; at < text.length;) {
        fr_string match;
        FR_TRY(fr_match_next(work->matcher, work->settings->patterns[0], text, at, &match));
        if (!match.bytes) break;
        at = (size_t)(match.bytes - text.bytes);
        bool is_token = is_long_enough(work->settings, match);
        if (is_token) FR_NEED(FR_PUSH(&work->arena, work->tokens, match));
        at = is_token ? at + match.length : next_character(text, at);
    }
    return NULL;
}

// Cuts the text at the matches of one separator. An empty match drops the character after it, as in ONNX Runtime.
static fr_status add_pieces(tokenizing *work, const fr_pattern *separator, fr_string text) {
    for (size_t at = 0; at < text.length;) {
        fr_string match;
        FR_TRY(fr_match_next(work->matcher, separator, text, at, &match));
        size_t end = match.bytes ? (size_t)(match.bytes - text.bytes) : text.length;
        fr_string piece = {text.bytes + at, end - at};
        if (is_long_enough(work->settings, piece)) FR_NEED(FR_PUSH(&work->arena, work->tokens, piece));
        at = match.length ? end + match.length : next_character(text, end);
    }
    return NULL;
}

static fr_status add_separated(tokenizing *work, fr_string text) {
    size_t first = work->tokens.count;
    FR_NEED(FR_PUSH(&work->arena, work->tokens, text));
    for (size_t round = 0; round < work->settings->pattern_count; round++) {
        size_t end = work->tokens.count;
        for (size_t i = first; i < end; i++)
            FR_TRY(add_pieces(work, work->settings->patterns[round], work->tokens.items[i]));
        memmove(work->tokens.items + first, work->tokens.items + end, (work->tokens.count - end) * sizeof(fr_string));
        work->tokens.count -= end - first;
    }
    return NULL;
}

static fr_status tokenize(tokenizing *work, const fr_tensor *input, ferrule_value **output) {
    const tokenizer *settings = work->settings;
    int64_t count = fr_shape_count(&input->shape), widest = 0;
    size_t *starts = fr_arena_alloc(&work->arena, (size_t)count + 1, sizeof *starts);
    FR_NEED(starts);
    FR_TRY(fr_matcher_create(&work->arena, &work->matcher));
    for (int64_t i = 0; i < count; i++) {
        fr_string text = ((const fr_string *)input->data)[i];
        FR_CHECK_INPUT(is_utf8(text), "text %lld is not valid UTF-8", (long long)i);
        FR_TRY((!settings->pattern_count      ? add_characters
                : settings->patterns_separate ? add_separated
                                              : add_matches)(work, text));
        starts[i + 1] = work->tokens.count;
        widest = fr_max(widest, (int64_t)(starts[i + 1] - starts[i]));
    }
    if (widest && settings->marks_ends) widest += 2;
    fr_shape shape = input->shape;
    FR_TRY(fr_shape_append(&shape, widest));
    FR_TRY(fr_value_create(FERRULE_STRING, &shape, output));
    fr_string *next = (*output)->tensor.data;
    for (int64_t i = 0; i < count && widest; i++) {
        const fr_string *row_end = next + widest;
        if (settings->marks_ends) *next++ = (fr_string){"\x02", 1};
        for (size_t token = starts[i]; token < starts[i + 1]; token++) *next++ = work->tokens.items[token];
        if (settings->marks_ends) *next++ = (fr_string){"\x03", 1};
        while (next < row_end) *next++ = settings->padding;
    }
    return fr_value_own_strings(*output);
}

static fr_status tokenizer_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const fr_tensor *input = &inputs[0]->tensor;
    FR_CHECK_INPUT(input->shape.rank == 1 || input->shape.rank == 2, "the input must be [C] or [N, C], not %s",
                   fr_shape_text(&input->shape).chars);
    tokenizing work = {.settings = node->table};
    fr_status status = tokenize(&work, input, &outputs[0]);
    fr_arena_free(&work.arena);
    return status;
}

FR_OPERATOR(RegexFullMatch, 20, FR_INPUTS(1, 1), .flags = FR_OP_ELEMENTWISE, .tabulate = match_table,
            .types = match_types, .shapes = fr_shapes_like_input, .evaluate = match_evaluate,
            FR_ATTRIBUTES({"pattern", ATTR_STRING}));
FR_OPERATOR(MS_Tokenizer, 1, FR_INPUTS(1, 1), .tabulate = tokenizer_table, .types = tokenizer_types,
            .evaluate_values = tokenizer_values,
            FR_ATTRIBUTES({"mark", ATTR_INT}, {"mincharnum", ATTR_INT}, {"pad_value", ATTR_STRING},
                          {"separators", ATTR_STRINGS}, {"tokenexp", ATTR_STRING}));

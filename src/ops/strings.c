// Operators on UTF-8 strings: StringConcat, StringSplit and StringNormalizer.
#include <locale.h>
#include <wchar.h>
#include <wctype.h>

#include "base/map.h"
#include "ops/loops.h"
#include "ops/rules.h"

static fr_status string_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(fr_types_alike(node, FR_STRINGS));
    fr_set_output_dtype(node, 1, FERRULE_INT64);
    return NULL;
}

// ---- StringConcat ----

static fr_status concat_evaluate(fr_call *call) {
    const fr_shape *shape = &call->out[0].shape;
    const fr_string *heads = call->in[0]->data, *tails = call->in[1]->data;
    fr_string *joined = call->out[0].data;
    int64_t strides[2][FR_MAX_RANK];
    for (int k = 0; k < 2; k++) fr_broadcast_strides(&call->in[k]->shape, shape, strides[k]);
    fr_walk walk;
    for (fr_walk_start(&walk, shape, strides, 2, 1); walk.length > 0; fr_walk_next(&walk)) {
        fr_string head = heads[walk.offset[0]], tail = tails[walk.offset[1]];
        char *bytes = fr_arena_alloc(call->scratch, head.length + tail.length + 1, 1);
        FR_NEED(bytes);
        if (head.length) memcpy(bytes, head.bytes, head.length);
        if (tail.length) memcpy(bytes + head.length, tail.bytes, tail.length);
        joined[walk.position] = (fr_string){bytes, head.length + tail.length};
    }
    return NULL;
}

// ---- StringSplit ----

static bool is_space(char c) {
    return c == ' ' || (c >= '\t' && c <= '\r');
}

// These two cut a text at no more than `cuts` places, and count the parts. They write them unless `parts` is NULL.
static int64_t split_at_spaces(fr_string text, int64_t cuts, fr_string *parts) {
    size_t start = 0, end = text.length;
    while (end > 0 && is_space(text.bytes[end - 1])) end--;
    int64_t count = 0;
    for (; start < end; count++) {
        while (is_space(text.bytes[start])) start++;
        size_t stop = count == cuts ? end : start;
        while (stop < end && !is_space(text.bytes[stop])) stop++;
        if (parts) parts[count] = (fr_string){text.bytes + start, stop - start};
        start = stop;
    }
    return count;
}

static int64_t split_at_delimiter(fr_string text, fr_string delimiter, int64_t cuts, fr_string *parts) {
    if (text.length == 0) return 0;
    const char *start = text.bytes, *end = start + text.length;
    for (int64_t count = 0;; count++) {
        const char *stop =
            count == cuts ? NULL : memmem(start, (size_t)(end - start), delimiter.bytes, delimiter.length);
        if (parts) parts[count] = (fr_string){start, (size_t)((stop ? stop : end) - start)};
        if (!stop) return count + 1;
        start = stop + delimiter.length;
    }
}

static int64_t split_text(const fr_node *node, fr_string text, fr_string *parts) {
    const fr_attribute *delimiter = ferrule_node_find_attribute(node, "delimiter", FERRULE_ATTRIBUTE_STRING);
    int64_t cuts = ferrule_node_int(node, "maxsplit", -1);
    if (!delimiter || delimiter->strings[0].length == 0) return split_at_spaces(text, cuts, parts);
    return split_at_delimiter(text, delimiter->strings[0], cuts, parts);
}

static fr_status split_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const fr_string *texts = inputs[0]->tensor.data;
    fr_shape shape = inputs[0]->tensor.shape;
    int64_t count = fr_shape_count(&shape), widest = 0, *counts = NULL;
    if (fr_node_output(node, 1)) {
        FR_TRY(fr_value_create(FERRULE_INT64, &shape, &outputs[1]));
        counts = outputs[1]->tensor.data;
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t parts = split_text(node, texts[i], NULL);
        widest = fr_max(widest, parts);
        if (counts) counts[i] = parts;
    }
    if (!node->outputs[0]) return NULL;
    FR_TRY(fr_shape_append(&shape, widest));
    FR_TRY(fr_value_create(FERRULE_STRING, &shape, &outputs[0]));
    for (int64_t i = 0; i < count; i++) split_text(node, texts[i], fr_element_at(&outputs[0]->tensor, i * widest));
    return fr_value_own_strings(outputs[0]);
}

// ---- StringNormalizer ----

enum { KEEP_CASE, LOWER_CASE, UPPER_CASE };

typedef struct normalizer {
    int action, comparison; // the case that results, and the case in which words are compared
    fr_map stop_words;
    fr_arena arena;
} normalizer;

// Follows the thread's locale. Bytes that are not characters in it stay as they are.
static fr_status change_case(fr_string *text, int action, fr_arena *arena) {
    enum { LONGEST_CHARACTER = 6 };
    if (action == KEEP_CASE || text->length == 0) return NULL;
    char *changed = fr_arena_alloc(arena, text->length, LONGEST_CHARACTER);
    FR_NEED(changed);
    size_t length = 0;
    for (size_t at = 0, used; at < text->length; at += used) {
        wchar_t character;
        size_t written = (size_t)-1;
        used = mbrtowc(&character, text->bytes + at, text->length - at, &(mbstate_t){0});
        if (used > 0 && used <= LONGEST_CHARACTER) {
            wint_t mapped = action == LOWER_CASE ? towlower((wint_t)character) : towupper((wint_t)character);
            written = wcrtomb(changed + length, (wchar_t)mapped, &(mbstate_t){0});
        }
        if (written == (size_t)-1) {
            changed[length] = text->bytes[at];
            used = written = 1;
        }
        length += written;
    }
    *text = (fr_string){changed, length};
    return NULL;
}

static fr_status word_key(normalizer *work, fr_string word, fr_key *key) {
    FR_TRY(change_case(&word, work->comparison, &work->arena));
    *key = fr_key_bytes((fr_key){0}, word.length ? word.bytes : "", word.length);
    return NULL;
}

static fr_status normalize(const fr_node *node, const fr_tensor *input, normalizer *work, ferrule_value **output) {
    const fr_attribute *stop_words = ferrule_node_find_attribute(node, "stopwords", FERRULE_ATTRIBUTE_STRINGS);
    fr_key key;
    for (size_t i = 0; stop_words && i < stop_words->count; i++) {
        FR_TRY(word_key(work, stop_words->strings[i], &key));
        FR_NEED(fr_map_put(&work->stop_words, key, work));
    }
    int64_t count = fr_shape_count(&input->shape), kept = 0;
    fr_string *words = fr_arena_alloc(&work->arena, (size_t)count + 1, sizeof *words);
    FR_NEED(words);
    for (int64_t i = 0; i < count; i++) {
        fr_string word = ((const fr_string *)input->data)[i];
        FR_TRY(word_key(work, word, &key));
        if (fr_map_get(&work->stop_words, key)) continue;
        FR_TRY(change_case(&word, work->action, &work->arena));
        words[kept++] = word;
    }
    fr_tensor result = {FERRULE_STRING, input->shape, words};
    result.shape.dims[result.shape.rank - 1] = fr_max(kept, 1); // if nothing is left, one empty string
    return fr_value_from_tensor(&result, output);
}

static fr_status action_of(const fr_node *node, int *action) {
    return FR_CHOICE(node, "case_change_action", action, "NONE", "LOWER", "UPPER");
}

// Whether a name such as "de_DE.UTF-8" is that of a locale with Unicode's own case mapping. Those with a dotless i
// have another.
static bool has_usual_case(const char *locale) {
    static const char *const dotless[] = {"az", "crh", "ku", "tr", "tt"};
    size_t length = strcspn(locale, "_-.@");
    if (!*locale || !strcmp(locale, "POSIX") || (length == 1 && *locale == 'C')) return true;
    for (size_t i = 0; i < FR_COUNT_OF(dotless); i++) {
        if (strlen(dotless[i]) == length && !strncmp(locale, dotless[i], length)) return false;
    }
    return length >= 2 && length <= 3 && strspn(locale, "abcdefghijklmnopqrstuvwxyz") == length;
}

static fr_status normalizer_types(fr_node *node, fr_arena *arena) {
    const char *locale = ferrule_node_string(node, "locale", "");
    FR_CHECK_SUPPORT(has_usual_case(locale), "attribute 'locale' is '%.60s', which is not supported", locale);
    FR_TRY(action_of(node, &(int){0}));
    return string_types(node, arena);
}

static fr_status normalizer_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const fr_shape *shape = &inputs[0]->tensor.shape;
    FR_CHECK_INPUT(shape->rank == 1 || (shape->rank == 2 && shape->dims[0] == 1),
                   "the input must be [C] or [1, C], not %s", fr_shape_text(shape).chars);
    normalizer work = {.comparison = ferrule_node_int(node, "is_case_sensitive", 0) ? KEEP_CASE : LOWER_CASE};
    FR_TRY(action_of(node, &work.action));

    // Unicode's own case mapping, which needs no locale to be installed, so that every machine agrees.
    locale_t unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!unicode) return fr_error(FERRULE_UNAVAILABLE, "the system has no C.UTF-8 locale");
    locale_t previous = uselocale(unicode);
    fr_status status = normalize(node, &inputs[0]->tensor, &work, &outputs[0]);
    uselocale(previous);
    freelocale(unicode);
    fr_map_free(&work.stop_words);
    fr_arena_free(&work.arena);
    return status;
}

FR_OPERATOR(StringConcat, 20, FR_INPUTS(2, 2), .flags = FR_OP_ELEMENTWISE, .types = string_types,
            .shapes = fr_shapes_broadcast, .evaluate = concat_evaluate);
FR_OPERATOR(StringSplit, 20, FR_INPUTS(1, 1), .max_outputs = 2, .types = string_types, .evaluate_values = split_values,
            FR_ATTRIBUTES({"delimiter", ATTR_STRING}, {"maxsplit", ATTR_INT}));
FR_OPERATOR(StringNormalizer, 10, FR_INPUTS(1, 1), .types = normalizer_types, .evaluate_values = normalizer_values,
            FR_ATTRIBUTES({"case_change_action", ATTR_STRING}, {"is_case_sensitive", ATTR_SWITCH},
                          {"locale", ATTR_STRING}, {"stopwords", ATTR_STRINGS}));

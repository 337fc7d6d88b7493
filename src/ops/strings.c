// Operators on UTF-8 strings: StringConcat, StringSplit and StringNormalizer.
#include <locale.h>
#include <pthread.h>
#include <wctype.h>

#include "base/utf8.h"
#include "ops/dictionary.h"
#include "ops/guesses.h"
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
    for (fr_walk_start(&walk, shape, strides, 2, FR_RUN); walk.length > 0; fr_walk_next(&walk)) {
        const fr_string *head = heads + walk.offset[0], *tail = tails + walk.offset[1];
        size_t total = 0;
        for (int64_t i = 0; i < walk.length; i++)
            total += head[i * walk.step[0]].length + tail[i * walk.step[1]].length;
        char *next = fr_arena_alloc(call->scratch, total, 1);
        FR_NEED(next);
        for (int64_t i = 0; i < walk.length; i++) {
            fr_string first = head[i * walk.step[0]], second = tail[i * walk.step[1]];
            if (first.length) memcpy(next, first.bytes, first.length);
            if (second.length) memcpy(next + first.length, second.bytes, second.length);
            joined[walk.position + i] = (fr_string){next, first.length + second.length};
            next += first.length + second.length;
        }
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

static int64_t split_text(fr_string text, fr_string delimiter, int64_t cuts, fr_string *parts) {
    return delimiter.length ? split_at_delimiter(text, delimiter, cuts, parts) : split_at_spaces(text, cuts, parts);
}

static fr_status split_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const fr_attribute *given = ferrule_node_find_attribute(node, "delimiter", FERRULE_ATTRIBUTE_STRING);
    fr_string delimiter = given ? given->strings[0] : (fr_string){0};
    int64_t cuts = ferrule_node_int(node, "maxsplit", -1);
    const fr_string *texts = inputs[0]->tensor.data;
    fr_shape shape = inputs[0]->tensor.shape;
    int64_t count = fr_shape_count(&shape), widest = 0, *counts = NULL;
    if (fr_node_output(node, 1)) {
        FR_TRY(fr_value_create(FERRULE_INT64, &shape, &outputs[1]));
        counts = outputs[1]->tensor.data;
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t parts = split_text(texts[i], delimiter, cuts, NULL);
        widest = fr_max(widest, parts);
        if (counts) counts[i] = parts;
    }
    if (!node->outputs[0]) return NULL;
    FR_TRY(fr_shape_append(&shape, widest));
    FR_TRY(fr_value_create(FERRULE_STRING, &shape, &outputs[0]));
    for (int64_t i = 0; i < count; i++)
        split_text(texts[i], delimiter, cuts, fr_element_at(&outputs[0]->tensor, i * widest));
    return fr_value_own_strings(outputs[0]);
}

// ---- StringNormalizer ----

enum { KEEP_CASE, LOWER_CASE, UPPER_CASE };

typedef struct normalizer {
    int action, comparison; // the case that results, and the case in which words are compared
    bool has_stop_words;
    fr_dictionary stop_words;
} normalizer;

// It has Unicode's own case mapping and needs no locale to be installed, so that every machine agrees.
static locale_t unicode;

static void open_unicode(void) {
    unicode = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
}

// Bytes that are not UTF-8 stay as they are.
static fr_status change_unicode_case(fr_string *text, int action, fr_arena *arena) {
    enum { MOST_GROWTH = 2 }; // a character of two bytes may get three or four
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_unicode);
    if (!unicode) return fr_error(FERRULE_UNAVAILABLE, "the system has no C.UTF-8 locale");
    char *changed = fr_arena_alloc(arena, text->length + 2, MOST_GROWTH);
    FR_NEED(changed);
    size_t length = 0;
    for (size_t at = 0, used; at < text->length; at += used) {
        uint32_t character;
        used = fr_utf8_decode(text->bytes + at, text->length - at, &character);
        if (used == 1 && character == FR_UTF8_REPLACEMENT) {
            changed[length++] = text->bytes[at];
            continue;
        }
        character = action == LOWER_CASE ? towlower_l(character, unicode) : towupper_l(character, unicode);
        length += fr_utf8_encode(character, changed + length);
    }
    *text = (fr_string){changed, length};
    return NULL;
}

static fr_status change_case(fr_string *text, int action, fr_arena *arena) {
    if (action == KEEP_CASE || text->length == 0) return NULL;
    char *changed = fr_arena_string(arena, text->bytes, text->length);
    FR_NEED(changed);
    uint8_t first = action == LOWER_CASE ? 'A' : 'a', all_bits = 0;
    for (size_t i = 0, length = text->length; i < length; i++) {
        uint8_t byte = (uint8_t)changed[i];
        all_bits |= byte;
        changed[i] = (char)(byte ^ ((uint8_t)(byte - first) < 26 ? 'a' - 'A' : 0));
    }
    if (all_bits & 0x80) return change_unicode_case(text, action, arena);
    text->bytes = changed;
    return NULL;
}

static fr_status normalize(const normalizer *table, const fr_tensor *input, fr_arena *arena, ferrule_value **output) {
    int64_t count = fr_shape_count(&input->shape), kept = 0;
    fr_string *words = fr_arena_alloc(arena, (size_t)count + 1, sizeof *words);
    FR_NEED(words);
    for (int64_t i = 0; i < count; i++) {
        fr_string word = ((const fr_string *)input->data)[i], compared = word;
        if (table->has_stop_words) {
            FR_TRY(change_case(&compared, table->comparison, arena));
            if (fr_dictionary_find_string(&table->stop_words, compared) != FR_NO_ENTRY) continue;
        }
        if (table->has_stop_words && table->action == table->comparison)
            word = compared;
        else
            FR_TRY(change_case(&word, table->action, arena));
        words[kept++] = word;
    }
    fr_tensor result = {FERRULE_STRING, input->shape, words};
    result.shape.dims[result.shape.rank - 1] = fr_max(kept, 1); // if nothing is left, one empty string
    return fr_value_from_tensor(&result, output);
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

static fr_status normalizer_table(const fr_node *node, fr_arena *arena, const void **result) {
    const char *locale = ferrule_node_string(node, "locale", "");
    FR_CHECK_SUPPORT(has_usual_case(locale), "attribute 'locale' is '%.60s', which is not supported", locale);
    normalizer *table = fr_arena_alloc(arena, 1, sizeof *table);
    FR_NEED(*result = table);
    FR_TRY(FR_CHOICE(node, "case_change_action", &table->action, "NONE", "LOWER", "UPPER"));
    table->comparison = ferrule_node_int(node, "is_case_sensitive", 0) ? KEEP_CASE : LOWER_CASE;
    const fr_attribute *stop_words = ferrule_node_find_attribute(node, "stopwords", FERRULE_ATTRIBUTE_STRINGS);
    table->has_stop_words = stop_words && stop_words->count;
    if (!table->has_stop_words) return NULL;
    FR_TRY(fr_dictionary_create(arena, (int64_t)stop_words->count, true, &table->stop_words));
    for (size_t i = 0; i < stop_words->count; i++) {
        fr_string word = stop_words->strings[i];
        FR_TRY(change_case(&word, table->comparison, arena));
        fr_dictionary_add_string(&table->stop_words, word, 0);
    }
    return NULL;
}

static fr_status normalizer_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    const fr_shape *shape = &inputs[0]->tensor.shape;
    FR_CHECK_INPUT(shape->rank == 1 || (shape->rank == 2 && shape->dims[0] == 1),
                   "the input must be [C] or [1, C], not %s", fr_shape_text(shape).chars);
    fr_arena arena = {0};
    fr_status status = normalize(node->table, &inputs[0]->tensor, &arena, &outputs[0]);
    fr_arena_free(&arena);
    return status;
}

FR_OPERATOR(StringConcat, 20, FR_INPUTS(2, 2), .flags = FR_OP_ELEMENTWISE, .types = string_types,
            .shapes = fr_shapes_broadcast, .evaluate = concat_evaluate);
FR_OPERATOR(StringSplit, 20, FR_INPUTS(1, 1), .max_outputs = 2, .types = string_types, .guess_shape = fr_guess_new_axis,
            .evaluate_values = split_values, FR_ATTRIBUTES({"delimiter", ATTR_STRING}, {"maxsplit", ATTR_INT}));
FR_OPERATOR(StringNormalizer, 10, FR_INPUTS(1, 1), .tabulate = normalizer_table, .types = string_types,
            .guess_shape = fr_guess_same_rank, .evaluate_values = normalizer_values,
            FR_ATTRIBUTES({"case_change_action", ATTR_STRING}, {"is_case_sensitive", ATTR_SWITCH},
                          {"locale", ATTR_STRING}, {"stopwords", ATTR_STRINGS}));

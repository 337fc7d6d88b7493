#include "arguments.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "feed.h"
#include "formats/file.h"

#define MAX_COUNT 1e15

const flag common_flags[] = {
    {"verbose", 'v', NULL, "Log what the library does; twice for more"},
    {"help", 'h', NULL, "Show this help"},
    {0},
};

typedef struct parser {
    const command *chosen;
    const flag **flags; // every one that the command takes
    size_t flag_count;
    char **words;
    arguments result;
} parser;

static _Noreturn void refuse(const parser *state, const char *problem) {
    fail(EXIT_USAGE, "%s; see 'ferrule %s --help'", problem, state->chosen->name);
}

const char *option_flag_name(const char *option) {
    char *name = text_of("%s", option);
    for (char *c = name; (c = strchr(c, '_'));) *c = '-';
    return name;
}

static const ferrule_option_info *find_option(const char *name) {
    const ferrule_option_info *option;
    for (size_t i = 0; (option = ferrule_option_at(i)); i++)
        if (!strcmp(option_flag_name(option->name), option_flag_name(name))) return option;
    return NULL;
}

static bool is_switch(const ferrule_option_info *option) {
    return option && !strcmp(option->syntax, "BOOL");
}

static const char *take_value(parser *state, const char *name, const char *attached) {
    if (attached) return attached;
    if (!*state->words || !strncmp(*state->words, "--", 2)) refuse(state, text_of("--%s needs a value", name));
    return *state->words++;
}

static void take_flag(parser *state, const flag *known, const char *attached) {
    if (!known->syntax && attached) refuse(state, text_of("--%s takes no value", known->name));
    given_flag given = {known->name, known->syntax ? take_value(state, known->name, attached) : ""};
    APPEND(state->result.flags, state->result.flag_count, given);
}

static void set_option(parser *state, const char *name, const char *value) {
    ferrule_status *status = ferrule_options_set(state->result.options, name, value);
    if (status) fail(EXIT_USAGE, "%s", ferrule_status_message(status));
}

static _Noreturn void refuse_unknown(const parser *state, const char *name) {
    const char **names = NULL;
    size_t count = 0;
    for (size_t i = 0; i < state->flag_count; i++) APPEND(names, count, state->flags[i]->name);
    for (size_t i = 0; ferrule_option_at(i); i++) APPEND(names, count, option_flag_name(ferrule_option_at(i)->name));
    refuse(state, text_of("unknown flag --%s%s", name, suggest(name, "--", names, count)));
}

static void take_long_flag(parser *state, const char *word) {
    const char *equals = strchr(word, '='), *attached = equals ? equals + 1 : NULL;
    const char *name = equals ? text_of("%.*s", (int)(equals - word), word) : word;
    for (size_t i = 0; i < state->flag_count; i++) {
        if (strcmp(state->flags[i]->name, option_flag_name(name)) != 0) continue;
        take_flag(state, state->flags[i], attached);
        return;
    }
    const ferrule_option_info *option = find_option(name);
    const ferrule_option_info *negated = strncmp(name, "no-", 3) ? NULL : find_option(name + 3);
    if (is_switch(option))
        set_option(state, option->name, attached ? attached : "true");
    else if (is_switch(negated) && !attached)
        set_option(state, negated->name, "false");
    else if (option)
        set_option(state, option->name, take_value(state, name, attached));
    else if (strchr(name, '.'))
        set_option(state, name, take_value(state, name, attached));
    else
        refuse_unknown(state, name);
}

static void take_letters(parser *state, const char *letters) {
    for (const char *letter = letters; *letter; letter++) {
        const flag *known = NULL;
        for (size_t i = 0; i < state->flag_count; i++)
            if (state->flags[i]->letter == *letter) known = state->flags[i];
        if (!known) refuse(state, text_of("unknown flag -%s", letters));
        take_flag(state, known, known->syntax && letter[1] ? letter + 1 : NULL);
        if (known->syntax) return;
    }
}

static void check_operands(const parser *state) {
    const command *chosen = state->chosen;
    if (state->result.operand_count < chosen->min_operands)
        refuse(state, text_of("usage: ferrule %s %s", chosen->name, chosen->operands));
    if (state->result.operand_count > chosen->max_operands)
        refuse(state, text_of("unexpected argument '%s'%s", state->result.operands[chosen->max_operands],
                              chosen->takes_inputs ? " (an input file needs -i before it)" : ""));
}

arguments arguments_parse(const command *chosen, char **words) {
    parser state = {.chosen = chosen, .words = words};
    const flag *lists[] = {chosen->flags, chosen->takes_inputs ? feed_flags : NULL, common_flags};
    for (size_t i = 0; i < FR_COUNT_OF(lists); i++)
        for (const flag *each = lists[i]; each && each->name; each++) APPEND(state.flags, state.flag_count, each);
    check(ferrule_options_create(&state.result.options));
    if (chosen->is_elsewhere) {
        for (; *state.words && strcmp(*state.words, "--") != 0; state.words++)
            if (!strcmp(*state.words, "--help") || !strcmp(*state.words, "-h")) take_letters(&state, "h");
        return state.result;
    }
    for (bool only_operands = false; *state.words;) {
        const char *word = *state.words++;
        if (only_operands || word[0] != '-' || !word[1])
            APPEND(state.result.operands, state.result.operand_count, word);
        else if (!strcmp(word, "--"))
            only_operands = true;
        else if (word[1] == '-')
            take_long_flag(&state, word + 2);
        else
            take_letters(&state, word + 1);
    }
    if (!flag_value(&state.result, "help")) check_operands(&state);
    return state.result;
}

// ---- Reading what was given ----

const char *flag_next(const arguments *args, const char *name, size_t *position) {
    while (*position < args->flag_count) {
        const given_flag *given = &args->flags[(*position)++];
        if (!strcmp(given->name, name)) return given->value;
    }
    return NULL;
}

const char *flag_value(const arguments *args, const char *name) {
    const char *last = NULL;
    size_t position = 0;
    for (const char *value; (value = flag_next(args, name, &position));) last = value;
    return last;
}

double flag_number(const arguments *args, const char *name, double otherwise, double min, double max) {
    const char *text = flag_value(args, name);
    if (!text) return otherwise;
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || isnan(value)) fail(EXIT_USAGE, "--%s takes a number, not '%s'", name, text);
    if (value < min) fail(EXIT_USAGE, "--%s is at least %g, not %s", name, min, text);
    if (value > max) fail(EXIT_USAGE, "--%s is at most %g, not %s", name, max, text);
    return value;
}

size_t flag_count(const arguments *args, const char *name, size_t otherwise, size_t min) {
    if (!flag_value(args, name)) return otherwise;
    double value = flag_number(args, name, 0, (double)min, MAX_COUNT);
    if (value != floor(value)) fail(EXIT_USAGE, "--%s takes a whole number, not %s", name, flag_value(args, name));
    return (size_t)value;
}

int parse_sizes(const char *text, int64_t sizes[MAX_RANK]) {
    int count = 0;
    text += strspn(text, "[( ");
    while (isdigit((unsigned char)*text) && count < MAX_RANK) {
        char *end;
        errno = 0;
        sizes[count++] = strtoll(text, &end, 10);
        if (errno) return -1;
        text = end + strspn(end, " ");
        if (*text && strchr("xX,", *text)) text += 1 + strspn(text + 1, " ");
    }
    return text[strspn(text, "]) ")] ? -1 : count;
}

ferrule_session *open_model(const arguments *args) {
    ferrule_session *session = NULL;
    check(ferrule_session_open(NULL, args->operands[0], args->options, &session));
    return session;
}

ferrule_session *open_unsupported(const arguments *args) {
    ferrule_session *session = NULL;
    check(ferrule_options_set(args->options, "allow_unsupported", "true"));
    check(ferrule_options_set(args->options, "require_full", "false"));
    ferrule_status_free(ferrule_session_open(NULL, args->operands[0], args->options, &session));
    return session;
}

const char *output_path(const arguments *args, const char *name) {
    const char *path = flag_value(args, name);
    if (!path) return NULL;
    if (!*path) fail(EXIT_USAGE, "--%s needs a file name", name);
    bool is_read = false;
    for (size_t i = 0; i < args->operand_count; i++) is_read |= file_is_same(path, args->operands[i]);
    size_t position = 0;
    for (const char *input; (input = flag_next(args, "input", &position));) {
        const char *equals = strchr(input, '=');
        is_read |= file_is_same(path, input) || (equals && file_is_same(path, equals + 1));
    }
    if (is_read) fail(EXIT_USAGE, "--%s would overwrite %s, which this command reads", name, path);
    return path;
}

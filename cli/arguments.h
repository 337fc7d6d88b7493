// The command line. Each command describes itself as data, which drives both parsing and help.
#ifndef FR_CLI_ARGUMENTS_H
#define FR_CLI_ARGUMENTS_H

#include "terminal.h"

typedef struct flag {
    const char *name;   // without its dashes; NULL ends a list
    char letter;        // or 0
    const char *syntax; // of its value; NULL if it takes none
    const char *help;
} flag;

typedef struct given_flag {
    const char *name, *value;
} given_flag;

typedef struct arguments {
    const char **operands;
    size_t operand_count;
    given_flag *flags; // the command's own, in the order given
    size_t flag_count;
    ferrule_options *options;
} arguments;

typedef struct command {
    const char *name;
    const char *operands; // "MODEL"
    size_t min_operands, max_operands;
    const char *summary;
    const char *description;
    const flag *flags;
    bool takes_inputs;   // the flags of feed.h too
    bool is_elsewhere;   // another program knows its flags, so they are not parsed
    const char *options; // the library options that its help lists, as in " threads device "
    const char *examples;
    exit_code (*run)(const arguments *args);
} command;

extern const flag common_flags[];

// Does not return if the command line is wrong. `words` follow the command's name, and end with NULL.
arguments arguments_parse(const command *chosen, char **words);
// Returns the name of the flag that sets a library option, without its leading dashes.
const char *option_flag_name(const char *option);

// Returns the flag's last value, "" if it takes none, or NULL if it was not given.
const char *flag_value(const arguments *args, const char *name);
// Returns each of the flag's values in turn, and then NULL. `position` starts at 0.
const char *flag_next(const arguments *args, const char *name, size_t *position);
double flag_number(const arguments *args, const char *name, double otherwise, double min, double max);
size_t flag_count(const arguments *args, const char *name, size_t otherwise, size_t min);

// Parses sizes such as "1x3x224x224", "1,3,224,224" or "[1, 3]". Returns how many there are, or -1 for any other text.
int parse_sizes(const char *text, int64_t sizes[MAX_RANK]);

// Opens the model that the first operand names.
ferrule_session *open_model(const arguments *args);
// Opens it although no backend can run some of its nodes, or `require_full` is not met. Returns NULL if something else
// is in the way.
ferrule_session *open_unsupported(const arguments *args);
// Returns the path that the flag gives, or NULL. Exits if writing there would destroy the model or an input.
const char *output_path(const arguments *args, const char *name);

// The name that --shape and --range know a dynamic dimension by; NULL if it is fixed or has none.
static inline const char *dim_name(const ferrule_port *port, int axis) {
    return port->dims[axis] < 0 && port->dim_names ? port->dim_names[axis] : NULL;
}

#endif

// A model's inputs, from files and flags.
#ifndef FR_CLI_FEED_H
#define FR_CLI_FEED_H

#include "arguments.h"

typedef struct feed_input {
    const ferrule_port *port;
    bool has_default;     // in the model
    ferrule_value *value; // NULL until something gives it
    const char *origin;   // a file's name, "random" and so on
} feed_input;

typedef struct feed {
    feed_input *inputs; // all that the model takes
    size_t input_count;
    const char **input_names;
    // The inputs that have a value, as the arrays that ferrule_session_run takes.
    const char **names;
    ferrule_value **values;
    size_t count;
} feed;

extern const flag feed_flags[];

// Gathers what the flags of `feed_flags` give. `sample`, if not NULL, stands in for the values of --input.
feed feed_gather(ferrule_session *session, const arguments *args, const char *sample);
void feed_print(const feed *given);
void feed_release(feed *given);

// ---- Shared by feed.c, feed_files.c and feed_generated.c ----

feed_input *feed_find(const feed *given, const char *name);
// Like feed_find, but exits with an error if there is no such input.
feed_input *feed_require(const feed *given, const char *name);
// Converts `tensor` to the input's type and assigns it. Takes ownership of `tensor`.
void feed_assign(feed_input *input, ferrule_value *tensor, const char *origin);
// `source` is [NAME=]FILE.
void feed_from_file(const feed *given, const arguments *args, const char *source);
// Fills the inputs that --shape and --fill name, and with `all` every other that needs a value.
void feed_generate(const feed *given, const arguments *args, bool all);

#endif

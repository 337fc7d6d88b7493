// The declaration of an option. The session's own are in session/options.c, and a built-in backend declares those that
// only it reads.
#ifndef FR_BASE_OPTION_H
#define FR_BASE_OPTION_H

#include "base/settings.h"
#include "base/status.h"

// Whether the option is part of the cache keys of engines on disk and in bundles. It must be if it changes what an
// engine computes or how. One that only moves nodes between segments need not be, since a key covers its segment's
// graph.
typedef enum fr_keying { FR_IN_CACHE_KEYS = 1, FR_NOT_IN_CACHE_KEYS } fr_keying;

// Stores what `text` means in `field`, with any strings in the settings' arena.
typedef fr_status fr_option_parser(const fr_option *option, const char *text, fr_settings *settings, void *field);

struct fr_option {
    ferrule_option_info info;
    fr_keying keying;
    fr_option_parser *parse;
    size_t offset;       // of its field in fr_settings; a backend's option has none
    const char *initial; // NULL leaves the value zero
    bool portable;       // bundles store it: it says how to run the model, not where files are or what this machine has
};

// Fills in the first fields of an fr_option. `keying` is an argument so that no option can forget it.
#define FR_OPTION(name, keying, syntax, default_text, help) \
    {sizeof(ferrule_option_info), name, syntax, default_text, help}, keying

// The parsers, each with the type of the field that it writes. An option that enters cache keys, or that belongs to a
// backend, must be a bool, an enum or a choice.
fr_option_parser fr_parse_bool;                                     // bool
fr_option_parser fr_parse_enum;                                     // the index among "a|b|c" in its syntax
fr_option_parser fr_parse_choice, fr_parse_folder, fr_parse_device; // const char *
fr_option_parser fr_parse_threads;                                  // int
fr_option_parser fr_parse_count, fr_parse_positive, fr_parse_bytes, fr_parse_batch_split; // int64_t
fr_option_parser fr_parse_seconds;                                                        // int64_t, in nanoseconds
fr_option_parser fr_parse_names;                                                          // fr_name_list
fr_option_parser fr_parse_pairs, fr_parse_axes;                                           // fr_setting_list

// The value of a bool, an enum or a choice as a number, which is the same for all its spellings.
fr_status fr_option_number(const fr_option *option, const char *text, int *number);
// Returns that number for a backend's option, or 0 if the settings lack the option.
int fr_backend_option(const fr_settings *settings, const fr_option *option);

#endif

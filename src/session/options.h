// The table of options, and how a session's settings follow from it.
#ifndef FR_SESSION_OPTIONS_H
#define FR_SESSION_OPTIONS_H

#include "base/settings.h"
#include "base/status.h"

// Takes each option from `options`, else the environment, else `stored`, else its default. Either may be NULL.
// `stored` comes from a file, so what is unknown, invalid or not portable in it is skipped. On failure there is
// nothing to free.
fr_status fr_settings_resolve(const ferrule_options *options, const fr_setting_list *stored, fr_settings *settings);
void fr_settings_free(fr_settings *settings);
// The text that `options`, which may be NULL, or else the environment gives an option of the table; NULL if neither
// does.
const char *fr_option_named(const ferrule_options *options, const char *name);

#endif

// The profile that --range flags state.
#ifndef FR_CLI_RANGES_H
#define FR_CLI_RANGES_H

#include "arguments.h"

// Returns it in the form that ferrule_session_set_profiles reads. The caller deletes it.
cJSON *ranges_from_flags(const ferrule_session *session, const arguments *args);

#endif

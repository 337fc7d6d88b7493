// Log lines, for the sink that the user set. Each is escaped (see fr_escape), and so stays one line.
#ifndef FR_BASE_LOG_H
#define FR_BASE_LOG_H

#include "base/status.h"

bool fr_log_enabled(ferrule_log_level level);
// Drops the calling thread's lines while `mute` holds. Returns what held before.
bool fr_log_mute(bool mute);
#define fr_log ferrule_log

#endif

// The memory of a device that a user names.
#ifndef FR_SESSION_DEVICE_MEMORY_H
#define FR_SESSION_DEVICE_MEMORY_H

#include "session/session.h"

// Opens the device if need be. `*space` lives as long as the session, and is NULL for the host's memory.
fr_status fr_session_space(ferrule_session *session, const char *device, fr_space **space);
// Has each of the session's devices give back the memory that it kept for reuse.
void fr_session_trim_spaces(ferrule_session *session);
// Waits for the timeline's work on every device, or has the lent stream wait for it. See fr_timeline_end.
fr_status fr_session_end_timeline(ferrule_session *session, fr_timeline *timeline, fr_status status);

#endif

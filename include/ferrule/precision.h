// Trading precision for speed, layer by layer. A layer is a node that multiplies float32 matrices or convolves.
#ifndef FERRULE_PRECISION_H
#define FERRULE_PRECISION_H

#include "ferrule.h"

#ifdef __cplusplus
extern "C" {
#endif

// The session's choices: {"version", "layers": {NAME: PRECISION}, "calibration": [...], "outcome"}. Every layer is
// listed, with null if the option `precision` applies to it.
FERRULE_API ferrule_status *ferrule_session_choices(ferrule_session *session, char **json);
// Replaces them by what ferrule_session_choices gave, or by some layers alone: {"layers": {"fc1": "int8"}}. Runs in
// flight end with the old choices. The engines of the session's profiles are built first, and a failure changes
// nothing.
FERRULE_API ferrule_status *ferrule_session_set_choices(ferrule_session *session, const char *json);

#ifdef __cplusplus
}
#endif
#endif

// Outputs that the caller wants written where an input lies.
#ifndef FR_SESSION_OVERLAP_H
#define FR_SESSION_OVERLAP_H

#include "session/call.h"

// Sets `over_inputs` if a destination shares memory with an input, so that none may be written while the model runs.
// With `may_append`, which says that the session's first program will run the call, a present that is exactly its past
// does not count if the engines append to it in place.
fr_status fr_writes_over_inputs(ferrule_session *session, const fr_plan_call *call, bool may_append, bool *over_inputs);

#endif

// Outputs that the caller wants written where an input lies.
#ifndef FR_SESSION_OVERLAP_H
#define FR_SESSION_OVERLAP_H

#include "graph/pointer_buffer.h"
#include "session/call.h"

typedef struct fr_overlaps {
    fr_edition *edition;
    const fr_plan_call *call;
    bool may_append;
    bool over_inputs;          // a destination shares memory with an input, so none may be written while the model runs
    fr_buffer extents;         // of the inputs, as a quick first test, because a decoder has thousands of pairs
    struct fr_detour *detours; // by output; NULL unless a destination is deferred
} fr_overlaps;

// Compares the call's destinations with its inputs. With `may_append`, which says that the edition's first program will
// run the call, a present that is exactly its past does not count if the engines append to it in place.
//
// A deferred destination is compared when it gets its memory. If that overlaps an input, the run writes to a temporary,
// which fr_overlaps_end copies over.
fr_status fr_overlaps_begin(fr_overlaps *overlaps, fr_edition *edition, const fr_plan_call *call, bool may_append);
// Follows every fr_overlaps_begin, even one that failed, once nothing reads the inputs any more.
void fr_overlaps_end(fr_overlaps *overlaps, bool succeeded);

#endif

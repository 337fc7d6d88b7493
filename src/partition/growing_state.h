// A Loop that collects its results with `state = Concat(state, piece)` would copy all earlier pieces in each trip, and
// its body would have a new signature each time. So the body is made to give just the piece, and the runtime joins the
// pieces once, after the last trip.
#ifndef FR_PARTITION_GROWING_STATE_H
#define FR_PARTITION_GROWING_STATE_H

#include "partition/partition.h"

// For a part that runs a Loop: sets `trimmed_body` and `joins`, if any of its state grows in that way.
fr_status fr_trim_growing_state(fr_arena *arena, fr_part *part, const fr_graph *body);
// Evaluates one of those `joins` with the initial state and all the pieces for its inputs.
fr_status fr_join_pieces(const fr_node *join, ferrule_value *const *pieces, size_t count, ferrule_value **joined);

#endif

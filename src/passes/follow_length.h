// Following the length of a cache through a probed graph, to find where the prelude ends. See passes/prelude.h.
#ifndef FR_PASSES_FOLLOW_LENGTH_H
#define FR_PASSES_FOLLOW_LENGTH_H

#include "passes/prelude.h"
#include "passes/specialise.h"

typedef struct fr_length_mark {
    bool depends;         // its shape or its elements may depend on the length, in a way that no guard has checked yet
    bool is_present;      // it depends, and an Attention of the body makes it
    fr_reliance reliance; // of the body, if it depends
} fr_length_mark;

// Fills one mark for each edge, by comparing the probe with one in which all that varies is larger by `change`. Sets
// `found` unless the prelude would need what the body computes, or the body a shape that varies.
fr_status fr_follow_length(const fr_probed_graph *probed, const fr_cache_input *caches, int64_t change,
                           fr_length_mark *marks, bool *found);

// The past that becomes this output of an Attention.
const fr_edge *fr_past_of(const fr_edge *present);

#endif

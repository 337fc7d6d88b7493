// Timing trials against each other, on a machine that may be busy with other work.
#ifndef FR_PRECISION_TIMING_H
#define FR_PRECISION_TIMING_H

#include "precision/groups.h"

typedef struct fr_group_time {
    double seconds; // a step that is no layer's counts for the next layer, whose input it makes
    fr_key steps;   // the kinds, sizes and precisions of its layers' own steps; zero if it has none
} fr_group_time;

typedef struct fr_timing {
    ferrule_session *trial; // set by the caller
    double seconds;         // of a run
    fr_group_time *groups;  // in the harness's arena
} fr_timing;

// The trials take turns, so that a slow spell hits them alike, and each step counts with the least time that it took.
// Steps are short, so some run of each is likely to be undisturbed even if no whole run is. Times are means over a
// small, a middling and a large sample, where sizes differ.
fr_status fr_time_trials(fr_harness *harness, const fr_groups *groups, const fr_sample_list *samples,
                         fr_timing *timings, size_t count);

// Times each method in whole runs, and offers each group those that it has steps of its own for. A group that the
// samples never run is offered only float32.
fr_status fr_time_groups(fr_harness *harness, const fr_groups *groups, const fr_sample_list *samples);

#endif

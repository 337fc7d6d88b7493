// Trials: throw-away sessions that run another session's model with other choices of precision.
//
// A trial compiles on the calling thread, uses no disk tier, splits no batch and has no limits on a run. It changes
// neither the statistics nor the profiles of the session that it came from.
#ifndef FR_SESSION_TRIAL_H
#define FR_SESSION_TRIAL_H

#include "session/session.h"

// Holds the weights that its trials prepare, so that each form is made once. They also read those that the session has
// prepared. One thread at a time may open and release trials.
typedef struct fr_trials fr_trials;

fr_status fr_trials_create(ferrule_session *session, fr_trials **trials);
// Call it after releasing every trial. It accepts NULL.
void fr_trials_free(fr_trials *trials);

typedef struct fr_trial_options {
    const fr_choices *choices; // copied; NULL for none
    const char *precision;     // of the layers that have no choice; NULL for "f32"
    // Edges of the model's graph or of fr_layers.graph, but not of a body. They become outputs after the model's own.
    const fr_edge *const *extra_outputs;
    size_t extra_count;
} fr_trial_options;

// Run it as any session, and end it with ferrule_session_release. Each step of its trace names its layer, if it has
// one.
fr_status fr_trial_open(fr_trials *trials, const fr_trial_options *options, ferrule_session **trial);
// For ferrule_session_release.
void fr_trial_model_free(fr_model *view);

#endif

// Running a plan: its segments through the cache, and its control flow.
#ifndef FR_SESSION_EXECUTE_H
#define FR_SESSION_EXECUTE_H

#include "session/plan.h"

// The state of one run of the model, which the bodies of its control flow share.
typedef struct fr_execution {
    fr_edition *edition; // that the run uses. If it is NULL, fr_session_call takes the session's current one
    fr_stop stop;
    int64_t arrival_ns;    // 0 for now
    fr_budget *budget;     // NULL unless the run's memory is capped
    fr_trace *trace;       // NULL unless tracing
    fr_timeline *timeline; // NULL if each segment is to wait for its device
    fr_space *lender;      // NULL, or the space of a device whose stream the user has lent
    void *lent_stream;
    fr_plain_time *plain_time; // set by fr_session_call
    bool whole_steps;          // a segment or an If that gives any wanted output computes all of its own
    // If not NULL, this runs each segment in place of its slot.
    fr_status (*run_segment)(void *context, const fr_step *step, ferrule_run *run);
    void *context;
} fr_execution;

// The arrays match the inputs and outputs of the plan's graph.
typedef struct fr_plan_call {
    ferrule_value *const *inputs;
    ferrule_value **outputs;            // get references, which may be to inputs, constants or each other
    ferrule_value *const *destinations; // NULL, or tensors that segments may write outputs into
    const bool *wanted;                 // NULL if every output is
    const bool *stays;       // NULL, or which outputs are better left in device memory. Any may be there, or not
    fr_space *const *spaces; // NULL, or where fr_session_call is to put outputs that have no destination
} fr_plan_call;

// On failure no output is set.
fr_status fr_plan_run(const fr_plan *plan, const fr_execution *execution, const fr_plan_call *call);

// Runs an If, a Loop or a Scan. The call's arrays match the node's inputs and outputs. Outputs are NULL at first, and
// the caller releases them even on failure.
fr_status fr_control_run(const fr_step *step, const fr_execution *execution, const fr_plan_call *call);

// Takes the place of an input that was fed None. A run fails if it comes to a step that reads it.
extern ferrule_value fr_unfed_input;

#endif

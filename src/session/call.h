// One run of a session, from the caller's values to the caller's results.
#ifndef FR_SESSION_CALL_H
#define FR_SESSION_CALL_H

#include "session/execute.h"
#include "session/session.h"

// The number of inputs that may be fed, those with a default included. fr_input_port gives their order.
static inline size_t fr_feed_count(const ferrule_session *session) {
    return session->model->inputs.count + session->model->default_inputs.count;
}

// Checks the inputs, and puts each at its place in `feeds`, which starts as NULLs. NULL names mean the model's order.
fr_status fr_bind_inputs(const fr_model *model, const char *const *names, ferrule_value *const *inputs, size_t count,
                         ferrule_value **feeds);
// Whether the feeds are, as they stand, the inputs of the session's first program.
bool fr_feeds_are_plain(const fr_model *model, ferrule_value *const *feeds);

// The turn for one thread's share of a run.
static inline fr_turn fr_session_turn(ferrule_session *session, const fr_execution *execution) {
    return (fr_turn){&session->lane, execution->arrival_ns, execution->stop, session->settings.threads};
}

// `call->inputs` has a checked value or NULL for each input. The other arrays match the model's outputs.
// `outputs` gets the wanted results: the caller's tensor from `destinations`, filled, or a value that shares no
// memory. On failure none is set. The present of a paged input is that input, and takes no destination.
fr_status fr_session_call(ferrule_session *session, const fr_execution *execution, const fr_plan_call *call);

// Implements ferrule_session_run, which passes a zeroed `execution`.
fr_status fr_session_run_named(ferrule_session *session, const fr_execution *execution, const char *const *input_names,
                               ferrule_value *const *inputs, size_t input_count, const char *const *output_names,
                               ferrule_value **outputs, size_t output_count);

#endif

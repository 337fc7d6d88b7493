// Spreading a batch over several requests or devices, and joining the results.
#ifndef FR_BATCH_SPLIT_H
#define FR_BATCH_SPLIT_H

#include "session/execute.h"
#include "session/session.h"

// Gives NULL if `batch_split` is off. The session has its first program.
fr_status fr_batching_create(ferrule_session *session, fr_batching **batching);
void fr_batching_free(fr_batching *batching);

// As fr_plan_run for the program's plan, but in parts if the rows of these inputs are independent.
fr_status fr_batch_run(ferrule_session *session, const fr_program *program, const fr_execution *execution,
                       const fr_plan_call *call);

// Narrows a range of the model's inputs, in place, to the range of the parts that its batches are cut into.
fr_status fr_batch_narrow_range(const ferrule_session *session, fr_tensor *min, fr_tensor *opt, fr_tensor *max);

typedef struct fr_batch_state {
    bool splits;                 // the last batch of more than one row, or before any, one of nominal shapes
    char reason[FR_REASON_SIZE]; // why not
    int64_t split_runs;
} fr_batch_state;

fr_status fr_batching_inspect(ferrule_session *session, fr_batch_state *state);

#endif

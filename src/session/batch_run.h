// Runs the parts of a batch on several threads or devices, and joins their results.
#ifndef FR_SESSION_BATCH_RUN_H
#define FR_SESSION_BATCH_RUN_H

#include "session/execute.h"
#include "session/session.h"

// Sets `splitter` and `batch_programs` of an edition that has its first program.
fr_status fr_batch_prepare(fr_edition *edition);

// As fr_plan_run for the program's plan, but in parts if the rows of these inputs are independent.
fr_status fr_batch_run(ferrule_session *session, const fr_program *program, const fr_execution *execution,
                       const fr_plan_call *call);

#endif

// Running a model to time it.
#ifndef FR_CLI_TIMING_H
#define FR_CLI_TIMING_H

#include "feed.h"

#define MAX_TRACES 15

typedef struct trace_list {
    cJSON *items[MAX_TRACES];
    size_t count;
} trace_list;

ferrule_request *request_with_inputs(ferrule_session *session, const feed *given);
// Returns the seconds that one run takes.
double time_run(ferrule_request *request);
// Runs the model often enough to trigger the compilation of its engines, waits for those, and runs it once more.
void warm_up(ferrule_session *session, ferrule_request *request, double seconds);
// Traces at least one run, and up to `most` while `seconds` last.
trace_list trace_runs(ferrule_request *request, size_t most, double seconds);
void traces_free(trace_list *traces);

#endif

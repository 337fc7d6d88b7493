#include "timing.h"

#define MAX_TRACED_STEPS 200000
#define WARM_UP_RUNS 3

ferrule_request *request_with_inputs(ferrule_session *session, const feed *given) {
    ferrule_request *request = NULL;
    check(ferrule_request_create(session, &request));
    for (size_t i = 0; i < given->count; i++)
        check(ferrule_request_set_input(request, given->names[i], given->values[i]));
    return request;
}

double time_run(ferrule_request *request) {
    double start = seconds_now();
    check(ferrule_request_run(request));
    return seconds_now() - start;
}

void warm_up(ferrule_session *session, ferrule_request *request, double seconds) {
    double end = seconds_now() + seconds;
    for (size_t runs = 1; runs < WARM_UP_RUNS || seconds_now() < end; runs++) time_run(request);
    ferrule_session_wait(session);
    time_run(request);
}

trace_list trace_runs(ferrule_request *request, size_t most, double seconds) {
    ferrule_request_set_tracing(request, true);
    double end = seconds_now() + seconds;
    trace_list traces = {0};
    int steps = 0;
    do {
        time_run(request);
        char *json = NULL;
        cJSON *trace = json_take(ferrule_request_trace(request, &json), &json);
        traces.items[traces.count++] = trace;
        steps += cJSON_GetArraySize(trace);
    } while (traces.count < MAX_TRACES && traces.count < most && steps < MAX_TRACED_STEPS && seconds_now() < end);
    return traces;
}

void traces_free(trace_list *traces) {
    while (traces->count) cJSON_Delete(traces->items[--traces->count]);
}

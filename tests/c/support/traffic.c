#include "support/traffic.h"

#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/status.h"
#include "ferrule/precision.h"
#include "support/exercise.h"

#define MAX_CALLERS 16
#define MAX_SIZE 512
#define HOT_SIZES 4

typedef struct server {
    const traffic *plan;
    ferrule_options *options;
    ferrule_session *session;
    double expected[MAX_SIZE + 1];
    int64_t end_ns;
} server;

typedef struct caller {
    const server *shared;
    unsigned seed;
    fr_status status;
} caller;

static fr_status check_run(const server *shared, ferrule_session *session, int size) {
    double digest, expected = shared->expected[size];
    FR_TRY(exercise(session, size, 0, false, &digest));
    if (fabs(digest - expected) <= 1e-4 * (1 + fabs(expected))) return NULL;
    return fr_error(FERRULE_INTERNAL_ERROR, "size %d gave %g instead of %g", size, digest, expected);
}

static fr_status start_and_cancel(ferrule_session *session, ferrule_request *request, int size) {
    for (size_t i = 0; i < ferrule_session_input_count(session); i++) {
        const ferrule_port *port = ferrule_session_input(session, i);
        ferrule_value *input;
        FR_TRY(made_up_value(port, size, i, false, &input));
        fr_status status = ferrule_request_set_input(request, port->name, input);
        ferrule_value_release(input);
        FR_TRY(status);
    }
    ferrule_request_set_tracing(request, size % 3 == 0);
    FR_TRY(ferrule_request_start(request, NULL, NULL));
    if (size % 2) ferrule_request_cancel(request);
    fr_status status = ferrule_request_wait(request, -1);
    if (size % 2 == 0 || ferrule_status_code(status) != FERRULE_CANCELLED) return status;
    ferrule_status_free(status);
    return NULL;
}

static fr_status run_request(ferrule_session *session, int size) {
    ferrule_request *request;
    FR_TRY(ferrule_request_create(session, &request));
    fr_status status = start_and_cancel(session, request, size);
    ferrule_request_release(request);
    return status;
}

static fr_status run_in_new_session(const server *shared, const char *path, int size) {
    ferrule_session *session;
    FR_TRY(ferrule_session_open(NULL, path, shared->options, &session));
    fr_status status = check_run(shared, session, size);
    if (size % 2) ferrule_session_wait(session);
    ferrule_session_release(session);
    return status;
}

static fr_status ask(ferrule_status *(*question)(ferrule_session *, char **), ferrule_session *session) {
    char *text;
    FR_TRY(question(session, &text));
    ferrule_string_free(text);
    return NULL;
}

static fr_status adopt_choices(ferrule_session *session, int samples) {
    char choices[128];
    snprintf(choices, sizeof choices,
             "{\"layers\": {}, \"outcome\": {\"max_error\": 0, \"error\": 0, \"gain\": 1, \"samples\": %d}}", samples);
    return ferrule_session_set_choices(session, choices);
}

static fr_status take_turn(caller *self) {
    const server *shared = self->shared;
    ferrule_session *session = shared->session;
    int size = 1 + rand_r(&self->seed) % (rand_r(&self->seed) % 2 ? HOT_SIZES : shared->plan->largest);
    char bundle[PATH_MAX];
    switch (rand_r(&self->seed) % 40) {
    case 0: ferrule_session_record(session, size % 2); return NULL;
    case 1: return ferrule_session_build(session, "range", NULL, NULL);
    case 2:
        if (shared->plan->trims) ferrule_session_trim(session, 0);
        return NULL;
    case 3: return ask(ferrule_session_stats, session);
    case 4: return ask(ferrule_session_report, session);
    case 5: return ask(ferrule_session_profiles, session);
    case 6: return ferrule_session_set_profiles(session, "{\"inputs\": []}");
    case 7: return run_in_new_session(shared, shared->plan->model, size);
    case 8:
        snprintf(bundle, sizeof bundle, "%s/%d.ferrule", shared->plan->folder, (int)gettid());
        FR_TRY(ferrule_session_save(session, bundle));
        return run_in_new_session(shared, bundle, size);
    case 9:
    case 10:
    case 11:
    case 12: return run_request(session, size);
    case 13: return shared->plan->adopts ? adopt_choices(session, size) : check_run(shared, session, size);
    default: return check_run(shared, session, size);
    }
}

static void *call(void *context) {
    caller *self = context;
    const traffic *plan = self->shared->plan;
    for (int64_t turn = 0; !self->status && (plan->seconds ? fr_now_ns() < self->shared->end_ns : turn < plan->turns);
         turn++) {
        self->status = take_turn(self);
        if (plan->pause_us) usleep(plan->pause_us);
    }
    return NULL;
}

static fr_status find_expected(server *shared) {
    ferrule_session *oracle;
    FR_TRY(ferrule_options_set(shared->options, "backends", "reference"));
    FR_TRY(ferrule_session_open(NULL, shared->plan->model, shared->options, &oracle));
    fr_status status = NULL;
    for (int size = 1; size <= shared->plan->largest && !status; size++)
        status = exercise(oracle, size, 0, false, &shared->expected[size]);
    ferrule_session_release(oracle);
    return status;
}

static fr_status serve(server *shared, char **stats) {
    const traffic *plan = shared->plan;
    if (plan->callers > MAX_CALLERS || plan->largest > MAX_SIZE)
        return fr_error(FERRULE_INVALID_ARGUMENT, "too much traffic");
    FR_TRY(find_expected(shared));
    const char *settings[][2] = {{"backends", "cpu"},          {"threads", "3"},
                                 {"compile_mode", plan->mode}, {"cache_bytes", "512K"},
                                 {"cache_dir", plan->folder},  {"run_bytes", "1G"}};
    for (size_t i = 0; i < FR_COUNT_OF(settings); i++)
        FR_TRY(ferrule_options_set(shared->options, settings[i][0], settings[i][1]));
    FR_TRY(ferrule_session_open(NULL, plan->model, shared->options, &shared->session));

    shared->end_ns = fr_now_ns() + (int64_t)(plan->seconds * 1e9);
    caller callers[MAX_CALLERS];
    pthread_t threads[MAX_CALLERS];
    for (int i = 0; i < plan->callers; i++) {
        callers[i] = (caller){shared, i};
        if (pthread_create(&threads[i], NULL, call, &callers[i]) != 0) abort();
    }
    fr_status status = NULL;
    for (int i = 0; i < plan->callers; i++) {
        pthread_join(threads[i], NULL);
        if (status) ferrule_status_free(callers[i].status);
        if (!status) status = callers[i].status;
    }
    return status ? status : ferrule_session_stats(shared->session, stats);
}

ferrule_status *send_traffic(const traffic *plan, char **stats) {
    server shared = {plan};
    FR_TRY(ferrule_options_create(&shared.options));
    fr_status status = serve(&shared, stats);
    ferrule_session_release(shared.session);
    ferrule_options_free(shared.options);
    return status;
}

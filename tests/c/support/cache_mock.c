#include "support/cache_mock.h"

#include <cJSON.h>
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ferrule/backend.h"

mock_state mock;
static ferrule_runtime *runtime;
static char folder[256];

static struct {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    bool closed, reached;
    int64_t length;
} gate = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void set_gate(bool closed, int64_t length) {
    pthread_mutex_lock(&gate.mutex);
    gate.closed = closed;
    gate.reached = false;
    gate.length = length;
    pthread_cond_broadcast(&gate.changed);
    pthread_mutex_unlock(&gate.mutex);
}

void mock_close_gate(int64_t length) {
    set_gate(true, length);
}

void mock_open_gate(void) {
    set_gate(false, 0);
}

void mock_forget_gate(void) {
    pthread_mutex_init(&gate.mutex, NULL);
    gate.closed = false;
}

void mock_await_arrival(void) {
    pthread_mutex_lock(&gate.mutex);
    while (!gate.reached) pthread_cond_wait(&gate.changed, &gate.mutex);
    pthread_mutex_unlock(&gate.mutex);
}

static void pass_gate(int64_t length) {
    pthread_mutex_lock(&gate.mutex);
    while (gate.closed && (gate.length == 0 || gate.length == length)) {
        gate.reached = true;
        pthread_cond_broadcast(&gate.changed);
        pthread_cond_wait(&gate.changed, &gate.mutex);
    }
    pthread_mutex_unlock(&gate.mutex);
}

typedef struct engine {
    int64_t min, max; // the lengths that it serves
    int64_t rank;     // that it was promised, or 0
} engine;

static ferrule_status *finish_engine(ferrule_job *job, engine made, void **handle) {
    *handle = malloc(sizeof made);
    memcpy(*handle, &made, sizeof made);
    mock.live_engines++;
    ferrule_job_set_bytes(job, mock.engine_bytes);
    return NULL;
}

static ferrule_status *compile(ferrule_job *job, engine made, void **handle) {
    mock.compiles++;
    pass_gate(made.max);
    if (mock.failure && (mock.failing_length == 0 || mock.failing_length == made.max)) {
        return ferrule_status_create(mock.failure, "the mock gave up");
    }
    return finish_engine(job, made, handle);
}

static ferrule_status *compile_exact(const ferrule_device *device, ferrule_job *job, void **handle) {
    (void)device;
    int64_t length = ferrule_edge_dims(ferrule_graph_input(ferrule_job_graph(job), 0))[0];
    return compile(job, (engine){length, length}, handle);
}

static ferrule_status *compile_wide(const ferrule_device *device, ferrule_job *job, void **handle) {
    (void)device;
    size_t size;
    const engine *saved = ferrule_job_blob(job, &size);
    if (saved) {
        if (size != sizeof *saved || mock.rejects_blobs)
            return ferrule_status_create(FERRULE_BACKEND_ERROR, "bad blob");
        mock.loads++;
        return finish_engine(job, *saved, handle);
    }
    const int64_t *bounds[3];
    bool ranged = ferrule_job_range(job, 0, &bounds[0], &bounds[1], &bounds[2]) == 1;
    for (int i = 0; i < 3; i++) mock.range[i] = ranged ? bounds[i][0] : 0;
    engine made = ranged ? (engine){bounds[0][0], bounds[2][0]} : (engine){0, INT64_MAX};
    int rank = ferrule_edge_rank(ferrule_graph_input(ferrule_job_graph(job), 0));
    made.rank = rank > 0 ? rank : 0;
    return compile(job, made, handle);
}

static ferrule_status *run(void *handle, ferrule_run *job) {
    const engine *self = handle;
    const ferrule_value *input = ferrule_run_input(job, 0);
    int64_t length = ferrule_tensor_dims(input)[0];
    bool fits = length >= self->min && length <= self->max &&
                (!self->rank || self->rank == (int64_t)ferrule_tensor_rank(input));
    if (!fits) return ferrule_status_create(FERRULE_INTERNAL_ERROR, "wrong engine");
    void *scratch, *data;
    ferrule_status *status = ferrule_run_scratch(job, length * mock.scratch_per_element, &scratch);
    if (!status) status = ferrule_run_output(job, 0, FERRULE_FLOAT32, &length, 1, &data);
    for (int64_t i = 0; !status && i < length; i++) ((float *)data)[i] = -((float *)ferrule_tensor_data(input))[i];
    mock.runs++;
    mock.range_of_last_run = self->max;
    return status;
}

static void release(void *handle) {
    mock.live_engines--;
    free(handle);
}

static ferrule_status *save(void *handle, ferrule_value **blob) {
    ferrule_status *status = ferrule_tensor_create(FERRULE_UINT8, &(int64_t){sizeof(engine)}, 1, blob);
    if (!status) memcpy(ferrule_tensor_data(*blob), handle, sizeof(engine));
    return status;
}

static ferrule_status *list_devices(const ferrule_device *device, ferrule_device_list *list) {
    (void)device;
    ferrule_status *status = ferrule_device_list_set_version(list, mock.version);
    return status ? status : ferrule_device_list_add(list, NULL, "a mock");
}

static const ferrule_converter neg = {.size = sizeof neg, .ops = "Neg"};
static const ferrule_converter *const converters[] = {&neg, NULL};
static const ferrule_backend exact = {sizeof exact, FERRULE_BACKEND_ABI,      "exact",    0,
                                      converters,   .compile = compile_exact, .run = run, .release = release};
static const ferrule_backend wide = {sizeof wide,
                                     FERRULE_BACKEND_ABI,
                                     "wide",
                                     FERRULE_BACKEND_ANY_SHAPE,
                                     converters,
                                     .list_devices = list_devices,
                                     .compile = compile_wide,
                                     .run = run,
                                     .release = release,
                                     .save = save};
static ferrule_backend ranked;

int mock_set_up(void **state) {
    (void)state;
    mock = (mock_state){.version = "1.0", .rank = 1};
    mock_open_gate();
    assert_ok(ferrule_runtime_create(&runtime));
    assert_ok(ferrule_runtime_add_backend(runtime, &exact));
    assert_ok(ferrule_runtime_add_backend(runtime, &wide));
    ranked = wide;
    ranked.name = "ranked";
    ranked.flags |= FERRULE_BACKEND_RANGES | FERRULE_BACKEND_FIXED_RANKS;
    assert_ok(ferrule_runtime_add_backend(runtime, &ranked));
    return 0;
}

const char *mock_folder(void) {
    if (folder[0]) return folder;
    snprintf(folder, sizeof folder, "%s/ferrule-test-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    assert_non_null(mkdtemp(folder));
    return folder;
}

int mock_tear_down(void **state) {
    (void)state;
    ferrule_runtime_release(runtime);
    DIR *files = folder[0] ? opendir(folder) : NULL;
    for (const struct dirent *file; files && (file = readdir(files));) unlinkat(dirfd(files), file->d_name, 0);
    if (files) closedir(files);
    rmdir(folder);
    folder[0] = '\0';
    return mock.live_engines;
}

static ferrule_options *parse_options(const char *text) {
    char all[512], *rest;
    snprintf(all, sizeof all, "threads=1 min_segment_size=1 cache_dir= %s", text);
    ferrule_options *options;
    assert_ok(ferrule_options_create(&options));
    for (char *name = strtok_r(all, " ", &rest); name; name = strtok_r(NULL, " ", &rest)) {
        char *value = strchr(name, '=');
        *value++ = '\0';
        assert_ok(ferrule_options_set(options, name, value));
    }
    return options;
}

ferrule_session *mock_session(const char *text) {
    ferrule_options *options = parse_options(text);
    ferrule_session *session;
    assert_ok(
        ferrule_session_open_operator(runtime, "{\"op\": \"Neg\", \"inputs\": [\"float32\"]}", options, &session));
    ferrule_options_free(options);
    return session;
}

ferrule_session *mock_open_bundle(const char *path, const char *text) {
    ferrule_options *options = parse_options(text);
    ferrule_session *session;
    assert_ok(ferrule_session_open(runtime, path, options, &session));
    ferrule_options_free(options);
    return session;
}

ferrule_status *mock_run(ferrule_session *session, int64_t length) {
    ferrule_value *input, *output = NULL;
    ferrule_status *status = ferrule_tensor_create(FERRULE_FLOAT32, (int64_t[]){length, 1, 1}, mock.rank, &input);
    if (status) return status;
    for (int64_t i = 0; i < length; i++) ((float *)ferrule_tensor_data(input))[i] = (float)(i + 1);
    status = ferrule_session_run(session, NULL, &input, 1, NULL, &output, 1);
    bool right = status || (int64_t)ferrule_tensor_count(output) == length;
    for (int64_t i = 0; !status && right && i < length; i++) {
        right = ((float *)ferrule_tensor_data(output))[i] == -(float)(i + 1);
    }
    ferrule_value_release(input);
    ferrule_value_release(output);
    return right ? status : ferrule_status_create(FERRULE_INTERNAL_ERROR, "wrong answer");
}

int64_t mock_stat(ferrule_session *session, const char *name) {
    char *text;
    assert_ok(ferrule_session_stats(session, &text));
    cJSON *stats = cJSON_Parse(text);
    const cJSON *item = cJSON_GetObjectItem(stats, name);
    assert_non_null(item);
    int64_t value = cJSON_IsBool(item) ? cJSON_IsTrue(item) : (int64_t)cJSON_GetNumberValue(item);
    cJSON_Delete(stats);
    ferrule_string_free(text);
    return value;
}

static bool says(ferrule_status *(*describe)(ferrule_session *, char **), ferrule_session *session, const char *words) {
    char *text;
    assert_ok(describe(session, &text));
    bool found = strstr(text, words);
    ferrule_string_free(text);
    return found;
}

bool mock_stats_say(ferrule_session *session, const char *words) {
    return says(ferrule_session_stats, session, words);
}

bool mock_report_says(ferrule_session *session, const char *words) {
    return says(ferrule_session_report, session, words);
}

#include <string.h>

#include "commands/commands.h"
#include "steps.h"
#include "timing.h"

#define DEFAULT_SECONDS 2
#define DEFAULT_STEPS_SHOWN 15
#define MIN_RUNS 5
#define MAX_RUNS 1000000

static const struct {
    const char *name;
    double percent;
    size_t least_runs; // with fewer, no run lies beyond it, so it would only repeat the maximum
} percentiles[] = {{"min", 0}, {"p50", 50}, {"p90", 90, 10}, {"p99", 99, 100}, {"max", 100}};

typedef struct measurements {
    double load_seconds, first_seconds;
    double *times, mean; // sorted
    size_t runs;
    double stand_in_runs; // how many of those runs used a stand-in
    cJSON *machine;
} measurements;

// ---- Measuring ----

static double count_stand_in_runs(ferrule_session *session) {
    char *json = NULL;
    cJSON *stats = json_take(ferrule_session_stats(session, &json), &json);
    double count = json_number(stats, "stand_in_runs");
    cJSON_Delete(stats);
    return count;
}

// Makes `runs` runs, or if that is 0, as many as fit in `seconds`.
static void time_runs(ferrule_request *request, size_t runs, double seconds, measurements *result) {
    size_t most = runs ? runs : MAX_RUNS, least = runs ? runs : MIN_RUNS;
    result->times = keep(most, sizeof *result->times);
    double total = 0;
    for (; result->runs < least || (result->runs < most && total < seconds); result->runs++)
        total += result->times[result->runs] = time_run(request);
    result->mean = total / (double)result->runs;
    sort_numbers(result->times, result->runs);
}

// ---- Reporting ----

static machine_limits limits_of(const measurements *result) {
    return (machine_limits){json_number(result->machine, "gflops"), json_number(result->machine, "gbytes")};
}

static void print_as_json(const measurements *result, const feed *given, step_list steps) {
    cJSON *json = cJSON_CreateObject(), *inputs = cJSON_AddObjectToObject(json, "inputs");
    for (size_t i = 0; i < given->count; i++)
        if (ferrule_value_kind(given->values[i]) == FERRULE_TENSOR)
            cJSON_AddRawToObject(inputs, given->names[i], tensor_shape_text(given->values[i]));
    cJSON_AddNumberToObject(json, "load_ms", 1e3 * result->load_seconds);
    cJSON_AddNumberToObject(json, "first_run_ms", 1e3 * result->first_seconds);
    cJSON_AddNumberToObject(json, "runs", (double)result->runs);
    cJSON_AddNumberToObject(json, "stand_in_runs", result->stand_in_runs);
    cJSON *latency = cJSON_AddObjectToObject(json, "latency_ms");
    for (size_t i = 0; i < FR_COUNT_OF(percentiles); i++) {
        double ms = 1e3 * percentile(result->times, result->runs, percentiles[i].percent);
        bool is_known = result->runs >= percentiles[i].least_runs;
        cJSON_AddItemToObject(latency, percentiles[i].name, is_known ? cJSON_CreateNumber(ms) : cJSON_CreateNull());
    }
    cJSON_AddNumberToObject(latency, "mean", 1e3 * result->mean);
    cJSON_AddItemToObject(json, "machine", cJSON_Duplicate(result->machine, true));
    cJSON_AddItemToObject(json, "kinds", steps_json(steps_by_kind(steps), limits_of(result)));
    cJSON_AddItemToObject(json, "steps", steps_json(steps, limits_of(result)));
    print_json(json);
}

static void print_latency(const measurements *result) {
    print_heading(text_of("Time for one run, over %s", plural((double)result->runs, "run")));
    size_t shown[FR_COUNT_OF(percentiles)], count = 0;
    for (size_t i = 0; i < FR_COUNT_OF(percentiles); i++)
        if (result->runs >= percentiles[i].least_runs) shown[count++] = i;
    table rows = {text_of("%.*s", (int)count + 2, "rrrrrrr")};
    for (size_t i = 0; i < count; i++) table_add(&rows, STYLE_DIM, "%s", percentiles[shown[i]].name);
    table_add(&rows, STYLE_DIM, "  loading");
    table_add(&rows, STYLE_DIM, "first run");
    for (size_t i = 0; i < count; i++) {
        double percent = percentiles[shown[i]].percent;
        table_add(&rows, percent == 50 ? STYLE_BOLD : STYLE_PLAIN, "%s",
                  duration_text(percentile(result->times, result->runs, percent)));
    }
    table_add(&rows, STYLE_PLAIN, "%s", duration_text(result->load_seconds));
    table_add(&rows, STYLE_PLAIN, "%s", duration_text(result->first_seconds));
    table_print(&rows);
}

static void print_as_tables(const measurements *result, const feed *given, step_list steps, size_t most_steps) {
    machine_limits limits = limits_of(result);
    feed_print(given);
    steps_print(steps, most_steps, limits);
    kinds_print(steps_by_kind(steps), limits);
    print(STYLE_PLAIN, "\n  ");
    print_wrapped(STYLE_DIM,
                  text_of("Limits measured now with %s on %s: %.0f GFLOP/s in float32, and %.1f GB/s from memory. Data "
                          "in cache, Winograd and integer arithmetic can pass them.",
                          json_text(result->machine, "isa"), plural(json_number(result->machine, "threads"), "thread"),
                          limits.gflops, limits.gbytes),
                  2);
    print_latency(result);
    if (result->stand_in_runs > 0) note("some timed runs used a stand-in, since compile_mode gave them no engine");
}

static exit_code bench(const arguments *args) {
    double seconds = flag_number(args, "seconds", DEFAULT_SECONDS, 0, 1e6);
    size_t runs = flag_count(args, "runs", 0, 1);
    const char *steps_flag = flag_value(args, "steps"), *trace_path = output_path(args, "trace");
    bool all_steps = steps_flag && !strcmp(steps_flag, "all");
    size_t most_steps = all_steps ? SIZE_MAX : flag_count(args, "steps", DEFAULT_STEPS_SHOWN, 0);

    measurements result = {0};
    double start = seconds_now();
    ferrule_session *session = open_model(args);
    result.load_seconds = seconds_now() - start;
    feed given = feed_gather(session, args, NULL);
    ferrule_request *request = request_with_inputs(session, &given);
    result.first_seconds = time_run(request);
    warm_up(session, request, runs ? 0 : seconds / 10);
    double stand_in_runs = count_stand_in_runs(session);
    time_runs(request, runs, seconds, &result);
    result.stand_in_runs = count_stand_in_runs(session) - stand_in_runs;
    // Tracing slows a run down, so the traced runs are separate from those that give the percentiles.
    trace_list traces = trace_runs(request, result.runs, seconds / 2);
    char *json = NULL;
    result.machine = json_take(ferrule_runtime_measure_limits(NULL, args->options, &json), &json);

    step_list steps = steps_from_traces(traces.items, traces.count);
    if (flag_value(args, "json"))
        print_as_json(&result, &given, steps);
    else
        print_as_tables(&result, &given, steps, most_steps);
    if (trace_path) {
        trace_save(trace_path, traces.items[traces.count - 1], args->operands[0]);
        note("saved the trace of one run to %s; ui.perfetto.dev opens it", trace_path);
    }

    traces_free(&traces);
    cJSON_Delete(result.machine);
    ferrule_request_release(request);
    feed_release(&given);
    ferrule_session_release(session);
    return EXIT_OK;
}

const command bench_command = {
    .name = "bench",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Time a model, and show where the time goes",
    .description = "Warms a model up, times it, and shows percentiles. From further, traced runs it shows each step's "
                   "time and GFLOP/s, and how near that is to the limits of this machine, which it measures.",
    .flags =
        (const flag[]){
            {"seconds", 0, "SECONDS", "Time runs for this long (2)"},
            {"runs", 'n', "N", "Or time this many"},
            {"steps", 0, "N|all", "Show the longest N steps, or all in the order of the run (15)"},
            {"trace", 0, "FILE.json", "Save a timeline of one run, which ui.perfetto.dev opens"},
            {"json", 0, NULL, "Print JSON, with every step"},
            {0},
        },
    .takes_inputs = true,
    .options = PLACEMENT_OPTIONS "cpu_isa padding ",
    .examples = "ferrule bench model.onnx --shape x=8x3x224x224 --threads 1\n"
                "ferrule bench model.onnx -i inputs.npz --trace trace.json",
    .run = bench,
};

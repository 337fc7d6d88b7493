#include <string.h>

#include "commands/commands.h"
#include "page/page.h"
#include "timing.h"

#define MAX_SEGMENTS_SHOWN 20
#define TRACING_SECONDS 1

void print_segments(ferrule_session *session) {
    char *json = NULL;
    cJSON *report = json_take(ferrule_session_report(session, &json), &json);
    const cJSON *segments = json_member(report, "segments"), *segment;
    int shown = 0, count = cJSON_GetArraySize(segments);
    table rows = {"llr"};
    cJSON_ArrayForEach(segment, segments) {
        if (shown++ == MAX_SEGMENTS_SHOWN) break;
        table_add(&rows, STYLE_NAME, "%s", json_text(segment, "name"));
        table_add(&rows, STYLE_PLAIN, "%s", json_text(segment, "device"));
        table_add(&rows, STYLE_PLAIN, "%s", plural(json_number(segment, "node_count"), "node"));
    }
    print_heading("Segments");
    table_print(&rows);
    if (count > MAX_SEGMENTS_SHOWN)
        print(STYLE_DIM, "  and %d more, which 'ferrule explain' lists\n", count - MAX_SEGMENTS_SHOWN);
    cJSON_Delete(report);
}

static const char *describe_runs(size_t count, const feed *given) {
    const char **inputs = keep(given->count, sizeof *inputs);
    for (size_t i = 0; i < given->count; i++) {
        bool is_tensor = ferrule_value_kind(given->values[i]) == FERRULE_TENSOR;
        inputs[i] = text_of("%s %s", given->names[i], is_tensor ? tensor_shape_text(given->values[i]) : "");
    }
    return text_of("Times are medians of %s%s%s.", plural((double)count, "traced run"), given->count ? " on " : "",
                   join_names(inputs, given->count));
}

static void save_page(const char *path, ferrule_session *session, const arguments *args) {
    const char *model = args->operands[0], *slash = strrchr(model, '/'), *measured = NULL;
    trace_list traces = {0};
    step_list steps = {0};
    if (flag_value(args, "times")) {
        feed given = feed_gather(session, args, NULL);
        ferrule_request *request = request_with_inputs(session, &given);
        warm_up(session, request, 0);
        traces = trace_runs(request, MAX_TRACES, TRACING_SECONDS);
        steps = steps_from_traces(traces.items, traces.count);
        measured = describe_runs(traces.count, &given);
        ferrule_request_release(request);
        feed_release(&given);
    }
    page_save(path, slash ? slash + 1 : model, session, steps, measured);
    traces_free(&traces);
    note("saved the page to %s", path);
}

static void check_flags(const arguments *args) {
    if (flag_value(args, "dump") && flag_value(args, "json"))
        fail(EXIT_USAGE, "--dump prints text, so it cannot be used with --json");
    if (flag_value(args, "times") && !flag_value(args, "html"))
        fail(EXIT_USAGE, "--times needs --html FILE; 'ferrule bench' shows times in the terminal");
    for (const flag *each = feed_flags; each->name && !flag_value(args, "times"); each++) {
        if (flag_value(args, each->name))
            fail(EXIT_USAGE, "--%s is for --times: nothing else runs the model", each->name);
    }
}

static exit_code explain(const arguments *args) {
    check_flags(args);
    const char *page_path = output_path(args, "html"), *stage = flag_value(args, "dump");
    ferrule_session *session = NULL;
    ferrule_status *obstacle = ferrule_session_open(NULL, args->operands[0], args->options, &session);
    if (ferrule_status_code(obstacle) == FERRULE_UNSUPPORTED && !flag_value(args, "times"))
        session = open_unsupported(args);
    if (!session) check(obstacle);
    if (flag_value(args, "dry-run")) check(ferrule_session_dry_run(session));
    if (page_path) save_page(page_path, session, args);
    char *text = NULL;
    if (flag_value(args, "json")) {
        print_json(json_take(ferrule_session_report(session, &text), &text));
    } else if (stage || !page_path) {
        check(stage ? ferrule_session_dump(session, stage, &text) : ferrule_session_summary(session, &text));
        print(STYLE_PLAIN, "%s", text);
        ferrule_string_free(text);
    }
    ferrule_session_release(session);
    check(obstacle);
    return EXIT_OK;
}

const command explain_command = {
    .name = "explain",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Show what will run where, and why the rest will not",
    .description = "Shows how a model is cut into segments, the backend and device of each, the work that is "
                   "skipped, each layer's precision if any is lowered, and every refusal with its reason. Nothing is "
                   "compiled, except for --times. A model that cannot run is shown too, and then its error.",
    .flags =
        (const flag[]){
            {"dry-run", 0, NULL, "Also try each segment's conversion, and report those that fail"},
            {"dump", 0, "STAGE", "Print the graph after this stage of the compiler, such as load or prepare"},
            {"json", 0, NULL, "Print the report as JSON"},
            {"html", 0, "FILE.html", "Save a page with a picture of the graph, coloured by segment and device"},
            {"times", 0, NULL, "Run the model, and put each step's time on that page"},
            {0},
        },
    .takes_inputs = true,
    .options = PLACEMENT_OPTIONS "placement exclude_ops min_segment_size padding precision ",
    .examples = "ferrule explain model.onnx\n"
                "ferrule explain model.onnx --backends openvino,cpu --dry-run\n"
                "ferrule explain model.onnx --dump fold_constants\n"
                "ferrule explain model.onnx --html model.html --times --shape batch=8",
    .run = explain,
};

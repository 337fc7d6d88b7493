#include "commands/commands.h"

#define MAX_SEGMENTS_SHOWN 20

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

static exit_code explain(const arguments *args) {
    ferrule_session *session = open_model(args);
    if (flag_value(args, "dry-run")) check(ferrule_session_dry_run(session));
    char *text = NULL;
    if (flag_value(args, "json")) {
        print_json(json_take(ferrule_session_report(session, &text), &text));
    } else {
        check(ferrule_session_summary(session, &text));
        print(STYLE_PLAIN, "%s", text);
        ferrule_string_free(text);
    }
    ferrule_session_release(session);
    return EXIT_OK;
}

const command explain_command = {
    .name = "explain",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Show what will run where, and why the rest will not",
    .description = "Shows how a model is cut into segments, the backend and device of each, and every refusal with its "
                   "reason. Nothing is compiled.",
    .flags =
        (const flag[]){
            {"dry-run", 0, NULL, "Also try each segment's conversion, and report those that fail"},
            {"json", 0, NULL, "Print the report as JSON"},
            {0},
        },
    .options = PLACEMENT_OPTIONS "placement exclude_ops min_segment_size ",
    .examples = "ferrule explain model.onnx\n"
                "ferrule explain model.onnx --backends openvino,cpu --dry-run",
    .run = explain,
};

#include <float.h>

#include "commands/commands.h"
#include "feed.h"
#include "ferrule/precision.h"

static void print_verdicts(const cJSON *result, double tolerance) {
    table rows = {"llrl"};
    table_add_titles(&rows, "name|device|error|");
    const cJSON *segment;
    cJSON_ArrayForEach(segment, json_member(result, "segments")) {
        const cJSON *error = json_member(segment, "error");
        bool ran = json_number(segment, "runs") > 0, agrees = cJSON_IsTrue(json_member(segment, "agrees"));
        table_add(&rows, STYLE_NAME, "%s", json_text(segment, "name"));
        table_add(&rows, STYLE_PLAIN, "%s", json_text(segment, "device"));
        table_add(&rows, STYLE_PLAIN, "%s", ran && cJSON_IsNumber(error) ? text_of("%.1e", error->valuedouble) : "");
        if (!agrees)
            table_add(&rows, STYLE_BAD, "differs");
        else
            table_add(&rows, ran ? STYLE_GOOD : STYLE_DIM, "%s", ran ? "agrees" : "not compared");
    }
    print_heading("Segments");
    table_print(&rows);
    const char *first = json_text(result, "first_difference");
    print(STYLE_PLAIN, "\n");
    if (*first)
        print(STYLE_BAD, "%s is the first that differs from reference by more than %g.", first, tolerance);
    else
        print(STYLE_GOOD, "No segment differs from reference by more than %g.", tolerance);
    print(STYLE_PLAIN, "\n");
}

static exit_code verify(const arguments *args) {
    double tolerance = flag_number(args, "tolerance", 0, 0, DBL_MAX);
    ferrule_session *session = open_model(args);
    if (!flag_value(args, "tolerance")) tolerance = ferrule_session_tolerance(session);
    feed given = feed_gather(session, args, NULL);
    char *json = NULL;
    cJSON *result =
        json_take(ferrule_session_verify(session, given.names, given.values, given.count, tolerance, &json), &json);
    exit_code code = *json_text(result, "first_difference") ? EXIT_DIFFERENCE : EXIT_OK;
    if (flag_value(args, "json")) {
        print_json(result);
    } else {
        feed_print(&given);
        print_verdicts(result, tolerance);
        cJSON_Delete(result);
    }
    feed_release(&given);
    ferrule_session_release(session);
    return code;
}

const command verify_command = {
    .name = "verify",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Check each segment against the reference backend",
    .description = "Runs each segment on its backend and on reference, with the same inputs, and names the first whose "
                   "results differ. The exit code is then 1.",
    .flags =
        (const flag[]){
            {"tolerance", 0, "ERROR",
             "The largest relative error that counts as agreement (1e-4, or more in lower precision)"},
            {"json", 0, NULL, "Print JSON"},
            {0},
        },
    .takes_inputs = true,
    .options = PLACEMENT_OPTIONS "cpu_isa precision winograd flush_subnormals ",
    .examples = "ferrule verify model.onnx -i inputs.npz\n"
                "ferrule verify model.onnx --device openvino:CPU --precision bf16 --tolerance 1e-2",
    .run = verify,
};

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "commands/commands.h"
#include "feed.h"
#include "ferrule/precision.h"
#include "formats/json_file.h"
#include "ranges.h"

static const char *choose_strategy(const arguments *args) {
    static const char *const strategies[] = {"range+optimal", "range", "optimal"};
    const char *given = flag_value(args, "strategy");
    for (size_t i = 0; i < FR_COUNT_OF(strategies); i++)
        if (!given || !strcmp(given, strategies[i])) return strategies[i];
    fail(EXIT_USAGE, "--strategy is one of %s, not '%s'%s", join_names(strategies, FR_COUNT_OF(strategies)), given,
         suggest(given, "", strategies, FR_COUNT_OF(strategies)));
}

static void set_profiles(ferrule_session *session, cJSON *profiles, const char *origin) {
    char *text = cJSON_PrintUnformatted(profiles);
    check(text ? fr_context(ferrule_session_set_profiles(session, text), "%s", origin) : out_of_memory());
    cJSON_free(text);
    cJSON_Delete(profiles);
}

// Returns whether the flags stated any profile.
static bool state_profiles(ferrule_session *session, const arguments *args) {
    size_t position = 0;
    for (const char *path; (path = flag_next(args, "profiles", &position));) {
        cJSON *profiles = NULL;
        check(json_file_read(path, &profiles));
        set_profiles(session, profiles, path);
    }
    if (!flag_value(args, "range")) return flag_value(args, "profiles");
    set_profiles(session, ranges_from_flags(session, args), "--range");
    return true;
}

// Runs the sample, or else gives it to the calibrator, which records it in the same way.
static void take_sample(ferrule_session *session, ferrule_calibrator *calibrator, const arguments *args,
                        const char *sample) {
    feed given = feed_gather(session, args, sample);
    size_t count = ferrule_session_output_count(session);
    ferrule_value **outputs = keep(count, sizeof *outputs);
    ferrule_status *status =
        calibrator ? ferrule_calibrator_add(calibrator, given.names, given.values, given.count)
                   : ferrule_session_run(session, given.names, given.values, given.count, NULL, outputs, count);
    check(sample ? fr_context(status, "%s", sample) : status);
    for (size_t i = 0; i < count; i++) ferrule_value_release(outputs[i]);
    feed_release(&given);
}

// Returns NULL if there is neither a budget nor anything to calibrate. Generated inputs say nothing of real ranges.
static ferrule_calibrator *open_calibrator(ferrule_session *session, const arguments *args, double max_error) {
    bool has_real_samples = args->operand_count > 1 || flag_value(args, "input");
    if (!max_error && !(has_real_samples && ferrule_session_takes_calibration(session))) return NULL;
    ferrule_calibrator *calibrator = NULL;
    check(ferrule_calibrator_create(session, &calibrator));
    if (max_error) check(ferrule_calibrator_set_max_error(calibrator, max_error));
    return calibrator;
}

// A log gets a line for each stage, and not for each percent.
static void print_stage(void *context, size_t done, size_t total, const char *what) {
    const char **last = context;
    if (isatty(STDERR_FILENO) || strcmp(what, *last) != 0) print_progress(NULL, done, total, what);
    *last = text_of("%s", what);
}

static void run_calibrator(ferrule_calibrator *calibrator) {
    check(ferrule_calibrator_run(calibrator, print_stage, &(const char *){""}));
    char *summary = NULL;
    check(ferrule_calibrator_summary(calibrator, &summary));
    print(STYLE_PLAIN, "%s", summary);
    ferrule_string_free(summary);
}

// Takes the samples, and returns how many there were. Each file after the model is one. The input flags give one more
// if they include -i, or if there are no such files and either --shape or --fill is given or no profile is.
static size_t record_samples(ferrule_session *session, const arguments *args, bool has_profiles, double max_error) {
    size_t files = args->operand_count - 1;
    bool described = flag_value(args, "shape") || flag_value(args, "fill");
    bool from_flags = flag_value(args, "input") || (!files && (described || !has_profiles));
    ferrule_calibrator *calibrator = open_calibrator(session, args, max_error);
    ferrule_session_record(session, true);
    for (size_t i = 0; i < files; i++) {
        take_sample(session, calibrator, args, args->operands[i + 1]);
        if (!calibrator) print_progress(NULL, i + 1, files, args->operands[i + 1]);
    }
    if (from_flags) take_sample(session, calibrator, args, NULL);
    if (calibrator) run_calibrator(calibrator);
    ferrule_calibrator_free(calibrator);
    ferrule_session_record(session, false);
    return files + from_flags;
}

// Returns 0 if there is none.
static double choose_budget(const arguments *args) {
    const char *given = flag_value(args, "max-error");
    double max_error = flag_number(args, "max-error", 0, -INFINITY, INFINITY);
    if (given && (max_error <= 0 || isinf(max_error)))
        fail(EXIT_USAGE, "--max-error is a relative error above 0, such as 0.01 for 1%%, not %s", given);
    if (given && args->operand_count == 1)
        fail(EXIT_BAD_INPUT,
             "too few samples: --max-error measures real inputs, so give SAMPLE.npz files after the model");
    return max_error;
}

static void save_profiles(ferrule_session *session, const char *path) {
    char *json = NULL;
    check(ferrule_session_profiles(session, &json));
    check(file_write_text(path, json));
    ferrule_string_free(json);
    print(STYLE_PLAIN, "Saved the profiles to %s\n", printable(path));
}

static void save_bundle(ferrule_session *session, const char *path) {
    check(ferrule_session_save(session, path));
    struct stat facts;
    print(STYLE_PLAIN, "Saved the bundle to %s (%s)\n", printable(path),
          bytes_text(stat(path, &facts) ? 0 : (double)facts.st_size));
}

static exit_code build(const arguments *args) {
    const char *strategy = choose_strategy(args);
    const char *bundle_path = output_path(args, "output"), *profiles_path = output_path(args, "save-profiles");
    double max_error = choose_budget(args), start = seconds_now();
    ferrule_session *session = open_model(args);
    size_t samples = record_samples(session, args, state_profiles(session, args), max_error);
    check(ferrule_session_build(session, strategy, print_progress, NULL));
    ferrule_session_wait(session);

    char *json = NULL;
    cJSON *report = json_take(ferrule_session_report(session, &json), &json);
    print(STYLE_PLAIN, "Built %s for %s%s, in %s\n", plural(json_number(report, "engines"), "engine"),
          plural(cJSON_GetArraySize(json_member(report, "segments")), "segment"),
          samples ? text_of(" from %s", plural((double)samples, "sample")) : "", duration_text(seconds_now() - start));
    cJSON_Delete(report);
    if (profiles_path) save_profiles(session, profiles_path);
    if (bundle_path) save_bundle(session, bundle_path);
    ferrule_session_release(session);
    return EXIT_OK;
}

const command build_command = {
    .name = "build",
    .operands = "MODEL [SAMPLE.npz ...]",
    .min_operands = 1,
    .max_operands = SIZE_MAX,
    .summary = "Compile ahead of time, for sample inputs or ranges of shapes",
    .description = "Records the shapes that each segment sees over the samples, turns them into profiles, and compiles "
                   "an engine for each. The results go to the disk cache, and with -o into one file that every command "
                   "and API opens in place of the model. With --precision int8 it also calibrates from the samples.",
    .flags =
        (const flag[]){
            {"output", 'o', "OUT.ferrule", "Save the model, its profiles and its engines as a bundle"},
            {"max-error", 0, "E",
             "Choose each layer's precision, to be as fast as possible with the relative error of every float output "
             "within E on the samples"},
            {"strategy", 0, "STRATEGY",
             "range: one engine from the smallest sample to the largest; optimal: one for each distinct sample; or "
             "range+optimal (range+optimal)"},
            {"range", 0, "NAME=MIN:OPT:MAX",
             "State an input's shapes, or a dynamic dimension's sizes, instead of giving samples"},
            {"profiles", 0, "FILE.json", "Read ranges, or the profiles that another build saved"},
            {"save-profiles", 0, "FILE.json", "Save the profiles"},
            {0},
        },
    .takes_inputs = true,
    .options = PLACEMENT_OPTIONS "cache_dir precision ",
    .examples = "ferrule build model.onnx samples/*.npz -o model.ferrule\n"
                "ferrule build model.onnx samples/*.npz --max-error 1e-2 -o model.ferrule\n"
                "ferrule build model.onnx --range ids=1x4:1x64:8x256 -o model.ferrule\n"
                "ferrule build model.onnx --range batch=1:1:8 --range sequence=4:64:256",
    .run = build,
};

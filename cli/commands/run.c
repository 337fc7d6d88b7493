#include "commands/commands.h"
#include "feed.h"
#include "formats/file.h"
#include "outputs.h"
#include "saving.h"

#define DEFAULT_TOP 5
#define MAX_OUTPUTS_WITH_VALUES 4

static exit_code run(const arguments *args) {
    size_t top = flag_count(args, "top", DEFAULT_TOP, 0);
    const char *path = output_path(args, "output");
    double start = seconds_now();
    ferrule_session *session = open_model(args);
    double load_seconds = seconds_now() - start;
    if (path) saving_check(path, session);
    feed given = feed_gather(session, args, NULL);

    size_t count = ferrule_session_output_count(session);
    ferrule_value **outputs = keep(count, sizeof *outputs);
    const char **names = keep(count, sizeof *names);
    for (size_t i = 0; i < count; i++) names[i] = ferrule_session_output(session, i)->name;
    start = seconds_now();
    check(ferrule_session_run(session, given.names, given.values, given.count, NULL, outputs, count));
    double run_seconds = seconds_now() - start;
    bool takes_stdout = path && file_is_same(path, "/dev/stdout");
    if (path) saving_write(path, names, outputs, count);
    if (takes_stdout) terminal_print_to_stderr();

    if (flag_value(args, "segments")) print_segments(session);
    feed_print(&given);
    print_heading("Outputs");
    size_t with_values = flag_value(args, "top") ? count : MAX_OUTPUTS_WITH_VALUES;
    for (size_t i = 0; i < count; i++) output_print(names[i], outputs[i], i < with_values ? top : 0);
    print(STYLE_PLAIN, "\nRan in ");
    print(STYLE_BOLD, "%s", duration_text(run_seconds));
    print(STYLE_DIM, " (the first run, which also compiles; loading took %s)", duration_text(load_seconds));
    print(STYLE_PLAIN, "\n");
    if (path) print(STYLE_PLAIN, "Saved %s to %s\n", plural((double)count, "output"), printable(path));
    terminal_finish();

    for (size_t i = 0; i < count; i++) ferrule_value_release(outputs[i]);
    feed_release(&given);
    ferrule_session_wait(session); // so that the disk cache has what the next start needs
    ferrule_session_release(session);
    return EXIT_OK;
}

const command run_command = {
    .name = "run",
    .operands = "MODEL",
    .min_operands = 1,
    .max_operands = 1,
    .summary = "Run a model once, and show or save its outputs",
    .description = "Runs an ONNX model or a bundle once, and shows each output's shape and top values, and the time.",
    .flags =
        (const flag[]){
            {"output", 'o', "OUT.npz", "Save the outputs; or the only one, as OUT.npy"},
            {"top", 0, "N",
             "Show this many values of every output: the largest, or the first of integers and strings (5, of the "
             "first 4 outputs)"},
            {"segments", 0, NULL, "Also show what ran where"},
            {0},
        },
    .takes_inputs = true,
    .options = PLACEMENT_OPTIONS,
    .examples = "ferrule run model.onnx -i inputs.npz -o outputs.npz\n"
                "ferrule run resnet.onnx -i cat.jpg --resize 256 --mean .485,.456,.406 --std .229,.224,.225\n"
                "ferrule run bert.onnx --shape input_ids=1x128 --fill attention_mask=1",
    .run = run,
};

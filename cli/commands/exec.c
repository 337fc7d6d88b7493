// The switch is a Python import hook, so the Python package's `ferrule` has this command. This one only says so.
#include "commands/commands.h"

#define WHERE_IT_IS                                                                                            \
    "This command is in the Python package: pip install ferrule, and then run that package's 'ferrule exec', " \
    "or 'python -m ferrule exec'."

static exit_code point_to_python(const arguments *args) {
    (void)args;
    fail(EXIT_UNAVAILABLE, WHERE_IT_IS);
}

const command exec_command = {
    .name = "exec",
    .operands = "-- COMMAND...",
    .summary = "Run a program with Ferrule in place of onnxruntime (in the Python package)",
    .description = WHERE_IT_IS,
    .is_elsewhere = true,
    .options = " threads device precision ",
    .examples = "python -m ferrule exec -- python app.py\n"
                "python -m ferrule exec --help",
    .run = point_to_python,
};

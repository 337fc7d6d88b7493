// Generating text needs a tokenizer, so the Python package's `ferrule` has that command. This one only says so.
#include "commands/commands.h"

#define WHERE_IT_IS                                                                                        \
    "This command is in the Python package: pip install 'ferrule[generate]', and then run that package's " \
    "'ferrule generate', or 'python -m ferrule generate'."

static exit_code point_to_python(const arguments *args) {
    (void)args;
    fail(EXIT_UNAVAILABLE, WHERE_IT_IS);
}

const command generate_command = {
    .name = "generate",
    .operands = "FOLDER",
    .summary = "Generate text with a language model (in the Python package)",
    .description = WHERE_IT_IS,
    .is_elsewhere = true,
    .options = " threads device precision ",
    .examples = "python -m ferrule generate smollm2 --prompt \"Why is the sky blue?\"\n"
                "python -m ferrule generate --help",
    .run = point_to_python,
};

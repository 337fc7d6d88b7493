// The ferrule command: choosing a command, and help.
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "commands/commands.h"
#include "feed.h"

#define HELP_COLUMN 30

static const command *const commands[] = {
    &run_command,    &exec_command,  &generate_command, &bench_command, &inspect_command, &explain_command,
    &verify_command, &build_command, &devices_command,  &ops_command,   &cache_command,
};

static const char *const exit_meanings[] = {
    [EXIT_OK] = "success",
    [EXIT_DIFFERENCE] = "verify found a difference",
    [EXIT_USAGE] = "the command line is wrong",
    [EXIT_BAD_INPUT] = "an input or setting does not suit",
    [EXIT_BAD_MODEL] = "the model is malformed",
    [EXIT_UNSUPPORTED] = "nothing here can run the model",
    [EXIT_FILE] = "a file could not be read or written",
    [EXIT_UNAVAILABLE] = "a backend or device is missing",
    [EXIT_LIMIT] = "out of memory, or past a limit",
    [EXIT_RUN_FAILED] = "a backend failed",
};

static void print_entry(const char *term, const char *syntax, const char *help) {
    size_t width = 2 + strlen(term) + (syntax ? 1 + strlen(syntax) : 0);
    print(STYLE_NAME, "  %s", term);
    if (syntax) print(STYLE_PLAIN, " %s", syntax);
    if (width + 2 > HELP_COLUMN)
        print(STYLE_PLAIN, "\n%*s", HELP_COLUMN, "");
    else
        print(STYLE_PLAIN, "%*s", (int)(HELP_COLUMN - width), "");
    print_wrapped(STYLE_PLAIN, help, HELP_COLUMN);
}

static void print_flags(const flag *flags) {
    for (; flags && flags->name; flags++) {
        const char *letter = flags->letter ? text_of("-%c, ", flags->letter) : "    ";
        print_entry(text_of("%s--%s", letter, flags->name), flags->syntax, flags->help);
    }
}

// Those that `names` has between spaces, or all if it is NULL.
static void print_options(const char *names) {
    const ferrule_option_info *option;
    for (size_t i = 0; (option = ferrule_option_at(i)); i++) {
        if (names && !strstr(names, text_of(" %s ", option->name))) continue;
        bool is_switch = !strcmp(option->syntax, "BOOL");
        print_entry(text_of("    --%s%s", is_switch ? "[no-]" : "", option_flag_name(option->name)),
                    is_switch ? NULL : option->syntax, text_of("%s (%s)", option->help, option->default_text));
    }
}

static void print_command_help(const command *chosen) {
    print(STYLE_BOLD, "Usage:");
    print(STYLE_PLAIN, " ferrule %s%s%s [FLAGS]\n\n", chosen->name, *chosen->operands ? " " : "", chosen->operands);
    print_wrapped(STYLE_PLAIN, chosen->description, 0);
    print_heading("Flags");
    print_flags(chosen->flags);
    print_flags(common_flags);
    if (chosen->takes_inputs) {
        print_heading("Inputs");
        print_flags(feed_flags);
    }
    print_heading("Options ('ferrule help options' lists them all)");
    print_options(chosen->options);
    print_heading("Examples");
    print(STYLE_PLAIN, "  ");
    print_wrapped(STYLE_PLAIN, chosen->examples, 2);
}

static void print_options_help(void) {
    print_wrapped(STYLE_PLAIN,
                  "Every command takes the library's options as flags. Each can also be set in the environment, as "
                  "FERRULE_COMPILE_MODE and so on, and a flag beats that. Defaults are in brackets.",
                  0);
    print_heading("Options");
    print_options(NULL);
}

static void print_overview(void) {
    print(STYLE_PLAIN, "Ferrule %s, an ONNX inference compiler and runtime\n\n", ferrule_version());
    print(STYLE_BOLD, "Usage:");
    print(STYLE_PLAIN, " ferrule COMMAND [MODEL] [FLAGS]\n");
    print_heading("Commands");
    table rows = {"ll"};
    for (size_t i = 0; i < FR_COUNT_OF(commands); i++) {
        table_add(&rows, STYLE_NAME, "%s", commands[i]->name);
        table_add(&rows, STYLE_PLAIN, "%s", commands[i]->summary);
    }
    table_print(&rows);
    print_heading("Exit codes");
    table codes = {"rlrl"};
    for (size_t i = 0; i < FR_COUNT_OF(exit_meanings); i++) {
        size_t code = i / 2 + i % 2 * FR_COUNT_OF(exit_meanings) / 2;
        table_add(&codes, STYLE_NAME, "%zu", code);
        table_add(&codes, STYLE_PLAIN, "%s", exit_meanings[code]);
    }
    table_print(&codes);
    print(STYLE_PLAIN,
          "\n'ferrule COMMAND --help' explains a command, and 'ferrule help options' lists the options.\n");
}

static const command *find_command(const char *name) {
    const char *names[FR_COUNT_OF(commands)];
    for (size_t i = 0; i < FR_COUNT_OF(commands); i++) {
        if (!strcmp(commands[i]->name, name)) return commands[i];
        names[i] = commands[i]->name;
    }
    const char *hint = strchr(name, '.') ? text_of(" (did you mean 'ferrule run %s'?)", name)
                                         : suggest(name, "", names, FR_COUNT_OF(names));
    fail(EXIT_USAGE, "unknown command '%s'%s; see 'ferrule --help'", name, hint);
}

static void log_line(void *context, ferrule_log_level level, const char *message) {
    (void)context;
    if (level == FERRULE_LOG_WARNING)
        print_diagnostic(STYLE_WARNING, "warning", message);
    else
        print_diagnostic(STYLE_DIM, level == FERRULE_LOG_INFO ? "info" : "debug", message);
}

static exit_code run_command_line(const command *chosen, char **words) {
    arguments args = arguments_parse(chosen, words);
    ferrule_log_level level = FERRULE_LOG_WARNING;
    for (size_t position = 0; level > FERRULE_LOG_DEBUG && flag_next(&args, "verbose", &position);) level--;
    ferrule_set_logger(log_line, NULL, level);
    exit_code code = EXIT_OK;
    if (flag_value(&args, "help"))
        print_command_help(chosen);
    else
        code = chosen->run(&args);
    ferrule_options_free(args.options);
    return code;
}

int main(int argc, char **argv) {
    setvbuf(stderr, NULL, _IOLBF, 0);
    terminal_start();
    const char *first = argc > 1 ? argv[1] : "help";
    exit_code code = argc > 1 ? EXIT_OK : EXIT_USAGE;
    if (!strcmp(first, "--version") || !strcmp(first, "-V")) {
        print(STYLE_PLAIN, "ferrule %s\n", ferrule_version());
    } else if (!strcmp(first, "help") || !strcmp(first, "--help") || !strcmp(first, "-h")) {
        if (argc <= 2)
            print_overview();
        else if (!strcmp(argv[2], "options"))
            print_options_help();
        else
            print_command_help(find_command(argv[2]));
    } else {
        code = run_command_line(find_command(first), argv + 2);
    }
    if (!terminal_finish()) fail(EXIT_FILE, "cannot write to standard output: %s", strerror(errno));
    return (int)code;
}

// The tool's commands, each defined in the file of its name.
#ifndef FR_CLI_COMMANDS_H
#define FR_CLI_COMMANDS_H

#include "arguments.h"

extern const command run_command, exec_command, generate_command, bench_command, inspect_command, explain_command,
    verify_command, build_command, devices_command, ops_command, cache_command;

// The library options that matter most wherever a model is partitioned.
#define PLACEMENT_OPTIONS " backends device threads require_full "

// A short table of the session's segments. Defined in explain.c.
void print_segments(ferrule_session *session);

#endif

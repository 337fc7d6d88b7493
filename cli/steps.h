// Where a run's time goes: the steps of traced runs, their totals, and how near the machine's limits they come.
#ifndef FR_CLI_STEPS_H
#define FR_CLI_STEPS_H

#include "terminal.h"

typedef struct machine_limits {
    double gflops, gbytes; // per second
} machine_limits;

// One step, or the sum of several. Figures are for one run of the model.
typedef struct step {
    const char *segment, *backend, *name, *kind;
    size_t position; // in the run
    size_t count;    // how many steps were summed into it
    double seconds, flops, bytes;
} step;

typedef struct step_list {
    step *items;
    size_t count;
} step_list;

// `traces` are the library's, of runs on the same inputs. Each step gets its median time, and the trips of a step in a
// loop are summed. They come in the order of the run.
step_list steps_from_traces(cJSON *const *traces, size_t count);
// Sums the steps of each kind, and sorts the sums, longest first.
step_list steps_by_kind(step_list steps);

// Prints the longest `most` steps, or all of them in the order of the run if there are no more than that.
void steps_print(step_list steps, size_t most, machine_limits limits);
void kinds_print(step_list kinds, machine_limits limits);
cJSON *steps_json(step_list steps, machine_limits limits);
// Writes one trace in the Trace Event format, which Perfetto and chrome://tracing open.
void trace_save(const char *path, const cJSON *trace, const char *title);

#endif

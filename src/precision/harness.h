// What a calibration and a search share: running trials on samples, comparing them with float32, and showing progress.
#ifndef FR_PRECISION_HARNESS_H
#define FR_PRECISION_HARNESS_H

#include "choices/choices.h"
#include "precision/errors.h"
#include "precision/samples.h"
#include "session/trial.h"

typedef struct fr_harness {
    // The caller sets these, and zeroes the rest.
    ferrule_session *session;
    fr_stop stop;
    ferrule_progress_fn progress; // may be NULL
    void *progress_context;

    fr_arena arena;
    fr_layers layers;
    fr_trials *trials;
    ferrule_session *float32; // the trial that gives the expected outputs
    size_t output_count;
    size_t expected_bytes; // that samples keep

    // What a run of a typical sample costs, and opening a trial, in float32 operations. These are estimates and not
    // timings, so that the errors that are measured are the same on every machine. See fr_harness_estimate_work.
    double run_work, open_work;

    const char *stage;
    size_t stage_start, stage_end, shown; // in percent
} fr_harness;

// Close it even on failure. Closing frees the weights that the trials prepared.
fr_status fr_harness_open(fr_harness *harness);
void fr_harness_close(fr_harness *harness);

// `outputs` gets the trial's outputs, or those that `wanted` marks. `wanted` and `trace` may be NULL.
fr_status fr_harness_run(fr_harness *harness, ferrule_session *trial, const fr_sample_inputs *sample,
                         const bool *wanted, fr_trace *trace, ferrule_value **outputs);
// Adds the steps of a run to `trace`, whose arena the caller frees.
fr_status fr_harness_trace(fr_harness *harness, ferrule_session *trial, const fr_sample_inputs *sample,
                           fr_trace *trace);
// Sets `run_work` and `open_work`.
fr_status fr_harness_estimate_work(fr_harness *harness, const fr_sample_list *samples);
// How many runs fit in this much work, but at least `fewest` and at most `most`.
size_t fr_harness_affordable_runs(const fr_harness *harness, double work, size_t fewest, size_t most);

// Gives a reference to each of float32's outputs.
fr_status fr_harness_expected(fr_harness *harness, fr_sample_inputs *sample, ferrule_value **outputs);
// Runs the trial, and gives a difference for each output.
fr_status fr_harness_compare(fr_harness *harness, ferrule_session *trial, fr_sample_inputs *sample,
                             fr_difference *differences);

// The first node that draws random numbers, or NULL.
const fr_node *fr_harness_random_node(const fr_harness *harness);

// Starts a stage, which takes the progress from where the last one ended to `end` percent.
void fr_harness_begin_stage(fr_harness *harness, const char *what, size_t end);
void fr_harness_advance(fr_harness *harness, size_t done, size_t total);

#endif

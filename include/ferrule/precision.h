// Trading precision for speed, layer by layer. A layer is a node that multiplies float32 matrices or convolves.
#ifndef FERRULE_PRECISION_H
#define FERRULE_PRECISION_H

#include "ferrule.h"

#ifdef __cplusplus
extern "C" {
#endif

// The session's choices: {"version", "layers": {NAME: PRECISION}, "calibration": [...], "outcome"}. Every layer is
// listed, with null if the option `precision` applies to it.
FERRULE_API ferrule_status *ferrule_session_choices(ferrule_session *session, char **json);
// Replaces them by what ferrule_session_choices gave, or by some layers alone: {"layers": {"fc1": "int8"}}. Runs in
// flight end with the old choices. The engines of the session's profiles are built first, and a failure changes
// nothing.
FERRULE_API ferrule_status *ferrule_session_set_choices(ferrule_session *session, const char *json);
// The tolerance for ferrule_session_verify that suits the session's lowest precision: 1e-4 for float32.
FERRULE_API double ferrule_session_tolerance(ferrule_session *session);

// ---- Calibrators: choices that follow from sample inputs ----
//
// A calibrator takes samples, and then gives its session new choices. With a budget of error it chooses each layer's
// precision. Without one it only calibrates the layers that are in int8. One thread at a time may use it, while others
// run the session.
typedef struct ferrule_calibrator ferrule_calibrator;

// Whether a calibrator with no budget has anything to do: some layers are in int8 on `cpu`, and no budget chose them.
FERRULE_API bool ferrule_session_takes_calibration(ferrule_session *session);

// The calibrator keeps its session alive.
FERRULE_API ferrule_status *ferrule_calibrator_create(ferrule_session *session, ferrule_calibrator **calibrator);
FERRULE_API void ferrule_calibrator_free(ferrule_calibrator *calibrator);
// Sets the budget: the most that ||output - float32's|| / ||float32's|| may be, for each float output and each sample.
// The choices then take the place of the option `precision` for every layer.
FERRULE_API ferrule_status *ferrule_calibrator_set_max_error(ferrule_calibrator *calibrator, double max_error);
// Copies a sample, which is given as to ferrule_session_run. Beyond 1,024 samples or 512 MiB it keeps a random
// selection.
FERRULE_API ferrule_status *ferrule_calibrator_add(ferrule_calibrator *calibrator, const char *const *input_names,
                                                   ferrule_value *const *inputs, size_t input_count);
// Measures the samples, and has the session adopt the choices. If the session is recording, it also records the
// samples' shapes. A failure leaves the session's choices as they were. So do too few samples for a budget, and outputs
// that cannot be compared, which are errors. `progress` may be NULL, and counts to 100.
FERRULE_API ferrule_status *ferrule_calibrator_run(ferrule_calibrator *calibrator, ferrule_progress_fn progress,
                                                   void *context);
// Has the run in progress, or else the next, stop with FERRULE_CANCELLED. Any thread or a signal handler may call it.
FERRULE_API void ferrule_calibrator_cancel(ferrule_calibrator *calibrator);
// What the last run found: {"max_error", "error", "held_back_error", "gain", "float32_seconds", "seconds", "samples":
// {}, "calibrated": [], "outputs": [{"name", "error", "changed"}], "layers": [{"name", "op", "precision", "error",
// ...}]}
FERRULE_API ferrule_status *ferrule_calibrator_report(const ferrule_calibrator *calibrator, char **json);
// The report, laid out for reading.
FERRULE_API ferrule_status *ferrule_calibrator_summary(const ferrule_calibrator *calibrator, char **text);

#ifdef __cplusplus
}
#endif
#endif

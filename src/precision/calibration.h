// Calibrating a model for int8, with a check on held-back samples that the calibration does it good.
#ifndef FR_PRECISION_CALIBRATION_H
#define FR_PRECISION_CALIBRATION_H

#include "precision/ranges.h"
#include "precision/verdict.h"

typedef struct fr_checked_calibration {
    fr_ranges *ranges;
    unsigned kinds;       // the fr_calibrated_kind flags that passed the check
    double error;         // the largest on the samples of the check, with those kinds; NAN if nothing was compared
    bool was_ruinous;     // for convolutions, which are slower without it
    size_t compared;      // samples
    const char *reshaped; // NULL, or an output whose shape changed
} fr_checked_calibration;

// Marks a quarter of the samples as held back, and at least one if there are two.
void fr_hold_samples_back(const fr_sample_list *samples);

// Gathers ranges from the samples that are not held back, and checks them on the others. For that, a layer has its
// precision in `layers`, or else `precision`. It takes the progress up to `end` percent.
fr_status fr_calibrate(fr_harness *harness, const fr_sample_list *samples, const fr_choices *layers,
                       fr_precision precision, size_t end, fr_checked_calibration *result);

// Gives `choices`, which starts zeroed, the layers' precisions in `current` and a new calibration.
fr_status fr_recalibrate(fr_harness *harness, const fr_sample_list *samples, const fr_choices *current,
                         fr_choices *choices, fr_verdict *verdict);

#endif

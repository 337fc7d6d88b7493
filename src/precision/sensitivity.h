// How much error each precision of each group of layers puts in the outputs.
#ifndef FR_PRECISION_SENSITIVITY_H
#define FR_PRECISION_SENSITIVITY_H

#include "precision/groups.h"

// Runs a trial on a sample, and gives the largest error of any output. It fails if rounding changes an output's shape.
// `differences` has room for each output's.
fr_status fr_measure_error(fr_harness *harness, ferrule_session *trial, fr_sample_inputs *sample,
                           fr_difference *differences, double *error);

// Sets `squared_error` for every offer, by rounding a few groups at a time on a few of the samples that are not held
// back. If a method's error in all groups together is under `negligible`, they get equal shares of that.
fr_status fr_measure_sensitivities(fr_harness *harness, const fr_groups *groups, const fr_sample_list *samples,
                                   double negligible);

#endif

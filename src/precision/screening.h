// Whether errors can be measured at all: the model, its devices, and the outputs of the samples.
#ifndef FR_PRECISION_SCREENING_H
#define FR_PRECISION_SCREENING_H

#include "precision/groups.h"

// Three to choose from and one to hold back.
#define FR_FEWEST_SAMPLES 4

// Fails with the reason if a search cannot be made. Otherwise it lists, in the harness's arena, the samples whose
// outputs can be compared, and estimates the harness's work. `skipped` gets the number of samples that a search has no
// time for.
fr_status fr_screen(fr_harness *harness, const fr_groups *groups, const fr_samples *samples, double max_error,
                    fr_sample_list *usable, size_t *skipped);

// Refuses a search because rounding changed the shape of this output.
fr_status fr_reshaped_error(const char *output);

// Whether any layer of the session is on a device that takes a precision for each layer.
bool fr_takes_choices(const fr_program *program);

#endif

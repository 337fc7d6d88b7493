// Choosing a precision for each layer, to be as fast as possible within a budget of error.
//
// The search times each method in each layer, and measures the error that it causes there alone. From those it lays out
// one path from float32 to the fastest choices (path.h). It then measures points of that path, to find the furthest one
// that leaves a margin for other inputs. Last it times that point against earlier ones, and checks it on every sample
// that it has time for.
#ifndef FR_PRECISION_SEARCH_H
#define FR_PRECISION_SEARCH_H

#include "precision/harness.h"
#include "precision/verdict.h"

// `choices` starts zeroed. Free it even on failure.
fr_status fr_search(fr_harness *harness, const fr_samples *samples, double max_error, fr_choices *choices,
                    fr_verdict *verdict);

#endif

// Finding the furthest point of a path that keeps a budget, from as few measurements as possible. The caller measures
// the points that fr_fit_next_point asks for.
#ifndef FR_PRECISION_FIT_H
#define FR_PRECISION_FIT_H

#include "precision/path.h"

// What the samples showed at one point.
typedef struct fr_reading {
    size_t point;
    double median, needed; // of their errors, and by fr_budget_needed
} fr_reading;

typedef struct fr_fit {
    const fr_path *path;
    double budget;
    double resolution;    // points whose gains differ by fewer seconds are not told apart
    fr_reading *readings; // room for `end` of them
    size_t count;
    size_t fits, end; // the furthest point that is known to keep the budget, and the first that is ruled out
} fr_fit;

// Returns 0 once `fits` is the answer.
size_t fr_fit_next_point(const fr_fit *fit);
void fr_fit_add(fr_fit *fit, fr_reading reading);

#endif

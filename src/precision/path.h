// The path from float32 to the fastest choices: one move after another, those that save the most time for their error
// first. A budget takes a prefix of it, so a looser budget has every move of a tighter one.
#ifndef FR_PRECISION_PATH_H
#define FR_PRECISION_PATH_H

#include "precision/groups.h"

// A gain of less than this share of a group's time is taken for noise.
#define FR_LEAST_GAIN 0.05

typedef struct fr_point {
    fr_group *group; // the move that leads here, unless this is the first point
    fr_precision precision;
    // Predictions, for all the moves so far. The roundings of different layers are independent, so their errors add in
    // squares.
    double squared_error, saved_seconds;
} fr_point;

typedef FR_LIST(fr_point) fr_path;

// Withdraws the offers that could never be a move, so that their errors need not be measured.
void fr_withdraw_useless_offers(const fr_groups *groups);
// The first point is float32. It changes the groups' `precision`.
fr_status fr_find_path(const fr_groups *groups, fr_arena *arena, fr_path *path);
// Gives the groups the precisions of a point.
void fr_go_to_point(const fr_groups *groups, const fr_path *path, size_t point);

#endif

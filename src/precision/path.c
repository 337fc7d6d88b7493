#include "precision/path.h"

#include <math.h>

// A move that saves less than this share of an average group's time is not worth any error.
#define LEAST_SHARE 0.01
// Keeps ratios finite, and orders the moves that add no error by their gains.
#define LEAST_SQUARED_ERROR 1e-30
// Some convolution has to be the first of a run in bytes, although it then converts on both sides. So conversions may
// cancel all of a gain but this share.
#define SURE_SHARE 0.25

static double own_gain(const fr_group *group, fr_precision from, fr_precision to) {
    return group->with[from].seconds - group->with[to].seconds;
}

static bool is_beyond_noise(const fr_group *group, fr_precision from, double gain) {
    return gain > FR_LEAST_GAIN * group->with[from].seconds;
}

void fr_withdraw_useless_offers(const fr_groups *groups) {
    for (fr_group *group = groups->items; group < groups->items + groups->count; group++) {
        for (size_t method = 1; method < FR_METHOD_COUNT; method++) {
            fr_precision to = fr_methods[method];
            bool may_save_conversions = to == FR_PRECISION_INT8 && group->conversion_seconds > 0;
            if (!may_save_conversions &&
                !is_beyond_noise(group, FR_PRECISION_F32, own_gain(group, FR_PRECISION_F32, to)))
                group->with[to].is_offered = false;
        }
    }
}

// The times of int8 are from a run in which all neighbours passed bytes. For each group, this gives what moving it to
// int8 would save beyond that: a conversion for each neighbour that is in int8 now, less one for each that is not.
static void count_conversions(const fr_groups *groups, double *saved) {
    for (size_t i = 0; i < groups->count; i++) saved[i] = 0;
    for (size_t i = 0; i < groups->count; i++) {
        const fr_group *group = &groups->items[i], *source = group->source;
        if (!source || !source->with[FR_PRECISION_INT8].is_offered || !group->with[FR_PRECISION_INT8].is_offered)
            continue;
        double seconds = group->conversion_seconds;
        saved[i] += source->precision == FR_PRECISION_INT8 ? seconds : -seconds;
        saved[source - groups->items] += group->precision == FR_PRECISION_INT8 ? seconds : -seconds;
    }
}

// Returns 0 if the move is not worth making.
static double gain_of(const fr_group *group, fr_precision to, double conversions) {
    double own = own_gain(group, group->precision, to), gain = own + (to == FR_PRECISION_INT8 ? conversions : 0);
    if (is_beyond_noise(group, group->precision, own)) return fmax(gain, SURE_SHARE * own);
    return is_beyond_noise(group, group->precision, gain) ? gain : 0;
}

static size_t method_of(fr_precision precision) {
    size_t method = 0;
    while (fr_methods[method] != precision) method++;
    return method;
}

// The result has the move's own error and gain, and no group if there is none. A group moves only to rougher methods.
static fr_point best_move(const fr_groups *groups, const double *conversions, double least_gain) {
    fr_point best = {0};
    double best_ratio = 0;
    for (size_t i = 0; i < groups->count; i++) {
        fr_group *group = &groups->items[i];
        for (size_t method = method_of(group->precision) + 1; method < FR_METHOD_COUNT; method++) {
            fr_precision to = fr_methods[method];
            double gain = group->with[to].is_offered ? gain_of(group, to, conversions[i]) : 0;
            double added = group->with[to].squared_error - group->with[group->precision].squared_error;
            added = fmax(added, LEAST_SQUARED_ERROR);
            if (gain <= least_gain || gain / added <= best_ratio) continue;
            best_ratio = gain / added;
            best = (fr_point){group, to, added, gain};
        }
    }
    return best;
}

fr_status fr_find_path(const fr_groups *groups, fr_arena *arena, fr_path *path) {
    *path = (fr_path){0};
    double *conversions = fr_arena_alloc(arena, groups->count, sizeof *conversions), least_gain = 0;
    FR_NEED(conversions);
    for (size_t i = 0; i < groups->count; i++)
        least_gain += LEAST_SHARE * groups->items[i].with[FR_PRECISION_F32].seconds / (double)groups->count;
    fr_give_groups(groups, FR_PRECISION_F32);
    for (fr_point here = {0};;) {
        FR_NEED(FR_PUSH(arena, *path, here));
        count_conversions(groups, conversions);
        fr_point move = best_move(groups, conversions, least_gain);
        if (!move.group) return NULL;
        move.group->precision = move.precision;
        here = (fr_point){move.group, move.precision, here.squared_error + move.squared_error,
                          here.saved_seconds + move.saved_seconds};
    }
}

void fr_go_to_point(const fr_groups *groups, const fr_path *path, size_t point) {
    fr_give_groups(groups, FR_PRECISION_F32);
    for (size_t i = 1; i <= point; i++) path->items[i].group->precision = path->items[i].precision;
}

#include "precision/fit.h"

#include <math.h>

// This many points are guessed from the predictions. Bisection takes over after that.
#define MOST_GUESSES 4
// The budget that a point needs over its predicted error, before any is measured, and the most that is believed.
#define USUAL_SCALE 1.5
#define LARGEST_SCALE 20
// Points are neighbours if their median errors are within this factor.
#define NEIGHBOURHOOD 3
// The most that a neighbour's margin over its median counts for.
#define LARGEST_MARGIN 8

static double predicted(const fr_fit *fit, size_t point) {
    return sqrt(fit->path->items[point].squared_error);
}

// A few inputs may have several times the usual error, as when one token is on a knife's edge. Whether a sample shows
// that at one point is partly luck, and the search would settle on the lucky point. So a point needs at least the mean
// margin of its neighbours.
static double pooled_need(const fr_fit *fit, const fr_reading *own) {
    if (own->median == 0 || isinf(own->needed)) return own->needed;
    double logs = 0, count = 0;
    for (const fr_reading *other = fit->readings; other < fit->readings + fit->count; other++) {
        if (other->median > NEIGHBOURHOOD * own->median || other->median < own->median / NEIGHBOURHOOD) continue;
        logs += log(fmin(other->needed / other->median, LARGEST_MARGIN));
        count++;
    }
    return fmax(own->needed, own->median * exp(logs / count));
}

void fr_fit_add(fr_fit *fit, fr_reading reading) {
    fit->readings[fit->count++] = reading;
    const fr_reading *end = fit->readings + fit->count;
    for (const fr_reading *each = fit->readings; each < end; each++)
        if (each->point < fit->end && pooled_need(fit, each) > fit->budget) fit->end = each->point;
    fit->fits = 0;
    for (const fr_reading *each = fit->readings; each < end; each++)
        if (each->point < fit->end && each->point > fit->fits) fit->fits = each->point;
}

size_t fr_fit_next_point(const fr_fit *fit) {
    size_t guess = fit->fits + 1;
    if (guess >= fit->end) return 0;
    double scale = USUAL_SCALE;
    if (fit->count) {
        const fr_point *points = fit->path->items;
        if (points[fit->end - 1].saved_seconds - points[fit->fits].saved_seconds < fit->resolution) return 0;
        const fr_reading *last = &fit->readings[fit->count - 1];
        scale = fmin(pooled_need(fit, last) / predicted(fit, last->point), LARGEST_SCALE);
        // The next move alone is expected to take it over the budget.
        if (last->point == fit->fits && scale * predicted(fit, guess) > fit->budget) return 0;
    }
    if (fit->count >= MOST_GUESSES) return (fit->fits + fit->end) / 2;
    while (guess + 1 < fit->end && scale * predicted(fit, guess + 1) <= fit->budget) guess++;
    return guess;
}

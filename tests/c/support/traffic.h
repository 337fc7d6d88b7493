// All that a server may do to one session, from many threads at once and at random.
#ifndef TESTS_TRAFFIC_H
#define TESTS_TRAFFIC_H

#include <stdbool.h>

#include "ferrule/ferrule.h"

typedef struct traffic {
    const char *model; // its dynamic axes take any size from 1 to `largest`
    int largest;
    const char *folder; // for the disk tier and bundles
    const char *mode;   // the compile_mode
    int callers;
    int64_t turns;  // for each caller, unless
    double seconds; // this is not 0
    int pause_us;   // after each turn
    bool trims;
    bool adopts; // other choices of precision now and then, which all give float32's answers
} traffic;

// Gives the first error, or answer that differs from `reference`'s. `stats` gets the session's at the end.
ferrule_status *send_traffic(const traffic *plan, char **stats);

#endif

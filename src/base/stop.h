// What can end a run early.
#ifndef FR_BASE_STOP_H
#define FR_BASE_STOP_H

#include <stdatomic.h>

#include "base/clock.h"
#include "base/status.h"

// A zeroed struct never stops.
typedef struct fr_stop {
    const atomic_bool *cancelled; // may be NULL
    int64_t deadline_ns;          // 0 for none
} fr_stop;

static inline bool fr_stop_is_possible(fr_stop stop) {
    return stop.cancelled || stop.deadline_ns;
}

static inline fr_status fr_stop_check(fr_stop stop) {
    if (stop.cancelled && atomic_load_explicit(stop.cancelled, memory_order_relaxed)) {
        return fr_error(FERRULE_CANCELLED, "the run was cancelled");
    }
    if (!stop.deadline_ns || fr_now_ns() < stop.deadline_ns) return NULL;
    return fr_error(FERRULE_LIMIT_EXCEEDED, "the run took longer than the option run_seconds allows");
}

#endif

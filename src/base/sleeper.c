#include "base/sleeper.h"

#include "base/futex.h"

void fr_sleeper_init(fr_sleeper *sleeper) {
    atomic_init(&sleeper->is_woken, false);
    sleeper->thread = gettid();
    sleeper->is_pinned = false;
}

bool fr_sleeper_wait(fr_sleeper *sleeper, int64_t deadline_ns) {
    if (!sleeper->is_woken) fr_futex_wait(&sleeper->is_woken, false, deadline_ns);
    if (!sleeper->is_woken) return false;
    if (sleeper->is_pinned) sched_setaffinity(0, sizeof sleeper->own_processors, &sleeper->own_processors);
    return true;
}

static bool pin_here(fr_sleeper *sleeper) {
    int processor = sched_getcpu();
    cpu_set_t *own = &sleeper->own_processors, only;
    if (processor < 0 || processor >= CPU_SETSIZE || sched_getaffinity(sleeper->thread, sizeof *own, own)) return false;
    CPU_ZERO(&only);
    CPU_SET(processor, &only);
    return CPU_ISSET(processor, own) && CPU_COUNT(own) > 1 && !sched_setaffinity(sleeper->thread, sizeof only, &only);
}

void fr_sleeper_wake(fr_sleeper *sleeper, bool here) {
    sleeper->is_pinned = here && pin_here(sleeper);
    atomic_int *word = &sleeper->is_woken;
    *word = true;
    fr_futex_wake(word);
}

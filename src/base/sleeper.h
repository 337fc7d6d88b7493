// A thread that sleeps until one other thread wakes it, and may hand it its processor.
#ifndef FR_BASE_SLEEPER_H
#define FR_BASE_SLEEPER_H

#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct fr_sleeper {
    atomic_int is_woken;
    pid_t thread;
    bool is_pinned;
    cpu_set_t own_processors; // to go back to, if it is pinned
} fr_sleeper;

// On the thread that is to sleep.
void fr_sleeper_init(fr_sleeper *sleeper);
// Returns whether it has been woken, and may return false before the deadline. It is not to be called again after true.
bool fr_sleeper_wait(fr_sleeper *sleeper, int64_t deadline_ns);

// The sleeper may be gone once this returns. With `here` it starts on the caller's processor, if it is allowed there.
//
// That is for a caller that is about to stop while every processor is busy. The kernel does not know which will be
// free, so it may queue the sleeper behind another thread for a whole time slice, while the caller's processor idles.
void fr_sleeper_wake(fr_sleeper *sleeper, bool here);

#endif

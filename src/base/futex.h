// Sleeping until another thread of this process changes a word.
#ifndef FR_BASE_FUTEX_H
#define FR_BASE_FUTEX_H

#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

#define FR_FOR_EVER INT64_MAX

// Sleeps if the word holds `value`, and may return early. The deadline is on the clock of fr_now_ns.
static inline void fr_futex_wait(atomic_int *word, int value, int64_t deadline_ns) {
    struct timespec deadline = fr_ns_timespec(deadline_ns);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, value, deadline_ns == FR_FOR_EVER ? NULL : &deadline, NULL,
            FUTEX_BITSET_MATCH_ANY);
}

// Wakes one sleeper. The word is not read, so it may be gone by now.
static inline void fr_futex_wake(atomic_int *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

#endif

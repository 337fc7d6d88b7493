// Clocks, in nanoseconds.
#ifndef FR_BASE_CLOCK_H
#define FR_BASE_CLOCK_H

#include <stdint.h>
#include <time.h>

#define FR_SECOND_NS INT64_C(1000000000)

// The arithmetic is unsigned because a file's timestamp can be large enough to overflow.
static inline int64_t fr_timespec_ns(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * FR_SECOND_NS + (uint64_t)time.tv_nsec);
}

static inline struct timespec fr_ns_timespec(int64_t ns) {
    return (struct timespec){.tv_sec = ns / FR_SECOND_NS, .tv_nsec = ns % FR_SECOND_NS};
}

static inline int64_t fr_clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return fr_timespec_ns(now);
}

// Reads the monotonic clock.
static inline int64_t fr_now_ns(void) {
    return fr_clock_ns(CLOCK_MONOTONIC);
}

// A signal may end the sleep early.
static inline void fr_sleep_ns(int64_t duration) {
    struct timespec time = fr_ns_timespec(duration);
    nanosleep(&time, NULL);
}

#endif

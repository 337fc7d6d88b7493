// A mutex with a condition variable that both stay usable in the child of a fork.
#ifndef FR_BASE_MONITOR_H
#define FR_BASE_MONITOR_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

// A fork waits until no thread holds any monitor, so hold one briefly, and never two at once.
typedef struct fr_monitor {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    struct fr_monitor *previous, *next;
} fr_monitor;

// The monitor must not move until it is destroyed.
void fr_monitor_init(fr_monitor *monitor);
void fr_monitor_destroy(fr_monitor *monitor);

static inline void fr_monitor_enter(fr_monitor *monitor) {
    pthread_mutex_lock(&monitor->mutex);
}

static inline void fr_monitor_leave(fr_monitor *monitor) {
    pthread_mutex_unlock(&monitor->mutex);
}

static inline void fr_monitor_wait(fr_monitor *monitor) {
    pthread_cond_wait(&monitor->changed, &monitor->mutex);
}

static inline void fr_monitor_notify(fr_monitor *monitor) {
    pthread_cond_broadcast(&monitor->changed);
}

// The deadline is on the clock of fr_now_ns.
void fr_monitor_wait_until(fr_monitor *monitor, int64_t deadline_ns);

// Marks work as being done by some thread of this process. Zero means that nobody is doing it. The child of a fork has
// none of the other threads, so there fr_claim_holds is false for every earlier claim, and the work can be restarted.
typedef unsigned fr_claim;

fr_claim fr_claim_now(void);

static inline bool fr_claim_holds(fr_claim claim) {
    return claim == fr_claim_now();
}

// Like pthread_create, but the new thread blocks every signal, so that signals go to the application's own threads.
int fr_thread_start(pthread_t *thread, void *(*run)(void *), void *argument);

// A background thread runs at low priority. No request should wait for its work, and it should start no thread,
// since that would inherit its priority.
void fr_thread_set_background(void);
bool fr_thread_is_background(void);

#endif

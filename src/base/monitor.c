#include "base/monitor.h"

#include <signal.h>

#include "base/clock.h"

static pthread_once_t handlers_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t registry_mutex = PTHREAD_MUTEX_INITIALIZER;
static fr_monitor *registry;
static fr_claim generation = 1; // changes only in a child, while that has one thread
static _Thread_local bool is_background;

static void init_condition(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

static void enter_all(void) {
    pthread_mutex_lock(&registry_mutex);
    for (fr_monitor *monitor = registry; monitor; monitor = monitor->next) fr_monitor_enter(monitor);
}

static void leave_all(void) {
    for (fr_monitor *monitor = registry; monitor; monitor = monitor->next) fr_monitor_leave(monitor);
    pthread_mutex_unlock(&registry_mutex);
}

static void restart_in_child(void) {
    generation++;
    // The inherited condition variables still count the parent's waiting threads, which do not exist in the child.
    for (fr_monitor *monitor = registry; monitor; monitor = monitor->next) init_condition(&monitor->changed);
    leave_all();
}

static void install_handlers(void) {
    pthread_atfork(enter_all, leave_all, restart_in_child);
}

void fr_monitor_init(fr_monitor *monitor) {
    pthread_once(&handlers_once, install_handlers);
    pthread_mutex_init(&monitor->mutex, NULL);
    init_condition(&monitor->changed);
    pthread_mutex_lock(&registry_mutex);
    monitor->previous = NULL;
    monitor->next = registry;
    if (registry) registry->previous = monitor;
    registry = monitor;
    pthread_mutex_unlock(&registry_mutex);
}

void fr_monitor_destroy(fr_monitor *monitor) {
    pthread_mutex_lock(&registry_mutex);
    *(monitor->previous ? &monitor->previous->next : &registry) = monitor->next;
    if (monitor->next) monitor->next->previous = monitor->previous;
    pthread_mutex_unlock(&registry_mutex);
    pthread_cond_destroy(&monitor->changed);
    pthread_mutex_destroy(&monitor->mutex);
}

void fr_monitor_wait_until(fr_monitor *monitor, int64_t deadline_ns) {
    struct timespec deadline = fr_ns_timespec(deadline_ns);
    pthread_cond_timedwait(&monitor->changed, &monitor->mutex, &deadline);
}

fr_claim fr_claim_now(void) {
    return generation;
}

int fr_thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

void fr_thread_set_background(void) {
    is_background = true;
}

bool fr_thread_is_background(void) {
    return is_background;
}

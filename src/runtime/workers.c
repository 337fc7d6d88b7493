#include "runtime/workers.h"

#include <signal.h>
#include <string.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/pool.h"

#define IDLE_NS INT64_C(2000000000)
// Enough that a few long runs do not hold up short ones, and few enough to bound the scratch memory in use.
#define LEAST_WORKER_LIMIT 8

static struct {
    fr_monitor monitor;
    fr_claim owner; // lapses in the child of a fork, which has none of the threads
    fr_task *first, *last;
    int queued, idle, threads, limit;
} workers;

static void init_workers(void) {
    fr_monitor_init(&workers.monitor);
    workers.limit = (int)fr_max(LEAST_WORKER_LIMIT, fr_available_cpus());
}

static void enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_workers);
    fr_monitor_enter(&workers.monitor);
    if (fr_claim_holds(workers.owner)) return;
    workers.owner = fr_claim_now();
    workers.first = workers.last = NULL;
    workers.queued = workers.idle = workers.threads = 0;
}

static void link_task(fr_task *task, fr_task *previous, fr_task *next) {
    task->previous = previous;
    task->next = next;
    *(previous ? &previous->next : &workers.first) = task;
    *(next ? &next->previous : &workers.last) = task;
    task->queued = workers.owner;
    workers.queued++;
}

static void unlink_task(fr_task *task) {
    *(task->previous ? &task->previous->next : &workers.first) = task->next;
    *(task->next ? &task->next->previous : &workers.last) = task->previous;
    task->queued = 0;
    workers.queued--;
}

// A new thread counts as idle from the moment that it is started.
static void *work(void *unused) {
    (void)unused;
    enter();
    for (;;) {
        int64_t deadline = fr_now_ns() + IDLE_NS;
        while (!workers.first && fr_now_ns() < deadline) fr_monitor_wait_until(&workers.monitor, deadline);
        workers.idle--;
        if (!workers.first) break;
        fr_task task = *workers.first;
        unlink_task(workers.first);
        fr_monitor_leave(&workers.monitor);
        task.run(task.context);
        enter();
        if (workers.threads > workers.limit) break;
        workers.idle++;
    }
    workers.threads--;
    fr_monitor_leave(&workers.monitor);
    return NULL;
}

// The thread leaves signals to the application's own.
static int start_worker(void) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, work, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) return error;
    pthread_detach(thread);
    workers.threads++;
    workers.idle++;
    return 0;
}

fr_status fr_workers_submit(fr_task *task) {
    enter();
    int error = workers.queued >= workers.idle && workers.threads < workers.limit ? start_worker() : 0;
    bool accepted = workers.threads > 0;
    if (accepted) link_task(task, workers.last, NULL);
    pthread_cond_signal(&workers.monitor.changed);
    fr_monitor_leave(&workers.monitor);
    return accepted ? NULL : fr_error(FERRULE_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(error));
}

bool fr_workers_withdraw(fr_task *task) {
    enter();
    bool waiting = fr_claim_holds(task->queued);
    if (waiting) unlink_task(task);
    fr_monitor_leave(&workers.monitor);
    return waiting;
}

void fr_workers_hurry(fr_task *task) {
    enter();
    if (fr_claim_holds(task->queued) && workers.queued > workers.idle) {
        unlink_task(task);
        link_task(task, NULL, workers.first);
        if (!workers.idle) start_worker();
    }
    fr_monitor_leave(&workers.monitor);
}

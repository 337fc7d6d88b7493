// A queue of tasks that run one at a time off the request path, on a thread that exists only while there is work.
#ifndef FR_CACHE_WORKER_H
#define FR_CACHE_WORKER_H

#include <stdatomic.h>
#include <stddef.h>
#include <sys/types.h>

#include "base/monitor.h"

typedef struct fr_task {
    // Does the work, unless `dropped` is set. Either way it must free the task or submit it again.
    void (*finish)(struct fr_task *task, bool dropped);
    int64_t due_ns; // it does not start before this, unless someone waits for it
    struct fr_task *next;
} fr_task;

typedef struct fr_worker {
    fr_monitor monitor;
    bool low_priority;
    atomic_bool stopping; // long tasks look at it now and then
    fr_task *tasks;       // the earliest due first
    fr_task *last_added;  // if it is still waiting; most tasks go right after it
    size_t task_count;
    fr_claim running; // a task is running
    fr_claim serving; // the thread still takes tasks
    fr_claim joinable;
    pthread_t thread;
    pid_t thread_id; // 0 until the thread has begun
    int normal_nice;
} fr_worker;

// Takes a zeroed struct. `low_priority` has effect only if the process may raise the priority again, as it must when
// someone waits for a task.
void fr_worker_init(fr_worker *worker, bool low_priority);
// Returns false, and leaves the task to the caller, if `capacity` tasks are waiting or the worker has stopped.
bool fr_worker_submit(fr_worker *worker, fr_task *task, size_t capacity);
// Raises the running task to normal priority. Call it before waiting for that task.
void fr_worker_hurry(fr_worker *worker);
// Returns when no task is left. The caller runs those that have not begun.
void fr_worker_drain(fr_worker *worker);
// Drops the tasks that have not begun, and waits for the one that has.
void fr_worker_stop(fr_worker *worker);
// Call it after fr_worker_stop, when nothing can submit to the worker any more.
void fr_worker_destroy(fr_worker *worker);

#endif

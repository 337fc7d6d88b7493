// The threads that run asynchronous requests and the parts of a batch. They belong to the process, so that a task
// may release anything; they start when needed, and end after a while without work. They bound the threads, and
// base/admission.h decides which of their runs compute.
#ifndef FR_SESSION_WORKERS_H
#define FR_SESSION_WORKERS_H

#include "base/monitor.h"
#include "base/status.h"

// Set `run`, `context` and `owner`, and zero the rest. The task may be freed or submitted again once `run` is called.
typedef struct fr_task {
    void (*run)(void *context);
    void *context;
    // Only so many of one owner's tasks run at once, and a task never waits for another owner's.
    const void *owner;
    struct fr_task_group *group;
    bool admitted; // it waits only for a thread to pick it up
    struct fr_task *previous, *next;
    fr_claim queued;
} fr_task;

// Fails only if there is no memory, or if there is no worker and none can be started.
fr_status fr_workers_submit(fr_task *task);
// Takes the task back. Returns false if a worker already has it.
bool fr_workers_withdraw(fr_task *task);
// Starts a queued task now, even if its owner is at the limit. Call it before waiting for the task.
void fr_workers_hurry(fr_task *task);

#endif

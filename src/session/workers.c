#include "session/workers.h"

#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/pool.h"

#define IDLE_NS INT64_C(2000000000)
// Each owner may run at least this many tasks at once. That is enough that a few long runs do not hold up short ones,
// and few enough to bound the scratch memory in use.
#define MIN_TASK_LIMIT 8

typedef struct queue {
    fr_task *first, *last;
    int count;
} queue;

// One owner's tasks. It exists while there are any.
typedef struct fr_task_group {
    const void *owner;
    int admitted; // those that run, or are ready to
    queue held;   // the rest
    struct fr_task_group *next;
} fr_task_group;

static struct {
    fr_monitor monitor;
    fr_claim process; // lapses in the child of a fork, which has none of the threads
    fr_task_group *groups;
    queue ready;
    int idle, threads, limit;
} workers;

static void init_workers(void) {
    fr_monitor_init(&workers.monitor);
    workers.limit = (int)fr_max(MIN_TASK_LIMIT, fr_available_cpus());
}

static void remove_lane(fr_task_group *group) {
    fr_task_group **link = &workers.groups;
    while (*link != group) link = &(*link)->next;
    *link = group->next;
    fr_free(group);
}

static void enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_workers);
    fr_monitor_enter(&workers.monitor);
    if (fr_claim_holds(workers.process)) return;
    workers.process = fr_claim_now();
    while (workers.groups) remove_lane(workers.groups);
    workers.ready = (queue){0};
    workers.idle = workers.threads = 0;
}

// NULL if there is no memory.
static fr_task_group *group_of(const void *owner) {
    fr_task_group *group = workers.groups;
    while (group && group->owner != owner) group = group->next;
    if (group) return group;
    group = fr_alloc(1, sizeof *group);
    if (!group) return NULL;
    *group = (fr_task_group){.owner = owner, .next = workers.groups};
    return workers.groups = group;
}

static queue *queue_of(const fr_task *task) {
    return task->admitted ? &workers.ready : &task->group->held;
}

static void link_task(fr_task *task, bool admitted) {
    task->admitted = admitted;
    queue *tasks = queue_of(task);
    task->previous = tasks->last;
    task->next = NULL;
    *(tasks->last ? &tasks->last->next : &tasks->first) = task;
    tasks->last = task;
    tasks->count++;
    task->queued = workers.process;
}

static void unlink_task(fr_task *task) {
    queue *tasks = queue_of(task);
    *(task->previous ? &task->previous->next : &tasks->first) = task->next;
    *(task->next ? &task->next->previous : &tasks->last) = task->previous;
    tasks->count--;
    task->queued = 0;
}

static void *work(void *unused);

static int start_worker(void) {
    pthread_t thread;
    int error = fr_thread_start(&thread, work, NULL);
    if (error) return error;
    pthread_detach(thread);
    workers.threads++;
    workers.idle++;
    return 0;
}

// Makes a held task ready, and finds it a thread. If none can be started, it waits for one that there is, and the
// error number is returned.
static int admit(fr_task *task) {
    unlink_task(task);
    link_task(task, true);
    task->group->admitted++;
    pthread_cond_signal(&workers.monitor.changed);
    return workers.ready.count > workers.idle ? start_worker() : 0;
}

// One of the group's admitted tasks is over, or was taken back.
static void release_admission(fr_task_group *group) {
    group->admitted--;
    if (group->held.first && group->admitted < workers.limit) admit(group->held.first);
    if (!group->admitted) remove_lane(group);
}

// A new thread counts as idle from the moment that it is started.
static void *work(void *unused) {
    (void)unused;
    fr_claim process = fr_claim_now();
    enter();
    for (;;) {
        int64_t deadline = fr_now_ns() + IDLE_NS;
        while (!workers.ready.first && fr_now_ns() < deadline) fr_monitor_wait_until(&workers.monitor, deadline);
        workers.idle--;
        if (!workers.ready.first) break;
        fr_task task = *workers.ready.first;
        unlink_task(workers.ready.first);
        fr_monitor_leave(&workers.monitor);
        task.run(task.context);
        if (!fr_claim_holds(process)) return NULL; // the task forked, and this is the child
        enter();
        workers.idle++;
        release_admission(task.group);
    }
    workers.threads--;
    fr_monitor_leave(&workers.monitor);
    return NULL;
}

static void take_back(fr_task *task) {
    unlink_task(task);
    if (task->admitted) release_admission(task->group);
}

static fr_status enqueue(fr_task *task) {
    FR_NEED(task->group = group_of(task->owner));
    link_task(task, false);
    int error = task->group->admitted < workers.limit ? admit(task) : 0;
    if (workers.threads) return NULL;
    take_back(task);
    return fr_error(FERRULE_OUT_OF_MEMORY, "cannot start a thread: %s", strerror(error));
}

fr_status fr_workers_submit(fr_task *task) {
    enter();
    fr_status status = enqueue(task);
    fr_monitor_leave(&workers.monitor);
    return status;
}

bool fr_workers_withdraw(fr_task *task) {
    enter();
    bool waiting = fr_claim_holds(task->queued);
    if (waiting) take_back(task);
    fr_monitor_leave(&workers.monitor);
    return waiting;
}

void fr_workers_hurry(fr_task *task) {
    enter();
    if (fr_claim_holds(task->queued) && !task->admitted) admit(task);
    fr_monitor_leave(&workers.monitor);
}

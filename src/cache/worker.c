#include "cache/worker.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numbers.h"

#define IDLE_NS 200000000
// At this nice value the worker gets about 3% of a busy core. Requests hardly notice that, and the work still ends.
#define LOW_NICE 15

// A vendor's library must not be torn down by `exit` under a compile, so `exit` waits for the tasks of workers of
// normal priority. Those of low priority run only our own code, and can be cut off anywhere.
static struct {
    fr_monitor monitor;
    bool closed;
    int tasks;
    fr_claim counted; // `tasks` is about this process
} exit_gate;

static pthread_once_t exit_gate_once = PTHREAD_ONCE_INIT;

static void close_exit_gate(void) {
    fr_monitor_enter(&exit_gate.monitor);
    exit_gate.closed = true;
    while (fr_claim_holds(exit_gate.counted) && exit_gate.tasks > 0) fr_monitor_wait(&exit_gate.monitor);
    fr_monitor_leave(&exit_gate.monitor);
}

static void init_exit_gate(void) {
    fr_monitor_init(&exit_gate.monitor);
    atexit(close_exit_gate);
}

static void finish_before_exit(fr_task *task) {
    fr_monitor_enter(&exit_gate.monitor);
    bool closed = exit_gate.closed;
    if (!closed) {
        exit_gate.tasks = fr_claim_holds(exit_gate.counted) ? exit_gate.tasks + 1 : 1;
        exit_gate.counted = fr_claim_now();
    }
    fr_monitor_leave(&exit_gate.monitor);

    task->finish(task, closed);
    if (closed) return;

    fr_monitor_enter(&exit_gate.monitor);
    exit_gate.tasks--;
    fr_monitor_notify(&exit_gate.monitor);
    fr_monitor_leave(&exit_gate.monitor);
}

void fr_worker_init(fr_worker *worker, bool low_priority) {
    fr_monitor_init(&worker->monitor);
    worker->low_priority = low_priority;
}

// Lets go of the monitor meanwhile.
static void finish_first_task(fr_worker *worker, bool dropped) {
    fr_task *task = worker->tasks;
    worker->tasks = task->next;
    if (worker->last_added == task) worker->last_added = NULL;
    worker->task_count--;
    worker->running = fr_claim_now();
    fr_monitor_leave(&worker->monitor);
    if (worker->low_priority || dropped) {
        task->finish(task, dropped);
    } else {
        finish_before_exit(task);
    }
    fr_monitor_enter(&worker->monitor);
    worker->running = 0;
    fr_monitor_notify(&worker->monitor);
}

// Linux lets most users lower a thread's priority but never raise it again, and then whoever waited for the thread on a
// busy machine would be starved with it. So it is lowered only if it can first be raised.
static void lower_priority(const fr_worker *worker) {
    setpriority(PRIO_PROCESS, worker->thread_id, worker->normal_nice - 1);
    if (getpriority(PRIO_PROCESS, worker->thread_id) >= worker->normal_nice) return;
    setpriority(PRIO_PROCESS, worker->thread_id, fr_max(LOW_NICE, worker->normal_nice));
}

// A SCHED_BATCH thread has its full share of the processor, but does not preempt the request that wakes it.
static void become_background(void) {
    fr_thread_set_background();
    if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
}

static void restore_priority(const fr_worker *worker) {
    if (worker->low_priority && fr_claim_holds(worker->serving) && worker->thread_id) {
        setpriority(PRIO_PROCESS, worker->thread_id, worker->normal_nice);
    }
}

static void *serve(void *argument) {
    fr_worker *worker = argument;
    pthread_setname_np(pthread_self(), "ferrule-cache");
    if (worker->low_priority) become_background();
    fr_monitor_enter(&worker->monitor);
    worker->thread_id = gettid();
    worker->normal_nice = getpriority(PRIO_PROCESS, worker->thread_id);

    int64_t leave_ns = fr_now_ns() + IDLE_NS;
    while (!worker->stopping && (worker->tasks || fr_now_ns() < leave_ns)) {
        if (!worker->tasks) {
            fr_monitor_wait_until(&worker->monitor, leave_ns);
        } else if (fr_claim_holds(worker->running)) {
            fr_monitor_wait(&worker->monitor);
        } else if (fr_now_ns() < worker->tasks->due_ns) {
            fr_monitor_wait_until(&worker->monitor, worker->tasks->due_ns);
        } else {
            if (worker->low_priority) lower_priority(worker);
            finish_first_task(worker, false);
            restore_priority(worker); // now, in case the process gives its privileges up later
            leave_ns = fr_now_ns() + IDLE_NS;
        }
    }
    worker->serving = 0;
    worker->thread_id = 0;
    fr_monitor_leave(&worker->monitor);
    return NULL;
}

// If no thread can be started, tasks wait for the next try or for fr_worker_drain.
static void start_thread(fr_worker *worker) {
    if (fr_claim_holds(worker->joinable)) pthread_join(worker->thread, NULL);
    worker->thread_id = 0;
    bool started = fr_thread_start(&worker->thread, serve, worker) == 0;
    worker->serving = worker->joinable = started ? fr_claim_now() : 0;
}

bool fr_worker_submit(fr_worker *worker, fr_task *task, size_t capacity) {
    if (!worker->low_priority) pthread_once(&exit_gate_once, init_exit_gate);
    fr_monitor_enter(&worker->monitor);
    bool accepted = !worker->stopping && worker->task_count < capacity;
    if (accepted) {
        fr_task *last = worker->last_added;
        fr_task **place = last && last->due_ns <= task->due_ns ? &last->next : &worker->tasks;
        while (*place && (*place)->due_ns <= task->due_ns) place = &(*place)->next;
        task->next = *place;
        *place = worker->last_added = task;
        worker->task_count++;
        fr_monitor_notify(&worker->monitor);
    }
    if (!worker->stopping && !fr_claim_holds(worker->serving)) start_thread(worker);
    fr_monitor_leave(&worker->monitor);
    return accepted;
}

void fr_worker_hurry(fr_worker *worker) {
    fr_monitor_enter(&worker->monitor);
    restore_priority(worker);
    fr_monitor_leave(&worker->monitor);
}

static void finish_all(fr_worker *worker, bool dropped) {
    while (worker->tasks || fr_claim_holds(worker->running)) {
        if (fr_claim_holds(worker->running)) {
            restore_priority(worker);
            fr_monitor_wait(&worker->monitor);
        } else {
            finish_first_task(worker, dropped);
        }
    }
}

void fr_worker_drain(fr_worker *worker) {
    fr_monitor_enter(&worker->monitor);
    finish_all(worker, false);
    fr_monitor_leave(&worker->monitor);
}

void fr_worker_stop(fr_worker *worker) {
    fr_monitor_enter(&worker->monitor);
    worker->stopping = true;
    restore_priority(worker);
    fr_monitor_notify(&worker->monitor);
    finish_all(worker, true);
    bool joinable = fr_claim_holds(worker->joinable);
    worker->joinable = 0;
    fr_monitor_leave(&worker->monitor);
    if (joinable) pthread_join(worker->thread, NULL);
}

void fr_worker_destroy(fr_worker *worker) {
    fr_monitor_destroy(&worker->monitor);
}

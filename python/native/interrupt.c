// Stopping a run that is on a thread of Python's. Python's own handler of Ctrl-C only sets a flag, which nothing reads
// until the run returns. So for the length of a run on the main thread, another handler stands before it and cancels
// the run.
#include "native.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "ferrule/backend.h"

typedef struct listener {
    void (*cancel)(void *context);
    void *context;
} listener;

static struct sigaction python_action;
static _Atomic(const listener *) current_listener;
static atomic_int active_handlers;
static atomic_bool signalled;

static void cancel_and_pass_on(int number, siginfo_t *details, void *context) {
    if (python_action.sa_flags & SA_SIGINFO)
        python_action.sa_sigaction(number, details, context);
    else
        python_action.sa_handler(number);
    atomic_fetch_add(&active_handlers, 1);
    const listener *running = atomic_load(&current_listener);
    if (running) {
        atomic_store(&signalled, true);
        running->cancel(running->context);
    }
    atomic_fetch_sub(&active_handlers, 1);
}

double native_seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool native_can_interrupt(void) {
    return gettid() == getpid();
}

ferrule_status *native_hear_ctrl_c(ferrule_status *(*run)(void *context), void (*cancel)(void *context), void *context,
                                   bool *heard) {
    struct sigaction action;
    if (!native_can_interrupt() || sigaction(SIGINT, NULL, &action) != 0 || action.sa_handler == SIG_DFL ||
        action.sa_handler == SIG_IGN || action.sa_sigaction == cancel_and_pass_on)
        return run(context);
    python_action = action;
    action.sa_flags |= SA_SIGINFO;
    action.sa_sigaction = cancel_and_pass_on;
    listener running = {cancel, context};
    atomic_store(&current_listener, &running);
    sigaction(SIGINT, &action, NULL);
    ferrule_status *status = run(context);
    sigaction(SIGINT, &python_action, NULL);
    atomic_store(&current_listener, NULL);
    while (atomic_load(&active_handlers)) sched_yield(); // on another thread, and holding the listener
    *heard = atomic_exchange(&signalled, false);
    return status;
}

static ferrule_status *run_request(void *request) {
    return ferrule_request_run(request);
}

static void cancel_request(void *request) {
    ferrule_request_cancel(request);
}

bool native_run_request(ferrule_request *request, native_brake *brake, bool hears_ctrl_c) {
    while (!brake->pulled) {
        bool interrupted = false;
        atomic_store(&brake->running_in, getpid());
        PyThreadState *thread = PyEval_SaveThread();
        ferrule_status *status = hears_ctrl_c ? native_hear_ctrl_c(run_request, cancel_request, request, &interrupted)
                                              : run_request(request);
        atomic_store(&brake->running_in, 0);
        PyEval_RestoreThread(thread);
        if (!interrupted || ferrule_status_code(status) != FERRULE_CANCELLED) return native_check(status);
        ferrule_status_free(status);
        // A handler that raises nothing wants the program to go on, so the run starts again.
        if (PyErr_CheckSignals() < 0) return false;
    }
    return native_check(ferrule_status_create(FERRULE_CANCELLED, "the run was cancelled"));
}

static bool is_in_flight(ferrule_request *request) {
    ferrule_status *status = ferrule_request_wait(request, 0);
    bool in_flight = ferrule_status_code(status) == FERRULE_TIMED_OUT;
    ferrule_status_free(status);
    return in_flight;
}

// The library cancels only a run that has begun, so this waits for one that is a few instructions short of that.
static void cancel_once_begun(ferrule_request *request, native_brake *brake) {
    while (atomic_load(&brake->running_in) == getpid() && !is_in_flight(request)) sched_yield();
    ferrule_request_cancel(request);
}

void native_pull_brake(ferrule_request *request, native_brake *brake) {
    brake->pulled = true;
    WITHOUT_GIL(cancel_once_begun(request, brake));
}

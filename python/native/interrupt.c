// Stopping a run that is on a thread of Python's. Python's own handler of Ctrl-C only sets a flag, which nothing reads
// until the run returns. So for the length of a run on the main thread, another handler stands before it and cancels
// the request.
#include "native.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

#include "ferrule/backend.h"

static struct sigaction python_action;
static _Atomic(ferrule_request *) running_request;
static atomic_int active_handlers;
static atomic_bool heard;

static void cancel_and_pass_on(int number, siginfo_t *details, void *context) {
    if (python_action.sa_flags & SA_SIGINFO)
        python_action.sa_sigaction(number, details, context);
    else
        python_action.sa_handler(number);
    atomic_fetch_add(&active_handlers, 1);
    atomic_store(&heard, true);
    ferrule_request *request = atomic_load(&running_request);
    if (request) ferrule_request_cancel(request);
    atomic_fetch_sub(&active_handlers, 1);
}

bool native_can_interrupt(void) {
    return gettid() == getpid();
}

static ferrule_status *run_under_handler(ferrule_request *request) {
    struct sigaction action;
    if (sigaction(SIGINT, NULL, &action) != 0 || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN ||
        action.sa_sigaction == cancel_and_pass_on)
        return ferrule_request_run(request);
    python_action = action;
    action.sa_flags |= SA_SIGINFO;
    action.sa_sigaction = cancel_and_pass_on;
    atomic_store(&running_request, request);
    sigaction(SIGINT, &action, NULL);
    ferrule_status *status = ferrule_request_run(request);
    sigaction(SIGINT, &python_action, NULL);
    atomic_store(&running_request, NULL);
    while (atomic_load(&active_handlers)) sched_yield(); // on another thread, and holding the request
    return status;
}

bool native_run_interruptibly(ferrule_request *request, native_brake *brake) {
    bool hears = native_can_interrupt();
    while (!brake->pulled) {
        atomic_store(&brake->running_in, getpid());
        PyThreadState *thread = PyEval_SaveThread();
        ferrule_status *status = hears ? run_under_handler(request) : ferrule_request_run(request);
        atomic_store(&brake->running_in, 0);
        PyEval_RestoreThread(thread);
        bool interrupted = hears && atomic_exchange(&heard, false);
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

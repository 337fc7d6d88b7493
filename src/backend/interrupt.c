// Stopping a run while its thread is blocked inside another library, and so cannot call ferrule_run_check. One thread
// polls all such runs, and ends soon after the last of them. Starting a run does not wake it.

#include "backend/engine.h"
#include "base/clock.h"
#include "base/monitor.h"

#define POLL_NS INT64_C(20000000)
#define IDLE_POLLS 10

typedef struct watched_run {
    const ferrule_run *run;
    void (*interrupt)(void *context);
    void *context;
    struct watched_run *next;
} watched_run;

static struct {
    fr_monitor monitor;
    watched_run *watches;
    fr_claim process; // that `watches` and `polling` belong to
    bool polling;
    int idle_polls;
} watcher;

static void set_up(void) {
    fr_monitor_init(&watcher.monitor);
}

static void *poll_runs(void *unused) {
    (void)unused;
    fr_monitor_enter(&watcher.monitor);
    while (watcher.watches || watcher.idle_polls++ < IDLE_POLLS) {
        fr_monitor_wait_until(&watcher.monitor, fr_now_ns() + POLL_NS);
        for (watched_run *watch = watcher.watches; watch; watch = watch->next) {
            fr_status stop = ferrule_run_check(watch->run);
            if (stop) watch->interrupt(watch->context);
            ferrule_status_free(stop);
        }
    }
    watcher.polling = false;
    fr_monitor_leave(&watcher.monitor);
    return NULL;
}

static bool start_polling(void) {
    pthread_t thread;
    bool started = !fr_thread_start(&thread, poll_runs, NULL);
    if (started) pthread_detach(thread);
    return started;
}

// If the polling thread cannot be started, the run goes on to its end.
static void begin_watch(watched_run *watch) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    fr_monitor_enter(&watcher.monitor);
    if (!fr_claim_holds(watcher.process)) {
        watcher.process = fr_claim_now();
        watcher.watches = NULL;
        watcher.polling = false;
    }
    watch->next = watcher.watches;
    watcher.watches = watch;
    watcher.idle_polls = 0;
    if (!watcher.polling) watcher.polling = start_polling();
    fr_monitor_leave(&watcher.monitor);
}

static void end_watch(watched_run *watch) {
    fr_monitor_enter(&watcher.monitor);
    watched_run **link = &watcher.watches;
    while (*link != watch) link = &(*link)->next;
    *link = watch->next;
    fr_monitor_leave(&watcher.monitor);
}

bool ferrule_run_can_stop(const ferrule_run *run) {
    return fr_stop_is_possible(run->stop);
}

ferrule_status *ferrule_run_interruptible(const ferrule_run *run, ferrule_status *(*work)(void *context),
                                          void (*interrupt)(void *context), void *context) {
    if (!ferrule_run_can_stop(run)) return work(context);
    FR_TRY(ferrule_run_check(run));
    watched_run watch = {run, interrupt, context};
    begin_watch(&watch);
    fr_status status = work(context);
    end_watch(&watch);
    // An interrupted library reports a failure in its own words.
    fr_status stop = status ? ferrule_run_check(run) : NULL;
    if (!stop) return status;
    ferrule_status_free(status);
    return stop;
}

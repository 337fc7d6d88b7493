#include "base/admission.h"

#include <limits.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "base/cpus.h"
#include "base/futex.h"
#include "base/numbers.h"
#include "base/sleeper.h"

// Less work than this takes about 0.1 ms, of which passing a core to another thread would waste a tenth or more.
#define BRIEF_WORK 1.6e7
// A cancellation is only a store, which wakes nobody, so a run that can be cancelled looks this often while it waits.
#define CANCEL_POLL_NS INT64_C(20000000)
// No account counts as more than this behind the busiest, so a session cannot save up time while it is idle.
#define MOST_CREDIT_NS INT64_C(40000000)
// A run gives way to a session that is this far behind its own. It looks no more often than the second figure.
#define SLICE_NS INT64_C(10000000)
#define REVIEW_NS INT64_C(200000)
#define LOOP_SLICE_NS INT64_C(100000000)

static struct {
    fr_monitor monitor;
    _Atomic fr_claim process; // lapses in the child of a fork, which has none of the runs
    cpu_set_t processors;     // that the runs' threads are known to be allowed on
    int quota;
    fr_turn *first, *last; // waiting, in order of arrival; only while every core is taken
    int64_t least_used_ns; // that any account counts as

    // Written under the monitor, and also read without it.
    atomic_int cores, running;
    atomic_int running_with_helpers;
    _Atomic(const fr_account *) waiting; // NULL, the account of every waiting run, or `several`
} gate;

static const fr_account several;
static _Thread_local fr_turn *current;

// ---- Cores ----

static void allow_processors_of(pid_t thread) {
    cpu_set_t mask;
    // The call fails if there are more processors than a mask holds.
    if (sched_getaffinity(thread, sizeof mask, &mask)) memset(&mask, 0xff, sizeof mask);
    CPU_OR(&gate.processors, &gate.processors, &mask);
    gate.cores = (int)fr_clamp(CPU_COUNT(&gate.processors), 1, gate.quota);
}

static void count_cores(int quota) {
    gate.quota = quota;
    CPU_ZERO(&gate.processors);
    allow_processors_of(getpid());
    allow_processors_of(0);
}

// Threads may be pinned to processors that the main thread is not allowed on, and each of those is a core too.
static void notice_own_processor(void) {
    int processor = sched_getcpu();
    if (processor >= 0 && processor < CPU_SETSIZE && !CPU_ISSET(processor, &gate.processors)) allow_processors_of(0);
}

static void init_gate(void) {
    fr_monitor_init(&gate.monitor);
    gate.quota = INT_MAX;
}

static void enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_gate);
    fr_monitor_enter(&gate.monitor);
    if (fr_claim_holds(gate.process)) return;
    gate.first = gate.last = NULL;
    gate.running = gate.running_with_helpers = 0;
    gate.waiting = NULL;
    count_cores(gate.quota);
    gate.process = fr_claim_now();
}

// ---- The queue: all with the monitor held ----

static int64_t used_by(const fr_account *account) {
    return fr_max(account->used_ns, gate.least_used_ns);
}

static void charge(fr_turn *turn, int64_t now) {
    turn->account->used_ns = used_by(turn->account) + now - turn->charged_ns;
    turn->charged_ns = now;
    gate.least_used_ns = fr_max(gate.least_used_ns, turn->account->used_ns - MOST_CREDIT_NS);
}

static void enqueue(fr_turn *turn) {
    fr_turn *before = gate.last;
    while (before && before->arrival_ns > turn->arrival_ns) before = before->previous;
    turn->is_queued = true;
    turn->previous = before;
    turn->next = before ? before->next : gate.first;
    *(before ? &before->next : &gate.first) = turn;
    *(turn->next ? &turn->next->previous : &gate.last) = turn;
    gate.waiting = !gate.waiting || gate.waiting == turn->account ? turn->account : &several;
}

static void dequeue(fr_turn *turn) {
    turn->is_queued = false;
    *(turn->previous ? &turn->previous->next : &gate.first) = turn->next;
    *(turn->next ? &turn->next->previous : &gate.last) = turn->previous;
    const fr_account *waiting = gate.first ? gate.first->account : NULL;
    for (const fr_turn *each = gate.first; gate.waiting == &several && each && waiting != &several; each = each->next) {
        if (each->account != waiting) waiting = &several;
    }
    gate.waiting = waiting;
}

// NULL if none is waiting.
static fr_turn *next_to_admit(void) {
    fr_turn *best = gate.first;
    for (fr_turn *each = best; each && gate.waiting == &several; each = each->next) {
        if (used_by(each->account) < used_by(best->account)) best = each;
    }
    return best;
}

static void count_running(const fr_turn *turn, int change) {
    gate.running += change;
    if (turn->takes_helpers) gate.running_with_helpers += change;
}

// Gives free cores to waiting runs, and leaves the monitor. `leaving` is NULL, or a run whose core is now free. That
// core goes straight to the next run, so that the pool never takes it for a free one.
static void admit_and_leave(const fr_turn *leaving) {
    fr_turn *admitted = NULL;
    for (fr_turn *next; gate.running - (leaving != NULL) < gate.cores && (next = next_to_admit());) {
        dequeue(next);
        count_running(next, 1);
        next->next = admitted;
        admitted = next;
    }
    if (leaving) count_running(leaving, -1);
    bool is_full = gate.running > 1 && gate.running == CPU_COUNT(&gate.processors);
    fr_monitor_leave(&gate.monitor);
    for (fr_turn *next; admitted; admitted = next) {
        next = admitted->next;
        fr_sleeper_wake(admitted->sleeper, leaving && is_full);
    }
}

// ---- Taking and giving up a core ----

static fr_status await_admission(fr_turn *turn) {
    fr_status stopped;
    while (!(stopped = fr_stop_check(turn->stop))) {
        int64_t deadline = turn->stop.deadline_ns ? turn->stop.deadline_ns : FR_FOR_EVER;
        if (turn->stop.cancelled) deadline = fr_min(deadline, fr_now_ns() + CANCEL_POLL_NS);
        if (fr_sleeper_wait(turn->sleeper, deadline)) return NULL;
    }
    enter();
    if (turn->is_queued) {
        dequeue(turn);
        fr_monitor_leave(&gate.monitor);
        return stopped;
    }
    // It has just been given a core, which its end will pass on.
    fr_monitor_leave(&gate.monitor);
    while (!fr_sleeper_wait(turn->sleeper, FR_FOR_EVER)) continue;
    turn->has_core = fr_claim_now();
    turn->charged_ns = fr_now_ns();
    return stopped;
}

// Queues the run, in exchange for its core if it has one. The caller holds the monitor, which this leaves.
static fr_status take_core(fr_turn *turn, int64_t now) {
    bool had_core = fr_claim_holds(turn->has_core);
    turn->has_core = 0;
    if (!had_core && gate.running >= gate.cores) notice_own_processor();
    if (!gate.first && gate.running < gate.cores && !had_core) {
        count_running(turn, 1);
        fr_monitor_leave(&gate.monitor);
    } else {
        fr_sleeper sleeper;
        fr_sleeper_init(turn->sleeper = &sleeper);
        enqueue(turn);
        admit_and_leave(had_core ? turn : NULL);
        fr_status stopped = await_admission(turn);
        turn->sleeper = NULL;
        int64_t queued = now;
        now = fr_now_ns();
        turn->waited_ns += now - queued;
        FR_TRY(stopped);
    }
    turn->has_core = fr_claim_now();
    turn->admitted_ns = turn->charged_ns = now;
    return NULL;
}

static void give_up_core(fr_turn *turn) {
    if (!fr_claim_holds(turn->has_core)) return;
    turn->has_core = 0;
    int64_t now = fr_now_ns();
    enter();
    charge(turn, now);
    admit_and_leave(turn);
}

static fr_status give_way_if_ahead(fr_turn *turn) {
    int64_t now = fr_now_ns();
    if (now - turn->charged_ns < REVIEW_NS) return NULL;
    enter();
    charge(turn, now);
    const fr_turn *next = next_to_admit();
    if (next && used_by(next->account) + SLICE_NS < used_by(turn->account)) return take_core(turn, now);
    fr_monitor_leave(&gate.monitor);
    return NULL;
}

// ---- Turns ----

void fr_turn_begin(fr_turn *turn) {
    fr_turn_pause();
    turn->outer = current;
    current = turn;
}

void fr_turn_end(fr_turn *turn) {
    give_up_core(turn);
    current = turn->outer;
}

bool fr_turn_expect(double work) {
    fr_turn *turn = current;
    if (!turn) return false;
    turn->work += work;
    turn->needs_core = turn->work >= BRIEF_WORK;
    return turn->needs_core && !turn->calls_back && !fr_claim_holds(turn->has_core);
}

fr_status fr_turn_check(void) {
    fr_turn *turn = current;
    if (!turn || !turn->needs_core) return NULL;
    if (fr_claim_holds(turn->has_core)) {
        const fr_account *waiting = atomic_load_explicit(&gate.waiting, memory_order_relaxed);
        return waiting && waiting != turn->account ? give_way_if_ahead(turn) : NULL;
    }
    int64_t now = fr_now_ns();
    enter();
    return take_core(turn, now);
}

bool fr_turn_has_core(void) {
    return current && fr_claim_holds(current->has_core);
}

void fr_turn_pause(void) {
    if (current) give_up_core(current);
}

void fr_turn_step_aside(void) {
    if (!current) return;
    current->needs_core = false;
    give_up_core(current);
}

void fr_turn_renew(void) {
    if (!fr_turn_has_core() || !atomic_load_explicit(&gate.waiting, memory_order_relaxed)) return;
    int64_t now = fr_now_ns();
    if (now - current->admitted_ns < LOOP_SLICE_NS) return;
    current->arrival_ns = now;
    fr_turn_step_aside();
}

// ---- For sessions and the pool ----

size_t fr_account_waiting(const fr_account *account) {
    size_t count = 0;
    enter();
    for (const fr_turn *each = gate.first; each; each = each->next) count += each->account == account;
    fr_monitor_leave(&gate.monitor);
    return count;
}

void fr_admission_count_cores(void) {
    int quota = fr_quota_cpus();
    enter();
    count_cores(quota);
    admit_and_leave(NULL);
}

fr_allowance fr_admission_allowance(void) {
    int running = atomic_load_explicit(&gate.running, memory_order_relaxed);
    if (running <= 1 || !fr_claim_holds(gate.process)) return (fr_allowance){INT_MAX, INT_MAX};
    int spare = (int)fr_max(0, gate.cores - running);
    return (fr_allowance){spare, (int)fr_ceil_div(spare, fr_max(1, gate.running_with_helpers))};
}

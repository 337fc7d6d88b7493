#include "base/admission.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <string.h>
#include <unistd.h>

#include "base/futex.h"
#include "base/numbers.h"

// Less work than this takes about 0.1 ms, of which passing a core to another thread would waste a tenth or more.
#define BRIEF_WORK 1.6e7
// A run does not wait for runs that all have this many times its work.
#define FAR_LONGER 32
// Runs that arrive this close together may swap places. It is about one time slice of the kernel's scheduler.
#define TIE_NS INT64_C(4000000)
// The kernel does not move a thread to an idle processor for 0.5 ms after it has run.
#define FIRST_SLEEP_NS INT64_C(550000)
// After a yield that takes longer than this, there is none for so many times as long.
#define SLOW_YIELD_NS INT64_C(1000000)
#define YIELD_PAUSE_FACTOR 32
// A cancellation is only a store, which wakes nobody, so a run that can be cancelled looks this often while it waits.
#define CANCEL_POLL_NS INT64_C(20000000)
#define LOOP_SLICE_NS INT64_C(100000000)

static struct {
    fr_monitor monitor;
    _Atomic fr_claim process; // lapses in the child of a fork, which has none of the runs
    cpu_set_t processors;     // that the runs' threads are known to be allowed on
    int quota;
    fr_lane *lanes; // the busy ones
    int lane_count;
    atomic_int cores, running, waiting; // written under the monitor, and also read without it
    _Atomic int64_t next_yield_ns;
} gate;

static _Thread_local fr_turn *current;
static _Thread_local bool woke_elsewhere; // its last core went to a run that slept on another processor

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
    gate.lanes = NULL;
    gate.lane_count = 0;
    gate.running = gate.waiting = 0;
    count_cores(gate.quota);
    gate.process = fr_claim_now();
}

// ---- Lanes: all with the monitor held ----

// Keeps the list in order of arrival.
static void insert(fr_turn_list *list, fr_turn *turn) {
    fr_turn *before = list->last;
    while (before && before->arrival_ns > turn->arrival_ns) before = before->previous;
    turn->previous = before;
    turn->next = before ? before->next : list->first;
    *(before ? &before->next : &list->first) = turn;
    *(turn->next ? &turn->next->previous : &list->last) = turn;
    list->count++;
}

static void take_out(fr_turn_list *list, const fr_turn *turn) {
    *(turn->previous ? &turn->previous->next : &list->first) = turn->next;
    *(turn->next ? &turn->next->previous : &list->last) = turn->previous;
    list->count--;
}

static void enqueue(fr_turn *turn) {
    fr_lane *lane = turn->lane;
    if (!fr_claim_holds(lane->is_busy)) {
        *lane = (fr_lane){fr_claim_now(), .next = gate.lanes};
        gate.lanes = lane;
        gate.lane_count++;
    }
    if (!lane->waiting.count || turn->size < lane->least_waiting_size) lane->least_waiting_size = turn->size;
    insert(&lane->waiting, turn);
    turn->is_queued = true;
    gate.waiting++;
}

static void dequeue(fr_turn *turn) {
    take_out(&turn->lane->waiting, turn);
    turn->is_queued = false;
    gate.waiting--;
}

static void forget_if_idle(fr_lane *lane) {
    if (lane->running.count || lane->waiting.count) return;
    fr_lane **link = &gate.lanes;
    while (*link != lane) link = &(*link)->next;
    *link = lane->next;
    lane->is_busy = 0;
    gate.lane_count--;
}

// The first waiting run that is far shorter than all that the lane has running, or NULL.
static fr_turn *find_short_run(fr_lane *lane) {
    double limit = INFINITY, least = INFINITY;
    for (const fr_turn *each = lane->running.first; each; each = each->next)
        limit = fmin(limit, each->size / FAR_LONGER);
    if (lane->least_waiting_size > limit) return NULL;
    for (fr_turn *each = lane->waiting.first; each; each = each->next) {
        if (each->size <= limit) return each;
        least = fmin(least, each->size);
    }
    lane->least_waiting_size = least;
    return NULL;
}

// NULL if no waiting run may begin while this many are running.
static fr_turn *next_to_admit(int running) {
    fr_turn *best = NULL;
    for (fr_lane *lane = gate.lanes; gate.waiting && lane; lane = lane->next) {
        if (!lane->waiting.count) continue;
        bool has_room = running < gate.cores || lane->running.count < fr_max(1, gate.cores / gate.lane_count);
        fr_turn *next = has_room ? lane->waiting.first : find_short_run(lane);
        if (next && (!best || next->arrival_ns < best->arrival_ns)) best = next;
    }
    return best;
}

// When every processor is busy, the kernel wakes a thread on the one that it slept on. It would wait there behind
// another run while this processor idled. So a run that slept here goes first, if it arrived just after `next`.
static fr_turn *prefer_this_processor(fr_turn *next) {
    if (next != next->lane->waiting.first) return next;
    int here = sched_getcpu(), left = 2 * gate.cores;
    for (fr_turn *each = next; each && left-- && each->arrival_ns - next->arrival_ns < TIE_NS; each = each->next) {
        if (each->processor == here) {
            for (; next != each; next = next->next) next->times_overtaken++;
            break;
        }
        if (each->times_overtaken >= gate.cores) break;
    }
    return next;
}

// Gives each run workers of its own, which it keeps from step to step, along with what is in their caches.
static void divide_spare_cores(int spare) {
    int takers = 0, first = 0;
    for (const fr_lane *lane = gate.lanes; lane; lane = lane->next) {
        for (const fr_turn *each = lane->running.first; each; each = each->next) takers += each->threads > 1;
    }
    for (const fr_lane *lane = gate.lanes; lane; lane = lane->next) {
        for (fr_turn *each = lane->running.first; each; each = each->next) {
            int count = each->threads > 1 ? (int)fr_min(each->threads - 1, fr_ceil_div(spare - first, takers--)) : 0;
            atomic_store_explicit(&each->helpers, ((fr_worker_range){first, count}), memory_order_relaxed);
            first += count;
        }
    }
}

// Admits the runs that may now begin, and leaves the monitor. `ended` is how many have just given up their cores.
// Those go straight to the next runs, so that the pool never takes them for spare ones.
static void admit_and_leave(int ended) {
    fr_turn *admitted = NULL;
    int running = gate.running - ended;
    for (fr_turn *next; (next = next_to_admit(running)); running++) {
        if (ended && !admitted && running + 1 == CPU_COUNT(&gate.processors)) next = prefer_this_processor(next);
        dequeue(next);
        int here = ended ? sched_getcpu() : -1;
        if (ended) woke_elsewhere = next->processor != here;
        next->processor = here;
        insert(&next->lane->running, next);
        next->next_to_wake = admitted;
        admitted = next;
    }
    if (running < gate.cores) divide_spare_cores(gate.cores - running);
    gate.running = running;
    fr_monitor_leave(&gate.monitor);
    for (fr_turn *next; admitted; admitted = next) {
        next = admitted->next_to_wake;
        bool sleeps = admitted != current;
        atomic_int *word = &admitted->is_admitted;
        *word = true;
        if (sleeps) fr_futex_wake(word);
    }
}

// ---- Taking and giving up a core ----

// Returns whether the run was still waiting.
static bool leave_queue(fr_turn *turn) {
    enter();
    bool is_queued = turn->is_queued;
    if (is_queued) {
        dequeue(turn);
        forget_if_idle(turn->lane);
    }
    admit_and_leave(0);
    return is_queued;
}

// Waking may have pushed aside the thread that gave up the core, which has only its answer left to hand over. It would
// wait for a whole time slice, perhaps holding Python's GIL. A slow yield shows that other work took the processor.
static void let_waker_finish(void) {
    int64_t start = fr_now_ns();
    if (start < gate.next_yield_ns) return;
    sched_yield();
    int64_t lost = fr_now_ns() - start;
    if (lost > SLOW_YIELD_NS) gate.next_yield_ns = start + YIELD_PAUSE_FACTOR * fr_min(lost, TIE_NS);
}

static fr_status await_admission(fr_turn *turn) {
    // This processor may now idle while two runs share another. The kernel looks for that whenever a thread goes to
    // sleep, so the first sleep is a short one.
    if (woke_elsewhere) fr_futex_wait(&turn->is_admitted, false, fr_now_ns() + FIRST_SLEEP_NS);
    while (!turn->is_admitted) {
        int64_t deadline = turn->stop.deadline_ns ? turn->stop.deadline_ns : FR_FOR_EVER;
        if (turn->stop.cancelled) deadline = fr_min(deadline, fr_now_ns() + CANCEL_POLL_NS);
        fr_futex_wait(&turn->is_admitted, false, deadline);
        fr_status stopped = fr_stop_check(turn->stop);
        if (stopped && leave_queue(turn)) return stopped;
        ferrule_status_free(stopped); // it has just been admitted, and will stop at its next step
    }
    if (turn->processor == sched_getcpu()) let_waker_finish();
    return NULL;
}

static fr_status take_core(fr_turn *turn) {
    enter();
    if (gate.running >= gate.cores) notice_own_processor();
    turn->size = turn->largest_work;
    turn->is_admitted = false;
    turn->processor = sched_getcpu();
    turn->times_overtaken = 0;
    enqueue(turn);
    admit_and_leave(0);
    turn->admitted_ns = fr_now_ns();
    if (!turn->is_admitted) {
        fr_status stopped = await_admission(turn);
        int64_t queued = turn->admitted_ns;
        turn->admitted_ns = fr_now_ns();
        turn->waited_ns += turn->admitted_ns - queued;
        FR_TRY(stopped);
    }
    turn->has_core = fr_claim_now();
    return NULL;
}

static void give_up_core(fr_turn *turn) {
    if (!fr_claim_holds(turn->has_core)) return;
    turn->has_core = 0;
    enter();
    take_out(&turn->lane->running, turn);
    forget_if_idle(turn->lane);
    admit_and_leave(1);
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
    turn->largest_work = fmax(turn->largest_work, work);
    turn->needs_core = turn->work >= BRIEF_WORK;
    return turn->needs_core && !turn->calls_back && !fr_claim_holds(turn->has_core);
}

fr_status fr_turn_check(void) {
    fr_turn *turn = current;
    if (!turn || !turn->needs_core) return NULL;
    if (!fr_claim_holds(turn->has_core)) return take_core(turn);
    if (turn->size < turn->largest_work) { // waiting runs may now be far shorter
        enter();
        turn->size = turn->largest_work;
        admit_and_leave(0);
    }
    return NULL;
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
    fr_turn_step_aside();
    current->arrival_ns = now;
}

// ---- For sessions and the pool ----

size_t fr_lane_waiting(const fr_lane *lane) {
    enter();
    int count = fr_claim_holds(lane->is_busy) ? lane->waiting.count : 0;
    fr_monitor_leave(&gate.monitor);
    return (size_t)count;
}

void fr_admission_count_cores(int quota) {
    enter();
    count_cores(quota);
    admit_and_leave(0);
}

int fr_admission_spare_cores(void) {
    int running = atomic_load_explicit(&gate.running, memory_order_relaxed);
    return running <= 1 || !fr_claim_holds(gate.process) ? INT_MAX : (int)fr_max(0, gate.cores - running);
}

fr_worker_range fr_admission_helpers(void) {
    int spare = fr_admission_spare_cores();
    if (spare == 0 || spare == INT_MAX || !fr_turn_has_core()) return (fr_worker_range){0, spare};
    return atomic_load_explicit(&current->helpers, memory_order_relaxed);
}

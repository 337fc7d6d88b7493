// Admission: when runs have every core of the process, further runs wait, in order of arrival.
//
// Two kinds of run go ahead even then, and share a processor with another for a while: a run whose session has less
// than an equal share of the cores, and one that is far shorter than every run of its session that is computing. So no
// run waits for another session's, or for much longer ones.
//
// A run that has a core keeps it from one segment to the next. It gives it up before anything that could block, such as
// a compile, another backend or a callback, so whatever it then waits for can have the core. It comes back to its old
// place in the queue.
#ifndef FR_BASE_ADMISSION_H
#define FR_BASE_ADMISSION_H

#include "base/monitor.h"
#include "base/stop.h"

typedef struct fr_turn_list {
    struct fr_turn *first, *last;
    int count;
} fr_turn_list;

// The runs of one session. A zeroed struct has none. Its members are private to admission.c.
typedef struct fr_lane {
    fr_claim is_busy; // while it has any; lapses in the child of a fork
    fr_turn_list running, waiting;
    double least_waiting_size; // no waiting run's is less
    struct fr_lane *next;      // among the busy ones
} fr_lane;

// Some of the thread pool's workers, by their indices.
typedef struct fr_worker_range {
    _Alignas(8) int first;
    int count;
} fr_worker_range;

// One run on one thread. Set the first five members, and zero the rest.
typedef struct fr_turn {
    fr_lane *lane;
    int64_t arrival_ns;
    fr_stop stop;
    int threads;     // the most that it computes on
    bool calls_back; // a callback gives it memory for outputs, so it takes no core before an engine's first step

    int64_t waited_ns;
    double work, largest_work; // of the engines that it has come to so far: their sum, and the greatest
    bool needs_core;           // for what it is doing now
    fr_claim has_core;         // lapses in the child of a fork
    int64_t admitted_ns;       // when it last got its core
    struct fr_turn *outer;     // the run on this thread whose callback made this one

    // Other runs use these too.
    double size; // `largest_work`, as of its last fr_turn_check
    bool is_queued;
    atomic_int is_admitted; // what it sleeps on
    int processor;          // that it began to wait on; then the one that was left to it, or -1
    int times_overtaken;    // in this wait
    _Atomic fr_worker_range helpers;
    struct fr_turn *previous, *next; // in one of its lane's lists
    struct fr_turn *next_to_wake;
} fr_turn;

// The calls below apply to the turn that the calling thread began last, and do nothing if it has none. Those that may
// take or give up a core must be made with no monitor held.
void fr_turn_begin(fr_turn *turn);
void fr_turn_end(fr_turn *turn);

// The run is about to do this many arithmetic operations on the host. One that has done so few that passing a core
// on would cost more than it saves needs none. Returns whether to call fr_turn_check before setting anything aside
// for the work. A monitor may be held.
bool fr_turn_expect(double work);
// Waits for a core if the run needs one and has none. Fails only if the turn's `stop` says so.
fr_status fr_turn_check(void);
// A monitor may be held.
bool fr_turn_has_core(void);
// Gives the core up until the next fr_turn_check.
void fr_turn_pause(void);
// Gives the core up until the next fr_turn_expect.
void fr_turn_step_aside(void);
// Between two trips of a loop, which may never end: sends a run that has had its core for long to the back of the
// queue.
void fr_turn_renew(void);

// How many of the lane's runs are waiting now.
size_t fr_lane_waiting(const fr_lane *lane);
// Counts the cores again, since the affinity mask may have changed. There are no more than `quota`.
void fr_admission_count_cores(int quota);

// The workers that may help the calling thread with a parallel loop. A run that is alone may have any. Several runs
// divide the spare cores between them. Takes no lock.
fr_worker_range fr_admission_helpers(void);
// How many of the first workers may compute or spin. Takes no lock.
int fr_admission_spare_cores(void);

#endif

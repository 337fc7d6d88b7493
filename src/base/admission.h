// Admission: no more runs compute at once in the process than it has cores, and the others wait their turn.
//
// A run that has a core keeps it from one segment to the next. It gives it up before anything that could block, such as
// a compile, another backend or a callback, so whatever it then waits for can have the core. It comes back to its old
// place in the queue.
//
// One session's runs are admitted in order of arrival. Between sessions the one that has computed least of late goes
// first, and a run gives way to such a session between two of its steps.
#ifndef FR_BASE_ADMISSION_H
#define FR_BASE_ADMISSION_H

#include "base/monitor.h"
#include "base/stop.h"

// A session's use of the cores. A zeroed struct has used none.
typedef struct fr_account {
    int64_t used_ns;
} fr_account;

// One run on one thread. Set the first five members, and zero the rest.
typedef struct fr_turn {
    fr_account *account;
    int64_t arrival_ns;
    fr_stop stop;
    bool takes_helpers; // it may compute on more than one thread
    bool calls_back;    // a callback gives it memory for outputs, so it takes no core before an engine's first step

    int64_t waited_ns;
    double work;         // that it has been about to do so far
    bool needs_core;     // for what it is doing now
    fr_claim has_core;   // lapses in the child of a fork
    int64_t admitted_ns; // when it last got its core
    int64_t charged_ns;  // up to when the account has paid for it
    bool is_queued;
    struct fr_sleeper *sleeper;      // while it waits
    struct fr_turn *previous, *next; // in the queue
    struct fr_turn *outer;           // the run on this thread whose callback made this one
} fr_turn;

// The calls below apply to the turn that the calling thread began last, and do nothing if it has none. Those that may
// take or give up a core must be made with no monitor held.
void fr_turn_begin(fr_turn *turn);
void fr_turn_end(fr_turn *turn);

// The run is about to do this many arithmetic operations on the host. One that has done so few that passing a core
// on would cost more than it saves needs none. Returns whether to call fr_turn_check before setting anything aside
// for the work. A monitor may be held.
bool fr_turn_expect(double work);
// Between two steps: waits for a core if the run needs one, or gives way to another session and then does so. Fails
// only if the turn's `stop` says so.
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

// How many of the account's runs are waiting now.
size_t fr_account_waiting(const fr_account *account);
// Counts the cores again, since the affinity mask or the cgroup's quota may have changed.
void fr_admission_count_cores(void);

// What the thread pool may give one parallel loop.
typedef struct fr_allowance {
    int workers; // only the first this many may compute, or spin
    int helpers; // of those, the most for this loop
} fr_allowance;

// A run that is alone has no limit. Several share evenly the cores that their own threads leave. Takes no lock.
fr_allowance fr_admission_allowance(void);

#endif

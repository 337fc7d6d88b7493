// Linux read leases (F_SETLEASE). While a process holds one, the kernel blocks anyone who opens the file for writing or
// truncates it. A watcher thread, which exists only while there are leases, is told of the writer. It calls the
// holder's "rescue" function, which copies or hashes what it needs from the file, and then lets the writer go on. No
// signal handler is installed, and no other thread gets a signal.
//
// The kernel blocks a writer only for /proc/sys/fs/lease-break-time, so the lease of a stopped process can time out.
// The rescue then runs too late, and so it must verify what it reads.
#ifndef FR_BASE_LEASE_H
#define FR_BASE_LEASE_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/descriptor.h"

// Called at most once, on any thread, with the lock of all leases held. It must not enter an fr_monitor. It must not
// log either, because the blocked writer may hold a lock that the log's callback needs.
typedef void (*fr_rescue_fn)(void *context);

// A zeroed struct is no lease. It must not move until it is dropped. A forked child gets a lease of its own.
typedef struct fr_lease {
    atomic_bool is_held; // until the rescue has returned, or the lease is dropped
    atomic_bool is_listed;
    bool ends_at_fork; // set by the holder: rescue before a fork, and give the child no lease
    bool met_writer;   // set if fr_lease_take failed because the file was open for writing
    int descriptor, for_child;
    fr_inode inode;
    fr_rescue_fn rescue;
    void *context;
    struct fr_lease *next;
} fr_lease;

// Leases the file that `descriptor` is open on. It fails if the file is open for writing, belongs to another user or
// can be written from another machine, or if the process is short of descriptors or threads.
bool fr_lease_take(fr_lease *lease, int descriptor, fr_rescue_fn rescue, void *context);
// Starts the watcher thread without leasing anything, and keeps it until fr_lease_drop. The watcher inherits the
// priority of the thread that starts it, so call this before a low-priority thread takes a lease.
void fr_lease_reserve(fr_lease *lease);
// Ends the lease. No rescue runs after it returns. This and the two above must not be called while holding an
// fr_monitor.
void fr_lease_drop(fr_lease *lease);

// Whether the file has certainly not been written to since the lease was taken. It never waits.
bool fr_lease_holds(const fr_lease *lease);
// If the lease has been broken, runs its rescue or waits for that to finish.
void fr_lease_settle(fr_lease *lease);
// Calls `work` if the lease still holds. The rescue cannot start until `work` returns.
void fr_lease_while_held(fr_lease *lease, void (*work)(void *context), void *context);

#endif

// Read leases on files. While a process holds one, the kernel makes whoever opens the file for writing, or cuts it,
// wait. A thread that exists only while there are leases hears of that, has the holder rescue what it needs from the
// file, and lets the writer go on. No signal handler is installed, and no other thread gets a signal.
//
// The kernel waits only for /proc/sys/fs/lease-break-time, so the lease of a process that is stopped can lapse. The
// rescue then comes late, and must check what it reads.
#ifndef FR_BASE_LEASE_H
#define FR_BASE_LEASE_H

#include <stdatomic.h>
#include <stdbool.h>

#include "base/descriptor.h"

// Called at most once, on any thread, under the lock of all leases. It must not log, since the writer may be a thread
// that holds what the log's callback needs, and must not enter a monitor.
typedef void (*fr_rescue_fn)(void *context);

// A zeroed struct is no lease. It must not move until it is dropped. A forked child gets a lease of its own.
typedef struct fr_lease {
    atomic_bool is_held; // until the rescue has returned, or the lease is dropped
    atomic_bool is_listed;
    bool ends_at_fork; // the holder's choice: the rescue comes before a fork, and the child has no lease
    bool met_writer;   // it could not be taken, because the file was open for writing
    int descriptor, for_child;
    fr_inode inode;
    fr_rescue_fn rescue;
    void *context;
    struct fr_lease *next;
} fr_lease;

// Leases the file that `descriptor` is open on. It fails if the file is open for writing, belongs to another user or
// can be written from another machine, or if the process is short of descriptors or threads.
bool fr_lease_take(fr_lease *lease, int descriptor, fr_rescue_fn rescue, void *context);
// Leases nothing, but starts the thread and keeps it until the drop. The thread inherits its starter's priority, so
// call this ahead of taking a lease in the background.
void fr_lease_reserve(fr_lease *lease);
// No rescue runs once this has returned. Neither this nor the two above may be called within a monitor.
void fr_lease_drop(fr_lease *lease);

// Whether the file has certainly not been written to since the lease was taken. It never waits.
bool fr_lease_holds(const fr_lease *lease);
// Returns once the lease holds or its rescue is over.
void fr_lease_settle(fr_lease *lease);
// Calls `work` if the lease holds, and keeps the rescue waiting meanwhile.
void fr_lease_while_held(fr_lease *lease, void (*work)(void *context), void *context);

#endif

#include "base/lease.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/monitor.h"

// The kernel announces a writer with a signal, which is directed at the watcher thread alone. SIGURG is ignored by
// default, so it is harmless even if it reaches another thread. The default, SIGIO, would end the process.
#define BREAK_SIGNAL SIGURG
// Leases may take this fraction of the limit on descriptors.
#define SHARE_OF_DESCRIPTORS 8
#define ZFS_MAGIC 0x2FC12FC1
#define BCACHEFS_MAGIC 0xCA451A4E

static struct {
    pthread_mutex_t mutex; // not an fr_monitor, because a rescue holds it for a long time
    fr_lease *first;
    rlim_t held_count;
    pthread_t watcher;
    pid_t watcher_id; // 0 if there is no watcher
    sem_t started;
} leases = {PTHREAD_MUTEX_INITIALIZER};

// ---- One lease ----

// A lease holds back only writers on this machine, so it is useless on NFS, FUSE and the like.
static bool is_on_local_disk(int descriptor) {
    struct statfs system;
    if (fstatfs(descriptor, &system) != 0) return false;
    switch ((unsigned)system.f_type) {
    case EXT4_SUPER_MAGIC:
    case XFS_SUPER_MAGIC:
    case BTRFS_SUPER_MAGIC:
    case F2FS_SUPER_MAGIC:
    case TMPFS_MAGIC:
    case OVERLAYFS_SUPER_MAGIC:
    case ZFS_MAGIC:
    case BCACHEFS_MAGIC: return true;
    default: return false;
    }
}

static bool aim_at_watcher(int descriptor) {
    return fcntl(descriptor, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, leases.watcher_id}) == 0;
}

// Reopens the file and leases it. Returns the new descriptor, or -1 with errno set.
//
// A lease belongs to an open file description, which mappings and forked children would share. With a description of
// its own, closing the descriptor always ends the lease, even in a process that has since dropped the privilege to
// unlock it.
static int open_leased(int descriptor) {
    char path[40];
    snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    int leased = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (leased < 0) return -1;
    if (aim_at_watcher(leased) && fcntl(leased, F_SETSIG, BREAK_SIGNAL) == 0 && fcntl(leased, F_SETLEASE, F_RDLCK) == 0)
        return leased;
    int error = errno;
    close(leased);
    errno = error;
    return -1;
}

// The application may have closed the descriptor and reused its number, so it is closed only if it is still ours.
// Neither test alone is enough: a lease that timed out has lost its signal, and overlayfs may change a file's inode.
static void release(fr_lease *lease) {
    bool is_ours = fr_lease_holds(lease) || fr_descriptor_is_on(lease->descriptor, lease->inode);
    lease->is_held = false;
    leases.held_count--;
    if (!is_ours) return;
    fcntl(lease->descriptor, F_SETLEASE, F_UNLCK);
    close(lease->descriptor);
}

static void give_way(fr_lease *lease) {
    lease->rescue(lease->context);
    release(lease);
}

// Signals that arrive together are merged into one, so this checks every lease.
static void give_way_to_writers(void) {
    for (fr_lease *lease = leases.first; lease; lease = lease->next) {
        if (lease->is_held && fcntl(lease->descriptor, F_GETLEASE) != F_RDLCK) give_way(lease);
    }
}

// F_GETLEASE cannot tell a writer that is still waiting from one that has been let in. F_GETSIG can, because the kernel
// resets the signal when it removes the lease. `is_held` is read again in case the descriptor was closed meanwhile.
bool fr_lease_holds(const fr_lease *lease) {
    return lease->is_held && fcntl(lease->descriptor, F_GETSIG) == BREAK_SIGNAL && lease->is_held;
}

// ---- The watcher ----

static void *watch(void *unused) {
    pthread_setname_np(pthread_self(), "ferrule-lease");
    pid_t id = leases.watcher_id = gettid(); // have_watcher holds the mutex, and waits for this
    sem_post(&leases.started);
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, BREAK_SIGNAL);
    for (bool wanted = true; wanted;) {
        sigwaitinfo(&awaited, NULL);
        pthread_mutex_lock(&leases.mutex);
        wanted = leases.watcher_id == id;
        if (wanted) give_way_to_writers();
        pthread_mutex_unlock(&leases.mutex);
    }
    return unused;
}

static bool have_watcher(void) {
    if (leases.watcher_id) return true;
    sem_init(&leases.started, 0, 0);
    bool started = fr_thread_start(&leases.watcher, watch, NULL) == 0;
    while (started && sem_wait(&leases.started) != 0) continue;
    return started;
}

// Unlocks the mutex, and ends the watcher if nothing is left to watch.
static void leave(void) {
    pthread_t watcher = leases.watcher;
    bool ends = leases.watcher_id && !leases.first;
    if (ends) {
        leases.watcher_id = 0;
        pthread_kill(watcher, BREAK_SIGNAL);
    }
    pthread_mutex_unlock(&leases.mutex);
    if (ends) pthread_join(watcher, NULL);
}

// ---- Forks ----

// The child's leases are taken before the fork, so the child never depends on its parent's. If one cannot be taken, the
// rescue runs before the fork, and both processes inherit its result.
static void before_fork(void) {
    pthread_mutex_lock(&leases.mutex);
    for (fr_lease *lease = leases.first; lease; lease = lease->next) {
        if (!lease->is_held) continue;
        lease->for_child = !lease->ends_at_fork && fr_lease_holds(lease) ? open_leased(lease->descriptor) : -1;
        if (lease->for_child >= 0 && fr_lease_holds(lease)) continue;
        if (lease->for_child >= 0) close(lease->for_child);
        give_way(lease);
    }
}

static void after_fork_in_parent(void) {
    for (fr_lease *lease = leases.first; lease; lease = lease->next) {
        if (lease->is_held) close(lease->for_child);
    }
    pthread_mutex_unlock(&leases.mutex);
}

// The child's watcher starts now, because the child may never call the library and would then keep writers waiting.
static void after_fork_in_child(void) {
    leases.watcher_id = 0;
    for (fr_lease *lease = leases.first; lease; lease = lease->next) {
        if (!lease->is_held) continue;
        close(lease->descriptor);
        lease->descriptor = lease->for_child;
        if (!have_watcher() || !aim_at_watcher(lease->descriptor)) give_way(lease);
    }
    give_way_to_writers();
    pthread_mutex_unlock(&leases.mutex);
}

static void install_fork_handlers(void) {
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

// ---- Holders ----

static void enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_fork_handlers);
    pthread_mutex_lock(&leases.mutex);
}

static void add_to_list(fr_lease *lease) {
    lease->next = leases.first;
    leases.first = lease;
    lease->is_listed = true;
}

bool fr_lease_take(fr_lease *lease, int descriptor, fr_rescue_fn rescue, void *context) {
    struct rlimit limit;
    if (!is_on_local_disk(descriptor) || getrlimit(RLIMIT_NOFILE, &limit) != 0) return false;
    enter();
    give_way_to_writers(); // also ends leases whose descriptors were closed, before a number is reused
    bool possible = leases.held_count < limit.rlim_cur / SHARE_OF_DESCRIPTORS && have_watcher();
    int leased = possible ? open_leased(descriptor) : -1;
    lease->met_writer = possible && leased < 0 && errno == EAGAIN;
    if (leased >= 0) {
        lease->descriptor = leased;
        lease->inode = fr_descriptor_inode(leased);
        lease->rescue = rescue;
        lease->context = context;
        lease->is_held = true;
        leases.held_count++;
        add_to_list(lease);
    }
    leave();
    return leased >= 0;
}

void fr_lease_reserve(fr_lease *lease) {
    enter();
    if (have_watcher()) add_to_list(lease);
    leave();
}

void fr_lease_drop(fr_lease *lease) {
    if (!lease->is_listed) return;
    enter();
    if (lease->is_held) release(lease);
    fr_lease **place = &leases.first;
    while (*place && *place != lease) place = &(*place)->next;
    if (*place) *place = lease->next;
    lease->is_listed = false;
    leave();
}

void fr_lease_settle(fr_lease *lease) {
    if (!lease->is_held || fr_lease_holds(lease)) return;
    enter();
    if (lease->is_held) give_way(lease);
    leave();
}

void fr_lease_while_held(fr_lease *lease, void (*work)(void *context), void *context) {
    enter();
    if (fr_lease_holds(lease)) work(context);
    leave();
}

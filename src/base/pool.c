// A work-stealing parallel loop, for which the caller borrows idle workers. Each thread starts on a contiguous share of
// the tasks, which keeps data in the cache of the core that produced it. Then it steals from the ends of the others'
// shares.
#include "base/pool.h"

#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>

#include "base/admission.h"
#include "base/clock.h"
#include "base/float_mode.h"
#include "base/futex.h"
#include "base/memory.h"
#include "base/monitor.h"
#include "base/numbers.h"
#include "ferrule/host.h"

// How long an idle worker spins before it sleeps. This is longer than the serial steps within a run, and short enough
// that an idle process uses no noticeable CPU time.
#define SPIN_NS 500000
// A spinning thread yields this often, in case the thread that it is waiting for needs its core.
#define SPINS_PER_YIELD 256

// A waiting thread prefetches at most this much, which fits in L2, and checks whether to stop after each burst.
#define PREFETCH_BYTES (128 << 10)
#define PREFETCH_BURST_BYTES 512

typedef struct share {
    alignas(FR_ALIGNMENT) _Atomic uint64_t tasks; // the next in the low half, the end in the high half
} share;

typedef struct loop {
    fr_task_fn task;
    const void *context;
    int threads;
    fr_float_mode float_mode;
    fr_upcoming upcoming;
    share shares[FR_MAX_THREADS];
} loop;

enum worker_state { IDLE, RESERVED, OFFERED, RUNNING, FINISHED, STOPPING };

typedef struct worker {
    alignas(FR_ALIGNMENT) atomic_int state;
    atomic_bool asleep;
    loop *loop;
    int thread;
    int index; // in the pool
    pthread_t handle;
} worker;

struct fr_pool {
    worker workers[FR_MAX_THREADS - 1];
    atomic_int worker_count;
    _Atomic fr_claim workers_live;
    fr_monitor starting;
};

static void spin(int *spins) {
    if (++*spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// What is left for one thread to prefetch.
typedef struct prefetch {
    uintptr_t next, end;
} prefetch;

static prefetch part_to_prefetch(const loop *work, int thread) {
    int64_t part = work->upcoming.size / work->threads;
    uintptr_t first = (uintptr_t)work->upcoming.bytes + part * thread;
    return (prefetch){first, first + fr_min(part, PREFETCH_BYTES)};
}

// Returns false if nothing was left.
static bool prefetch_burst(prefetch *left) {
    if (left->next >= left->end) return false;
    for (uintptr_t end = left->next + PREFETCH_BURST_BYTES; left->next < end; left->next += FR_ALIGNMENT)
        __builtin_prefetch((const void *)left->next, 0, 2);
    return true;
}

// Returns -1 if the share is empty.
static int64_t take_task(share *from, bool last) {
    uint64_t tasks = atomic_load_explicit(&from->tasks, memory_order_relaxed);
    for (;;) {
        uint32_t next = (uint32_t)tasks, end = (uint32_t)(tasks >> 32);
        if (next == end) return -1;
        uint64_t rest = last ? tasks - (UINT64_C(1) << 32) : tasks + 1;
        if (atomic_compare_exchange_weak(&from->tasks, &tasks, rest)) return last ? end - 1 : next;
    }
}

static void work_on(loop *work, int thread) {
    for (int i = 0; i < work->threads; i++) {
        share *from = &work->shares[(thread + i) % work->threads];
        for (int64_t task; (task = take_task(from, i > 0)) >= 0;) work->task(work->context, task, thread);
    }
}

static void set_state_and_wake(worker *self, int state) {
    atomic_store(&self->state, state);
    if (atomic_load(&self->asleep)) fr_futex_wake(&self->state);
}

static int await_order(worker *self, prefetch *left) {
    int64_t sleep_at = fr_now_ns() + SPIN_NS;
    for (int spins = 0;;) {
        int state = atomic_load_explicit(&self->state, memory_order_relaxed);
        if (state == OFFERED || state == STOPPING) return state;
        if (prefetch_burst(left)) continue;
        spin(&spins);
        if (spins % SPINS_PER_YIELD) continue;
        if (fr_now_ns() < sleep_at && self->index < fr_admission_spare_cores()) continue;
        atomic_store(&self->asleep, true);
        fr_futex_wait(&self->state, state, FR_FOR_EVER);
        atomic_store(&self->asleep, false);
        sleep_at = fr_now_ns() + SPIN_NS;
    }
}

static void *serve(void *argument) {
    worker *self = argument;
    prefetch left = {0};
    for (int state; (state = await_order(self, &left)) != STOPPING;) {
        if (!atomic_compare_exchange_strong(&self->state, &state, RUNNING)) continue; // the offer was withdrawn
        fr_float_mode_set(self->loop->float_mode);
        work_on(self->loop, self->thread);
        if (self->loop->upcoming.size) left = part_to_prefetch(self->loop, self->thread);
        atomic_store_explicit(&self->state, FINISHED, memory_order_release);
    }
    return NULL;
}

// Returns how many workers there are, which may be fewer than wanted.
static int start_workers(fr_pool *pool, int wanted) {
    if (fr_claim_holds(atomic_load(&pool->workers_live))) {
        int count = atomic_load(&pool->worker_count);
        if (count >= wanted) return count;
    }
    fr_monitor_enter(&pool->starting);
    int count = fr_claim_holds(pool->workers_live) ? pool->worker_count : 0;
    for (; count < wanted; count++) {
        worker *added = memset(&pool->workers[count], 0, sizeof *added);
        added->index = count;
        if (fr_thread_start(&added->handle, serve, added)) break;
        pthread_setname_np(added->handle, "ferrule-compute");
    }
    atomic_store(&pool->worker_count, count);
    atomic_store(&pool->workers_live, fr_claim_now());
    fr_monitor_leave(&pool->starting);
    return count;
}

static int reserve_workers(fr_pool *pool, int wanted, worker **reserved) {
    fr_worker_range allowed = fr_admission_helpers();
    wanted = (int)fr_min(fr_min(wanted, allowed.count), FR_MAX_THREADS - 1 - allowed.first);
    if (wanted < 1) return 0;
    int end = (int)fr_min(start_workers(pool, allowed.first + wanted), allowed.first + allowed.count), count = 0;
    for (int i = allowed.first; i < end && count < wanted; i++) {
        int idle = IDLE;
        if (atomic_compare_exchange_strong(&pool->workers[i].state, &idle, RESERVED))
            reserved[count++] = &pool->workers[i];
    }
    return count;
}

static void dismiss(worker *helper, prefetch *left) {
    int offered = OFFERED, spins = 0;
    if (atomic_compare_exchange_strong(&helper->state, &offered, IDLE)) return;
    while (atomic_load_explicit(&helper->state, memory_order_acquire) != FINISHED)
        if (!prefetch_burst(left)) spin(&spins);
    atomic_store_explicit(&helper->state, IDLE, memory_order_release);
}

static _Thread_local struct {
    ferrule_parallel_fn parallel; // NULL unless a host has lent its threads to this one
    void *context;
} lender;

void ferrule_host_lend_threads(ferrule_parallel_fn parallel, void *context) {
    lender.parallel = parallel;
    lender.context = context;
}

static void work_as_guest(void *argument, size_t thread) {
    loop *work = argument;
    fr_float_mode own = fr_float_mode_get();
    fr_float_mode_set(work->float_mode);
    work_on(work, (int)thread);
    fr_float_mode_set(own);
}

void fr_pool_for(fr_pool *pool, int threads, int64_t count, fr_task_fn task, const void *context) {
    fr_pool_for_then(pool, threads, count, task, context, (fr_upcoming){0});
}

void fr_pool_for_then(fr_pool *pool, int threads, int64_t count, fr_task_fn task, const void *context,
                      fr_upcoming upcoming) {
    worker *helpers[FR_MAX_THREADS - 1];
    int wanted = (int)fr_min(fr_min(threads, FR_MAX_THREADS), count) - 1;
    bool alone = wanted < 1 || count > INT32_MAX || fr_thread_is_background();
    int helper_count = alone ? 0 : lender.parallel ? wanted : reserve_workers(pool, wanted, helpers);
    if (!helper_count) {
        for (int64_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }

    loop work; // not zeroed, because it is large and only the first few shares are used
    work.task = task;
    work.context = context;
    work.threads = helper_count + 1;
    work.float_mode = fr_float_mode_get();
    work.upcoming = upcoming;
    for (int i = 0; i < work.threads; i++) {
        uint64_t next = count * i / work.threads, end = count * (i + 1) / work.threads;
        atomic_init(&work.shares[i].tasks, end << 32 | next);
    }
    if (lender.parallel) {
        lender.parallel(lender.context, work_as_guest, &work, (size_t)work.threads);
        return;
    }
    for (int i = 0; i < helper_count; i++) {
        helpers[i]->loop = &work;
        helpers[i]->thread = i + 1;
        set_state_and_wake(helpers[i], OFFERED);
    }
    work_on(&work, 0);
    prefetch left = part_to_prefetch(&work, 0);
    for (int i = 0; i < helper_count; i++) dismiss(helpers[i], &left);
}

fr_status fr_pool_create(fr_pool **pool) {
    FR_NEED(*pool = fr_alloc_aligned(sizeof **pool));
    memset(*pool, 0, sizeof **pool);
    fr_monitor_init(&(*pool)->starting);
    return NULL;
}

void fr_pool_free(fr_pool *pool) {
    if (!pool) return;
    int count = fr_claim_holds(pool->workers_live) ? pool->worker_count : 0;
    for (int i = 0; i < count; i++) set_state_and_wake(&pool->workers[i], STOPPING);
    for (int i = 0; i < count; i++) pthread_join(pool->workers[i].handle, NULL);
    fr_monitor_destroy(&pool->starting);
    fr_free(pool);
}

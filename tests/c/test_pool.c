// The thread pool, the count of processors, and the memory planner.
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "backend/planner.h"
#include "base/cpus.h"
#include "base/float_mode.h"
#include "ferrule/host.h"
#include "support/check.h"

enum { TASKS = 100, THREADS = 4, CALLERS = 3 };

typedef struct tally {
    fr_pool *pool;
    int runs[TASKS];
    atomic_int busy[THREADS], clashes;
} tally;

static void count_task(const void *context, int64_t task, int thread) {
    tally *counts = (tally *)context;
    if (thread >= THREADS || atomic_fetch_add(&counts->busy[thread], 1)) counts->clashes++;
    counts->runs[task]++;
    if (task % 16 == 0) sched_yield();
    counts->busy[thread % THREADS]--;
}

static void *run_loops(void *context) {
    for (int count = 1; count <= TASKS; count++) {
        fr_upcoming unmapped = {NULL, count % 2 << 20}; // prefetching it does no harm
        fr_pool_for_then(((tally *)context)->pool, THREADS, count, count_task, context, unmapped);
    }
    return NULL;
}

static void each_task_runs_once_with_many_callers(void **state) {
    (void)state;
    fr_pool *pool;
    assert_ok(fr_pool_create(&pool));
    tally counts[CALLERS] = {{pool}, {pool}, {pool}};
    pthread_t callers[CALLERS];
    for (int i = 0; i < CALLERS; i++) assert_int_equal(pthread_create(&callers[i], NULL, run_loops, &counts[i]), 0);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    fr_pool_free(pool);
    for (int i = 0; i < CALLERS; i++) {
        assert_int_equal(counts[i].clashes, 0);
        for (int task = 0; task < TASKS; task++) assert_int_equal(counts[i].runs[task], TASKS - task);
    }
}

typedef struct guest {
    void (*task)(void *argument, size_t index);
    void *argument;
    size_t index;
    bool kept_its_mode;
} guest;

static void *serve_as_guest(void *context) {
    guest *self = context;
    fr_float_mode_set(FR_FLOAT_FLUSH);
    self->task(self->argument, self->index);
    self->kept_its_mode = fr_float_mode_get() == FR_FLOAT_FLUSH;
    return NULL;
}

static void run_on_new_threads(void *loops, void (*task)(void *, size_t), void *argument, size_t count) {
    guest guests[THREADS];
    pthread_t handles[THREADS];
    assert_true(count >= 2 && count <= THREADS);
    for (size_t i = 0; i < count; i++) {
        guests[i] = (guest){task, argument, i};
        assert_int_equal(pthread_create(&handles[i], NULL, serve_as_guest, &guests[i]), 0);
    }
    for (size_t i = 0; i < count; i++) pthread_join(handles[i], NULL);
    for (size_t i = 0; i < count; i++) assert_true(guests[i].kept_its_mode);
    ++*(int *)loops;
}

static void note_mode(const void *context, int64_t task, int thread) {
    (void)thread;
    ((fr_float_mode *)context)[task] = fr_float_mode_get();
}

static void a_hosts_threads_work_in_the_callers_mode(void **state) {
    (void)state;
    tally counts = {0};
    fr_float_mode modes[TASKS], before = fr_float_mode_enter();
    int loops = 0;
    assert_ok(fr_pool_create(&counts.pool));
    ferrule_host_lend_threads(run_on_new_threads, &loops);
    fr_pool_for(counts.pool, THREADS, TASKS, note_mode, modes);
    run_loops(&counts);
    ferrule_host_lend_threads(NULL, NULL);
    run_loops(&counts);
    fr_pool_free(counts.pool);
    fr_float_mode_set(before);
    assert_int_equal(loops, TASKS); // the caller runs a loop of one task itself
    assert_int_equal(counts.clashes, 0);
    for (int task = 0; task < TASKS; task++) {
        assert_int_equal(modes[task], FR_FLOAT_STANDARD);
        assert_int_equal(counts.runs[task], 2 * (TASKS - task));
    }
}

static void one_cpu_in_the_mask_means_one_thread(void **state) {
    (void)state;
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    int cpus = fr_available_cpus();
    sched_setaffinity(0, sizeof all, &all);
    assert_int_equal(cpus, 1);
}

// Lays out files (or folders, where the text is NULL), and reads the quota of the groups listed in the first.
static int cpus_under(const char *const (*files)[2], int count) {
    char root[] = "/tmp/ferrule-cgroup-XXXXXX", paths[8][PATH_MAX];
    assert_non_null(mkdtemp(root));
    for (int i = 0; i < count; i++) {
        snprintf(paths[i], PATH_MAX, "%s/%s", root, files[i][0]);
        FILE *file = files[i][1] ? fopen(paths[i], "w") : NULL;
        if (file)
            assert_true(fputs(files[i][1], file) >= 0 && fclose(file) == 0);
        else
            assert_int_equal(mkdir(paths[i], 0700), 0);
    }
    int cpus = fr_cgroup_cpus(paths[0], root);
    while (count--) assert_int_equal(remove(paths[count]), 0);
    assert_int_equal(rmdir(root), 0);
    return cpus;
}

static void the_tightest_cgroup_quota_counts(void **state) {
    (void)state;
    const char *const nested[][2] = {
        {"self", "0::/a/b\n"}, {"a"}, {"a/b"}, {"a/cpu.max", "350000 100000\n"}, {"a/b/cpu.max", "max 100000\n"}};
    const char *const container[][2] = {{"self", "0::/elsewhere\n"}, {"cpu.max", "50000 100000\n"}};
    const char *const legacy[][2] = {{"self", "5:cpuset:/\n4:cpuacct,cpu:/\n"},
                                     {"cpu"},
                                     {"cpu/cpu.cfs_quota_us", "200000\n"},
                                     {"cpu/cpu.cfs_period_us", "100000\n"}};
    assert_int_equal(cpus_under(nested, 5), 3);
    assert_int_equal(cpus_under(container, 2), 1);
    assert_int_equal(cpus_under(legacy, 4), 2);
    assert_int_equal(cpus_under(nested, 3), INT_MAX);
}

static void live_buffers_never_overlap(void **state) {
    (void)state;
    enum { COUNT = 400, STEPS = 120 };
    fr_lifetime buffers[COUNT];
    unsigned seed = 1;
    for (int i = 0; i < COUNT; i++) {
        size_t first = rand_r(&seed) % (STEPS - 12);
        buffers[i] = (fr_lifetime){rand_r(&seed) % 5000, first, first + rand_r(&seed) % 12};
    }
    int64_t bytes;
    assert_ok(fr_plan_memory(buffers, COUNT, STEPS, &bytes));
    for (const fr_lifetime *a = buffers; a < buffers + COUNT; a++) {
        assert_true(a->offset % 64 == 0 && a->offset + a->bytes <= bytes);
        for (const fr_lifetime *b = buffers; b < a; b++) {
            bool together = a->first_step <= b->last_step && b->first_step <= a->last_step && a->bytes && b->bytes;
            assert_false(together && a->offset < b->offset + b->bytes && b->offset < a->offset + a->bytes);
        }
    }
}

static void a_chain_needs_two_buffers(void **state) {
    (void)state;
    fr_lifetime buffers[20];
    for (size_t i = 0; i < 20; i++) buffers[i] = (fr_lifetime){1024, i, i + 1};
    int64_t bytes;
    assert_ok(fr_plan_memory(buffers, 20, 21, &bytes));
    assert_int_equal(bytes, 2048);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once_with_many_callers),
        cmocka_unit_test(a_hosts_threads_work_in_the_callers_mode),
        cmocka_unit_test(one_cpu_in_the_mask_means_one_thread),
        cmocka_unit_test(the_tightest_cgroup_quota_counts),
        cmocka_unit_test(live_buffers_never_overlap),
        cmocka_unit_test(a_chain_needs_two_buffers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

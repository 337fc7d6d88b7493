// Whoever waits for background work never waits for a thread of lower priority than their own.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cache/worker.h"
#include "support/check.h"

#define NOBODY 65534
#define PATIENCE 100000 // polls, after which a task ends although its priority never came back

// A task that ends once its thread has the priority of the test's.
typedef struct probe {
    fr_task task;
    int normal_nice;
    atomic_bool begun, ended;
    int first_nice, last_nice;
} probe;

static int own_nice(void) {
    return getpriority(PRIO_PROCESS, gettid());
}

static void await_priority(fr_task *task, bool dropped) {
    (void)dropped;
    probe *seen = (probe *)task;
    seen->first_nice = own_nice();
    seen->begun = true;
    for (int polls = 0; own_nice() != seen->normal_nice && polls < PATIENCE; polls++) usleep(100);
    seen->last_nice = own_nice();
    seen->ended = true;
}

static bool may_raise_priority(void) {
    int normal = own_nice();
    bool raised = setpriority(PRIO_PROCESS, gettid(), normal - 1) == 0 && own_nice() < normal;
    setpriority(PRIO_PROCESS, gettid(), normal);
    return raised;
}

static bool priority_is_low_only_until_someone_waits(void) {
    void (*const waits[])(fr_worker *) = {fr_worker_drain, fr_worker_hurry, fr_worker_stop};
    fr_worker worker = {0};
    fr_worker_init(&worker, true);
    bool right = true, lowers = may_raise_priority() && own_nice() < 15;
    for (size_t i = 0; i < sizeof waits / sizeof *waits; i++) {
        probe seen = {{await_priority}, own_nice()};
        if (!fr_worker_submit(&worker, &seen.task, 1)) return false;
        while (!seen.begun) usleep(100);
        waits[i](&worker);
        while (!seen.ended) usleep(100);
        right &= seen.last_nice == seen.normal_nice && (seen.first_nice > seen.normal_nice) == lowers;
    }
    fr_worker_destroy(&worker);
    return right;
}

static void as_the_user_of_this_test(void **state) {
    (void)state;
    assert_true(priority_is_low_only_until_someone_waits());
}

static void as_a_user_who_cannot_raise_a_priority(void **state) {
    (void)state;
    pid_t child = fork();
    if (!child) {
        bool limited = setrlimit(RLIMIT_NICE, &(struct rlimit){0}) == 0;
        if (limited && may_raise_priority()) limited = setuid(NOBODY) == 0 && !may_raise_priority();
        _exit(!limited || !priority_is_low_only_until_someone_waits());
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(as_a_user_who_cannot_raise_a_priority), // first, while the process has one thread to fork
        cmocka_unit_test(as_the_user_of_this_test),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// How many processors this process may use.
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/cpus.h"
#include "base/numbers.h"

// Reads up to two numbers from the start of a file. One that is missing, or is "max", is 0.
static void read_numbers(const char *folder, const char *name, int64_t numbers[2]) {
    char path[PATH_MAX], line[64] = "";
    numbers[0] = numbers[1] = 0;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return;
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fgets(line, sizeof line, file)) {
        char *rest;
        numbers[0] = strtoll(line, &rest, 10);
        numbers[1] = strtoll(rest, NULL, 10);
    }
    fclose(file);
}

static int64_t quota_of(const char *folder, bool unified) {
    int64_t quota[2], period[2];
    if (unified) {
        read_numbers(folder, "cpu.max", quota);
        period[0] = quota[1];
    } else {
        read_numbers(folder, "cpu.cfs_quota_us", quota);
        read_numbers(folder, "cpu.cfs_period_us", period);
    }
    // Rounded down, because once the quota is used up the kernel throttles every thread in the group.
    return quota[0] > 0 && period[0] > 0 ? fr_max(1, quota[0] / period[0]) : INT_MAX;
}

// Returns the smallest quota among the cgroup and its ancestors. In a container the cgroup's own folder may be missing,
// and the root of the hierarchy then holds its quota.
static int64_t tightest_quota(const char *root, const char *group, bool unified) {
    char folder[PATH_MAX];
    int root_length = snprintf(folder, sizeof folder, "%s%s", root, unified ? "" : "/cpu");
    if (root_length >= (int)sizeof folder) return INT_MAX;
    snprintf(folder + root_length, sizeof folder - root_length, "%s", group);
    int64_t cpus = quota_of(folder, unified);
    for (char *slash; (slash = strrchr(folder + root_length, '/'));) {
        *slash = '\0';
        cpus = fr_min(cpus, quota_of(folder, unified));
    }
    return cpus;
}

static bool names_cpu_controller(char *controllers) {
    for (char *name; (name = strsep(&controllers, ","));)
        if (!strcmp(name, "cpu")) return true;
    return false;
}

int fr_cgroup_cpus(const char *membership, const char *root) {
    FILE *file = fopen(membership, "re");
    if (!file) return INT_MAX;
    int64_t cpus = INT_MAX;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) { // "ID:CONTROLLERS:GROUP"
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
        if (!group) continue;
        bool unified = !*controllers;
        if (unified || names_cpu_controller(controllers)) cpus = fr_min(cpus, tightest_quota(root, group, unified));
    }
    fclose(file);
    return (int)cpus;
}

int fr_quota_cpus(void) {
    return fr_cgroup_cpus("/proc/self/cgroup", "/sys/fs/cgroup");
}

int fr_available_cpus(void) {
    cpu_set_t mask;
    int64_t cpus = sched_getaffinity(0, sizeof mask, &mask) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&mask);
    return (int)fr_clamp(fr_min(cpus, fr_quota_cpus()), 1, FR_MAX_THREADS);
}

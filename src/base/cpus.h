// The part of fr_available_cpus that reads control groups.
#ifndef FR_BASE_CPUS_H
#define FR_BASE_CPUS_H

#include "base/pool.h"

// Returns how many whole processors the cgroup CPU quotas allow, or INT_MAX if there is no quota. `membership` is a
// file like /proc/self/cgroup, and `root` is where the hierarchies (version 1 or 2) are mounted.
int fr_cgroup_cpus(const char *membership, const char *root);
// The same for this process.
int fr_quota_cpus(void);

#endif

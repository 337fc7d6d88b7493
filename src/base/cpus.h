// The part of fr_available_cpus that reads control groups.
#ifndef FR_BASE_CPUS_H
#define FR_BASE_CPUS_H

#include "base/pool.h"

// The whole processors that the quotas allow the groups listed in the file `membership`, whose hierarchies
// (version 1 or 2) are under `root`. INT_MAX if there is no quota.
int fr_cgroup_cpus(const char *membership, const char *root);

#endif

// The state of an open `cpu` device.
#ifndef CPU_DEVICE_H
#define CPU_DEVICE_H

#include <stdatomic.h>

#include "cpu/embedding_tables.h"
#include "cpu/target.h"

// How one segment's proofs for skipped tokens have fared of late. Answers do not depend on it, apart from their
// rounding.
typedef struct cpu_skip_record {
    atomic_int failures;     // in a row
    atomic_int resting_runs; // that will not try to skip
    atomic_bool has_held;    // at least once
} cpu_skip_record;

#define CPU_SKIP_RECORDS 64

typedef struct cpu_device {
    cpu_target target;
    cpu_tables *tables;
    cpu_skip_record skips[CPU_SKIP_RECORDS]; // by a hash of the segment
} cpu_device;

#endif

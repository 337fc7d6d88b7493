// The state of an open `cpu` device.
#ifndef CPU_DEVICE_H
#define CPU_DEVICE_H

#include <stdatomic.h>

#include "cpu/embedding_tables.h"
#include "cpu/target.h"

// How the proofs for skipped tokens have fared of late. Answers do not depend on it, apart from their rounding.
typedef struct cpu_skip_record {
    atomic_int failures;     // in a row
    atomic_int resting_runs; // that will not try to skip
} cpu_skip_record;

typedef struct cpu_device {
    cpu_target target;
    cpu_tables *tables;
    cpu_skip_record skips;
} cpu_device;

#endif

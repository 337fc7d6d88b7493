// The state of an open `cpu` device.
#ifndef CPU_DEVICE_H
#define CPU_DEVICE_H

#include "cpu/embedding_tables.h"
#include "cpu/target.h"

typedef struct cpu_device {
    cpu_target target;
    cpu_tables *tables;
} cpu_device;

#endif

// What the tables of kernels and of block sizes need to know about a processor.
#ifndef CPU_PROCESSOR_H
#define CPU_PROCESSOR_H

#include <stdbool.h>
#include <stdint.h>

enum cpu_feature {
    CPU_HAS_AVX2 = 1 << 0,   // with FMA and F16C
    CPU_HAS_AVX512 = 1 << 1, // F, BW, DQ and VL, and all of CPU_HAS_AVX2
    CPU_HAS_AVX512_VNNI = 1 << 2,
    CPU_HAS_NEON = 1 << 3,
    CPU_HAS_AVX_VNNI = 1 << 4, // the same instructions on AVX2's vectors
    CPU_HAS_NEON_DOT = 1 << 5,
    CPU_HAS_AVX512_BF16 = 1 << 6,
};
typedef uint32_t cpu_features;

typedef struct cpu_processor {
    cpu_features features;
    int amd_family;   // CPUID's family number, or 0 for other makers
    int64_t l2_bytes; // for one core
    int64_t l1_bytes; // for data
} cpu_processor;

static inline bool cpu_has_all(cpu_features features, cpu_features needed) {
    return (features & needed) == needed;
}

#endif

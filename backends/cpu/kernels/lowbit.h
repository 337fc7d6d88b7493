// Products of floats by weights of 4 or 8 bits, which stay that small in memory.
#ifndef CPU_KERNELS_LOWBIT_H
#define CPU_KERNELS_LOWBIT_H

#include <stdbool.h>
#include <stdint.h>

// A panel is a run of blocks along the depth. Each is a row of scales, a row of offsets if it has them, and then
// rows of 32-bit words that hold consecutive depths from the low bits up.
// weight = (level - 2^(bits - 1) + offset) * scale, which is exactly 0 at the zero point
typedef struct cpu_lowbit_panel {
    const uint32_t *blocks;
    int bits;
    bool has_offsets;
    int64_t block_k, width; // a multiple of 8, and of the vector's lanes
} cpu_lowbit_panel;

static inline int64_t cpu_lowbit_block_words(const cpu_lowbit_panel *panel) {
    return panel->width * (1 + panel->has_offsets + panel->block_k * panel->bits / 32);
}

// Adds the product of one row of A and `blocks` whole blocks to `sums`, which has the panel's width.
typedef void cpu_lowbit_gemv_fn(const cpu_lowbit_panel *panel, int64_t blocks, const float *row, float *sums);

typedef struct cpu_lowbit_kernels {
    // Writes blocks out as a float32 panel.
    void (*expand)(const cpu_lowbit_panel *panel, int64_t blocks, float *floats);
} cpu_lowbit_kernels;

#endif

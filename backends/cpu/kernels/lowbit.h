// GEMV of float32 rows by weights of 4 or 8 bits, which stay that small in memory.
#ifndef CPU_KERNELS_LOWBIT_H
#define CPU_KERNELS_LOWBIT_H

#include <stdbool.h>
#include <stdint.h>

// A panel is a sequence of quantisation blocks along K. A block is made of rows of `width` 32-bit values:
//
//                  column 0         column 1
//   scales       [ float32      ] [ float32      ] . . .
//   offsets      [ float32      ] [ float32      ] . . .      only with `has_offsets`
//   word row 0   [ k7 ... k1 k0 ] [ k7 ... k1 k0 ] . . .      k0 is in the lowest bits; with 8 bits, a word has four
//   word row 1   [ k15 ...   k8 ] [ k15 ...   k8 ] . . .
//
// weight = (quantised value - 2^(bits - 1) + offset) * scale, which is exactly 0 at the zero point.
typedef struct cpu_lowbit_panel {
    const uint32_t *blocks;
    int bits;
    bool has_offsets;
    int64_t block_k, width; // `block_k` is a multiple of 8, and `width` of the vector's lanes
} cpu_lowbit_panel;

static inline int64_t cpu_lowbit_block_words(const cpu_lowbit_panel *panel) {
    return panel->width * (1 + panel->has_offsets + panel->block_k * panel->bits / 32);
}

// Adds the product of one row of A and `blocks` whole blocks to `sums`, which has the panel's width.
typedef void cpu_lowbit_gemv_fn(const cpu_lowbit_panel *panel, int64_t blocks, const float *row, float *sums);

typedef struct cpu_lowbit_kernels {
    // Dequantises blocks into a float32 panel, for the float GEMM.
    void (*expand)(const cpu_lowbit_panel *panel, int64_t blocks, float *floats);
} cpu_lowbit_kernels;

#endif

// What the low-bit micro-kernels share: reading a panel's scales, prefetching, and starting and storing a row of C.
#ifndef CPU_KERNELS_LOWBIT_PANEL_H
#define CPU_KERNELS_LOWBIT_PANEL_H

#include "base/numbers.h"
#include "cpu/kernels/lowbit.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/bytes.h"

// Loads `count` vectors of scales or offsets, and returns the address after them.
VEC_INLINE const char *load_scales(cpu_scale_type type, const char *at, vec *scales, int count) {
    if (type == CPU_SCALES_F32) {
        VEC_UNROLL
        for (int v = 0; v < count; v++) scales[v] = vec_load((const float *)at + v * VEC_LANES);
        return at + count * sizeof(vec);
    }
    if (type == CPU_SCALES_F16) {
        VEC_UNROLL
        for (int v = 0; v < count; v++) scales[v] = vec_load_f16((const uint16_t *)at + v * VEC_LANES);
    } else {
        VEC_UNROLL
        for (int v = 0; v < count; v++) scales[v] = vec_load_bf16((const uint16_t *)at + v * VEC_LANES);
    }
    return at + count * sizeof(vec) / 2;
}

// Prefetches one panel's worth of bytes, spread evenly over a call.
typedef struct prefetcher {
    uintptr_t next, end, step;
} prefetcher;

// `steps` is the number of calls of prefetch_some for each block of each tile. A single tile keeps a fixed distance
// ahead of its reads. Several tiles read this panel from the cache, and fetch the next one meanwhile.
VEC_INLINE prefetcher start_prefetching(const cpu_lowbit_gemm *p, int64_t tiles, int64_t steps) {
    int64_t block_bytes = cpu_lowbit_block_bytes(&p->form);
    uintptr_t first = (uintptr_t)p->b + (tiles > 1 ? p->blocks * block_bytes : LOWBIT_PREFETCH_BYTES);
    return (prefetcher){first, first, fr_ceil_div(block_bytes, tiles * steps)};
}

VEC_INLINE void prefetch_some(prefetcher *ahead) {
    for (ahead->end += ahead->step; ahead->next < ahead->end; ahead->next += LINE_BYTES) vec_prefetch_l1(ahead->next);
}

VEC_INLINE vec bias_vector(const cpu_lowbit_gemm *p, int v) {
    return p->bias && v * VEC_LANES < p->N ? vec_load(p->bias + v * VEC_LANES) : vec_zero();
}

VEC_INLINE void store_row(const cpu_lowbit_gemm *p, int64_t row, const vec *totals, int vectors) {
    float *c = p->c + row * p->c_stride;
    VEC_UNROLL
    for (int v = 0; v < vectors; v++)
        if (v * VEC_LANES < p->N) vec_store_upto(c + v * VEC_LANES, totals[v], p->N - v * VEC_LANES);
}

// Defines a micro-kernel that calls the inline function `tiles(gemm, bits, has_offsets)`. Each kind of weights gets a
// function of its own, which keeps each small enough for good register allocation.
#define LOWBIT_KIND(name, tiles, bits, has_offsets)                       \
    static void name##_##bits##_##has_offsets(const cpu_lowbit_gemm *p) { \
        tiles(p, bits, has_offsets);                                      \
    }
#define LOWBIT_MICROKERNEL(name, rows, vectors, tiles)                                                       \
    LOWBIT_KIND(name, tiles, 4, 0)                                                                           \
    LOWBIT_KIND(name, tiles, 4, 1)                                                                           \
    LOWBIT_KIND(name, tiles, 8, 0)                                                                           \
    LOWBIT_KIND(name, tiles, 8, 1)                                                                           \
    CPU_MICROKERNEL(lowbit_gemm, name, rows, vectors)(const cpu_lowbit_gemm *p) {                            \
        static cpu_lowbit_gemm_fn *const kinds[2][2] = {{name##_4_0, name##_4_1}, {name##_8_0, name##_8_1}}; \
        kinds[p->form.bits == 8][p->form.has_offsets](p);                                                    \
    }

#endif

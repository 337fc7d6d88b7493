// GEMMs with weights of 4 or 8 bits, which stay that small in memory. A is either float32, or rounded to 8 bits by
// block so that the products are integers.
#ifndef CPU_KERNELS_LOWBIT_H
#define CPU_KERNELS_LOWBIT_H

#include <stdbool.h>
#include <stdint.h>

// The type that a matrix's scales and offsets are stored in. A 16-bit one is used only if it holds all of them exactly.
typedef enum cpu_scale_type { CPU_SCALES_F32, CPU_SCALES_F16, CPU_SCALES_BF16 } cpu_scale_type;

// A panel is a sequence of quantisation blocks along K. A block is made of rows with one entry for each column:
//
//                  column 0                        column 1
//   scales       [ scale_type                  ] [ . . .
//   offsets      [ scale_type                  ] [ . . .      only with `has_offsets`
//   word row 0   [ k7 k3  k6 k2  k5 k1  k4 k0  ] [ . . .      32 bits, with k0 in the lowest
//   word row 1   [ k15 k11    . . .     k12 k8 ] [ . . .
//
// So masking a word, or shifting and masking it, gives four consecutive values as bytes. With 8 bits a word is just
// those four bytes. weight = (quantised value - 2^(bits - 1) + offset) * scale, which is exactly 0 at the zero point.
typedef struct cpu_lowbit_form {
    int bits;
    cpu_scale_type scale_type;
    bool has_offsets;
    int64_t block_k; // a power of 2, and at least 16
    int64_t width;   // the kernel's tile width; the last panel is padded to it with zeros
} cpu_lowbit_form;

static inline int64_t cpu_lowbit_scale_bytes(const cpu_lowbit_form *form) {
    return form->scale_type == CPU_SCALES_F32 ? 4 : 2;
}

// The bytes of a block that come before its words.
static inline int64_t cpu_lowbit_header_bytes(const cpu_lowbit_form *form) {
    return form->width * cpu_lowbit_scale_bytes(form) * (1 + form->has_offsets);
}

static inline int64_t cpu_lowbit_block_bytes(const cpu_lowbit_form *form) {
    return cpu_lowbit_header_bytes(form) + form->width * form->block_k * form->bits / 8;
}

// Which of a word's fields, counted from the low bits, holds its value number `k`.
static inline int cpu_lowbit_field(int bits, int k) {
    return bits == 4 ? k % 4 * 2 + k / 4 : k;
}

// Up to 32 elements of a row of A, rounded to 8 bits. That many products with 4-bit weights can be summed in pairs of
// 16-bit integers. A longer block is several chunks with one scale, and a block of 16 fills half of a chunk.
#define CPU_CHUNK_K 32
typedef struct cpu_lowbit_chunk {
    int8_t values[CPU_CHUNK_K]; // from -127 to 127
    float scale;                // NaN if the block has a NaN or an infinity
    float sum;                  // of the values, which a weight's offset multiplies
    int32_t start;              // -2^(bits - 1) * sum. Starting the integer sum from it centres the weights
} cpu_lowbit_chunk;

static inline int64_t cpu_chunks_in_block(const cpu_lowbit_form *form) {
    return (form->block_k + CPU_CHUNK_K - 1) / CPU_CHUNK_K;
}

// The arguments of a micro-kernel: C = bias + A * B, for any number of rows and the first `blocks` blocks of one panel.
typedef struct cpu_lowbit_gemm {
    cpu_lowbit_form form;
    int64_t M, N, blocks; // N is at most the panel's width
    const float *a;       // for CPU_F32_LOWBIT
    int64_t a_stride;
    const cpu_lowbit_chunk *chunks; // for CPU_S8_LOWBIT; see `quantise`
    const char *b;
    const float *bias; // is read in whole vectors; NULL means 0
    float *c;
    int64_t c_stride;
} cpu_lowbit_gemm;

// It also prefetches the start of the next panel, or all of it if there are several tiles of rows.
typedef void cpu_lowbit_gemm_fn(const cpu_lowbit_gemm *gemm);

typedef struct cpu_lowbit_kernels {
    // Dequantises blocks into a float32 panel, for the float GEMM.
    void (*expand)(const cpu_lowbit_form *form, const char *b, int64_t blocks, float *floats);
    // Rounds the M rows of one tile to 8 bits, with zeros up to a whole block. In `chunks` the rows take turns, so that
    // the micro-kernel reads them in order. That kernel takes such tiles end to end, and only the last may be short.
    void (*quantise)(const cpu_lowbit_form *form, const float *a, int64_t a_stride, int64_t M, int64_t K,
                     cpu_lowbit_chunk *chunks);
    // C = left * right, element by element. The rows of the two factors are `width` apart.
    void (*gate)(const float *left, const float *right, int64_t width, float *c, int64_t c_stride, int64_t M,
                 int64_t N);
} cpu_lowbit_kernels;

#endif

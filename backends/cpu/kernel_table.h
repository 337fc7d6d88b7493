// Choosing kernels by data types and CPU features. The tables are in kernel_table.c.
#ifndef CPU_KERNEL_TABLE_H
#define CPU_KERNEL_TABLE_H

#include "cpu/kernels/integer.h"
#include "cpu/kernels/lowbit.h"
#include "cpu/kernels/scaled.h"
#include "cpu/processor.h"

// ---- GEMM micro-kernels ----

// The types of A and B. These are bits, so that a caller can accept several.
typedef enum cpu_gemm_types {
    CPU_F32_F32 = 1 << 0,
    CPU_F32_F16 = 1 << 1,
    CPU_F32_BF16 = 1 << 15,
    CPU_F32_LOWBIT = 1 << 2,       // B has 4 or 8 bits and a scale for each block; see kernels/lowbit.h
    CPU_U8_S8 = 1 << 3,            // this and the next two are described in kernels/integer.h
    CPU_U8_S8_SAFE_PAIRS = 1 << 4, // B's outliers have been taken out
    CPU_U16_S8 = 1 << 5,           // A has been widened into two planes
    CPU_S8_LOWBIT = 1 << 6,        // as CPU_F32_LOWBIT, but A has been rounded to 8 bits by block
    CPU_S16_S16 = 1 << 7,          // both are scaled by block; see kernels/scaled.h
    CPU_S16_S16_WINOGRAD = 1 << 8, // the same sums, with fewer multiplications and more additions
    CPU_S8_S8 = 1 << 9,            // scaled by block too; see kernels/scaled_int8.h
} cpu_gemm_types;

typedef struct cpu_microkernel {
    cpu_gemm_types types;
    int b_bytes;                 // of one element of a panel; integer and low-bit panels count in 32-bit words
    int tile_rows, tile_vectors; // the block of C that it keeps in registers, which sets the width of B's panels
    cpu_features needs;
    union {
        cpu_gemm_fn *gemm;
        cpu_integer_gemm_fn *integer_gemm;
        cpu_lowbit_gemm_fn *lowbit_gemm;
        cpu_scaled_gemm_fn *scaled_gemm;
    };
} cpu_microkernel;

// The fastest kernel for any of `accepted`, a set of cpu_gemm_types, that these features can run; or NULL. There is
// always one for CPU_F32_F32, CPU_F32_LOWBIT, CPU_S8_LOWBIT, CPU_U8_S8, CPU_S16_S16 and CPU_S8_S8.
const cpu_microkernel *fr_cpu_find_microkernel(cpu_features features, unsigned accepted);

// ---- Other kernels ----

// These differ between instruction sets only in their vectors. Each family is a struct of functions that
// kernels/FAMILY.h declares, and that kernels/FAMILY.c defines once for each instruction set.
// clang-format off
#define CPU_KERNEL_FAMILIES(X, isa)                                                                          \
    X(attention, isa) X(copy, isa) X(depthwise, isa) X(elementwise, isa) X(gemm, isa) X(gemm_strassen, isa)  \
    X(typed_gemm, isa) X(scan, isa) X(top_k, isa) X(determinant, isa)                                        \
    X(gemm_winograd, isa) X(integer, isa) X(lowbit, isa) X(normalise, isa) X(planar, isa) X(pool, isa)       \
    X(forest, isa) X(pairwise, isa)                                                                          \
    X(prologue, isa) X(recurrent, isa) X(reduce, isa) X(resample, isa) X(softmax, isa) X(sparse, isa)        \
    X(regions, isa) X(sample, isa) X(narrow_conv, isa) X(window, isa)                                        \
    X(fourier, isa) X(levels, isa) X(rotary, isa)                                                            \
    X(scaled, isa) X(sparse_int16, isa) X(winograd, isa)                                                     \
    X(indexed, isa) X(select, isa)                                                                           \
    X(integer_depthwise, isa) X(integer_winograd, isa)
// clang-format on
#define CPU_FAMILY_MEMBER(family, isa) const struct cpu_##family##_kernels *family;

typedef struct cpu_isa {
    const char *name;
    int lanes; // floats in a vector
    cpu_features needs;
    CPU_KERNEL_FAMILIES(CPU_FAMILY_MEMBER, any)
} cpu_isa;

// The widest instruction set that these features can run.
const cpu_isa *fr_cpu_find_isa(cpu_features features);

#endif

#include "cpu/kernel_table.h"

#include "base/memory.h"

// One line for each GEMM micro-kernel. The first line that fits is taken, so faster kernels come first. The columns
// are the members of cpu_microkernel, and the instruction set whose copy of kernels/ defines the function.
//
// A kernel's symbol is made of its name, tile and instruction set (see CPU_MICROKERNEL), so a line that disagrees with
// its kernel does not link. Kernels that can read the same packed matrix must have tiles of the same width.
// clang-format off
#if defined(__x86_64__)
#define NATIVE_MICROKERNELS(X)                                                                                      \
    /* types                B   signature     name           tile   built for needs */                              \
    X(CPU_F32_F32,          4,  gemm,         gemm_f32,      6, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_F32_F16,          2,  gemm,         gemm_f16,      6, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_F32_BF16,         2,  gemm,         gemm_bf16,     6, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_S16_S16_WINOGRAD, 4,  scaled_gemm,  s16_winograd,  5, 4,  avx512,   CPU_HAS_AVX512 | CPU_HAS_AVX512_VNNI) \
    X(CPU_S16_S16,          4,  scaled_gemm,  s16_vnni,      6, 4,  avx512,   CPU_HAS_AVX512 | CPU_HAS_AVX512_VNNI) \
    X(CPU_S16_S16,          4,  scaled_gemm,  s16,           6, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_S8_S8,            4,  scaled_gemm,  s8_dense,      6, 4,  avx512,   CPU_HAS_AVX512 | CPU_HAS_AVX512_VNNI) \
    X(CPU_S8_S8,            4,  scaled_gemm,  s8_sets,       3, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_F32_LOWBIT,       4,  lowbit_gemm,  lowbit_f32,    4, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_S8_LOWBIT,        4,  lowbit_gemm,  lowbit_dot,    6, 2,  avx512,   CPU_HAS_AVX512 | CPU_HAS_AVX512_VNNI) \
    X(CPU_S8_LOWBIT,        4,  lowbit_gemm,  lowbit_pairs,  6, 2,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_U8_S8,            4,  integer_gemm, gemm_u8_dot,   6, 4,  avx512,   CPU_HAS_AVX512 | CPU_HAS_AVX512_VNNI) \
    X(CPU_U8_S8_SAFE_PAIRS, 4,  integer_gemm, gemm_u8_pairs, 6, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_U16_S8,           4,  integer_gemm, gemm_u16,      6, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_U8_S8,            4,  integer_gemm, gemm_u8_widen, 4, 4,  avx512,   CPU_HAS_AVX512)                       \
    X(CPU_F32_F32,          4,  gemm,         gemm_f32,      4, 3,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_F32_F16,          2,  gemm,         gemm_f16,      4, 3,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_F32_BF16,         2,  gemm,         gemm_bf16,     4, 3,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_S16_S16,          4,  scaled_gemm,  s16_vnni,      6, 2,  avx2,     CPU_HAS_AVX2 | CPU_HAS_AVX_VNNI)      \
    X(CPU_S16_S16_WINOGRAD, 4,  scaled_gemm,  s16_winograd,  4, 2,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_S16_S16,          4,  scaled_gemm,  s16,           6, 2,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_S8_S8,            4,  scaled_gemm,  s8_dot,        6, 2,  avx2,     CPU_HAS_AVX2 | CPU_HAS_AVX_VNNI)      \
    X(CPU_S8_S8,            4,  scaled_gemm,  s8_sets,       3, 2,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_F32_LOWBIT,       4,  lowbit_gemm,  lowbit_f32,    2, 3,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_S8_LOWBIT,        4,  lowbit_gemm,  lowbit_dot,    4, 2,  avx2,     CPU_HAS_AVX2 | CPU_HAS_AVX_VNNI)      \
    X(CPU_S8_LOWBIT,        4,  lowbit_gemm,  lowbit_pairs,  4, 2,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_U8_S8,            4,  integer_gemm, gemm_u8_dot,   6, 2,  avx2,     CPU_HAS_AVX2 | CPU_HAS_AVX_VNNI)      \
    X(CPU_U8_S8_SAFE_PAIRS, 4,  integer_gemm, gemm_u8_pairs, 6, 2,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_U16_S8,           4,  integer_gemm, gemm_u16,      6, 2,  avx2,     CPU_HAS_AVX2)                         \
    X(CPU_U8_S8,            4,  integer_gemm, gemm_u8_widen, 4, 2,  avx2,     CPU_HAS_AVX2)
#define NATIVE_ISAS(X) X(avx512, 16, CPU_HAS_AVX512) X(avx2, 8, CPU_HAS_AVX2)
#elif defined(__aarch64__)
#define NATIVE_MICROKERNELS(X)                                                                                      \
    X(CPU_F32_F32,          4,  gemm,         gemm_f32,      6, 4,  neon,     CPU_HAS_NEON)                         \
    X(CPU_F32_F16,          2,  gemm,         gemm_f16,      6, 4,  neon,     CPU_HAS_NEON)                         \
    X(CPU_F32_BF16,         2,  gemm,         gemm_bf16,     6, 4,  neon,     CPU_HAS_NEON)                         \
    X(CPU_S16_S16,          4,  scaled_gemm,  s16,           6, 4,  neon,     CPU_HAS_NEON)                         \
    X(CPU_S8_S8,            4,  scaled_gemm,  s8_dot,        4, 4,  neon,     CPU_HAS_NEON | CPU_HAS_NEON_DOT)      \
    X(CPU_S8_S8,            4,  scaled_gemm,  s8_sets,       4, 4,  neon,     CPU_HAS_NEON)                         \
    X(CPU_F32_LOWBIT,       4,  lowbit_gemm,  lowbit_f32,    4, 4,  neon,     CPU_HAS_NEON)                         \
    X(CPU_S8_LOWBIT,        4,  lowbit_gemm,  lowbit_dot,    4, 2,  neon,     CPU_HAS_NEON | CPU_HAS_NEON_DOT)      \
    X(CPU_S8_LOWBIT,        4,  lowbit_gemm,  lowbit_widen,  4, 2,  neon,     CPU_HAS_NEON)                         \
    X(CPU_U8_S8,            4,  integer_gemm, gemm_u8_dot,   6, 4,  neon,     CPU_HAS_NEON | CPU_HAS_NEON_DOT)      \
    X(CPU_U16_S8,           4,  integer_gemm, gemm_u16,      6, 4,  neon,     CPU_HAS_NEON)                         \
    X(CPU_U8_S8,            4,  integer_gemm, gemm_u8_widen, 4, 4,  neon,     CPU_HAS_NEON)
#define NATIVE_ISAS(X) X(neon, 4, CPU_HAS_NEON)
#else
#define NATIVE_MICROKERNELS(X)
#define NATIVE_ISAS(X)
#endif

// Portable C has no line for 16-bit floats: widening them in software costs more than the smaller weights save.
#define MICROKERNELS(X)                                                                                             \
    NATIVE_MICROKERNELS(X)                                                                                          \
    X(CPU_F32_F32,          4,  gemm,         gemm_f32,      4, 3,  portable, 0)                                    \
    X(CPU_S16_S16,          4,  scaled_gemm,  s16,           6, 2,  portable, 0)                                    \
    X(CPU_S8_S8,            4,  scaled_gemm,  s8_words,      3, 2,  portable, 0)                                    \
    X(CPU_F32_LOWBIT,       4,  lowbit_gemm,  lowbit_f32,    2, 3,  portable, 0)                                    \
    X(CPU_S8_LOWBIT,        4,  lowbit_gemm,  lowbit_widen,  4, 2,  portable, 0)                                    \
    X(CPU_U16_S8,           4,  integer_gemm, gemm_u16,      6, 2,  portable, 0)                                    \
    X(CPU_U8_S8,            4,  integer_gemm, gemm_u8_widen, 4, 2,  portable, 0)
#define ISAS(X) NATIVE_ISAS(X) X(portable, 4, 0)
// clang-format on

#define DECLARE_MICROKERNEL(types, b_bytes, signature, name, rows, vectors, isa, needs) \
    cpu_##signature##_fn fr_cpu_##name##_##rows##x##vectors##_##isa;
#define MICROKERNEL_ROW(types, b_bytes, signature, name, rows, vectors, isa, needs) \
    {types, b_bytes, rows, vectors, needs, .signature = fr_cpu_##name##_##rows##x##vectors##_##isa},
MICROKERNELS(DECLARE_MICROKERNEL)
static const cpu_microkernel microkernels[] = {MICROKERNELS(MICROKERNEL_ROW)};

#define DECLARE_FAMILY(family, isa) extern const struct cpu_##family##_kernels fr_cpu_##family##_##isa;
#define DECLARE_ISA(isa, lanes, needs) CPU_KERNEL_FAMILIES(DECLARE_FAMILY, isa)
#define FAMILY_ADDRESS(family, isa) &fr_cpu_##family##_##isa,
#define ISA_ROW(isa, lanes, needs) {#isa, lanes, needs, CPU_KERNEL_FAMILIES(FAMILY_ADDRESS, isa)},
ISAS(DECLARE_ISA)
static const cpu_isa isas[] = {ISAS(ISA_ROW)};

const cpu_microkernel *fr_cpu_find_microkernel(cpu_features features, unsigned accepted) {
    for (size_t i = 0; i < FR_COUNT_OF(microkernels); i++)
        if (microkernels[i].types & accepted && cpu_has_all(features, microkernels[i].needs)) return &microkernels[i];
    return NULL;
}

const cpu_isa *fr_cpu_find_isa(cpu_features features) {
    const cpu_isa *isa = isas;
    while (!cpu_has_all(features, isa->needs)) isa++;
    return isa;
}

#include "cpu/isa.h"

#include <pthread.h>
#include <unistd.h>

#include "base/numbers.h"

fr_isa fr_cpu_choose_isa(fr_isa cap) {
    if (cap == FR_ISA_PORTABLE) return FR_ISA_PORTABLE;
#if defined(__x86_64__)
    // Every processor with AVX2 has F16C as well.
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx512 && (cap == FR_ISA_BEST || cap == FR_ISA_AVX512)) return FR_ISA_AVX512;
    return avx2 && cap != FR_ISA_NEON ? FR_ISA_AVX2 : FR_ISA_PORTABLE;
#elif defined(__aarch64__)
    return FR_ISA_NEON;
#else
    return FR_ISA_PORTABLE;
#endif
}

bool fr_cpu_has_vnni(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
}

const char *fr_cpu_isa_name(fr_isa isa) {
    return isa == FR_ISA_AVX512 ? "avx512" : isa == FR_ISA_AVX2 ? "avx2" : isa == FR_ISA_NEON ? "neon" : "portable";
}

static int64_t l2_bytes;

static void find_l2_bytes(void) {
    long bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    l2_bytes = bytes > 0 ? fr_clamp(bytes, 256 << 10, 2 << 20) : 512 << 10;
}

int64_t fr_cpu_l2_bytes(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT; // asking costs a trip to the hypervisor
    pthread_once(&once, find_l2_bytes);
    return l2_bytes;
}

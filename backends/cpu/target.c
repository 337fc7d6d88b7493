#include "cpu/target.h"

#include <pthread.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "base/numbers.h"
#include "cpu/options.h"

// The reported size of L2 is clamped to this range. A larger one is usually shared between cores.
#define MIN_L2_BYTES (256 << 10)
#define MAX_L2_BYTES (2 << 20)
#define UNKNOWN_L2_BYTES (512 << 10)
#define UNKNOWN_L1_BYTES (32 << 10)

static cpu_processor host;

static void detect_host(void) {
#if defined(__x86_64__)
    // Every processor with AVX2 has F16C as well.
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    if (avx2) host.features |= CPU_HAS_AVX2;
    if (avx512) host.features |= CPU_HAS_AVX512;
    if (avx512 && __builtin_cpu_supports("avx512vnni")) host.features |= CPU_HAS_AVX512_VNNI;
    unsigned signature, unused[3];
    unsigned more_features = 0;
    __get_cpuid_count(7, 1, &more_features, &unused[0], &unused[1], &unused[2]);
    if (avx2 && more_features & bit_AVXVNNI) host.features |= CPU_HAS_AVX_VNNI;
    if (avx512 && more_features & bit_AVX512BF16) host.features |= CPU_HAS_AVX512_BF16;
    __cpuid(1, signature, unused[0], unused[1], unused[2]);
    int base_family = signature >> 8 & 0xf, extended_family = signature >> 20 & 0xff;
    if (__builtin_cpu_is("amd")) host.amd_family = base_family + extended_family;
#elif defined(__aarch64__)
    host.features = CPU_HAS_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? CPU_HAS_NEON_DOT : 0);
#endif
    long bytes = 0, l1_bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    l1_bytes = sysconf(_SC_LEVEL1_DCACHE_SIZE);
#endif
    host.l1_bytes = l1_bytes > 0 ? l1_bytes : UNKNOWN_L1_BYTES;
    host.l2_bytes = bytes > 0 ? fr_clamp(bytes, MIN_L2_BYTES, MAX_L2_BYTES) : UNKNOWN_L2_BYTES;
}

cpu_target fr_cpu_target_for(cpu_processor processor) {
    const cpu_tuning *tuning = fr_cpu_find_tuning(&processor);
    fr_key key = fr_key_int(fr_key_int((fr_key){0}, processor.features), tuning->gemv_splits_k);
    key = fr_key_bytes(key, tuning->blocking, sizeof *tuning->blocking);
    return (cpu_target){processor, *fr_cpu_find_isa(processor.features), tuning, tuning->blocking, true, key};
}

cpu_target fr_cpu_target(const fr_settings *settings) {
    static pthread_once_t once = PTHREAD_ONCE_INIT; // in a virtual machine, each CPUID traps to the hypervisor
    pthread_once(&once, detect_host);
    cpu_processor processor = host;
    processor.features &= fr_cpu_allowed_features(settings);
    cpu_target target = fr_cpu_target_for(processor);
    target.may_use_winograd = fr_backend_option(settings, &fr_cpu_winograd_option);
    return target;
}

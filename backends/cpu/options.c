#include "cpu/options.h"

const fr_option fr_cpu_isa_option = {FR_OPTION("cpu_isa", FR_IN_CACHE_KEYS, "best|portable|avx2|avx512|neon", "best",
                                               "The widest instruction set that cpu may use"),
                                     fr_parse_enum};

const fr_option fr_cpu_winograd_option = {
    FR_OPTION("winograd", FR_IN_CACHE_KEYS, "BOOL", "true",
              "Lets cpu use Winograd's and Strassen's methods in convolutions and matmuls. They round differently"),
    fr_parse_bool, .initial = "true", .portable = true};

// Results do not depend on this option, and the keys of packed weights already include the features that they are for.
const fr_option fr_cpu_vnni_option = {
    FR_OPTION("vnni", FR_NOT_IN_CACHE_KEYS, "BOOL", "true",
              "Lets cpu use VNNI, or Arm's dot product, for 8-bit products. The answers are the same"),
    fr_parse_bool, .initial = "true"};

cpu_features fr_cpu_allowed_features(const fr_settings *settings) {
    enum { NEON = CPU_HAS_NEON | CPU_HAS_NEON_DOT, DOTS = CPU_HAS_AVX512_VNNI | CPU_HAS_AVX_VNNI | CPU_HAS_NEON_DOT };
    // On Arm, a limit that names one of x86's instruction sets leaves NEON on.
    static const cpu_features under_limit[] = {[CPU_ISA_BEST] = ~0U,
                                               [CPU_ISA_PORTABLE] = 0,
                                               [CPU_ISA_AVX2] = CPU_HAS_AVX2 | CPU_HAS_AVX_VNNI | NEON,
                                               [CPU_ISA_AVX512] = ~0U,
                                               [CPU_ISA_NEON] = NEON};
    cpu_features allowed = under_limit[fr_backend_option(settings, &fr_cpu_isa_option)];
    return fr_backend_option(settings, &fr_cpu_vnni_option) ? allowed : allowed & ~(cpu_features)DOTS;
}

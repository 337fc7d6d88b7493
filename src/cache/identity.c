#include "cache/identity.h"

#include <pthread.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

#include "source_digest.h"

fr_key fr_library_key(void) {
    return fr_key_string((fr_key){0}, FERRULE_VERSION " " FR_SOURCE_DIGEST);
}

static fr_key processor_key;

// The key follows from the processor's instruction sets, and not its model, so that a fleet of similar machines can
// share a bundle.
static void name_processor(void) {
#if defined(__x86_64__)
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    unsigned basic = b & (bit_AVX2 | bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    unsigned amx = d & (7u << 22);
    unsigned vnni = c & bit_AVX512VNNI;
    a = 0;
    __get_cpuid_count(7, 1, &a, &b, &c, &d);
    uint64_t features[] = {basic, amx, vnni, a & (3u << 4) /* AVX-VNNI and bf16 */};
#else
    uint64_t features[] = {getauxval(AT_HWCAP), getauxval(AT_HWCAP2)};
#endif
    processor_key = fr_key_bytes(processor_key, features, sizeof features);
}

fr_key fr_target_key(const fr_segment *segment, const ferrule_device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, name_processor);
    fr_key key = fr_key_join(fr_key_join(processor_key, device->settings->key), fr_graph_key(segment->graph));
    const char *names[] = {segment->name, device->name, device->version};
    for (size_t i = 0; i < FR_COUNT_OF(names); i++) key = fr_key_string(key, names[i]);

    // The order of the backend's settings does not affect the key. Nor does the path of its library, whose version is
    // in the key instead.
    fr_key all = {0};
    const char *name, *value;
    for (size_t i = 0; ferrule_device_setting(device, i, &name, &value); i++) {
        if (strcmp(name, "library") == 0) continue;
        fr_key one = fr_key_string(fr_key_string((fr_key){0}, name), value);
        all = (fr_key){all.low + one.low, all.high + one.high};
    }
    return fr_key_join(key, all);
}

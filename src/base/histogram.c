#include "base/histogram.h"

#include "base/numbers.h"

#define STEPS (1 << FR_HISTOGRAM_STEP_BITS)

// As in a floating-point number, the index is an exponent and the first bits after the leading one.
static int bucket_of(int64_t ns) {
    if (ns < STEPS) return (int)fr_max(ns, 0);
    int shift = 63 - __builtin_clzll((uint64_t)ns) - FR_HISTOGRAM_STEP_BITS;
    return (int)fr_min(shift * STEPS + (ns >> shift), FR_HISTOGRAM_BUCKETS - 1);
}

static int64_t middle_of(int bucket) {
    if (bucket < STEPS) return bucket;
    int shift = bucket / STEPS - 1;
    return ((int64_t)(STEPS + bucket % STEPS) << shift) + (INT64_C(1) << shift) / 2;
}

void fr_histogram_add(fr_histogram *histogram, int64_t ns) {
    int64_t longest = atomic_load_explicit(&histogram->longest_ns, memory_order_relaxed);
    while (ns > longest && !atomic_compare_exchange_weak(&histogram->longest_ns, &longest, ns)) continue;
    atomic_fetch_add_explicit(&histogram->total_ns, ns, memory_order_relaxed);
    atomic_fetch_add_explicit(&histogram->counts[bucket_of(ns)], 1, memory_order_relaxed);
}

int64_t fr_histogram_count(const fr_histogram *histogram) {
    int64_t count = 0;
    for (int i = 0; i < FR_HISTOGRAM_BUCKETS; i++) count += histogram->counts[i];
    return count;
}

int64_t fr_histogram_percentile(const fr_histogram *histogram, int percent, int64_t zeros) {
    int64_t left = fr_ceil_div((fr_histogram_count(histogram) + zeros) * percent, 100) - zeros;
    for (int i = 0; left > 0 && i < FR_HISTOGRAM_BUCKETS; i++) {
        left -= histogram->counts[i];
        if (left <= 0) return fr_min(middle_of(i), histogram->longest_ns);
    }
    return 0;
}

// A histogram of durations in fixed memory, to which any number of threads may add at once without a lock.
#ifndef FR_BASE_HISTOGRAM_H
#define FR_BASE_HISTOGRAM_H

#include <stdatomic.h>
#include <stdint.h>

// Each doubling, up to about five hours, is cut into this many buckets. So a percentile is within about 3%.
#define FR_HISTOGRAM_STEP_BITS 4
#define FR_HISTOGRAM_DOUBLINGS 41
#define FR_HISTOGRAM_BUCKETS (FR_HISTOGRAM_DOUBLINGS << FR_HISTOGRAM_STEP_BITS)

// A zeroed struct is empty.
typedef struct fr_histogram {
    _Atomic int64_t total_ns, longest_ns;
    _Atomic int64_t counts[FR_HISTOGRAM_BUCKETS];
} fr_histogram;

void fr_histogram_add(fr_histogram *histogram, int64_t ns);
int64_t fr_histogram_count(const fr_histogram *histogram);
// The duration that `percent` of them do not exceed, if there were `zeros` more that took no time. 0 if there are none.
int64_t fr_histogram_percentile(const fr_histogram *histogram, int percent, int64_t zeros);

#endif

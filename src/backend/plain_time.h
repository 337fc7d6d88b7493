// The time that a session's runs spend in operators' plain evaluations, on `reference` or in a step of `cpu`. Those are
// many times slower than kernels, so a count of arithmetic says nothing of their share.
#ifndef FR_BACKEND_PLAIN_TIME_H
#define FR_BACKEND_PLAIN_TIME_H

#include <stdatomic.h>

#include "graph/graph.h"

// A zeroed struct is empty. Any thread may add to it.
typedef struct fr_plain_time {
    _Atomic int64_t ns[OP_COUNT];
} fr_plain_time;

// `time` may be NULL.
static inline void fr_plain_time_add(fr_plain_time *time, const fr_node *node, int64_t ns) {
    if (time) atomic_fetch_add_explicit(&time->ns[node->opcode], ns, memory_order_relaxed);
}

#endif

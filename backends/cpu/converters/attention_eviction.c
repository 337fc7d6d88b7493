#include "cpu/converters/attention_eviction.h"

#include <string.h>

static void evict_heads(const void *state, const cpu_context *context, int64_t first, int64_t end, int thread) {
    (void)context, (void)thread;
    const cpu_eviction *e = state;
    const fr_attention_sizes *z = e->sizes;
    const int64_t bytes = e->position_bytes;
    for (int64_t head = first; head < end; head++) {
        const fr_attention_row *row = &e->rows[head / z->key_heads];
        const int64_t kept = fr_max(0, row->write_at - row->dropped), left = row->length - row->dropped;
        const int64_t skipped = fr_max(0, row->dropped - row->write_at); // a long chunk evicts its own start
        char *present = e->present + head * z->past * bytes;
        if (kept) memmove(present, e->past + (head * z->past + row->dropped) * bytes, (size_t)(kept * bytes));
        memcpy(present + kept * bytes, e->added + (head * z->added + skipped) * bytes, (size_t)((left - kept) * bytes));
        if (e->present != e->past) memset(present + left * bytes, 0, (size_t)((z->past - left) * bytes));
    }
}

void fr_cpu_evict(const cpu_context *context, const cpu_eviction *eviction) {
    const fr_attention_sizes *z = eviction->sizes;
    fr_cpu_parallel(context, z->batch * z->key_heads, z->past * eviction->position_bytes / 4, evict_heads, eviction);
}

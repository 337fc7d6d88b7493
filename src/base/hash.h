// 128-bit XXH3 hashes. Accidental collisions are so unlikely that equal keys are taken to mean equal contents.
#ifndef FR_BASE_HASH_H
#define FR_BASE_HASH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct fr_key {
    uint64_t low, high;
} fr_key;

// Each of these hashes more data into `key`, and returns the new key. Start from (fr_key){0}.
fr_key fr_key_bytes(fr_key key, const void *bytes, size_t size);
fr_key fr_key_string(fr_key key, const char *text);
fr_key fr_key_int(fr_key key, int64_t number);
fr_key fr_key_join(fr_key key, fr_key other);

static inline bool fr_key_equal(fr_key a, fr_key b) {
    return a.low == b.low && a.high == b.high;
}

#endif

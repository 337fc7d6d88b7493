#include "base/hash.h"

#include <string.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

static fr_key hash(const void *bytes, size_t size) {
    XXH128_hash_t result = XXH3_128bits(bytes, size);
    return (fr_key){result.low64, result.high64};
}

fr_key fr_key_join(fr_key key, fr_key other) {
    fr_key both[] = {key, other};
    return hash(both, sizeof both);
}

fr_key fr_key_int(fr_key key, int64_t number) {
    uint64_t words[] = {key.low, key.high, (uint64_t)number};
    return hash(words, sizeof words);
}

fr_key fr_key_bytes(fr_key key, const void *bytes, size_t size) {
    return fr_key_join(key, hash(bytes, size));
}

fr_key fr_key_string(fr_key key, const char *text) {
    return fr_key_bytes(key, text, strlen(text));
}

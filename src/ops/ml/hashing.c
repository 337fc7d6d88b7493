// MurmurHash3 of each element's bytes, in its 32-bit form. scikit-learn's FeatureHasher is exported with it.
#include "ops/loops.h"
#include "ops/rules.h"

static uint32_t rotate(uint32_t word, int bits) {
    return word << bits | word >> (32 - bits);
}

static uint32_t scramble(uint32_t word) {
    return rotate(word * 0xcc9e2d51u, 15) * 0x1b873593u;
}

static inline uint32_t murmur3(const char *bytes, size_t length, uint32_t hash) {
    size_t at = 0;
    for (uint32_t word; at + sizeof word <= length; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        hash = rotate(hash ^ scramble(word), 13) * 5 + 0xe6546b64u;
    }
    uint32_t tail = 0;
    for (size_t i = length; i > at; i--) tail = tail << 8 | (uint8_t)bytes[i - 1];
    hash ^= scramble(tail) ^ (uint32_t)length;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    return hash ^ hash >> 16;
}

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, ferrule_node_int(node, "positive", 1) ? FERRULE_UINT32 : FERRULE_INT32);
    return fr_expect_dtype(node, 0,
                           FR_STRINGS | FR_INDICES | FERRULE_BIT(FERRULE_UINT32) | FERRULE_BIT(FERRULE_UINT64) |
                               FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT64));
}

static fr_status evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0];
    const fr_string *strings = input->data;
    const char *numbers = input->data;
    size_t size = ferrule_dtype_size(input->dtype);
    uint32_t seed = (uint32_t)ferrule_node_int(call->node, "seed", 0), *hashes = call->out[0].data;
    for (int64_t i = 0, count = fr_shape_count(&input->shape); i < count; i++) {
        if (input->dtype == FERRULE_STRING)
            hashes[i] = murmur3(strings[i].bytes, strings[i].bytes ? strings[i].length : 0, seed);
        else
            hashes[i] = size == 4 ? murmur3(numbers + 4 * i, 4, seed) : murmur3(numbers + 8 * i, 8, seed);
    }
    return NULL;
}

FR_OPERATOR(MS_MurmurHash3, 1, FR_INPUTS(1, 1), .flags = FR_OP_ELEMENTWISE, .types = types,
            .shapes = fr_shapes_like_input, .evaluate = evaluate,
            FR_ATTRIBUTES({"positive", ATTR_SWITCH}, {"seed", ATTR_INT}));

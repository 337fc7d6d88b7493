// Pack and Unpack: small codes as a stream of bits along one axis.
#include <inttypes.h>

#include "ops/loops.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

#define WORDS (FERRULE_BIT(FERRULE_UINT8) | FERRULE_BIT(FERRULE_UINT32))

// Each `group` codes are the digits, in base `radix`, of one number below `limit`, which takes `width` bits.
typedef struct packing {
    int64_t radix, group, limit;
    int width;
} packing;

static fr_status packing_of(const fr_node *node, packing *p) {
    bool has_bits = ferrule_node_find_attribute(node, "bits", FERRULE_ATTRIBUTE_INT);
    bool has_radix = ferrule_node_find_attribute(node, "radix", FERRULE_ATTRIBUTE_INT);
    bool has_group = ferrule_node_find_attribute(node, "group_size", FERRULE_ATTRIBUTE_INT);
    int64_t bits = ferrule_node_int(node, "bits", 1);
    *p = (packing){2, ferrule_node_int(node, "group_size", 1), 1, 1};
    FR_CHECK_MODEL(has_radix == has_group && has_bits != has_radix,
                   "it needs either 'bits', or both 'radix' and 'group_size'");
    FR_CHECK_SUPPORT(bits >= 1 && bits <= 8, "attribute 'bits' is %" PRId64 ", but must be from 1 to 8", bits);
    p->radix = ferrule_node_int(node, "radix", INT64_C(1) << bits);
    FR_CHECK_SUPPORT(p->radix >= 2 && p->radix <= 256, "attribute 'radix' is %" PRId64 ", but must be from 2 to 256",
                     p->radix);
    bool fits = p->group >= 1;
    for (int64_t i = 0; fits && i < p->group; i++) fits = !__builtin_mul_overflow(p->limit, p->radix, &p->limit);
    FR_CHECK_SUPPORT(fits, "attribute 'group_size' is %" PRId64 ", but a group must take from 1 to 63 bits", p->group);
    p->width = 64 - __builtin_clzll((uint64_t)p->limit - 1);
    return NULL;
}

static int64_t words_for(const packing *p, int64_t codes, ferrule_dtype word) {
    return fr_ceil_div(fr_ceil_div(codes, p->group) * p->width, fr_dtype_bits(word));
}

// The codes or the words of one row: element i is at first + i * step.
typedef struct row {
    const fr_tensor *tensor;
    int64_t first, step, count;
} row;

// Wide enough for a group's 63 bits together with the bits of a word that are left over.
__extension__ typedef unsigned __int128 bit_buffer;

static fr_status pack_row(const packing *p, row codes, row words) {
    int word_bits = fr_dtype_bits(words.tensor->dtype), held = 0;
    bit_buffer buffer = 0;
    for (int64_t word = 0, next = 0; word < words.count; word++, buffer >>= word_bits, held -= word_bits) {
        for (; held < word_bits && next < codes.count; held += p->width, next += p->group) {
            int64_t number = 0;
            for (int64_t i = fr_min(next + p->group, codes.count) - 1; i >= next; i--) {
                int64_t code = fr_get_int(codes.tensor, codes.first + i * codes.step);
                FR_CHECK_INPUT(code < p->radix, "the code %" PRId64 " is not below %" PRId64, code, p->radix);
                number = number * p->radix + code;
            }
            buffer |= (bit_buffer)number << held;
        }
        fr_set_int(words.tensor, words.first + word * words.step, (uint32_t)buffer);
    }
    return NULL;
}

static fr_status unpack_row(const packing *p, row words, row codes) {
    int word_bits = fr_dtype_bits(words.tensor->dtype), held = 0;
    bit_buffer buffer = 0;
    for (int64_t word = 0, next = 0; next < codes.count; next += p->group, buffer >>= p->width, held -= p->width) {
        for (; held < p->width; held += word_bits)
            buffer |= (bit_buffer)fr_get_int(words.tensor, words.first + word++ * words.step) << held;
        int64_t number = (int64_t)((uint64_t)buffer & UINT64_MAX >> (64 - p->width));
        FR_CHECK_INPUT(number < p->limit, "the packed group %" PRId64 " is not below %" PRId64, number, p->limit);
        for (int64_t i = next; i < fr_min(next + p->group, codes.count); i++, number /= p->radix)
            fr_set_int(codes.tensor, codes.first + i * codes.step, number % p->radix);
    }
    return NULL;
}

static row row_of(const fr_tensor *tensor, int axis, int64_t index) {
    fr_around around = fr_around_axis(&tensor->shape, axis);
    return (row){tensor, index / around.inner * around.size * around.inner + index % around.inner, around.inner,
                 around.size};
}

static fr_status evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0], *output = &call->out[0];
    packing p;
    int axis = 0;
    FR_TRY(packing_of(call->node, &p));
    FR_TRY(fr_node_axis(call->node, -1, input->shape.rank, &axis));
    for (int64_t i = 0, rows = fr_shape_count(&output->shape) / output->shape.dims[axis]; i < rows; i++)
        FR_TRY((fr_call_input(call, 1) ? unpack_row : pack_row)(&p, row_of(input, axis, i), row_of(output, axis, i)));
    return NULL;
}

static fr_status shapes(fr_call *call) {
    fr_shape *shape = &call->out[0].shape;
    *shape = call->in[0]->shape;
    packing p;
    int axis = 0;
    FR_TRY(packing_of(call->node, &p));
    FR_TRY(fr_node_axis(call->node, -1, shape->rank, &axis));
    int64_t given = shape->dims[axis], count = 0;
    if (!fr_call_input(call, 1)) {
        shape->dims[axis] = words_for(&p, given, call->out[0].dtype);
        return NULL;
    }
    FR_TRY(fr_call_int(call, 1, &count));
    FR_CHECK_INPUT(count >= 0 && count <= FR_MAX_ELEMENTS, "the count cannot be %" PRId64, count);
    int64_t needed = words_for(&p, count, call->in[0]->dtype);
    FR_CHECK_INPUT(given == needed, "%" PRId64 " codes take %" PRId64 " words, but axis %d has %" PRId64, count, needed,
                   axis, given);
    shape->dims[axis] = count;
    return NULL;
}

static fr_status pack_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    ferrule_dtype word;
    FR_TRY(packing_of(node, &(packing){0}));
    FR_TRY(fr_dtype_attribute(node, "output_type", FERRULE_UINT8, WORDS, &word));
    fr_set_output_dtype(node, 0, word);
    return fr_expect_dtype(node, 0, FERRULE_BIT(FERRULE_UINT8));
}

static fr_status unpack_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(packing_of(node, &(packing){0}));
    fr_set_output_dtype(node, 0, FERRULE_UINT8);
    FR_TRY(fr_expect_dtype(node, 0, WORDS));
    return fr_expect_dtype(node, 1, FERRULE_BIT(FERRULE_INT64));
}

FR_OPERATOR(Pack, 29, FR_INPUTS(1, 1), .types = pack_types, .shapes = shapes, .evaluate = evaluate,
            .checked_inputs = FR_INPUT(0), .mixed_axes = fr_mixes_axis_or_last,
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"bits", ATTR_INT}, {"group_size", ATTR_INT}, {"output_type", ATTR_INT},
                          {"radix", ATTR_INT}));
FR_OPERATOR(Unpack, 29, FR_INPUTS(2, 2), .shape_inputs = FR_INPUT(1), .types = unpack_types, .shapes = shapes,
            .evaluate = evaluate, .checked_inputs = FR_INPUT(0), .mixed_axes = fr_mixes_axis_or_last,
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"bits", ATTR_INT}, {"group_size", ATTR_INT}, {"radix", ATTR_INT}));

#include "ops/loops.h"

#include <math.h>

#include "base/numbers.h"

void fr_walk_start(fr_walk *walk, const fr_shape *shape, int64_t strides[][FR_MAX_RANK], int operands,
                   int64_t longest_run) {
    // Neighbouring axes are merged where every operand is contiguous across them, which makes the runs longer.
    int rank = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        int64_t size = shape->dims[axis];
        if (size == 1) continue;
        bool merges = rank > 0;
        for (int k = 0; k < operands && merges; k++) merges = walk->strides[k][rank - 1] == strides[k][axis] * size;
        if (!merges) walk->dims[rank++] = 1;
        walk->dims[rank - 1] *= size;
        walk->index[rank - 1] = 0;
        for (int k = 0; k < operands; k++) walk->strides[k][rank - 1] = strides[k][axis];
    }
    if (rank == 0) {
        walk->dims[0] = 1;
        walk->index[0] = 0;
        for (int k = 0; k < operands; k++) walk->strides[k][0] = 0;
        rank = 1;
    }
    walk->rank = rank;
    walk->operands = operands;
    walk->longest_run = longest_run;
    walk->position = 0;
    walk->length = fr_shape_count(shape) == 0 ? 0 : fr_min(walk->dims[rank - 1], longest_run);
    for (int k = 0; k < operands; k++) {
        walk->offset[k] = 0;
        walk->step[k] = walk->strides[k][rank - 1];
    }
}

void fr_walk_next(fr_walk *walk) {
    int last = walk->rank - 1;
    int64_t advance = walk->length;
    walk->position += walk->length;
    for (int axis = last; axis >= 0; axis--, advance = 1) {
        bool wraps = walk->index[axis] + advance == walk->dims[axis];
        if (wraps) advance = -walk->index[axis];
        walk->index[axis] += advance;
        for (int k = 0; k < walk->operands; k++) walk->offset[k] += advance * walk->strides[k][axis];
        if (!wraps) {
            walk->length = fr_min(walk->dims[last] - walk->index[last], walk->longest_run);
            return;
        }
    }
    walk->length = 0;
}

#define LOAD(type) \
    for (int64_t i = 0; i < count; i++) values[i] = ((const type *)tensor->data)[first + i * step]
#define STORE(type) \
    for (int64_t i = 0; i < count; i++) ((type *)tensor->data)[first + i] = (type)values[i]

void fr_load_reals(const fr_tensor *tensor, int64_t first, int64_t step, int64_t count, double *values) {
    switch (tensor->dtype) {
    case FERRULE_FLOAT32: LOAD(float); break;
    case FERRULE_FLOAT64: LOAD(double); break;
    case FERRULE_INT32: LOAD(int32_t); break;
    case FERRULE_INT8: LOAD(int8_t); break;
    case FERRULE_UINT8: LOAD(uint8_t); break;
    case FERRULE_FLOAT16:
        for (int64_t i = 0; i < count; i++)
            values[i] = fr_float16_to_float(((uint16_t *)tensor->data)[first + i * step]);
        break;
    default:
        for (int64_t i = 0; i < count; i++) values[i] = fr_get_real(tensor, first + i * step);
    }
}

void fr_load_ints(const fr_tensor *tensor, int64_t first, int64_t step, int64_t count, int64_t *values) {
    switch (tensor->dtype) {
    case FERRULE_INT64:
    case FERRULE_UINT64: LOAD(int64_t); break;
    case FERRULE_INT32: LOAD(int32_t); break;
    case FERRULE_UINT8: LOAD(uint8_t); break;
    case FERRULE_BOOL: LOAD(uint8_t) != 0; break;
    default:
        for (int64_t i = 0; i < count; i++) values[i] = fr_get_int(tensor, first + i * step);
    }
}

// Converts through float32 with round-to-odd, so that rounding twice gives the same result as rounding once.
static uint16_t double_to_half(double value) {
    float single = (float)value;
    if (single != value && isfinite(single)) {
        uint32_t bits;
        memcpy(&bits, &single, sizeof bits);
        bits = (bits - (fabsf(single) > fabs(value))) | 1;
        memcpy(&single, &bits, sizeof bits);
    }
    return fr_float_to_float16(single);
}

void fr_store_reals(const fr_tensor *tensor, int64_t first, int64_t count, const double *values) {
    switch (tensor->dtype) {
    case FERRULE_FLOAT32: STORE(float); break;
    case FERRULE_FLOAT64: STORE(double); break;
    case FERRULE_BOOL: STORE(bool); break;
    case FERRULE_FLOAT16:
        for (int64_t i = 0; i < count; i++) ((uint16_t *)tensor->data)[first + i] = double_to_half(values[i]);
        break;
    default:
        for (int64_t i = 0; i < count; i++) fr_set_real(tensor, first + i, values[i]);
    }
}

void fr_store_ints(const fr_tensor *tensor, int64_t first, int64_t count, const int64_t *values) {
    switch (tensor->dtype) {
    case FERRULE_INT64:
    case FERRULE_UINT64: STORE(uint64_t); break;
    case FERRULE_INT32:
    case FERRULE_UINT32: STORE(uint32_t); break;
    case FERRULE_INT8:
    case FERRULE_UINT8: STORE(uint8_t); break;
    case FERRULE_BOOL: STORE(bool); break;
    case FERRULE_FLOAT32: STORE(float); break;
    default:
        for (int64_t i = 0; i < count; i++) fr_set_int(tensor, first + i, values[i]);
    }
}

void fr_load_order_keys(const fr_tensor *tensor, int64_t first, int64_t step, int64_t count, uint64_t *keys) {
    const uint64_t sign = UINT64_C(1) << 63;
    if (!fr_dtype_is_float(tensor->dtype)) {
        fr_load_ints(tensor, first, step, count, (int64_t *)keys);
        for (int64_t i = 0; i < count && tensor->dtype != FERRULE_UINT64; i++) keys[i] ^= sign;
        return;
    }
    for (int64_t start = 0; start < count; start += FR_RUN) {
        double values[FR_RUN];
        int64_t length = fr_min(FR_RUN, count - start);
        fr_load_reals(tensor, first + start * step, step, length, values);
        for (int64_t i = 0; i < length; i++) {
            uint64_t bits;
            memcpy(&bits, &values[i], sizeof bits);
            keys[start + i] = isnan(values[i]) ? FR_NAN_KEY : bits & sign ? 0 - bits : bits | sign;
        }
    }
}

// Called with a constant size, so that each copy is one move.
static inline __attribute__((always_inline)) void copy_each(char *to, int64_t to_step, const char *from,
                                                            int64_t from_step, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step * size, from + i * from_step * size, (size_t)size);
}

void fr_copy_run(void *to, int64_t to_step, const void *from, int64_t from_step, int64_t count, size_t size) {
    if (count <= 0) return;
    if (to_step == 1 && from_step == 1) {
        memcpy(to, from, (size_t)count * size);
        return;
    }
    switch (size) {
    case 1: copy_each(to, to_step, from, from_step, count, 1); break;
    case 2: copy_each(to, to_step, from, from_step, count, 2); break;
    case 4: copy_each(to, to_step, from, from_step, count, 4); break;
    case 8: copy_each(to, to_step, from, from_step, count, 8); break;
    default: copy_each(to, to_step, from, from_step, count, (int64_t)size);
    }
}

void fr_copy_rows(void *to, int64_t to_pitch, const void *from, int64_t from_pitch, int64_t rows, int64_t bytes) {
    for (int64_t row = 0; row < rows && bytes > 0; row++) {
        fr_copy_element((char *)to + row * to_pitch, (const char *)from + row * from_pitch, (size_t)bytes);
    }
}

static void copy_block(char *to, const char *from, const fr_shape *shape, int64_t strides[][FR_MAX_RANK], size_t size) {
    fr_walk walk;
    for (fr_walk_start(&walk, shape, strides, 2, INT64_MAX); walk.length > 0; fr_walk_next(&walk)) {
        fr_copy_run(to + walk.offset[0] * (int64_t)size, walk.step[0], from + walk.offset[1] * (int64_t)size,
                    walk.step[1], walk.length, size);
    }
}

void fr_copy_strided(void *to, const fr_shape *shape, const void *from, const int64_t *strides, size_t size) {
    enum { STRIP = 32 };
    int64_t both[2][FR_MAX_RANK];
    fr_shape_strides(shape, both[0]);
    memcpy(both[1], strides, (size_t)shape->rank * sizeof *strides);
    int last = shape->rank - 1;
    if (last < 1 || strides[last] < STRIP) {
        copy_block(to, from, shape, both, size);
        return;
    }
    // A transposition goes strip by strip, so that the cache lines that it reads are used whole.
    fr_shape strip = *shape;
    for (int64_t first = 0; first < shape->dims[last]; first += STRIP) {
        strip.dims[last] = fr_min(STRIP, shape->dims[last] - first);
        copy_block((char *)to + first * size, (const char *)from + first * strides[last] * size, &strip, both, size);
    }
}

#include "support/exercise.h"

#include <math.h>
#include <string.h>

#include "base/status.h"
#include "graph/tensor.h"

#define MAX_PORTS 64
#define MAX_ELEMENTS (1 << 16)

static uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

static int64_t made_up_integer(uint64_t *state, bool wild) {
    static const int64_t extremes[] = {-1, -2, 7, 300, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
    uint64_t draw = next_random(state);
    return wild && draw % 4 == 0 ? extremes[draw / 4 % FR_COUNT_OF(extremes)] : (int64_t)(draw / 4 % 3);
}

static fr_status fill(ferrule_value *tensor, uint64_t state, bool wild) {
    static const float odd[] = {NAN, INFINITY, -INFINITY, 3e38f, -3e38f, 1e10f, 1e-40f, 0};
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    size_t size = ferrule_dtype_size(dtype);
    char *data = ferrule_tensor_data(tensor);
    for (size_t i = 0; i < ferrule_tensor_count(tensor); i++) {
        int64_t wide[2] = {made_up_integer(&state, wild)};
        uint64_t draw = next_random(&state);
        float real = wild && draw % 16 == 0 ? odd[draw / 16 % FR_COUNT_OF(odd)] : (float)(draw % 512) / 128 - 2;
        if (dtype == FERRULE_STRING) {
            FR_TRY(ferrule_tensor_set_string(tensor, i, "1 a\xc3\xa9.", draw % 7));
        } else if (dtype == FERRULE_FLOAT32) {
            memcpy(data + i * size, &real, size);
        } else if (dtype == FERRULE_FLOAT64) {
            memcpy(data + i * size, &(double){real}, size);
        } else {
            if (dtype == FERRULE_BOOL || dtype >= FERRULE_UINT4) wide[0] &= 1;
            memcpy(data + i * size, wide, size);
        }
    }
    return NULL;
}

ferrule_status *made_up_value(const ferrule_port *port, int64_t size, uint64_t seed, bool wild, ferrule_value **value) {
    int64_t dims[FR_MAX_RANK];
    double count = 1;
    size_t rank = port->rank < 0 || port->rank > FR_MAX_RANK ? 1 : (size_t)port->rank;
    for (size_t i = 0; i < rank; i++) {
        dims[i] = (size_t)port->rank == rank && port->dims[i] >= 0 ? port->dims[i] : size;
        count *= (double)dims[i];
    }
    *value = NULL;
    if (count > MAX_ELEMENTS) return fr_error(FERRULE_LIMIT_EXCEEDED, "input '%s' is too large to make up", port->name);
    ferrule_value *tensor;
    FR_TRY(ferrule_tensor_create(port->dtype, dims, rank, &tensor));
    fr_status status = fill(tensor, seed, wild);
    if (!status && port->kind == FERRULE_SEQUENCE)
        status = ferrule_sequence_create((ferrule_value *[]){tensor, tensor}, 2, value);
    else if (!status)
        *value = ferrule_value_retain(tensor);
    ferrule_value_release(tensor);
    return status;
}

// It reads every element, so that a sanitizer sees an output that is too short.
static double digest_of(const ferrule_value *value) {
    double sum = 0;
    for (size_t i = 0; i < ferrule_value_item_count(value); i++) sum += digest_of(ferrule_value_item(value, i));
    const float *reals = ferrule_tensor_dtype(value) == FERRULE_FLOAT32 ? ferrule_tensor_data(value) : NULL;
    for (size_t i = 0; reals && i < ferrule_tensor_count(value); i++) sum += reals[i] * (double)(1 + i % 7);
    return sum;
}

ferrule_status *exercise(ferrule_session *session, int64_t size, uint64_t seed, bool wild, double *digest) {
    ferrule_value *inputs[MAX_PORTS] = {0}, *outputs[MAX_PORTS] = {0};
    size_t input_count = ferrule_session_input_count(session), output_count = ferrule_session_output_count(session);
    if (input_count > MAX_PORTS || output_count > MAX_PORTS) return fr_error(FERRULE_LIMIT_EXCEEDED, "too many ports");
    fr_status status = NULL;
    for (size_t i = 0; i < input_count && !status; i++)
        status = made_up_value(ferrule_session_input(session, i), size, seed + i, wild, &inputs[i]);
    if (!status) status = ferrule_session_run(session, NULL, inputs, input_count, NULL, outputs, output_count);
    double sum = 0;
    for (size_t i = 0; i < MAX_PORTS; i++) {
        sum += digest_of(outputs[i]);
        ferrule_value_release(inputs[i]);
        ferrule_value_release(outputs[i]);
    }
    if (digest) *digest = sum;
    return status;
}

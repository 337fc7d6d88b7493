// What OpenVINO does to constants that changes an answer, and that it cannot be told not to do.
#include <float.h>
#include <math.h>

#include "openvino.h"

#define CHUNK_ELEMENTS 8192
// OpenVINO rewrites (x + c) * d as x * d + c * d. With an offset c below this, such as an image's mean, the rounding
// error that this adds is under 1e-4 of d.
#define LARGE_OFFSET 1024.0

static double from_float16(uint16_t bits) {
    int exponent = bits >> 10 & 0x1f, fraction = bits & 0x3ff;
    double size = exponent == 0x1f ? (fraction ? NAN : INFINITY)
                  : exponent       ? ldexp(fraction + 0x400, exponent - 25)
                                   : ldexp(fraction, -24);
    return bits & 0x8000 ? -size : size;
}

// For the types of FR_OPENVINO_TYPES.
static double element_at(ferrule_dtype dtype, const void *elements, size_t index) {
    switch (dtype) {
    case FERRULE_FLOAT32: return ((const float *)elements)[index];
    case FERRULE_FLOAT16: return from_float16(((const uint16_t *)elements)[index]);
    case FERRULE_INT64: return (double)((const int64_t *)elements)[index];
    case FERRULE_INT32: return ((const int32_t *)elements)[index];
    case FERRULE_INT8: return ((const int8_t *)elements)[index];
    default: return ((const uint8_t *)elements)[index];
    }
}

fr_extremes fr_openvino_extremes(const ferrule_weight *weight) {
    ferrule_dtype dtype = ferrule_weight_dtype(weight);
    ferrule_value *value = NULL;
    if (fr_openvino_type(dtype)) ferrule_status_free(ferrule_weight_load(weight, &value));
    if (!value) return (fr_extremes){0, INFINITY, -INFINITY};
    fr_extremes found = {INFINITY, 0, INFINITY};
    const void *elements = ferrule_tensor_data(value);
    for (size_t i = 0, count = ferrule_tensor_count(value); i < count; i++) {
        double element = element_at(dtype, elements, i), size = fabs(element);
        if (element < found.minimum) found.minimum = element;
        if (size > 0 && size < found.least) found.least = size;
        if (size > found.largest) found.largest = size;
    }
    ferrule_value_release(value);
    return found;
}

// ---- Subnormal weights, which OpenVINO sets to zero ----

// A weight that cannot be read fails the compile, with a better message than a refusal could give.
static bool has_subnormal(const ferrule_weight *weight) {
    uint32_t words[CHUNK_ELEMENTS], found = 0;
    for (int64_t first = 0, total = (int64_t)ferrule_weight_count(weight); first < total && !found;
         first += CHUNK_ELEMENTS) {
        int64_t count = total - first < CHUNK_ELEMENTS ? total - first : CHUNK_ELEMENTS;
        ferrule_status *status = ferrule_weight_read(weight, first, count, words);
        if (status) {
            ferrule_status_free(status);
            return false;
        }
        // Without its sign, a subnormal float32 is a word from 1 to 0x007fffff.
        for (int64_t i = 0; i < count; i++) found |= (words[i] & 0x7fffffffU) - 1 < 0x007fffffU;
    }
    return found;
}

static bool reads_subnormal(const ferrule_node *node) {
    for (size_t i = 0; i < ferrule_node_input_count(node); i++) {
        const ferrule_weight *weight = ferrule_edge_weight(ferrule_node_input(node, i));
        if (weight && ferrule_weight_dtype(weight) == FERRULE_FLOAT32 && has_subnormal(weight)) return true;
    }
    return false;
}

// ---- Chains of arithmetic with constants, which OpenVINO folds into one ----

typedef struct linear_step {
    const ferrule_weight *constant; // NULL if the node is not arithmetic on floats with one constant
    const ferrule_edge *variable;
    bool adds, divides;
} linear_step;

static linear_step step_of(const ferrule_node *node) {
    linear_step step = {.adds = fr_vendor_is(node, "Add Sub Sum"), .divides = fr_vendor_is(node, "Div")};
    if (!fr_vendor_is(node, "Add Div Mul Sub Sum") || ferrule_node_input_count(node) != 2) return step;
    const ferrule_edge *left = ferrule_node_input(node, 0), *right = ferrule_node_input(node, 1);
    if (!left || !right || !(FERRULE_BIT(ferrule_edge_dtype(left)) & FLOATS)) return step;
    bool is_right = ferrule_edge_is_constant(right);
    if (is_right || !step.divides) step.constant = ferrule_edge_weight(is_right ? right : left);
    step.variable = is_right ? left : right;
    return step;
}

// Before it folds, OpenVINO moves arithmetic past these operators.
static const ferrule_node *producer_past_movement(const ferrule_edge *edge) {
    const ferrule_node *node = ferrule_edge_producer(edge);
    while (fr_vendor_is(node, "Flatten Identity Reshape Squeeze Transpose Unsqueeze") && ferrule_node_input(node, 0))
        node = ferrule_edge_producer(ferrule_node_input(node, 0));
    return node;
}

static fr_extremes factors_of(linear_step step) {
    fr_extremes sizes = fr_openvino_extremes(step.constant);
    return step.divides ? (fr_extremes){1 / sizes.largest, 1 / sizes.least} : sizes;
}

static bool folds_unsafely(const ferrule_node *node) {
    linear_step second = step_of(node);
    if (!second.constant) return false;
    linear_step first = step_of(producer_past_movement(second.variable));
    if (!first.constant || (second.adds && !first.adds)) return false;
    if (first.adds) return second.adds || fr_openvino_extremes(first.constant).largest > LARGE_OFFSET;
    fr_extremes a = factors_of(first), b = factors_of(second);
    return a.largest * b.largest > FLT_MAX || a.least * b.least < FLT_MIN;
}

const char *fr_openvino_check_constants(const ferrule_device *device, const ferrule_node *node) {
    if (folds_unsafely(node)) return "OpenVINO would fold its constant into the one before, which changes the answer";
    if (!ferrule_device_flushes_subnormals(device) && reads_subnormal(node))
        return "OpenVINO would set its subnormal weights to zero, which needs flush_subnormals";
    return NULL;
}

// What OpenVINO does to constants that changes an answer, and that it cannot be told not to do.
#include <float.h>
#include <math.h>

#include "base/numbers.h"
#include "graph/element.h"
#include "openvino/openvino.h"

#define CHUNK_ELEMENTS 8192
// Distributing a factor over a smaller offset than this, such as an image's mean, costs under 1e-4 of that factor.
#define LARGE_OFFSET 1024.0

fr_extremes fr_openvino_extremes(const fr_weight *weight) {
    ferrule_value *value;
    fr_status status = fr_weight_load(weight, &value);
    if (status) {
        ferrule_status_free(status);
        return (fr_extremes){0, INFINITY};
    }
    fr_extremes found = {INFINITY, 0};
    for (int64_t i = 0, count = fr_shape_count(&value->tensor.shape); i < count; i++) {
        double size = fabs(fr_get_real(&value->tensor, i));
        if (size > 0) found = (fr_extremes){fmin(found.least, size), fmax(found.largest, size)};
    }
    ferrule_value_release(value);
    return found;
}

// ---- Subnormal weights, which it sets to zero ----

// A weight that cannot be read fails the compile, with a better message than a refusal could give.
static bool has_subnormal(const fr_weight *weight) {
    uint32_t words[CHUNK_ELEMENTS], found = 0;
    for (int64_t first = 0, total = fr_shape_count(&weight->tensor.shape); first < total && !found;
         first += CHUNK_ELEMENTS) {
        int64_t count = fr_min(total - first, CHUNK_ELEMENTS);
        fr_status status = fr_weight_read(weight, first, count, words);
        if (status) {
            ferrule_status_free(status);
            return false;
        }
        for (int64_t i = 0; i < count; i++) found |= (words[i] & 0x7fffffffU) - 1 < 0x007fffffU;
    }
    return found;
}

static bool reads_subnormal(const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && input->weight && input->type.dtype == FERRULE_FLOAT32 && has_subnormal(input->weight)) return true;
    }
    return false;
}

// ---- Chains of arithmetic with constants, which it folds into one ----

typedef struct linear_step {
    const fr_weight *constant; // NULL if the node is not arithmetic on floats with one constant
    const fr_edge *variable;
    bool adds, divides;
} linear_step;

static linear_step step_of(const fr_node *node) {
    linear_step step = {.adds = fr_node_is(node, OP_Add) || fr_node_is(node, OP_Sub) || fr_node_is(node, OP_Sum),
                        .divides = fr_node_is(node, OP_Div)};
    if ((!step.adds && !step.divides && !fr_node_is(node, OP_Mul)) || node->input_count != 2) return step;
    const fr_edge *left = node->inputs[0], *right = node->inputs[1];
    if (!left || !right || !fr_dtype_is_float(left->type.dtype)) return step;
    step.constant = right->weight ? right->weight : step.divides ? NULL : left->weight;
    step.variable = right->weight ? left : right;
    return step;
}

// It first moves arithmetic past these.
static const fr_node *producer_past_movement(const fr_edge *edge) {
    static const fr_opcode moves[] = {OP_Flatten,   OP_Identity,  OP_Reshape, OP_Squeeze,
                                      OP_Transpose, OP_Unsqueeze, OP_UNKNOWN};
    while (fr_openvino_is_one_of(edge->producer, moves) && fr_node_input(edge->producer, 0))
        edge = edge->producer->inputs[0];
    return edge->producer;
}

static fr_extremes factors_of(linear_step step) {
    fr_extremes sizes = fr_openvino_extremes(step.constant);
    return step.divides ? (fr_extremes){1 / sizes.largest, 1 / sizes.least} : sizes;
}

static bool folds_unsafely(const fr_node *node) {
    linear_step second = step_of(node);
    if (!second.constant) return false;
    linear_step first = step_of(producer_past_movement(second.variable));
    if (!first.constant || (second.adds && !first.adds)) return false;
    if (first.adds) return second.adds || fr_openvino_extremes(first.constant).largest > LARGE_OFFSET;
    fr_extremes a = factors_of(first), b = factors_of(second);
    return a.largest * b.largest > FLT_MAX || a.least * b.least < FLT_MIN;
}

const char *fr_openvino_check_constants(const ferrule_device *device, const fr_node *node) {
    if (folds_unsafely(node)) return "OpenVINO would fold its constant into the one before, which changes the answer";
    if (!device->settings->flush_subnormals && reads_subnormal(node))
        return "OpenVINO would set its subnormal weights to zero, which needs flush_subnormals";
    return NULL;
}

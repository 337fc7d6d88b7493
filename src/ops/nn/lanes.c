// Softmax, LogSoftmax, Hardmax and LpNormalization.
#include "ops/nn/lanes.h"

#include <math.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"

enum { SOFTMAX, LOG_SOFTMAX, HARDMAX, LP_NORMALISE };

fr_status fr_lanes_of(const fr_node *node, const fr_shape *input, fr_lanes *lanes) {
    bool flattens = node->opset < 13 && node->op->variant != LP_NORMALISE;
    int axis;
    FR_TRY(fr_axis_resolve(ferrule_node_int(node, "axis", flattens ? 1 : -1), input->rank, &axis));
    int end = flattens ? input->rank : axis + 1;
    *lanes = (fr_lanes){fr_shape_span(input, 0, axis), fr_shape_span(input, axis, end),
                        fr_shape_span(input, end, input->rank)};
    return NULL;
}

static fr_status lanes_types(fr_node *node, fr_arena *arena) {
    int64_t p = ferrule_node_int(node, "p", 2);
    FR_CHECK_SUPPORT(p == 1 || p == 2, "attribute 'p' is %" PRId64 ", but only 1 and 2 are supported", p);
    return fr_types_all_floats(node, arena);
}

static fr_status lanes_shapes(fr_call *call) {
    fr_lanes lanes;
    call->out[0].shape = call->in[0]->shape;
    return fr_lanes_of(call->node, &call->in[0]->shape, &lanes);
}

static int64_t first_greatest(const double *values, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (values[i] > values[best]) best = i;
    return best;
}

// The greatest element's term, which is 1, stays out of the sum so that it does not swallow tiny ones.
static void log_softmax(double *values, int64_t count) {
    int64_t best = first_greatest(values, count);
    double greatest = values[best], others = 0;
    for (int64_t i = 0; i < count; i++) others += i == best ? 0 : exp(values[i] - greatest);
    double logarithm = isfinite(greatest) ? log1p(others) : NAN;
    for (int64_t i = 0; i < count; i++) values[i] = values[i] - greatest - logarithm;
}

static void softmax(double *values, int64_t count) {
    log_softmax(values, count);
    for (int64_t i = 0; i < count; i++) values[i] = exp(values[i]);
}

static void hardmax(double *values, int64_t count) {
    int64_t best = first_greatest(values, count);
    for (int64_t i = 0; i < count; i++) values[i] = i == best;
}

static void lp_normalise(double *values, int64_t count, bool squares) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += squares ? values[i] * values[i] : fabs(values[i]);
    double norm = squares ? sqrt(sum) : sum;
    for (int64_t i = 0; i < count; i++) values[i] = norm == 0 ? 0 : values[i] / norm;
}

static fr_status lanes_evaluate(fr_call *call) {
    fr_lanes lanes;
    FR_TRY(fr_lanes_of(call->node, &call->in[0]->shape, &lanes));
    double *values = fr_zeros(call, lanes.length);
    FR_NEED(values);
    for (int64_t lane = 0; lane < lanes.outer * lanes.inner; lane++) {
        int64_t first = lane / lanes.inner * lanes.length * lanes.inner + lane % lanes.inner;
        fr_load_reals(call->in[0], first, lanes.inner, lanes.length, values);
        switch (call->node->op->variant) {
        case SOFTMAX: softmax(values, lanes.length); break;
        case LOG_SOFTMAX: log_softmax(values, lanes.length); break;
        case HARDMAX: hardmax(values, lanes.length); break;
        default: lp_normalise(values, lanes.length, ferrule_node_int(call->node, "p", 2) == 2);
        }
        for (int64_t i = 0; i < lanes.length; i++) fr_set_real(&call->out[0], first + i * lanes.inner, values[i]);
    }
    return NULL;
}

#define LANES(kind)                                                                                                \
    .since = 1, .min_inputs = 1, .max_inputs = 1, .variant = (kind), .types = lanes_types, .shapes = lanes_shapes, \
    .evaluate = lanes_evaluate

const fr_op fr_lane_ops[] = {
    {"Softmax", LANES(SOFTMAX)},
    {"LogSoftmax", LANES(LOG_SOFTMAX)},
    {"Hardmax", LANES(HARDMAX)},
    {"LpNormalization", LANES(LP_NORMALISE)},
    {0},
};

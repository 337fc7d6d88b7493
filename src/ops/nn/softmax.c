// Softmax, LogSoftmax, Hardmax and LpNormalization.
#include <math.h>

#include "ops/nn/checks.h"
#include "ops/nn/reals.h"
#include "ops/parameters.h"
#include "ops/row_rules.h"

enum { SOFTMAX, LOG_SOFTMAX, HARDMAX, LP_NORMALISE, FLATTENS = 1 << 2 };

fr_status fr_softmax_axes_of(const fr_node *node, int rank, int *first, int *end) {
    bool flattens = node->op->variant & FLATTENS;
    FR_TRY(fr_node_axis(node, flattens ? 1 : -1, rank, first));
    *end = flattens ? rank : *first + 1;
    return NULL;
}

bool fr_softmax_is_of_last_axis(const fr_node *node, int rank) {
    int first = 0, end = 0;
    fr_status status = fr_softmax_axes_of(node, rank, &first, &end);
    ferrule_status_free(status);
    return !status && first == rank - 1;
}

static uint32_t mixed_axes(const fr_call *call) {
    return call->node->op->variant & FLATTENS ? fr_axes_from(fr_call_axis(call, 1)) : fr_mixes_axis_or_last(call);
}

static fr_status types(fr_node *node, fr_arena *arena) {
    int64_t p = ferrule_node_int(node, "p", 2);
    FR_CHECK_SUPPORT(p == 1 || p == 2, "attribute 'p' is %" PRId64 ", but only 1 and 2 are supported", p);
    return fr_types_all_floats(node, arena);
}

static fr_status shapes(fr_call *call) {
    int first, end;
    call->out[0].shape = call->in[0]->shape;
    return fr_softmax_axes_of(call->node, call->in[0]->shape.rank, &first, &end);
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

// The input is seen as [outer, length, inner], and each slice along the middle axis is done apart.
static fr_status evaluate(fr_call *call) {
    const fr_shape *shape = &call->in[0]->shape;
    int first, end;
    FR_TRY(fr_softmax_axes_of(call->node, shape->rank, &first, &end));
    int64_t length = fr_shape_span(shape, first, end), inner = fr_shape_span(shape, end, shape->rank);
    double *values = fr_zeros(call, length);
    FR_NEED(values);
    for (int64_t slice = 0, count = fr_shape_count(shape) / length; slice < count; slice++) {
        int64_t start = slice / inner * length * inner + slice % inner;
        fr_load_reals(call->in[0], start, inner, length, values);
        switch (call->node->op->variant & ~FLATTENS) {
        case SOFTMAX: softmax(values, length); break;
        case LOG_SOFTMAX: log_softmax(values, length); break;
        case HARDMAX: hardmax(values, length); break;
        default: lp_normalise(values, length, ferrule_node_int(call->node, "p", 2) == 2);
        }
        for (int64_t i = 0; i < length; i++) fr_set_real(&call->out[0], start + i * inner, values[i]);
    }
    return NULL;
}

#define RULES(kind) \
    FR_INPUTS(1, 1), .variant = (kind), .types = types, .shapes = shapes, .evaluate = evaluate, .mixed_axes = mixed_axes
// Before opset 13 these flattened all the axes from `axis` on into one.
#define LIKE_SOFTMAX(kind)                          \
    RULES(kind), FR_ATTRIBUTES({"axis", ATTR_INT}), \
        FR_HISTORY({13, FR_REDEFINED, .old = &(fr_op){RULES((kind) | FLATTENS)}})

FR_OPERATOR(Softmax, 1, LIKE_SOFTMAX(SOFTMAX));
FR_OPERATOR(LogSoftmax, 1, LIKE_SOFTMAX(LOG_SOFTMAX));
FR_OPERATOR(Hardmax, 1, LIKE_SOFTMAX(HARDMAX));
FR_OPERATOR(LpNormalization, 1, RULES(LP_NORMALISE), FR_ATTRIBUTES({"axis", ATTR_INT}, {"p", ATTR_INT}));

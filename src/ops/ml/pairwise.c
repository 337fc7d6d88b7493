#include "ops/ml/pairwise.h"

#include <math.h>

#include "ops/row_rules.h"
#include "ops/rules.h"

static int64_t classes_of(const fr_call *call) {
    return ferrule_node_int(call->node, "classes", 0);
}

static double flops(const fr_call *call) {
    return FR_FLOPS_PER_ELEMENT * (double)fr_shape_count(&call->in[0]->shape);
}

// ---- PairwiseVote ----

static fr_status vote_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_INT64);
    return NULL;
}

static fr_status vote_shapes(fr_call *call) {
    call->out[0].shape = (fr_shape){1, {call->in[0]->shape.dims[0]}};
    return NULL;
}

static fr_status vote_evaluate(fr_call *call) {
    int64_t classes = classes_of(call), *best = call->out[0].data;
    int64_t *wins = fr_arena_alloc(call->scratch, (size_t)classes, sizeof *wins);
    FR_NEED(wins);
    const float *decision = call->in[0]->data;
    for (int64_t row = 0; row < call->out[0].shape.dims[0]; row++) {
        memset(wins, 0, (size_t)classes * sizeof *wins);
        best[row] = 0;
        for (int64_t i = 0; i < classes; i++) {
            for (int64_t j = i + 1; j < classes; j++) wins[*decision++ > 0 ? i : j]++;
            if (wins[i] > wins[best[row]]) best[row] = i;
        }
    }
    return NULL;
}

// ---- PairwiseCoupling ----

static fr_status coupling_shapes(fr_call *call) {
    call->out[0].shape = (fr_shape){2, {call->in[0]->shape.dims[0], classes_of(call)}};
    return NULL;
}

static void fill_q(const float *chances, int64_t classes, double *q) {
    memset(q, 0, (size_t)(classes * classes) * sizeof *q);
    for (int64_t i = 0; i < classes; i++) {
        for (int64_t j = i + 1; j < classes; j++) {
            double wins = *chances++, loses = 1 - wins;
            q[i * classes + i] += loses * loses;
            q[j * classes + j] += wins * wins;
            q[i * classes + j] = q[j * classes + i] = -wins * loses;
        }
    }
}

// Sets `qp` to Q p, and returns p Q p.
static double multiply(const double *q, const double *p, int64_t classes, double *qp) {
    double pqp = 0;
    for (int64_t i = 0; i < classes; i++) {
        qp[i] = 0;
        for (int64_t j = 0; j < classes; j++) qp[i] += q[i * classes + j] * p[j];
        pqp += p[i] * qp[i];
    }
    return pqp;
}

static void couple(const double *q, int64_t classes, double *p, double *qp) {
    for (int64_t i = 0; i < classes; i++) p[i] = 1 / (double)classes;
    for (int round = 0; round < FR_COUPLING_ROUNDS; round++) {
        double pqp = multiply(q, p, classes, qp), error = 0;
        for (int64_t i = 0; i < classes; i++) error = fmax(error, fabs(qp[i] - pqp));
        if (error < FR_COUPLING_TOLERANCE / (double)classes) return;
        for (int64_t i = 0; i < classes; i++) {
            double step = (pqp - qp[i]) / q[i * classes + i], total = 1 + step;
            pqp = (pqp + step * (step * q[i * classes + i] + 2 * qp[i])) / (total * total);
            p[i] += step;
            for (int64_t j = 0; j < classes; j++) {
                qp[j] = (qp[j] + step * q[i * classes + j]) / total;
                p[j] /= total;
            }
        }
    }
}

static fr_status coupling_evaluate(fr_call *call) {
    int64_t classes = classes_of(call), pairs = call->in[0]->shape.dims[1];
    double *q = fr_arena_alloc(call->scratch, (size_t)(classes * (classes + 2)), sizeof *q);
    FR_NEED(q);
    double *p = q + classes * classes;
    float *result = call->out[0].data;
    for (int64_t row = 0; row < call->out[0].shape.dims[0]; row++) {
        fill_q((const float *)call->in[0]->data + row * pairs, classes, q);
        couple(q, classes, p, p + classes);
        for (int64_t i = 0; i < classes; i++) *result++ = (float)p[i];
    }
    return NULL;
}

FR_OPERATOR(INNER_PairwiseVote, 1, FR_INPUTS(1, 1), .types = vote_types, .shapes = vote_shapes,
            .evaluate = vote_evaluate, .flops = flops, .mixed_axes = fr_mixes_image_axes);
FR_OPERATOR(INNER_PairwiseCoupling, 1, FR_INPUTS(1, 1), .shapes = coupling_shapes, .evaluate = coupling_evaluate,
            .flops = flops, .mixed_axes = fr_mixes_image_axes);

// CDist: the Euclidean distance, or its square, between each row of one matrix and each row of another.
#include <inttypes.h>
#include <math.h>

#include "ops/loops.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

static fr_status takes_root(const fr_node *node, int *choice) {
    return FR_CHOICE(node, "metric", choice, "sqeuclidean", "euclidean");
}

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(takes_root(node, &(int){0}));
    return fr_types_alike(node, FERRULE_BIT(FERRULE_FLOAT32) | FERRULE_BIT(FERRULE_FLOAT64));
}

static fr_status shapes(fr_call *call) {
    const fr_shape *a = &call->in[0]->shape, *b = &call->in[1]->shape;
    FR_CHECK_INPUT(a->rank == 2 && b->rank == 2, "its inputs must be matrices, but are %s and %s",
                   fr_shape_text(a).chars, fr_shape_text(b).chars);
    FR_CHECK_INPUT(a->dims[1] == b->dims[1], "rows of %" PRId64 " features cannot be compared with rows of %" PRId64,
                   a->dims[1], b->dims[1]);
    call->out[0].shape = (fr_shape){2, {a->dims[0], b->dims[0]}};
    return NULL;
}

static fr_status evaluate(fr_call *call) {
    const fr_tensor *a = call->in[0], *b = call->in[1];
    int64_t features = a->shape.dims[1];
    int root;
    FR_TRY(takes_root(call->node, &root));
    double *x = fr_arena_alloc(call->scratch, 2 * (size_t)features, sizeof *x);
    FR_NEED(x);
    double *y = x + features;
    for (int64_t i = 0; i < a->shape.dims[0]; i++) {
        fr_load_reals(a, i * features, 1, features, x);
        for (int64_t j = 0; j < b->shape.dims[0]; j++) {
            fr_load_reals(b, j * features, 1, features, y);
            double sum = 0;
            for (int64_t k = 0; k < features; k++) sum += (x[k] - y[k]) * (x[k] - y[k]);
            fr_set_real(&call->out[0], i * b->shape.dims[0] + j, root ? sqrt(sum) : sum);
        }
    }
    return NULL;
}

static double flops(const fr_call *call) {
    return 3 * (double)fr_shape_count(&call->out[0].shape) * (double)call->in[0]->shape.dims[1];
}

static const char *rows(fr_row_case *at) {
    return fr_rows_by_roles(at, &(fr_batch_roles){{FR_BATCH_FIRST}, {FR_BATCH_FIRST}});
}

FR_OPERATOR(MS_CDist, 1, FR_INPUTS(2, 2), .flags = FR_OP_HEAVY, .types = types, .shapes = shapes, .evaluate = evaluate,
            .flops = flops, .rows = rows, FR_ATTRIBUTES({"metric", ATTR_STRING}));

// Range.
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "graph/element.h"
#include "ops/rules.h"

typedef struct range_step {
    cpu_ref target;
    const fr_tensor *start, *delta;
    int64_t count;
} range_step;

static fr_status run_range(const void *params, const cpu_context *context) {
    const range_step *step = params;
    void *target = cpu_at(context, step->target);
    int64_t count = step->count;
    double start = fr_get_real(step->start, 0), delta = fr_get_real(step->delta, 0);
    uint64_t first = (uint64_t)fr_get_int(step->start, 0), stride = (uint64_t)fr_get_int(step->delta, 0);
    if (step->start->dtype == FERRULE_FLOAT32)
        for (int64_t i = 0; i < count; i++) ((float *)target)[i] = (float)(start + (double)i * delta);
    else if (step->start->dtype == FERRULE_INT64)
        for (int64_t i = 0; i < count; i++) ((uint64_t *)target)[i] = first + (uint64_t)i * stride;
    else
        for (int64_t i = 0; i < count; i++) ((uint32_t *)target)[i] = (uint32_t)(first + (uint64_t)i * stride);
    return NULL;
}

static fr_status convert_range(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_tensor *start = fr_edge_tensor(node->inputs[0]), *delta = fr_edge_tensor(node->inputs[2]);
    if (!start || !delta) return fr_cpu_generic_step(lowering, node);
    fr_view result;
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    range_step *step = fr_cpu_add_node_step(lowering, node, "range", run_range, sizeof *step);
    FR_NEED(step);
    *step = (range_step){fr_cpu_use(lowering, &result), start, delta, result.shape.dims[0]};
    return NULL;
}

CPU_CONVERTER(range, FR_OPS(Range), CPU_FLOATS | FR_INDICES, convert_range);

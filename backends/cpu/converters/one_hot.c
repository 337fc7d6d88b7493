// OneHot: a fill with the "off" value, and then a store for each index.
#include "cpu/converters/converters.h"
#include "graph/element.h"
#include "ops/loops.h"
#include "ops/rules.h"

typedef struct one_hot_step {
    cpu_ref indices, on, result;
    ferrule_dtype index_type;
    fr_around around; // of the result
    int64_t element_size;
} one_hot_step;

static void set_range(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const one_hot_step *step = params;
    const fr_around around = step->around;
    const fr_tensor indices = {.dtype = step->index_type, .data = cpu_at(context, step->indices)};
    const void *on = cpu_at(context, step->on);
    char *result = cpu_at(context, step->result);
    int64_t outer = begin / around.inner, inner = begin % around.inner;
    for (int64_t first = begin; first < end; first += FR_RUN) {
        int64_t run[FR_RUN], count = fr_min(FR_RUN, end - first);
        fr_load_ints(&indices, first, 1, count, run);
        for (int64_t i = 0; i < count; i++) {
            const int64_t index = run[i] < 0 ? run[i] + around.size : run[i];
            if (index >= 0 && index < around.size) {
                fr_copy_element(result + ((outer * around.size + index) * around.inner + inner) * step->element_size,
                                on, (size_t)step->element_size);
            }
            if (++inner < around.inner) continue;
            inner = 0;
            outer++;
        }
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const one_hot_step *step = params;
    enum { INDEX_COST = 8 }; // see fr_cpu_parallel
    fr_cpu_parallel(context, step->around.outer * step->around.inner, INDEX_COST, set_range, step);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_view indices, values, result;
    int axis = 0;
    FR_TRY(fr_node_axis(node, -1, node->outputs[0]->shape.rank, &axis));
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &indices));
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[2], NULL, &values));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    values.shape.rank = 0;
    const fr_view off = fr_view_broadcast(&values, &result.shape);
    FR_TRY(fr_cpu_copy(lowering, node, &off, &result));
    one_hot_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "one-hot", run, sizeof *step});
    FR_NEED(step);
    values.offset++;
    *step = (one_hot_step){fr_cpu_use(lowering, &indices),      fr_cpu_use(lowering, &values),
                           fr_cpu_use(lowering, &result),       indices.dtype,
                           fr_around_axis(&result.shape, axis), (int64_t)ferrule_dtype_size(result.dtype)};
    return NULL;
}

CPU_CONVERTER(one_hot, FR_OPS(OneHot), FR_NUMBERS, convert);

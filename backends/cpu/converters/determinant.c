// Det.
#include "cpu/kernels/determinant.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "ops/rules.h"

typedef struct determinant_step {
    cpu_ref source, target;
    ferrule_dtype dtype;
    int64_t count, n;
    const cpu_thread_scratch *scratch;
} determinant_step;

static void run_matrices(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const determinant_step *step = params;
    const int64_t first = begin * (int64_t)ferrule_dtype_size(step->dtype);
    context->target->isa.determinant->determinants(
        step->dtype, (const char *)cpu_at(context, step->source) + first * step->n * step->n, end - begin, step->n,
        (char *)cpu_at(context, step->target) + first, cpu_scratch_at(context, step->scratch, thread));
}

static fr_status run(const void *params, const cpu_context *context) {
    const determinant_step *step = params;
    fr_cpu_parallel(context, step->count, step->n * step->n * (step->n + 4), run_matrices, step);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_view source, target;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &source));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &target));
    determinant_step *step = fr_cpu_add_node_step(lowering, node, "determinant", run, sizeof *step);
    FR_NEED(step);
    *step = (determinant_step){fr_cpu_use(lowering, &source), fr_cpu_use(lowering, &target), source.dtype,
                               fr_shape_count(&target.shape), source.shape.dims[source.shape.rank - 1]};
    return fr_cpu_thread_scratch(
        lowering, step->n * fr_round_up(step->n, CPU_ELIMINATED_COLUMNS) * (int64_t)sizeof(double), &step->scratch);
}

CPU_CONVERTER(determinant, FR_OPS(Det), FR_FLOATS, convert);

// Trilu.
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "graph/element.h"

// Clears one side of a diagonal, in place.
typedef struct trilu_step {
    cpu_ref matrices;
    int64_t count, rows, columns, element_size, diagonal;
    bool keeps_upper;
} trilu_step;

static void clear_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const trilu_step *step = params;
    for (int64_t row = begin; row < end; row++) {
        int64_t border = fr_clamp(row % step->rows + step->diagonal + !step->keeps_upper, 0, step->columns);
        int64_t first = step->keeps_upper ? 0 : border, length = step->keeps_upper ? border : step->columns - border;
        memset((char *)cpu_at(context, step->matrices) + (row * step->columns + first) * step->element_size, 0,
               (size_t)(length * step->element_size));
    }
}

static fr_status run_trilu(const void *params, const cpu_context *context) {
    const trilu_step *step = params;
    fr_cpu_parallel(context, step->count * step->rows, step->columns / 2, clear_rows, step);
    return NULL;
}

static fr_status convert_trilu(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_tensor *given = fr_edge_tensor(fr_node_input(node, 1));
    if (fr_node_input(node, 1) && (!given || fr_shape_count(&given->shape) != 1))
        return fr_cpu_generic_step(lowering, node);
    fr_view source, result;
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &source));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    FR_TRY(fr_cpu_copy(lowering, node, &source, &result));
    trilu_step *step = fr_cpu_add_node_step(lowering, node, "triangle", run_trilu, sizeof *step);
    FR_NEED(step);
    int rank = result.shape.rank;
    *step = (trilu_step){.matrices = fr_cpu_use(lowering, &result),
                         .count = fr_shape_span(&result.shape, 0, rank - 2),
                         .rows = result.shape.dims[rank - 2],
                         .columns = result.shape.dims[rank - 1],
                         .element_size = (int64_t)ferrule_dtype_size(result.dtype),
                         .diagonal = given ? fr_clamp(fr_get_int(given, 0), -FR_MAX_ELEMENTS, FR_MAX_ELEMENTS) : 0,
                         .keeps_upper = ferrule_node_int(node, "upper", 1)};
    return NULL;
}

CPU_CONVERTER(trilu, FR_OPS(Trilu), CPU_NOT_STRINGS, convert_trilu);

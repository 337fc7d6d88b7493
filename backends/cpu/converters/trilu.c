// Trilu.
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "graph/element.h"

// Copies one side of a diagonal, and clears the other.
typedef struct trilu_step {
    cpu_ref source, result;
    int64_t count, rows, columns, element_size, diagonal;
    int64_t source_row; // in elements
    bool keeps_upper;
} trilu_step;

static void write_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const trilu_step *step = params;
    int64_t size = step->element_size, bytes = step->columns * size;
    for (int64_t row = begin, inner = begin % step->rows; row < end;
         row++, inner = inner + 1 < step->rows ? inner + 1 : 0) {
        const char *from = (const char *)cpu_at(context, step->source) + row * step->source_row * size;
        char *to = (char *)cpu_at(context, step->result) + row * bytes;
        int64_t border = fr_clamp(inner + step->diagonal + !step->keeps_upper, 0, step->columns) * size;
        if (step->keeps_upper) {
            memset(to, 0, (size_t)border);
            memmove(to + border, from + border, (size_t)(bytes - border));
        } else {
            memmove(to, from, (size_t)border);
            memset(to + border, 0, (size_t)(bytes - border));
        }
    }
}

static fr_status run_trilu(const void *params, const cpu_context *context) {
    const trilu_step *step = params;
    int64_t row_floats = step->columns * step->element_size / (int64_t)sizeof(float);
    fr_cpu_parallel(context, step->count * step->rows, row_floats + CPU_MIN_RUN_COST, write_rows, step);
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
    int rank = result.shape.rank;
    int64_t source_row;
    if (!fr_view_rows(&source, rank - 1, &source_row)) { // then it is copied first, and cleared in place
        FR_TRY(fr_cpu_copy(lowering, node, &source, &result));
        source = result;
        source_row = result.shape.dims[rank - 1];
    }
    trilu_step *step = fr_cpu_add_node_step(lowering, node, "triangle", run_trilu, sizeof *step);
    FR_NEED(step);
    *step = (trilu_step){.source = fr_cpu_use(lowering, &source),
                         .result = fr_cpu_use(lowering, &result),
                         .source_row = source_row,
                         .count = fr_shape_span(&result.shape, 0, rank - 2),
                         .rows = result.shape.dims[rank - 2],
                         .columns = result.shape.dims[rank - 1],
                         .element_size = (int64_t)ferrule_dtype_size(result.dtype),
                         .diagonal = given ? fr_clamp(fr_get_int(given, 0), -FR_MAX_ELEMENTS, FR_MAX_ELEMENTS) : 0,
                         .keeps_upper = ferrule_node_int(node, "upper", 1)};
    return NULL;
}

CPU_CONVERTER(trilu, FR_OPS(Trilu), CPU_NOT_STRINGS, convert_trilu);

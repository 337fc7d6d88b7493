#include "cpu/converters/gather_in_rows.h"

#include <stdatomic.h>

#include "cpu/live_rows.h"
#include "cpu/matrix_batch.h"
#include "ops/rules.h"

// Shorter rows are not worth locating one by one.
#define MIN_ROW_LENGTH 4

typedef struct rows_step {
    const fr_node *node;
    fr_view data, indices; // `data` has the indices' sizes on all axes but the last
    cpu_ref first_data, first_index, result;
    int64_t rows;
} rows_step;

typedef struct rows_call {
    const rows_step *step;
    _Atomic int64_t *bad_index; // stays 0, which is in range, unless some index is not
} rows_call;

static void gather_rows(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const rows_call *call = params;
    const rows_step *step = call->step;
    const int last = step->data.shape.rank - 1;
    const int64_t size = step->data.shape.dims[last], length = step->indices.shape.dims[last];
    const int64_t data_stride = cpu_column_stride(&step->data), index_stride = cpu_column_stride(&step->indices);
    for (int64_t row = begin; row < end; row++) {
        const float *data = (const float *)cpu_at(context, step->first_data) + fr_view_locate(&step->data, last, row);
        const int64_t *indices =
            (const int64_t *)cpu_at(context, step->first_index) + fr_view_locate(&step->indices, last, row);
        float *result = (float *)cpu_at(context, step->result) + row * length;
        for (int64_t i = 0; i < length; i++) {
            int64_t index = indices[i * index_stride];
            if (__builtin_expect((uint64_t)index >= (uint64_t)size, 0)) {
                if (index >= 0 || index < -size) {
                    atomic_store(call->bad_index, index);
                    return;
                }
                index += size;
            }
            result[i] = data[index * data_stride];
        }
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const rows_step *step = params;
    const int last = step->data.shape.rank - 1;
    _Atomic int64_t bad_index = 0;
    fr_cpu_parallel(context, step->rows, 4 * step->indices.shape.dims[last] + CPU_MIN_RUN_COST, gather_rows,
                    &(rows_call){step, &bad_index});
    return fr_node_context(fr_index_resolve(&(int64_t){bad_index}, step->data.shape.dims[last]), step->node);
}

fr_status fr_cpu_lower_gather_in_rows(cpu_lowering *lowering, const fr_node *node, int axis, bool *is_lowered) {
    const fr_edge *source = node->inputs[0], *choice = node->inputs[1];
    const int last = source->shape.rank - 1;
    *is_lowered = axis == last && !source->weight && source->type.dtype == FERRULE_FLOAT32 &&
                  choice->type.dtype == FERRULE_INT64 && choice->shape.dims[last] >= MIN_ROW_LENGTH;
    if (!*is_lowered) return NULL;
    fr_view data, indices, result;
    FR_TRY(fr_cpu_view(lowering, source, &data));
    FR_TRY(fr_cpu_view(lowering, choice, &indices));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &result));
    for (int i = 0; i < last; i++) data.shape.dims[i] = indices.shape.dims[i];
    rows_step *step = fr_cpu_add_step(lowering, &(cpu_step_info){node, "gather", run, sizeof *step,
                                                                 .bytes = 8.0 * (double)fr_shape_count(&result.shape)});
    FR_NEED(step);
    *step = (rows_step){node,
                        data,
                        indices,
                        fr_cpu_use(lowering, &data),
                        fr_cpu_use(lowering, &indices),
                        fr_cpu_use(lowering, &result),
                        fr_shape_span(&result.shape, 0, last)};
    fr_cpu_follow_rows(lowering, &result, &step->rows);
    return NULL;
}

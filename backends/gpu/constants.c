// Uploading what a plan's steps read: weights, which the session's plans share, and the plan's own tables.
#include <string.h>

#include "base/numbers.h"
#include "gpu/plan.h"

#define TRANSPOSED_BLOCK 32 // rows that are transposed together, so that reads stay in the cache

static fr_status fill_transposed(const void *weight, void *bytes) {
    ferrule_value *matrix;
    FR_TRY(ferrule_weight_load(weight, &matrix));
    const float *from = ferrule_tensor_data(matrix);
    float *to = bytes;
    int64_t rows = ferrule_tensor_dims(matrix)[0], columns = ferrule_tensor_dims(matrix)[1];
    for (int64_t top = 0; top < rows; top += TRANSPOSED_BLOCK) {
        for (int64_t column = 0; column < columns; column++) {
            for (int64_t row = top; row < fr_min(top + TRANSPOSED_BLOCK, rows); row++)
                to[column * rows + row] = from[row * columns + column];
        }
    }
    ferrule_value_release(matrix);
    return NULL;
}

static fr_status upload_weight(ferrule_job *job, gpu_buffer *buffer) {
    ferrule_recipe recipe = {sizeof recipe, &buffer->weight, 1};
    if (buffer->transposed) {
        recipe.parameters = buffer->weight->tensor.shape.dims;
        recipe.parameter_bytes = sizeof(int64_t);
        recipe.result_bytes = (size_t)buffer->bytes;
        recipe.fill = fill_transposed;
        recipe.context = buffer->weight;
    }
    return ferrule_job_upload_weight(job, &recipe, &buffer->tensor);
}

static fr_status fill_tables(const void *context, void *bytes) {
    const gpu_plan *plan = context;
    for (size_t i = 0; i < plan->buffers.count; i++) {
        const gpu_buffer *buffer = &plan->buffers.items[i];
        if (buffer->kind == GPU_IN_CONSTANTS) memcpy((char *)bytes + buffer->offset, buffer->constant, buffer->bytes);
    }
    return NULL;
}

fr_status fr_gpu_upload_constants(gpu_plan *plan, ferrule_job *job) {
    for (size_t i = 0; i < plan->buffers.count; i++) {
        gpu_buffer *buffer = &plan->buffers.items[i];
        if (!buffer->steps_through) buffer->kind = GPU_NO_BUFFER;
        if (buffer->kind == GPU_IN_WEIGHT) FR_TRY(upload_weight(job, buffer));
        if (buffer->kind != GPU_IN_CONSTANTS) continue;
        buffer->offset = (size_t)plan->constant_bytes;
        plan->constant_bytes += fr_round_up(buffer->bytes, GPU_ALIGNMENT);
    }
    ferrule_recipe tables = {sizeof tables, .result_bytes = (size_t)plan->constant_bytes, .fill = fill_tables,
                             .context = plan};
    return plan->constant_bytes ? ferrule_job_upload_weight(job, &tables, &plan->constants) : NULL;
}

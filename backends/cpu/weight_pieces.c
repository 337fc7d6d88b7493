#include "cpu/weight_pieces.h"

#include "base/numbers.h"
#include "graph/half.h"

fr_key fr_cpu_recipe(const char *kind, int64_t variant, const float *scale, int64_t scale_count) {
    fr_key key = fr_key_int(fr_key_string((fr_key){0}, kind), variant);
    return scale ? fr_key_bytes(key, scale, scale_count * sizeof *scale) : key;
}

static fr_key form_key(const cpu_lowering *lowering, const fr_weight *weight, fr_key recipe) {
    return fr_key_join(fr_key_join(weight->key, recipe), lowering->target->layout_key);
}

bool fr_cpu_may_prepare(const cpu_lowering *lowering, const fr_weight *weight, fr_key recipe) {
    return !lowering->quick || fr_prepared_has(lowering->device->prepared, form_key(lowering, weight, recipe));
}

fr_status fr_cpu_prepare(cpu_lowering *lowering, const fr_weight *weight, fr_key recipe, int64_t size, fr_fill_fn fill,
                         const void *context, const void **bytes) {
    if (!fr_key_equal(weight->key, (fr_key){0}))
        return fr_prepared_get(lowering->device->prepared, form_key(lowering, weight, recipe), size, fill, context,
                               bytes);
    char *memory = fr_arena_alloc(lowering->arena, size + FR_ALIGNMENT, 1);
    FR_NEED(memory);
    memory += -(uintptr_t)memory % FR_ALIGNMENT;
    *bytes = memory;
    return fill(context, memory);
}

typedef struct reading {
    const cpu_weight_pieces *pieces;
    const char *whole; // all the elements, if they are in memory
    char *buffers;     // for each thread, a piece as stored and then widened
    int64_t stored_bytes, buffer_bytes;
    fr_status *failures; // for each thread
} reading;

static void read_piece(const void *context, int64_t index, int thread) {
    const reading *job = context;
    const cpu_weight_pieces *pieces = job->pieces;
    ferrule_dtype dtype = pieces->weight->tensor.dtype;
    int64_t first = pieces->first + index * pieces->piece,
            count = fr_min(pieces->piece, pieces->count - index * pieces->piece);
    char *buffer = job->buffers + thread * job->buffer_bytes;
    if (!job->whole && !job->failures[thread])
        job->failures[thread] = ferrule_weight_read(pieces->weight, first, count, buffer);
    if (job->failures[thread]) return;
    const void *elements = job->whole ? job->whole + first * ferrule_dtype_size(dtype) : buffer;
    if (pieces->widen && fr_dtype_is_half(dtype)) {
        float *wide = (float *)(buffer + job->stored_bytes);
        for (int64_t i = 0; i < count; i++) wide[i] = fr_half_to_float(dtype, ((const uint16_t *)elements)[i]);
        elements = wide;
    }
    pieces->visit(pieces->context, index, elements, count);
}

fr_status fr_cpu_visit_weight(const ferrule_device *device, const cpu_weight_pieces *pieces) {
    const fr_weight *weight = pieces->weight;
    ferrule_value *loaded = NULL;
    if (!fr_weight_reads_in_parts(weight)) FR_TRY(ferrule_weight_load(weight, &loaded));

    int64_t count = fr_ceil_div(pieces->count, pieces->piece), longest = fr_min(pieces->piece, pieces->count);
    int threads = (int)fr_min(device->settings->threads, count);
    fr_status failures[FR_MAX_THREADS] = {0};
    reading job = {pieces, loaded ? loaded->tensor.data : weight->tensor.data, .failures = failures};
    job.stored_bytes = fr_round_up(longest * (int64_t)ferrule_dtype_size(weight->tensor.dtype), FR_ALIGNMENT);
    bool widens = pieces->widen && fr_dtype_is_half(weight->tensor.dtype);
    job.buffer_bytes = job.stored_bytes + (widens ? 2 * job.stored_bytes : 0);
    job.buffers = fr_alloc_aligned(job.buffer_bytes * threads);
    fr_status status = job.buffers ? NULL : fr_out_of_memory();
    if (!status) fr_pool_for(device->pool, threads, count, read_piece, &job);
    for (int i = 0; i < threads; i++) {
        if (status)
            ferrule_status_free(failures[i]);
        else
            status = failures[i];
    }
    fr_free(job.buffers);
    ferrule_value_release(loaded);
    return status;
}

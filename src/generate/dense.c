// Caches as dense tensors, for a session that takes no pages.
//
// While the same sequences run together, each pass is fed what the last one gave, and nothing is copied or leaves its
// device. After any other change (a rewind, another batch, more room) the rows are gathered again on the host.
#include "generate/cache.h"
#include "graph/space.h"

fr_status fr_dense_set_create(const fr_cache_batch *batch, ferrule_value *const *values, fr_dense_set **set) {
    size_t count = batch->form->tensors.count;
    FR_NEED(*set = fr_alloc(1, sizeof **set + count * sizeof(ferrule_value *)));
    atomic_init(&(*set)->references, 1);
    (*set)->rows = batch->count;
    (*set)->extent = batch->extent;
    (*set)->count = count;
    for (size_t i = 0; i < count; i++) (*set)->values[i] = ferrule_value_retain(values[i]);
    return NULL;
}

void fr_dense_set_release(fr_dense_set *set) {
    if (!set || atomic_fetch_sub_explicit(&set->references, 1, memory_order_acq_rel) != 1) return;
    for (size_t i = 0; i < set->count; i++) ferrule_value_release(set->values[i]);
    fr_free(set);
}

// Whether the rows are just those of one set, as it was made.
static bool is_one_set(const fr_cache_batch *batch) {
    const fr_dense_set *set = batch->rows[0]->set;
    if (!set || set->rows != batch->count || set->extent != batch->extent) return false;
    for (int64_t row = 0; row < batch->count; row++) {
        const fr_kv_cache *cache = batch->rows[row];
        if (cache->set != set || cache->row != row || cache->length != cache->filled) return false;
    }
    return true;
}

bool fr_dense_is_private(const fr_cache_batch *batch) {
    return !is_one_set(batch) ||
           atomic_load_explicit(&batch->rows[0]->set->references, memory_order_acquire) == batch->count;
}

// Both tensors are seen as [outer, rows, middle, positions, inner].
static void copy_row(const fr_cache_tensor *tensor, const fr_tensor *source, const fr_kv_cache *cache,
                     const fr_tensor *target, int64_t row, int64_t start) {
    const fr_shape *from = &source->shape, *to = &target->shape;
    bool is_state = tensor->length_axis == FR_ABSENT;
    int batch_axis = tensor->batch_axis, length_axis = is_state ? batch_axis : tensor->length_axis;
    int64_t outer = fr_shape_span(to, 0, batch_axis), middle = fr_shape_span(to, batch_axis + 1, length_axis);
    size_t inner = (size_t)fr_shape_span(to, length_axis + 1, to->rank) * ferrule_dtype_size(tensor->dtype);
    for (int64_t i = 0; i < outer; i++) {
        for (int64_t j = 0; j < middle; j++) {
            int64_t read = (i * from->dims[batch_axis] + cache->row) * middle + j;
            int64_t written = (i * to->dims[batch_axis] + row) * middle + j;
            if (!is_state) read = read * from->dims[length_axis] + cache->start;
            if (!is_state) written = written * to->dims[length_axis] + start;
            memcpy((char *)target->data + (size_t)written * inner, (char *)source->data + (size_t)read * inner,
                   (size_t)(is_state ? 1 : cache->length) * inner);
        }
    }
}

// Padding is zeros, as is a state before the first token.
static fr_status gather(const fr_cache_batch *batch, size_t index, ferrule_value **gathered) {
    const fr_cache_tensor *tensor = &batch->form->tensors.items[index];
    fr_shape shape = fr_cache_tensor_shape(tensor, batch->count, batch->extent);
    FR_TRY(fr_value_create(tensor->dtype, &shape, gathered));
    const fr_tensor *target = &(*gathered)->tensor;
    memset(target->data, 0, fr_tensor_bytes(target));
    const fr_dense_set *fetched = NULL;
    ferrule_value *source = NULL;
    fr_status status = NULL;
    for (int64_t row = 0; !status && row < batch->count; row++) {
        const fr_kv_cache *cache = batch->rows[row];
        if (!cache->set) continue;
        if (cache->set != fetched) {
            ferrule_value_release(source);
            source = ferrule_value_retain((fetched = cache->set)->values[index]);
            status = fr_value_move_to(NULL, &source);
        }
        int64_t start = batch->form->pads_right ? 0 : batch->extent - cache->length;
        if (!status) copy_row(tensor, &source->tensor, cache, target, row, start);
    }
    ferrule_value_release(source);
    return status;
}

fr_status fr_dense_feed(const fr_cache_batch *batch, ferrule_value **inputs) {
    bool is_ready = is_one_set(batch);
    for (size_t i = 0; i < batch->form->tensors.count; i++) {
        ferrule_value **input = &inputs[batch->form->tensors.items[i].input];
        if (is_ready) *input = ferrule_value_retain(batch->rows[0]->set->values[i]);
        if (!is_ready) FR_TRY(gather(batch, i, input));
    }
    return NULL;
}

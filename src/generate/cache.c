// What paged and dense caches have in common.
#include "generate/cache.h"

#include "base/numbers.h"

fr_status fr_cache_form_use_pages(fr_cache_form *form, ferrule_dtype page_dtype) {
    size_t bytes = 0;
    for (size_t i = 0; i < form->tensors.count; i++) {
        fr_cache_tensor *tensor = &form->tensors.items[i];
        fr_shape page = fr_cache_tensor_shape(tensor, 1, FR_PAGE_POSITIONS);
        FR_TRY(fr_context(fr_shape_check(&page), "input '%s'", tensor->name));
        tensor->offset = bytes;
        bytes += (size_t)fr_shape_count(&page) * ferrule_dtype_size(page_dtype); // a multiple of FR_ALIGNMENT
    }
    form->page_dtype = page_dtype;
    return fr_page_pool_create(bytes, &form->pool);
}

fr_shape fr_cache_tensor_shape(const fr_cache_tensor *tensor, int64_t rows, int64_t extent) {
    fr_shape shape = tensor->shape;
    shape.dims[tensor->batch_axis] = rows;
    if (tensor->length_axis != FR_ABSENT) shape.dims[tensor->length_axis] = extent;
    return shape;
}

void fr_kv_cache_clear(fr_kv_cache *cache) {
    for (size_t i = 0; i < cache->pages.count; i++) fr_page_release(cache->pages.items[i]);
    fr_free(cache->pages.items);
    fr_dense_set_release(cache->set);
    *cache = (fr_kv_cache){0};
}

fr_status fr_kv_cache_share(const fr_kv_cache *cache, fr_kv_cache *twin) {
    size_t count = (size_t)fr_min((int64_t)cache->pages.count, fr_page_count(cache->length));
    fr_page **pages = NULL;
    if (count) FR_NEED(pages = fr_alloc(count, sizeof *pages));
    for (size_t i = 0; i < count; i++) pages[i] = fr_page_retain(cache->pages.items[i]);
    if (cache->set) atomic_fetch_add_explicit(&cache->set->references, 1, memory_order_relaxed);
    *twin = *cache;
    twin->pages.items = pages;
    twin->pages.count = twin->pages.capacity = count;
    return NULL;
}

void fr_kv_cache_truncate(const fr_cache_form *form, fr_kv_cache *cache, int64_t length) {
    if (length < cache->length) cache->length = form->is_recurrent ? 0 : length;
    // A run that failed may have written past the length, and into pages after it.
    cache->has_stale_tail = true;
    cache->filled = -1;
    while ((int64_t)cache->pages.count > fr_page_count(cache->length))
        fr_page_release(cache->pages.items[--cache->pages.count]);
    if (!cache->length) fr_kv_cache_clear(cache);
}

fr_status fr_cache_feed(const fr_cache_batch *batch, int64_t added, fr_arena *arena, ferrule_value **inputs) {
    return batch->form->pool ? fr_pages_feed(batch, added, arena, inputs) : fr_dense_feed(batch, inputs);
}

static fr_status check_results(const fr_cache_batch *batch, ferrule_value *const *values) {
    for (size_t i = 0; i < batch->form->tensors.count; i++) {
        const fr_cache_tensor *tensor = &batch->form->tensors.items[i];
        const fr_tensor *given = &values[i]->tensor;
        fr_shape shape = fr_cache_tensor_shape(tensor, batch->count, batch->extent);
        if (values[i]->kind == FERRULE_TENSOR && !values[i]->paged && given->dtype == tensor->dtype &&
            fr_shape_equal(&given->shape, &shape))
            continue;
        int axis = tensor->length_axis;
        if (axis != FR_ABSENT && given->shape.rank == shape.rank && given->shape.dims[axis] < batch->extent) {
            return fr_error(FERRULE_UNSUPPORTED,
                            "the model keeps only %lld of the %lld positions of '%s', and a sequence needs them all; "
                            "export it with a cache that is not cut to its sliding window",
                            (long long)given->shape.dims[axis], (long long)batch->extent, tensor->name);
        }
        return fr_error(FERRULE_UNSUPPORTED, "the model gave %s %s for its input '%s', which must get %s %s",
                        ferrule_dtype_name(given->dtype), fr_shape_text(&given->shape).chars, tensor->name,
                        ferrule_dtype_name(tensor->dtype), fr_shape_text(&shape).chars);
    }
    return NULL;
}

static fr_status fill_rows(const fr_cache_batch *batch, ferrule_value *const *values, const int64_t *lengths,
                           fr_kv_cache *filled) {
    const fr_cache_form *form = batch->form;
    fr_dense_set *set = NULL;
    if (!form->pool) FR_TRY(fr_dense_set_create(batch, values, &set));
    if (set) atomic_store_explicit(&set->references, (int)batch->count, memory_order_relaxed);
    for (int64_t row = 0; row < batch->count; row++) {
        int64_t length = lengths[row], start = form->pads_right ? 0 : batch->extent - length;
        if (form->pool) FR_TRY(fr_pages_import(form, values, row, start, length, &filled[row]));
        if (set) filled[row] = (fr_kv_cache){length, .set = set, .row = row, .start = start, .filled = length};
    }
    return NULL;
}

fr_status fr_cache_store(const fr_cache_batch *batch, ferrule_value *const *values, const int64_t *lengths) {
    FR_TRY(check_results(batch, values));
    fr_kv_cache *filled = fr_alloc((size_t)batch->count, sizeof *filled);
    FR_NEED(filled);
    fr_status status = fill_rows(batch, values, lengths, filled);
    for (int64_t row = 0; row < batch->count; row++) {
        fr_kv_cache_clear(status ? &filled[row] : batch->rows[row]);
        if (!status) *batch->rows[row] = filled[row];
    }
    fr_free(filled);
    return status;
}

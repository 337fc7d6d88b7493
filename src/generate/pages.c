// Caches in pages. A page that forks share is never written: the first to append to it takes a copy.
#include "generate/cache.h"
#include "graph/element.h"

enum { HEAD_AXIS = 1, LENGTH_AXIS = 2, SIZE_AXIS = 3 };

// Zeroes the positions of a page from `first` on.
static void clear_tail(const fr_cache_form *form, fr_page *page, int64_t first) {
    size_t element_bytes = ferrule_dtype_size(form->page_dtype);
    for (size_t i = 0; i < form->tensors.count; i++) {
        const fr_cache_tensor *tensor = &form->tensors.items[i];
        int64_t heads = tensor->shape.dims[HEAD_AXIS], size = tensor->shape.dims[SIZE_AXIS];
        // Keys have a run of positions for each element of a head, and values one for the whole head.
        size_t position_bytes = element_bytes * (size_t)(tensor->is_keys ? 1 : size);
        char *run = page->memory + tensor->offset;
        for (int64_t left = heads * (tensor->is_keys ? size : 1); left > 0; left--) {
            memset(run + (size_t)first * position_bytes, 0, (size_t)(FR_PAGE_POSITIONS - first) * position_bytes);
            run += FR_PAGE_POSITIONS * position_bytes;
        }
    }
}

static fr_status add_pages(const fr_cache_form *form, fr_kv_cache *cache, int64_t length) {
    while ((int64_t)cache->pages.count < fr_page_count(length)) {
        fr_page *page;
        FR_TRY(fr_page_take(form->pool, &page));
        if (FR_PUSH(NULL, cache->pages, page)) continue;
        fr_page_release(page);
        return fr_out_of_memory();
    }
    return NULL;
}

// Gives the cache zeroed room of its own for `added` more positions.
static fr_status make_room(const fr_cache_form *form, fr_kv_cache *cache, int64_t added) {
    int64_t used = cache->length % FR_PAGE_POSITIONS;
    if (used) {
        fr_page **last = &cache->pages.items[cache->length / FR_PAGE_POSITIONS], *shared = *last, *copy;
        if (fr_page_is_shared(shared)) {
            FR_TRY(fr_page_copy(shared, &copy));
            *last = copy;
            fr_page_release(shared);
        }
        if (cache->has_stale_tail) clear_tail(form, *last, used);
    }
    cache->has_stale_tail = false;
    return add_pages(form, cache, cache->length + added);
}

fr_status fr_pages_feed(const fr_cache_batch *batch, int64_t added, fr_arena *arena, ferrule_value **inputs) {
    const fr_cache_form *form = batch->form;
    fr_paged_row *rows = fr_arena_alloc(arena, (size_t)batch->count, sizeof *rows);
    fr_paged *tensors = fr_arena_alloc(arena, form->tensors.count, sizeof *tensors);
    FR_NEED(rows && tensors);
    for (int64_t row = 0; row < batch->count; row++) {
        fr_kv_cache *cache = batch->rows[row];
        if (added) FR_TRY(make_room(form, cache, added));
        char **pages = fr_arena_alloc(arena, cache->pages.count, sizeof *pages);
        FR_NEED(pages);
        for (size_t i = 0; i < cache->pages.count; i++) pages[i] = cache->pages.items[i]->memory;
        rows[row] = (fr_paged_row){pages, cache->length, cache->length + added};
    }
    for (size_t i = 0; i < form->tensors.count; i++) {
        const fr_cache_tensor *tensor = &form->tensors.items[i];
        fr_shape shape = fr_cache_tensor_shape(tensor, batch->count, batch->extent);
        tensors[i] = (fr_paged){rows, tensor->offset, form->page_dtype, tensor->is_keys};
        FR_TRY(fr_paged_value_create(tensor->dtype, &shape, &tensors[i], &inputs[tensor->input]));
    }
    return NULL;
}

// ---- From dense tensors ----

// Stores `count` elements that lie together, `stride` elements apart.
static void scatter(const fr_tensor *source, int64_t from, int64_t count, const fr_tensor *target, int64_t to,
                    int64_t stride) {
    if (source->dtype == FERRULE_FLOAT32 && target->dtype == FERRULE_FLOAT32) {
        for (int64_t i = 0; i < count; i++)
            ((float *)target->data)[to + i * stride] = ((float *)source->data)[from + i];
    } else if (source->dtype == FERRULE_FLOAT32) {
        for (int64_t i = 0; i < count; i++)
            ((uint16_t *)target->data)[to + i * stride] = fr_float_to_float16(((float *)source->data)[from + i]);
    } else {
        for (int64_t i = 0; i < count; i++) fr_set_real(target, to + i * stride, fr_get_real(source, from + i));
    }
}

static void import_tensor(const fr_cache_form *form, const fr_cache_tensor *tensor, const fr_tensor *source,
                          int64_t row, int64_t start, const fr_kv_cache *cache) {
    const int64_t *dims = source->shape.dims;
    int64_t size = dims[SIZE_AXIS];
    for (int64_t head = 0; head < dims[HEAD_AXIS]; head++) {
        int64_t first = (row * dims[HEAD_AXIS] + head) * dims[LENGTH_AXIS] + start;
        for (int64_t at = 0; at < cache->length; at++) {
            char *memory = cache->pages.items[at / FR_PAGE_POSITIONS]->memory + tensor->offset;
            scatter(source, (first + at) * size, size, &(fr_tensor){.dtype = form->page_dtype, .data = memory},
                    fr_page_index(tensor->is_keys, size, head, at % FR_PAGE_POSITIONS, 0),
                    tensor->is_keys ? FR_PAGE_POSITIONS : 1);
        }
    }
}

fr_status fr_pages_import(const fr_cache_form *form, ferrule_value *const *values, int64_t row, int64_t start,
                          int64_t length, fr_kv_cache *cache) {
    FR_TRY(add_pages(form, cache, length));
    cache->length = length;
    for (size_t i = 0; i < form->tensors.count; i++)
        import_tensor(form, &form->tensors.items[i], &values[i]->tensor, row, start, cache);
    return NULL;
}

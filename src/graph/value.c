#include "graph/value.h"

#include <string.h>

#include "base/admission.h"
#include "base/numbers.h"
#include "base/recycler.h"
#include "graph/space.h"

static fr_status check_dtype(ferrule_dtype dtype) {
    return ferrule_dtype_size(dtype) ? NULL : fr_error(FERRULE_INVALID_ARGUMENT, "%d is not an element type", dtype);
}

static fr_status null_argument(const char *name) {
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is NULL", name);
}

static bool is_tensor(const ferrule_value *value) {
    return value && value->kind == FERRULE_TENSOR;
}

static bool has_string(const ferrule_value *value, size_t index) {
    return is_tensor(value) && value->tensor.dtype == FERRULE_STRING &&
           index < (size_t)fr_shape_count(&value->tensor.shape);
}

fr_status fr_value_create(ferrule_dtype dtype, const fr_shape *shape, ferrule_value **value) {
    *value = NULL;
    FR_TRY(check_dtype(dtype));
    FR_TRY(fr_shape_check(shape));
    size_t header = (size_t)fr_round_up(sizeof(ferrule_value), FR_ALIGNMENT);
    size_t bytes = (size_t)fr_shape_count(shape) * ferrule_dtype_size(dtype);
    size_t capacity;
    fr_charge charge;
    ferrule_value *created =
        fr_budget_charge(header + bytes, &charge) ? fr_recycler_take(header + bytes, &capacity) : NULL;
    if (!created) {
        fr_budget_refund(&charge);
        return fr_context(fr_out_of_memory(), "%s tensor of shape %s", ferrule_dtype_name(dtype),
                          fr_shape_text(shape).chars);
    }
    *created = (ferrule_value){
        .references = 1, .tensor = {dtype, *shape, (char *)created + header}, .capacity = capacity, .charge = charge};
    if (dtype == FERRULE_STRING) memset(created->tensor.data, 0, bytes);
    *value = created;
    return NULL;
}

ferrule_status *ferrule_tensor_defer(ferrule_allocate_fn allocate, void *context, ferrule_value **tensor) {
    if (!tensor) return null_argument("tensor");
    *tensor = NULL;
    if (!allocate) return null_argument("allocate");
    FR_NEED(*tensor = fr_alloc(1, sizeof **tensor));
    **tensor = (ferrule_value){
        .references = 1, .tensor.shape.rank = 1, .borrowed = true, .release_context = context, .allocate = allocate};
    return NULL;
}

fr_status fr_value_place(ferrule_value *value, ferrule_dtype dtype, const fr_shape *shape) {
    if (!value->allocate) return NULL;
    if (dtype == FERRULE_STRING) return fr_error(FERRULE_INVALID_ARGUMENT, "a deferred tensor cannot hold strings");
    FR_TRY(check_dtype(dtype));
    FR_TRY(fr_shape_check(shape));
    bool had_core = fr_turn_has_core();
    fr_turn_pause(); // the callback may block, or run a session
    void *data = value->allocate(value->release_context, dtype, shape->dims, (size_t)shape->rank);
    FR_NEED(data || fr_shape_count(shape) == 0);
    value->tensor = (fr_tensor){dtype, *shape, data ? data : value}; // no tensor's data is NULL
    value->allocate = NULL;
    return had_core ? fr_turn_check() : NULL;
}

fr_status fr_value_own_strings(ferrule_value *value) {
    if (ferrule_tensor_dtype(value) != FERRULE_STRING) return NULL;
    fr_string *strings = value->tensor.data;
    size_t count = ferrule_tensor_count(value), total = 0;
    for (size_t i = 0; i < count; i++) {
        if (!strings[i].bytes) strings[i].length = 0;
        FR_NEED(!__builtin_add_overflow(total, strings[i].length + 1, &total));
    }
    char *next = fr_arena_alloc(&value->strings, total, 1); // its zeros end the strings
    FR_NEED(next);
    for (size_t i = 0; i < count; i++) {
        if (strings[i].length) memcpy(next, strings[i].bytes, strings[i].length);
        strings[i].bytes = next;
        next += strings[i].length + 1;
    }
    return NULL;
}

fr_status fr_value_drop_on_failure(fr_status status, ferrule_value **value) {
    if (status) {
        ferrule_value_release(*value);
        *value = NULL;
    }
    return status;
}

fr_status fr_value_from_tensor(const fr_tensor *tensor, ferrule_value **value) {
    FR_TRY(fr_value_create(tensor->dtype, &tensor->shape, value));
    size_t bytes = fr_tensor_bytes(tensor);
    if (bytes) memcpy((*value)->tensor.data, tensor->data, bytes);
    return fr_value_drop_on_failure(fr_value_own_strings(*value), value);
}

// With room for `count` items, and none yet.
static ferrule_value *allocate_container(ferrule_kind kind, size_t count) {
    size_t bytes = sizeof(ferrule_value) + count * sizeof(ferrule_value *);
    fr_charge charge;
    ferrule_value *container = fr_budget_charge(bytes, &charge) ? fr_alloc(1, bytes) : NULL;
    if (container)
        *container = (ferrule_value){.references = 1, .kind = kind, .items = (void *)(container + 1), .charge = charge};
    else
        fr_budget_refund(&charge);
    return container;
}

fr_status fr_value_copy(const ferrule_value *source, ferrule_value **copy) {
    if (source->place.space) return fr_value_copy_to(source->place.space, source, copy);
    if (is_tensor(source)) return fr_value_from_tensor(&source->tensor, copy);
    ferrule_value *container = *copy = allocate_container(source->kind, source->item_count);
    FR_NEED(container);
    container->tensor.dtype = source->tensor.dtype;
    for (size_t i = 0; i < source->item_count; i++) {
        FR_TRY(fr_value_drop_on_failure(fr_value_copy(source->items[i], &container->items[i]), copy));
        container->item_count++;
    }
    return NULL;
}

static fr_status create_container(ferrule_kind kind, ferrule_value *const *items, size_t count,
                                  ferrule_value **container) {
    if (!container) return null_argument("the result");
    *container = NULL;
    for (size_t i = 0; i < count; i++) {
        if (!items || !items[i]) return fr_error(FERRULE_INVALID_ARGUMENT, "item %zu is NULL", i);
        if (items[i]->place.space) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "item %zu is on %s, but containers hold only host memory", i,
                            items[i]->place.space->name);
        }
    }
    FR_NEED(*container = allocate_container(kind, count));
    for (size_t i = 0; i < count; i++) (*container)->items[i] = ferrule_value_retain(items[i]);
    (*container)->item_count = count;
    return NULL;
}

ferrule_status *ferrule_sequence_create(ferrule_value *const *items, size_t count, ferrule_value **sequence) {
    return create_container(FERRULE_SEQUENCE, items, count, sequence);
}

ferrule_status *ferrule_map_create(ferrule_value *keys, ferrule_value *values, ferrule_value **map) {
    if (ferrule_tensor_rank(keys) != 1 || ferrule_tensor_rank(values) != 1 ||
        ferrule_tensor_count(keys) != ferrule_tensor_count(values)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "a map's keys and values must be tensors of rank 1 and one length");
    }
    return create_container(FERRULE_MAP, (ferrule_value *[]){keys, values}, 2, map);
}

ferrule_status *ferrule_optional_create(ferrule_value *item, ferrule_value **optional) {
    return create_container(FERRULE_OPTIONAL, &item, item ? 1 : 0, optional);
}

ferrule_status *ferrule_tensor_create(ferrule_dtype dtype, const int64_t *dims, size_t rank, ferrule_value **tensor) {
    if (!tensor) return null_argument("tensor");
    *tensor = NULL;
    fr_shape shape;
    FR_TRY(fr_shape_make(dims, rank, &shape));
    return fr_value_create(dtype, &shape, tensor);
}

fr_status fr_tensor_check_memory(const fr_tensor *form, const void *data, size_t bytes) {
    size_t needed = fr_tensor_bytes(form);
    if (bytes < needed) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "a %s tensor of shape %s needs %zu bytes, but got %zu",
                        ferrule_dtype_name(form->dtype), fr_shape_text(&form->shape).chars, needed, bytes);
    }
    return needed && !data ? null_argument("data") : NULL;
}

ferrule_status *ferrule_tensor_wrap(ferrule_dtype dtype, const int64_t *dims, size_t rank, void *data, size_t bytes,
                                    void (*release)(void *context), void *context, ferrule_value **tensor) {
    if (!tensor) return null_argument("tensor");
    *tensor = NULL;
    fr_tensor view = {.dtype = dtype, .data = data};
    FR_TRY(check_dtype(dtype));
    FR_TRY(fr_shape_make(dims, rank, &view.shape));
    if (dtype == FERRULE_STRING) return fr_error(FERRULE_INVALID_ARGUMENT, "a string tensor cannot wrap memory");
    size_t needed = fr_tensor_bytes(&view);
    FR_TRY(fr_tensor_check_memory(&view, data, bytes));
    size_t alignment = ferrule_dtype_size(dtype) / (dtype == FERRULE_COMPLEX64 || dtype == FERRULE_COMPLEX128 ? 2 : 1);
    if (needed && (uintptr_t)data % alignment) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "%s data must be aligned to %zu bytes", ferrule_dtype_name(dtype),
                        alignment);
    }

    ferrule_value *value = fr_alloc(1, sizeof *value);
    FR_NEED(value);
    if (!needed) view.data = value + 1; // never NULL, which would mean that the elements are unknown
    *value = (ferrule_value){
        .references = 1, .tensor = view, .borrowed = true, .release = release, .release_context = context};
    *tensor = value;
    return NULL;
}

ferrule_status *ferrule_tensor_adopt(ferrule_dtype dtype, const int64_t *dims, size_t rank, void *data, size_t bytes,
                                     void (*release)(void *context), void *context, ferrule_value **tensor) {
    FR_TRY(ferrule_tensor_wrap(dtype, dims, rank, data, bytes, release, context, tensor));
    (*tensor)->borrowed = false;
    return NULL;
}

ferrule_dtype ferrule_tensor_dtype(const ferrule_value *tensor) {
    return is_tensor(tensor) ? tensor->tensor.dtype : FERRULE_UNDEFINED;
}

size_t ferrule_tensor_rank(const ferrule_value *tensor) {
    return is_tensor(tensor) ? (size_t)tensor->tensor.shape.rank : 0;
}

const int64_t *ferrule_tensor_dims(const ferrule_value *tensor) {
    return is_tensor(tensor) ? tensor->tensor.shape.dims : NULL;
}

size_t ferrule_tensor_count(const ferrule_value *tensor) {
    return is_tensor(tensor) ? (size_t)fr_shape_count(&tensor->tensor.shape) : 0;
}

void *ferrule_tensor_data(const ferrule_value *tensor) {
    return is_tensor(tensor) && tensor->tensor.dtype != FERRULE_STRING ? tensor->tensor.data : NULL;
}

ferrule_status *ferrule_tensor_set_string(ferrule_value *tensor, size_t index, const char *bytes, size_t length) {
    if (!has_string(tensor, index)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "the value is not a string tensor with an element %zu", index);
    }
    if (length && !bytes) return null_argument("bytes");
    const char *copy = length ? fr_arena_string(&tensor->strings, bytes, length) : "";
    FR_NEED(copy);
    ((fr_string *)tensor->tensor.data)[index] = (fr_string){copy, length};
    return NULL;
}

const char *ferrule_tensor_string(const ferrule_value *tensor, size_t index, size_t *length) {
    if (length) *length = 0;
    if (!has_string(tensor, index)) return NULL;
    fr_string string = ((const fr_string *)tensor->tensor.data)[index];
    if (!string.bytes) return "";
    if (length) *length = string.length;
    return string.bytes;
}

ferrule_kind ferrule_value_kind(const ferrule_value *value) {
    return value ? value->kind : FERRULE_TENSOR;
}

size_t ferrule_value_item_count(const ferrule_value *value) {
    return value ? value->item_count : 0;
}

ferrule_value *ferrule_value_item(const ferrule_value *value, size_t index) {
    return index < ferrule_value_item_count(value) ? value->items[index] : NULL;
}

ferrule_value *ferrule_value_retain(ferrule_value *value) {
    if (value) atomic_fetch_add_explicit(&(value->whole ? value->whole : value)->references, 1, memory_order_relaxed);
    return value;
}

void ferrule_value_release(ferrule_value *value) {
    if (value && value->whole) value = value->whole;
    if (!value || atomic_fetch_sub_explicit(&value->references, 1, memory_order_acq_rel) != 1) return;
    for (size_t i = 0; i < value->item_count; i++) {
        if (value->items[i]->whole != value) ferrule_value_release(value->items[i]);
    }
    if (value->release) value->release(value->release_context);
    if (value->place.space) fr_space_release(value->place.space);
    fr_budget_refund(&value->charge);
    fr_arena_free(&value->strings);
    fr_recycler_give(value, value->capacity);
}

#include "graph/space.h"

#include <string.h>

fr_space *fr_space_retain(fr_space *space) {
    if (space) atomic_fetch_add_explicit(&space->references, 1, memory_order_relaxed);
    return space;
}

void fr_space_release(fr_space *space) {
    if (space && atomic_fetch_sub_explicit(&space->references, 1, memory_order_acq_rel) == 1) {
        space->entries->destroy(space);
    }
}

static bool holds_numbers(const ferrule_value *value) {
    return value && value->kind == FERRULE_TENSOR && value->tensor.dtype != FERRULE_STRING;
}

fr_status fr_value_wrap_place(fr_place place, ferrule_dtype dtype, const fr_shape *shape, void (*release)(void *),
                              void *context, ferrule_value **value) {
    *value = NULL;
    if (dtype == FERRULE_STRING || !ferrule_dtype_size(dtype)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "only a tensor of numbers can be on %s", place.space->name);
    }
    FR_TRY(fr_shape_check(shape));
    FR_NEED(*value = fr_alloc(1, sizeof **value));
    **value = (ferrule_value){.references = 1,
                              .tensor = {dtype, *shape},
                              .place = place,
                              .borrowed = true,
                              .release = release,
                              .release_context = context};
    fr_space_retain(place.space);
    return NULL;
}

static void free_own_memory(void *context) {
    ferrule_value *value = context;
    fr_space *space = value->place.space;
    space->entries->free(space, value->place.memory, fr_tensor_bytes(&value->tensor), value->lent);
}

fr_status fr_value_create_in(fr_space *space, ferrule_dtype dtype, const fr_shape *shape, ferrule_value **value) {
    if (!space) return fr_value_create(dtype, shape, value);
    FR_TRY(fr_value_wrap_place((fr_place){space}, dtype, shape, NULL, NULL, value));
    ferrule_value *created = *value;
    created->borrowed = false;
    size_t bytes = fr_tensor_bytes(&created->tensor);
    if (!bytes) return NULL;
    fr_status status = space->entries->allocate(space, bytes, &created->place.memory);
    if (status) {
        status = fr_context(status, "%s tensor of shape %s on %s", ferrule_dtype_name(dtype),
                            fr_shape_text(shape).chars, space->name);
        return fr_value_drop_on_failure(status, value);
    }
    created->release = free_own_memory;
    created->release_context = created;
    return NULL;
}

fr_status fr_value_transfer(ferrule_value *target, const ferrule_value *source) {
    size_t bytes = fr_tensor_bytes(&source->tensor);
    fr_space *to = target->place.space, *from = source->place.space;
    if (!bytes || target == source) return NULL;
    if (!to && !from) {
        memmove(target->tensor.data, source->tensor.data, bytes);
        return NULL;
    }
    if (!to) return from->entries->download(from, target->tensor.data, source->place, bytes);
    if (!from) return to->entries->upload(to, target->place, source->tensor.data, bytes);
    if (fr_spaces_share(to, from)) return to->entries->copy(to, target->place, source->place, bytes);
    ferrule_value *on_host;
    FR_TRY(fr_value_copy_to(NULL, source, &on_host));
    fr_status status = fr_value_transfer(target, on_host);
    ferrule_value_release(on_host);
    return status;
}

fr_status fr_value_copy_to(fr_space *space, const ferrule_value *source, ferrule_value **copy) {
    FR_TRY(fr_value_create_in(space, source->tensor.dtype, &source->tensor.shape, copy));
    return fr_value_drop_on_failure(fr_value_transfer(*copy, source), copy);
}

fr_status fr_value_move_to(fr_space *space, ferrule_value **value) {
    if (fr_value_is_in(*value, space)) return NULL;
    if (!holds_numbers(*value))
        return fr_error(FERRULE_INVALID_ARGUMENT, "only a tensor of numbers can be on %s", space->name);
    ferrule_value *copy;
    FR_TRY(fr_value_copy_to(space, *value, &copy));
    ferrule_value_release(*value);
    *value = copy;
    return NULL;
}

const char *ferrule_tensor_device(const ferrule_value *tensor) {
    return tensor && tensor->place.space ? tensor->place.space->name : NULL;
}

void *ferrule_tensor_device_memory(ferrule_value *tensor) {
    if (!tensor) return NULL;
    tensor->lent = true;
    return tensor->place.memory;
}

ferrule_status *ferrule_tensor_copy(ferrule_value *target, const ferrule_value *source) {
    if (!holds_numbers(target) || !holds_numbers(source))
        return fr_error(FERRULE_INVALID_ARGUMENT, "only tensors of numbers can be copied into each other");
    const fr_tensor *from = &source->tensor, *to = &target->tensor;
    if (from->dtype == to->dtype && fr_shape_equal(&from->shape, &to->shape)) return fr_value_transfer(target, source);
    return fr_error(FERRULE_INVALID_ARGUMENT, "%s %s cannot be copied into %s %s", ferrule_dtype_name(from->dtype),
                    fr_shape_text(&from->shape).chars, ferrule_dtype_name(to->dtype), fr_shape_text(&to->shape).chars);
}

#include "graph/slicing.h"

#include <string.h>

#include "graph/stream.h"

static void release_value(void *value) {
    ferrule_value_release(value);
}

// The bytes from one position of the axis to the next.
static size_t position_bytes(const fr_tensor *tensor, int axis) {
    return (size_t)fr_shape_span(&tensor->shape, axis + 1, tensor->shape.rank) * ferrule_dtype_size(tensor->dtype);
}

static void copy_rows(char *to, size_t to_stride, const char *from, size_t from_stride, int64_t rows, size_t bytes) {
    for (int64_t row = 0; bytes && row < rows; row++) {
        memcpy(to + (size_t)row * to_stride, from + (size_t)row * from_stride, bytes);
    }
}

static fr_status own_strings(ferrule_value **value) {
    return fr_value_drop_on_failure(fr_value_own_strings(*value), value);
}

static fr_status slice_on_device(ferrule_value *tensor, int axis, int64_t first, const fr_shape *shape,
                                 ferrule_value **slice) {
    if (fr_shape_span(shape, 0, axis) == 1) {
        FR_TRY(fr_value_await(tensor, false, NULL)); // a slice would not learn that the work on the whole had failed
        fr_place place = tensor->place;
        place.offset += (size_t)first * position_bytes(&tensor->tensor, axis);
        FR_TRY(fr_value_wrap_place(place, tensor->tensor.dtype, shape, release_value, tensor, slice));
        ferrule_value_retain(tensor);
        return NULL;
    }
    ferrule_value *on_host;
    FR_TRY(fr_value_copy_to(NULL, tensor, &on_host));
    fr_status status = fr_axis_slice(on_host, axis, first, shape->dims[axis], slice);
    ferrule_value_release(on_host);
    return status;
}

fr_status fr_axis_slice(ferrule_value *tensor, int axis, int64_t first, int64_t count, ferrule_value **slice) {
    const fr_tensor *whole = &tensor->tensor;
    fr_shape shape = whole->shape;
    shape.dims[axis] = count;
    if (tensor->place.space) return slice_on_device(tensor, axis, first, &shape, slice);
    size_t step = position_bytes(whole, axis), bytes = (size_t)count * step;
    int64_t rows = fr_shape_span(&shape, 0, axis);
    char *start = (char *)whole->data + (rows ? (size_t)first * step : 0);
    if (rows == 1 && whole->dtype != FERRULE_STRING) {
        FR_TRY(ferrule_tensor_wrap(whole->dtype, shape.dims, (size_t)shape.rank, start, bytes, release_value, tensor,
                                   slice));
        ferrule_value_retain(tensor);
        return NULL;
    }
    FR_TRY(fr_value_create(whole->dtype, &shape, slice));
    copy_rows((*slice)->tensor.data, bytes, start, (size_t)whole->shape.dims[axis] * step, rows, bytes);
    return own_strings(slice);
}

fr_status fr_axis_pick(ferrule_value *tensor, int axis, int64_t position, ferrule_value **item) {
    FR_TRY(fr_axis_slice(tensor, axis, position, 1, item));
    fr_shape *shape = &(*item)->tensor.shape;
    shape->rank--;
    memmove(&shape->dims[axis], &shape->dims[axis + 1], (size_t)(shape->rank - axis) * sizeof *shape->dims);
    return NULL;
}

static fr_status check_like(const ferrule_value *value, ferrule_dtype dtype, const fr_shape *shape) {
    if (value->kind != FERRULE_TENSOR) return fr_error(FERRULE_INVALID_MODEL, "only tensors can be joined");
    if (value->tensor.dtype == dtype && fr_shape_equal(&value->tensor.shape, shape)) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "%s %s cannot be joined with %s %s", ferrule_dtype_name(dtype),
                    fr_shape_text(shape).chars, ferrule_dtype_name(value->tensor.dtype),
                    fr_shape_text(&value->tensor.shape).chars);
}

fr_status fr_axis_concatenate(ferrule_value *const *parts, size_t count, int axis, ferrule_value **whole) {
    const fr_tensor *first = &parts[0]->tensor;
    if (parts[0]->kind != FERRULE_TENSOR || axis >= first->shape.rank) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "it is not a tensor with an axis %d", axis);
    }
    fr_shape shape = first->shape;
    int64_t length = 0;
    for (size_t i = 0; i < count; i++) {
        shape.dims[axis] = parts[i]->tensor.shape.dims[axis];
        FR_TRY(check_like(parts[i], first->dtype, &shape));
        length += shape.dims[axis];
    }
    shape.dims[axis] = length;
    FR_TRY(fr_value_create(first->dtype, &shape, whole));
    size_t step = position_bytes(first, axis), offset = 0;
    for (size_t i = 0; i < count; i++) {
        size_t bytes = (size_t)parts[i]->tensor.shape.dims[axis] * step;
        int64_t rows = fr_shape_span(&shape, 0, axis);
        if (rows)
            copy_rows((char *)(*whole)->tensor.data + offset, (size_t)length * step, parts[i]->tensor.data, bytes, rows,
                      bytes);
        offset += bytes;
    }
    return own_strings(whole);
}

fr_status fr_axis_stack(ferrule_value *const *items, size_t count, const fr_tensor *like, int axis,
                        ferrule_value **stack) {
    if (like->shape.rank == FR_MAX_RANK) {
        return fr_error(FERRULE_LIMIT_EXCEEDED, "stacking would pass the limit of %d on rank", FR_MAX_RANK);
    }
    bool has_gaps = false;
    for (size_t i = 0; i < count; i++) {
        if (items[i]) FR_TRY(check_like(items[i], like->dtype, &like->shape));
        has_gaps |= !items[i];
    }
    fr_shape shape = {.rank = like->shape.rank + 1};
    for (int i = 0; i < shape.rank; i++) shape.dims[i] = i == axis ? (int64_t)count : like->shape.dims[i - (i > axis)];
    FR_TRY(fr_value_create(like->dtype, &shape, stack));
    const fr_tensor *whole = &(*stack)->tensor;
    if (has_gaps) memset(whole->data, 0, fr_tensor_bytes(whole));
    size_t step = position_bytes(whole, axis);
    int64_t rows = fr_shape_span(&shape, 0, axis);
    for (size_t i = 0; rows && i < count; i++) {
        if (items[i]) copy_rows((char *)whole->data + i * step, count * step, items[i]->tensor.data, step, rows, step);
    }
    return own_strings(stack);
}

#include "graph/view.h"

#include <stdlib.h>

fr_order fr_order_axis_last(int rank, int axis) {
    fr_order order = {0};
    for (int i = 0; i < rank; i++) order.axes[i] = i < axis ? i : i + 1 < rank ? i + 1 : axis;
    return order;
}

fr_order fr_order_channels_last(int rank) {
    return fr_order_axis_last(rank, 1);
}

fr_order fr_view_order(const fr_view *view) {
    fr_order order = {0};
    int64_t keys[FR_MAX_RANK], key = INT64_MAX;
    for (int axis = 0; axis < view->shape.rank; axis++) {
        if (view->shape.dims[axis] > 1 && view->strides[axis]) key = llabs(view->strides[axis]);
        keys[axis] = key;
        int at = axis;
        for (; at > 0 && keys[order.axes[at - 1]] < key; at--) order.axes[at] = order.axes[at - 1];
        order.axes[at] = axis;
    }
    return order;
}

void fr_view_lay_out(fr_view *view, const fr_order *order) {
    int64_t stride = 1;
    for (int i = view->shape.rank - 1; i >= 0; i--) {
        int axis = order ? order->axes[i] : i;
        view->strides[axis] = stride;
        stride *= view->shape.dims[axis];
    }
}

bool fr_view_is_dense(const fr_view *view, const fr_order *order) {
    int64_t stride = 1;
    for (int i = view->shape.rank - 1; i >= 0; i--) {
        int axis = order ? order->axes[i] : i;
        if (view->shape.dims[axis] != 1 && view->strides[axis] != stride) return !fr_shape_count(&view->shape);
        stride *= view->shape.dims[axis];
    }
    return true;
}

// Like fr_view_merge, but ignores the axis `skipped`.
static bool merge_without(const fr_view *view, int from, int to, int skipped, int64_t *stride) {
    int64_t count = 1;
    *stride = 0;
    for (int axis = to - 1; axis >= from; axis--) {
        if (axis == skipped || view->shape.dims[axis] == 1) continue;
        if (count == 1) *stride = view->strides[axis];
        if (view->strides[axis] != *stride * count) return false;
        count *= view->shape.dims[axis];
    }
    return true;
}

bool fr_view_merge(const fr_view *view, int from, int to, int64_t *stride) {
    return merge_without(view, from, to, -1, stride);
}

bool fr_view_rows(const fr_view *view, int axis, int64_t *row_stride) {
    int64_t length = view->shape.dims[axis];
    if (length > 1 && view->strides[axis] != 1) return false;
    if (!merge_without(view, 0, view->shape.rank, axis, row_stride)) return false;
    if (fr_shape_count(&view->shape) == length) *row_stride = length;
    return true;
}

// A reshape, expressed with strides. Each axis of the new shape is split into factors that each have one stride, listed
// from `begin` to `end`, outermost first. For example, a view of shape [2, 3] and strides [1, 2] cannot become shape
// [6] with one stride, so that axis has the two factors (size 2, stride 1) and (size 3, stride 2).
typedef struct factoring {
    struct {
        int64_t size, stride;
    } factors[2 * FR_MAX_RANK];
    int begin[FR_MAX_RANK], end[FR_MAX_RANK];
} factoring;

static bool factorise(const fr_view *view, const fr_shape *shape, factoring *result) {
    int next = FR_COUNT_OF(result->factors), source = view->shape.rank;
    int64_t left = 1, stride = 0; // the unused part of the source axes that are merged so far
    if (!fr_shape_count(shape)) return false;
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        result->end[axis] = next;
        for (int64_t needed = shape->dims[axis]; needed > 1;) {
            for (; source > 0; source--) {
                int64_t size = view->shape.dims[source - 1];
                if (left == 1) stride = view->strides[source - 1];
                if (size > 1 && view->strides[source - 1] != stride * left) break;
                left *= size;
            }
            int64_t size = left < needed ? left : needed;
            if (size == 1 || left % size || needed % size) return false;
            next--;
            result->factors[next].size = size;
            result->factors[next].stride = stride;
            stride *= size;
            left /= size;
            needed /= size;
        }
        result->begin[axis] = next;
    }
    return true;
}

// Appends an axis's factors to the view as axes of their own. An axis of size 1 stays one axis.
static bool append_axis(const factoring *factored, int axis, fr_view *view) {
    int begin = factored->begin[axis], count = factored->end[axis] - begin;
    for (int i = 0; i < count || i == 0; i++) {
        if (view->shape.rank == FR_MAX_RANK) return false;
        view->shape.dims[view->shape.rank] = count ? factored->factors[begin + i].size : 1;
        view->strides[view->shape.rank++] = count ? factored->factors[begin + i].stride : 1;
    }
    return true;
}

bool fr_view_reshape_permute(const fr_view *view, const fr_shape *shape, const int *axes, fr_view *result) {
    factoring factored;
    if (!factorise(view, shape, &factored)) return false;
    fr_view walk = {.dtype = view->dtype, .buffer = view->buffer, .offset = view->offset};
    for (int i = 0; i < shape->rank; i++)
        if (!append_axis(&factored, axes ? axes[i] : i, &walk)) return false;
    *result = walk;
    return true;
}

bool fr_view_reshape(const fr_view *view, const fr_shape *shape, fr_view *reshaped) {
    fr_view walk = *view;
    if (fr_view_is_dense(view, NULL)) {
        walk.shape = *shape;
        fr_view_lay_out(&walk, NULL);
    } else if (!fr_view_reshape_permute(view, shape, NULL, &walk) || walk.shape.rank != shape->rank) {
        return false;
    }
    *reshaped = walk;
    return true;
}

bool fr_view_reshape_matrices(const fr_view *view, const fr_shape *shape, fr_view *matrices) {
    fr_view walk;
    if (!fr_view_reshape_permute(view, shape, NULL, &walk)) return false;
    for (int back = 1; back <= 2; back++)
        if (walk.shape.dims[walk.shape.rank - back] != shape->dims[shape->rank - back]) return false;
    *matrices = walk;
    return true;
}

fr_order fr_view_reshaped_order(const fr_view *view, const fr_shape *shape) {
    fr_view nearest = {.shape = *shape};
    factoring factored;
    if (!factorise(view, shape, &factored)) return fr_view_order(&nearest);
    for (int axis = 0; axis < shape->rank; axis++)
        for (int i = factored.begin[axis]; i < factored.end[axis]; i++) {
            int64_t stride = llabs(factored.factors[i].stride);
            if (stride && (!nearest.strides[axis] || stride < nearest.strides[axis])) nearest.strides[axis] = stride;
        }
    return fr_view_order(&nearest);
}

fr_view fr_view_permute(const fr_view *view, const int *axes) {
    fr_view result = *view;
    for (int i = 0; i < view->shape.rank; i++) {
        result.shape.dims[i] = view->shape.dims[axes[i]];
        result.strides[i] = view->strides[axes[i]];
    }
    return result;
}

fr_view fr_view_broadcast(const fr_view *view, const fr_shape *shape) {
    fr_view result = *view;
    result.shape = *shape;
    for (int axis = 0; axis < shape->rank; axis++) {
        int own = axis - (shape->rank - view->shape.rank);
        result.strides[axis] = own >= 0 && view->shape.dims[own] != 1 ? view->strides[own] : 0;
    }
    return result;
}

fr_view fr_view_narrow(const fr_view *view, int axis, int64_t start, int64_t length) {
    fr_view result = *view;
    result.shape.dims[axis] = length;
    result.offset += start * view->strides[axis];
    return result;
}

int64_t fr_view_locate(const fr_view *view, int rank, int64_t index) {
    int64_t offset = 0;
    for (int axis = rank - 1; axis >= 0 && index; axis--) {
        offset += index % view->shape.dims[axis] * view->strides[axis];
        index /= view->shape.dims[axis];
    }
    return offset;
}

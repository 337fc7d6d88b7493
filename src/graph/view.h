// Views: where the elements of a value lie while a plan runs.
//
// A layout is nothing but strides. A channels-last image keeps its logical shape [N, C, H, W] and has stride 1
// on axis 1, and transposing, slicing or broadcasting it makes another view of the same buffer.
#ifndef FR_GRAPH_VIEW_H
#define FR_GRAPH_VIEW_H

#include "graph/tensor.h"

typedef struct fr_view {
    ferrule_dtype dtype;
    fr_shape shape;
    int64_t strides[FR_MAX_RANK]; // in elements; may be 0 or negative, and mean nothing where the size is 1
    int buffer;
    int64_t offset; // in elements
} fr_view;

// An order of axes in memory, from the outermost to the innermost. As an argument, NULL means row-major.
typedef struct fr_order {
    int axes[FR_MAX_RANK];
} fr_order;

// Puts axis 1 innermost, and keeps the others in order.
fr_order fr_order_channels_last(int rank);
// Puts `axis` innermost, and keeps the others in order.
fr_order fr_order_axis_last(int rank, int axis);
// Sorts the axes by decreasing stride. An axis of size 1 or stride 0 stays just after the axis that precedes it.
fr_order fr_view_order(const fr_view *view);
// Sets the view's strides to those of a contiguous layout in the given order.
void fr_view_lay_out(fr_view *view, const fr_order *order);
bool fr_view_is_dense(const fr_view *view, const fr_order *order);
// Whether axes `from` to `to - 1` can be walked as one axis, and if so its stride (0 if it has one element).
bool fr_view_merge(const fr_view *view, int from, int to, int64_t *stride);
// Whether the view is a matrix with one row stride, in which each row is contiguous along `axis` and the other axes, in
// row-major order, number the rows. With axis 1, the rows are the pixels of a channels-last image.
bool fr_view_rows(const fr_view *view, int axis, int64_t *row_stride);
// Reshapes without copying. Returns false if strides cannot express the result.
bool fr_view_reshape(const fr_view *view, const fr_shape *shape, fr_view *reshaped);
// Reshapes and then permutes, without copying. An axis of `shape` that needs more than one stride is split into several
// axes, so the result has the right elements in row-major order but may have a higher rank. Returns false if even that
// is impossible.
bool fr_view_reshape_permute(const fr_view *view, const fr_shape *shape, const int *axes, fr_view *result);
// Reshapes to a batch of matrices. The batch axes may be split as above, but the last two may not.
bool fr_view_reshape_matrices(const fr_view *view, const fr_shape *shape, fr_view *matrices);
// For a reshape that has to copy: returns the order of the new axes that is nearest to the view's present layout.
fr_order fr_view_reshaped_order(const fr_view *view, const fr_shape *shape);
// Axis i of the result is axis axes[i] of `view`.
fr_view fr_view_permute(const fr_view *view, const int *axes);
fr_view fr_view_broadcast(const fr_view *view, const fr_shape *shape);
fr_view fr_view_narrow(const fr_view *view, int axis, int64_t start, int64_t length);
// The offset, from the view's first element, of the `index`th position among its first `rank` axes.
int64_t fr_view_locate(const fr_view *view, int rank, int64_t index);

#endif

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

// The axes from the outermost in memory to the innermost. Wherever one is taken, NULL means row-major.
typedef struct fr_order {
    int axes[FR_MAX_RANK];
} fr_order;

// Axis 1 innermost, and the others in order.
fr_order fr_order_channels_last(int rank);
// `axis` innermost, and the others in order.
fr_order fr_order_axis_last(int rank, int axis);
// The order that a view's strides suggest. Axes of size 1 or stride 0 stay behind the axis before them.
fr_order fr_view_order(const fr_view *view);
// Gives the view's shape the strides of a gapless layout.
void fr_view_lay_out(fr_view *view, const fr_order *order);
bool fr_view_is_dense(const fr_view *view, const fr_order *order);
// Whether axes `from` to `to - 1` can be walked as one axis, and if so its stride (0 if it has one element).
bool fr_view_merge(const fr_view *view, int from, int to, int64_t *stride);
// Whether the view is evenly spaced rows, each a contiguous run along `axis`, numbered by the other axes in
// row-major order. With axis 1 the rows are the pixels of a channels-last image.
bool fr_view_rows(const fr_view *view, int axis, int64_t *row_stride);
// The same elements in row-major order under another shape, if strides can express that.
bool fr_view_reshape(const fr_view *view, const fr_shape *shape, fr_view *reshaped);
// Reshapes and then permutes. An axis of `shape` that no one stride can walk is left as several, so the result
// gives the right elements in row-major order but may have a higher rank. False if even that cannot be done.
bool fr_view_reshape_permute(const fr_view *view, const fr_shape *shape, const int *axes, fr_view *result);
// Likewise a reshape that is exact in the last two axes alone: a stack of matrices.
bool fr_view_reshape_matrices(const fr_view *view, const fr_shape *shape, fr_view *matrices);
// The order in which a copy of the view under another shape would be nearest to the view's own layout.
fr_order fr_view_reshaped_order(const fr_view *view, const fr_shape *shape);
// Axis i of the result is axis axes[i] of `view`.
fr_view fr_view_permute(const fr_view *view, const int *axes);
fr_view fr_view_broadcast(const fr_view *view, const fr_shape *shape);
fr_view fr_view_narrow(const fr_view *view, int axis, int64_t start, int64_t length);
// The offset, from the view's first element, of the `index`th position among its first `rank` axes.
int64_t fr_view_locate(const fr_view *view, int rank, int64_t index);

#endif

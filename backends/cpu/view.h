// Views: where the elements of a value lie while a plan runs.
//
// A layout is nothing but strides. A channels-last image keeps its logical shape [N, C, H, W] and has stride 1
// on axis 1, and transposing, slicing or broadcasting it makes another view of the same buffer.
#ifndef CPU_VIEW_H
#define CPU_VIEW_H

#include "graph/tensor.h"

typedef struct cpu_view {
    ferrule_dtype dtype;
    fr_shape shape;
    int64_t strides[FR_MAX_RANK]; // in elements; may be 0 or negative, and mean nothing where the size is 1
    int buffer;
    int64_t offset; // in elements
} cpu_view;

// The axes from the outermost in memory to the innermost. Wherever one is taken, NULL means row-major.
typedef struct cpu_order {
    int axes[FR_MAX_RANK];
} cpu_order;

// Axis 1 innermost, and the others in order.
cpu_order fr_cpu_channels_last(int rank);
// `axis` innermost, and the others in order.
cpu_order fr_cpu_axis_last(int rank, int axis);
// The order that a view's strides suggest. Axes of size 1 or stride 0 stay behind the axis before them.
cpu_order fr_cpu_view_order(const cpu_view *view);
// Gives the view's shape the strides of a gapless layout.
void fr_cpu_view_lay_out(cpu_view *view, const cpu_order *order);
bool fr_cpu_view_is_dense(const cpu_view *view, const cpu_order *order);
// Whether axes `from` to `to - 1` can be walked as one axis, and if so its stride (0 if it has one element).
bool fr_cpu_view_merge(const cpu_view *view, int from, int to, int64_t *stride);
// Whether the view is evenly spaced rows, each a contiguous run along `axis`, numbered by the other axes in
// row-major order. With axis 1 the rows are the pixels of a channels-last image.
bool fr_cpu_view_rows(const cpu_view *view, int axis, int64_t *row_stride);
// The same elements in row-major order under another shape, if strides can express that.
bool fr_cpu_view_reshape(const cpu_view *view, const fr_shape *shape, cpu_view *reshaped);
// Reshapes and then permutes. An axis of `shape` that no one stride can walk is left as several, so the result
// gives the right elements in row-major order but may have a higher rank. False if even that cannot be done.
bool fr_cpu_view_reshape_permute(const cpu_view *view, const fr_shape *shape, const int *axes, cpu_view *result);
// Likewise a reshape that is exact in the last two axes alone: a stack of matrices.
bool fr_cpu_view_reshape_matrices(const cpu_view *view, const fr_shape *shape, cpu_view *matrices);
// The order in which a copy of the view under another shape would be nearest to the view's own layout.
cpu_order fr_cpu_view_reshaped_order(const cpu_view *view, const fr_shape *shape);
// Axis i of the result is axis axes[i] of `view`.
cpu_view fr_cpu_view_permute(const cpu_view *view, const int *axes);
cpu_view fr_cpu_view_broadcast(const cpu_view *view, const fr_shape *shape);
cpu_view fr_cpu_view_narrow(const cpu_view *view, int axis, int64_t start, int64_t length);
// The offset, from the view's first element, of the `index`th position among its first `rank` axes.
int64_t fr_cpu_view_locate(const cpu_view *view, int rank, int64_t index);

#endif

// Choosing the layout of a result from that of an input, and other help that converters share.
#ifndef CPU_LAYOUT_H
#define CPU_LAYOUT_H

#include "cpu/lowering.h"

// How many elements the view has, not counting repeats along axes of stride 0.
int64_t fr_cpu_view_distinct(const fr_view *view);
// Whether an image's channels are closer together in memory than its pixels. This is true for an image of one pixel,
// and false for an image of one channel.
bool fr_cpu_is_channels_last(const fr_view *view);
// Views an image in place if its innermost axis is contiguous: the channels if it is channels-last, and else the rows.
// Otherwise makes a dense copy.
fr_status fr_cpu_image_view(cpu_lowering *lowering, const fr_edge *edge, fr_view *view);
// Allocates the edge with its axes in this order. Where possible it is placed inside a Concat's result, so it may have
// gaps.
fr_status fr_cpu_ordered_output(cpu_lowering *lowering, const fr_edge *edge, const fr_order *order, fr_view *view);
// The same in the order of `like`, which has the edge's rank; but row-major for an output of the segment.
fr_status fr_cpu_output_like(cpu_lowering *lowering, const fr_edge *edge, const fr_view *like, fr_view *view);

// Whether the node has a first output, and nothing reads its others.
bool fr_cpu_needs_first_output_only(const fr_node *node);
// fr_cpu_add_step for a step that passes once over the node's first input and first output.
void *fr_cpu_add_node_step(cpu_lowering *lowering, const fr_node *node, const char *kind, cpu_step_fn run,
                           size_t params_size);

// Makes the node's first output by repeating its first input along each axis: the whole axis as Tile does if `whole` is
// set, and else each element. If that needs more axes than a view has, it clears `done` and does nothing.
fr_status fr_cpu_repeat(cpu_lowering *lowering, const fr_node *node, bool whole, bool *done);

// A view of one element with this value.
fr_status fr_cpu_scalar_view(cpu_lowering *lowering, ferrule_dtype dtype, double value, fr_view *view);
// A constant's elements as float32, which last as long as the plan.
fr_status fr_cpu_read_floats(cpu_lowering *lowering, const fr_edge *edge, const float **values);

#endif

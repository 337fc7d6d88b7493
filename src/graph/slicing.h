// Slicing and joining tensors along one axis, for Scan and for batch splitting. Tensors that are joined must be in host
// memory.
#ifndef FR_GRAPH_SLICING_H
#define FR_GRAPH_SLICING_H

#include "graph/space.h"

// Takes positions `first` to `first + count - 1` of the axis. The result may share the tensor's memory.
fr_status fr_axis_slice(ferrule_value *tensor, int axis, int64_t first, int64_t count, ferrule_value **slice);
// Takes one position of the axis, and removes the axis.
fr_status fr_axis_pick(ferrule_value *tensor, int axis, int64_t position, ferrule_value **item);
// Joins tensors that differ only along the axis. There is at least one.
fr_status fr_axis_concatenate(ferrule_value *const *parts, size_t count, int axis, ferrule_value **whole);
// Joins tensors of the type and shape of `like` along a new axis. A NULL one is all zeros.
fr_status fr_axis_stack(ferrule_value *const *items, size_t count, const fr_tensor *like, int axis,
                        ferrule_value **stack);

#endif

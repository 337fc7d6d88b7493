// Helpers that emit common groups of nodes, for expanding composite operators. They work at any rank, because ranks may
// not be known at load.
//
// A "size" is an edge holding one int64 in a vector. Sizes follow from shapes, so they fold once those are known.
#ifndef FR_OPS_NN_EMIT_H
#define FR_OPS_NN_EMIT_H

#include "ops/builder.h"

#define FR_TO_END INT64_MAX
#define FR_WINDOW_ATTRIBUTE_NAMES \
    "auto_pad", "ceil_mode", "count_include_pad", "dilations", "group", "kernel_shape", "pads", "strides"

// Passes on to the next node those of `node`'s attributes that are in `names`, which NULL ends.
void fr_with_attributes_of(fr_builder *b, const fr_node *node, const char *const *names);
#define FR_WITH_ATTRIBUTES_OF(b, node, ...) fr_with_attributes_of(b, node, (const char *const[]){__VA_ARGS__, NULL})

// The sizes of axes `from` to `to - 1`, counted and clamped as in a Python slice.
fr_edge *fr_emit_dims(fr_builder *b, fr_edge *x, int64_t from, int64_t to);
// Their product, as a size; 1 if there are none.
fr_edge *fr_emit_span(fr_builder *b, fr_edge *x, int64_t from, int64_t to);
fr_edge *fr_emit_size(fr_builder *b, fr_edge *x, int axis);
fr_edge *fr_emit_has_rank(fr_builder *b, fr_edge *x, int rank);
// 0, 1, ... up to a size.
fr_edge *fr_emit_range(fr_builder *b, fr_edge *size);

fr_edge *fr_emit_concat(fr_builder *b, int axis, fr_edge *const *parts, int count);
#define FR_CONCAT(b, axis, ...) \
    fr_emit_concat(b, axis, (fr_edge *[]){__VA_ARGS__}, (int)FR_COUNT_OF(((fr_edge *[]){__VA_ARGS__})))
// Reshapes with `allowzero`, so a 0 in `shape` gives an empty axis and does not copy the input's size.
fr_edge *fr_emit_reshape(fr_builder *b, fr_edge *x, fr_edge *shape);
// The arguments after `x` are sizes, or lists of them.
#define FR_RESHAPE(b, x, ...) fr_emit_reshape(b, x, FR_CONCAT(b, 0, __VA_ARGS__))
fr_edge *fr_emit_transpose(fr_builder *b, fr_edge *x, const int64_t *order, size_t rank);
#define FR_TRANSPOSE(b, x, ...) \
    fr_emit_transpose(b, x, (int64_t[]){__VA_ARGS__}, FR_COUNT_OF(((int64_t[]){__VA_ARGS__})))
// `from` and `to` are sizes.
fr_edge *fr_emit_slice(fr_builder *b, fr_edge *x, int axis, fr_edge *from, fr_edge *to);
// Drops `axis`, keeping one index along it.
fr_edge *fr_emit_pick(fr_builder *b, fr_edge *x, int axis, int64_t index);
// Pads the end of the last axis with a scalar, up to a size.
fr_edge *fr_emit_pad_to(fr_builder *b, fr_edge *x, fr_edge *size, fr_edge *value);

// Emits nothing if `x` has the type already, or is NULL.
fr_edge *fr_emit_cast(fr_builder *b, fr_edge *x, ferrule_dtype dtype);
// x + addend, or `x` if the addend is NULL.
fr_edge *fr_emit_add_optional(fr_builder *b, fr_edge *x, fr_edge *addend);

// The type that a composite computes in: 16-bit floats are rounded once, at its end.
static inline ferrule_dtype fr_working_dtype(ferrule_dtype dtype) {
    return dtype == FERRULE_FLOAT64 ? dtype : FERRULE_FLOAT32;
}

// (a - a_zero) (w - w_zero) * scale in float32, with the matmul in integers. The zero points may be NULL.
fr_edge *fr_emit_integer_matmul(fr_builder *b, fr_edge *a, fr_edge *a_zero, fr_edge *w, fr_edge *w_zero,
                                fr_edge *scale);

#endif

#include "ops/nn/emit.h"

#include <string.h>

void fr_with_attributes_of(fr_builder *b, const fr_node *node, const char *const *names) {
    for (; *names; names++) {
        int i = 0;
        while (i < node->attribute_count && strcmp(node->attributes[i].name, *names) != 0) i++;
        if (i < node->attribute_count) fr_with_attribute(b, &node->attributes[i]);
    }
}

fr_edge *fr_emit_dims(fr_builder *b, fr_edge *x, int64_t from, int64_t to) {
    fr_with_int(b, "start", from);
    if (to != FR_TO_END) fr_with_int(b, "end", to);
    return FR_EMIT(b, OP_Shape, x);
}

fr_edge *fr_emit_span(fr_builder *b, fr_edge *x, int64_t from, int64_t to) {
    return FR_EMIT(b, OP_ReduceProd, FR_CONCAT(b, 0, FR_INTS(b, 1), fr_emit_dims(b, x, from, to)));
}

fr_edge *fr_emit_size(fr_builder *b, fr_edge *x, int axis) {
    return fr_emit_dims(b, x, axis, axis == -1 ? FR_TO_END : axis + 1);
}

fr_edge *fr_emit_has_rank(fr_builder *b, fr_edge *x, int rank) {
    return FR_EMIT(b, OP_Equal, FR_EMIT(b, OP_Shape, FR_EMIT(b, OP_Shape, x)), FR_INTS(b, rank));
}

fr_edge *fr_emit_range(fr_builder *b, fr_edge *size) {
    fr_edge *start = fr_emit_scalar(b, FERRULE_INT64, 0), *step = fr_emit_scalar(b, FERRULE_INT64, 1);
    return FR_EMIT(b, OP_Range, start, FR_EMIT(b, OP_Squeeze, size), step);
}

fr_edge *fr_emit_concat(fr_builder *b, int axis, fr_edge *const *parts, int count) {
    fr_with_int(b, "axis", axis);
    return fr_emit_edge(b, OP_Concat, parts, count);
}

fr_edge *fr_emit_reshape(fr_builder *b, fr_edge *x, fr_edge *shape) {
    fr_with_int(b, "allowzero", 1);
    return FR_EMIT(b, OP_Reshape, x, shape);
}

fr_edge *fr_emit_transpose(fr_builder *b, fr_edge *x, const int64_t *order, size_t rank) {
    fr_with_ints(b, "perm", order, rank);
    return FR_EMIT(b, OP_Transpose, x);
}

fr_edge *fr_emit_slice(fr_builder *b, fr_edge *x, int axis, fr_edge *from, fr_edge *to) {
    return FR_EMIT(b, OP_Slice, x, from, to, FR_INTS(b, axis));
}

fr_edge *fr_emit_pick(fr_builder *b, fr_edge *x, int axis, int64_t index) {
    fr_edge *part = fr_emit_slice(b, x, axis, FR_INTS(b, index), FR_INTS(b, index + 1));
    return FR_EMIT(b, OP_Squeeze, part, FR_INTS(b, axis));
}

fr_edge *fr_emit_pad_to(fr_builder *b, fr_edge *x, fr_edge *size, fr_edge *value) {
    fr_edge *missing = FR_EMIT(b, OP_Max, FR_EMIT(b, OP_Sub, size, fr_emit_size(b, x, -1)), FR_INTS(b, 0));
    return FR_EMIT(b, OP_Pad, x, FR_CONCAT(b, 0, FR_INTS(b, 0), missing), value, FR_INTS(b, -1));
}

fr_edge *fr_emit_cast(fr_builder *b, fr_edge *x, ferrule_dtype dtype) {
    if (!x || x->type.dtype == dtype) return x;
    fr_with_int(b, "to", dtype);
    return FR_EMIT(b, OP_Cast, x);
}

fr_edge *fr_emit_add_optional(fr_builder *b, fr_edge *x, fr_edge *addend) {
    return addend ? FR_EMIT(b, OP_Add, x, addend) : x;
}

fr_edge *fr_emit_integer_matmul(fr_builder *b, fr_edge *a, fr_edge *a_zero, fr_edge *w, fr_edge *w_zero,
                                fr_edge *scale) {
    fr_edge *sums = FR_EMIT(b, OP_MatMulInteger, a, w, a_zero, w_zero);
    return FR_EMIT(b, OP_Mul, fr_emit_cast(b, sums, FERRULE_FLOAT32), scale);
}

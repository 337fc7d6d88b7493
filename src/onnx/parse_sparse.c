// Parsing sparse tensors into dense weights, which are filled in when they are read.
#include <string.h>

#include "onnx/fields.h"
#include "onnx/proto.h"

typedef struct sparse_parts {
    const fr_weight *values;  // [count]
    const fr_weight *indices; // [count] positions in the flattened tensor, or [count, rank] coordinates
} sparse_parts;

static fr_status scatter(const fr_tensor *values, const fr_tensor *indices, const fr_shape *shape, char *elements) {
    size_t size = ferrule_dtype_size(values->dtype);
    fr_shape flat = {1, {fr_shape_count(shape)}};
    const fr_shape *indexed = indices->shape.rank == 1 ? &flat : shape;
    const int64_t *index = indices->data;
    memset(elements, 0, (size_t)flat.dims[0] * size);
    for (int64_t i = 0; i < values->shape.dims[0]; i++) {
        int64_t position = 0;
        for (int axis = 0; axis < indexed->rank; axis++, index++) {
            if (*index < 0 || *index >= indexed->dims[axis]) {
                return fr_error(FERRULE_INVALID_MODEL, "a sparse tensor has an index outside its shape");
            }
            position = position * indexed->dims[axis] + *index;
        }
        memcpy(elements + (size_t)position * size, (const char *)values->data + (size_t)i * size, size);
    }
    return NULL;
}

static fr_status compute_dense(const fr_weight *weight, void *elements) {
    const sparse_parts *parts = weight->origin;
    ferrule_value *values = NULL, *indices = NULL;
    fr_status status = ferrule_weight_load(parts->values, &values);
    if (!status) status = ferrule_weight_load(parts->indices, &indices);
    if (!status) status = scatter(&values->tensor, &indices->tensor, &weight->tensor.shape, elements);
    ferrule_value_release(values);
    ferrule_value_release(indices);
    return status;
}

static bool parts_fit(const sparse_parts *parts, const fr_shape *shape) {
    if (!parts->values || !parts->indices) return false;
    const fr_tensor *values = &parts->values->tensor, *indices = &parts->indices->tensor;
    fr_shape coordinates = {2, {values->shape.dims[0], shape->rank}};
    return values->shape.rank == 1 && indices->dtype == FERRULE_INT64 &&
           (fr_shape_equal(&indices->shape, &values->shape) || fr_shape_equal(&indices->shape, &coordinates));
}

static fr_status make_weight(fr_arena *arena, const sparse_parts *parts, const fr_shape *shape, fr_weight **made) {
    FR_TRY(fr_shape_check(shape));
    if (!parts_fit(parts, shape)) return fr_error(FERRULE_INVALID_MODEL, "its values and indices do not match");
    ferrule_dtype dtype = parts->values->tensor.dtype;
    if (dtype == FERRULE_STRING) return fr_error(FERRULE_UNSUPPORTED, "sparse strings are not supported");

    fr_key key = fr_key_join(parts->values->key, parts->indices->key);
    fr_weight *weight = *made = fr_arena_alloc(arena, 1, sizeof *weight);
    FR_NEED(weight);
    *weight =
        (fr_weight){{dtype, *shape}, fr_key_bytes(key, shape->dims, sizeof shape->dims), .compute = compute_dense};
    FR_NEED(weight->origin = fr_arena_copy(arena, parts, 1, sizeof *parts));
    return fr_shape_count(shape) <= FR_SMALL_ELEMENTS ? fr_weight_make_resident(arena, weight) : NULL;
}

fr_tensor_proto fr_parse_sparse_tensor(fr_parser *parser, fr_span message) {
    fr_wire *wire = &parser->wire;
    fr_tensor_proto values = {""}, indices = {""};
    fr_shape shape = {0};
    for (fr_field field; fr_wire_next(wire, &message, &field);) {
        if (field.number == SPARSE_VALUES) values = fr_parse_tensor(parser, fr_wire_bytes(wire, &field));
        if (field.number == SPARSE_INDICES) indices = fr_parse_tensor(parser, fr_wire_bytes(wire, &field));
        if (field.number == SPARSE_DIMS) fr_parse_dims(parser, &field, &shape);
    }
    fr_tensor_proto dense = {values.name};
    if (wire->status) return dense;
    fr_status status =
        make_weight(parser->lasting, &(sparse_parts){values.weight, indices.weight}, &shape, &dense.weight);
    wire->status = fr_context(status, "sparse tensor '%s'", dense.name);
    return dense;
}

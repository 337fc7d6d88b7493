// Elements of constants, at an index that may hold variables.
#include <string.h>

#include "graph/element.h"
#include "ops/rules.h"
#include "rewrites/symbolic/elements.h"

// Reading this many elements of a stored mask counts as one step of an inquiry, which limits the mask's size.
#define ELEMENTS_PER_STEP 32768

static const fr_size *number(const fr_inquiry *q, int64_t value) {
    return fr_size_number(&q->symbols->table, value);
}

static bool stored_at(fr_inquiry *q, const fr_tensor *tensor, int64_t offset, fr_element *out) {
    if (fr_dtype_in(tensor->dtype, FR_INDICES)) return (out->size = number(q, fr_get_int(tensor, offset)));
    return fr_dtype_in(tensor->dtype, FR_REALS) &&
           fr_element_of_number(q, fr_get_real(tensor, offset), tensor->dtype, out);
}

// A matrix in which each element depends only on column - row, and changes only a few times along that.
static bool band_at(fr_inquiry *q, const fr_tensor *matrix, int64_t rows, int64_t columns, const fr_size *distance,
                    fr_element *out) {
    size_t item = ferrule_dtype_size(matrix->dtype), width = (size_t)columns * item;
    const char *data = matrix->data;
    for (size_t row = 1; row < (size_t)rows; row++) {
        if (memcmp(data + row * width + item, data + (row - 1) * width, width - item) != 0) return false;
    }
    int64_t last = (rows - 1) * columns;
    if (!stored_at(q, matrix, last, out)) return false;
    for (int64_t diagonal = 2 - rows; diagonal < columns; diagonal++) {
        int64_t offset = diagonal < 0 ? -diagonal * columns : diagonal;
        if (!memcmp(data + (size_t)offset * item, data + (size_t)last * item, item)) continue;
        fr_element in[3] = {*out};
        last = offset;
        if (++q->steps > FR_MAX_INQUIRY_STEPS || !stored_at(q, matrix, offset, &in[1]) ||
            !fr_element_choose(q, fr_size_add(&q->symbols->table, distance, -1, number(q, diagonal - 1)), in,
                               matrix->dtype, out))
            return false;
    }
    return true;
}

static bool matrix_at(fr_inquiry *q, const fr_weight *weight, const fr_size *const *at, fr_element *out) {
    fr_tensor matrix = weight->tensor;
    int rank = matrix.shape.rank;
    int64_t count = fr_shape_count(&matrix.shape), columns = matrix.shape.dims[rank - 1];
    int64_t rows = rank > 1 ? matrix.shape.dims[rank - 2] : 1;
    const fr_size *distance = fr_size_add(&q->symbols->table, at[rank - 1], -1, rank > 1 ? at[rank - 2] : number(q, 0));
    if (!count || count != rows * columns || !fr_dtype_in(matrix.dtype, FR_NUMBERS | FR_BOOLS)) return false;
    q->steps += (int)fr_min(count / ELEMENTS_PER_STEP, FR_MAX_INQUIRY_STEPS);
    if (q->steps > FR_MAX_INQUIRY_STEPS) return false;
    if (matrix.data) return band_at(q, &matrix, rows, columns, distance, out);
    matrix.data = fr_alloc(1, fr_tensor_bytes(&matrix));
    // A file that cannot be read is reported when the mask is, as a tensor.
    fr_status failure = matrix.data ? ferrule_weight_read(weight, 0, count, matrix.data) : fr_out_of_memory();
    bool is_known = !failure && band_at(q, &matrix, rows, columns, distance, out);
    q->symbols->table.out_of_memory |= ferrule_status_code(failure) == FERRULE_OUT_OF_MEMORY;
    ferrule_status_free(failure);
    fr_free(matrix.data);
    return is_known;
}

// Whether it counts up along its only long axis, as a folded Range does.
static bool is_range(const fr_tensor *tensor, int axis) {
    int64_t count = fr_shape_count(&tensor->shape);
    bool counts =
        tensor->data && fr_dtype_in(tensor->dtype, FR_INDICES) && count > 1 && count == tensor->shape.dims[axis];
    for (int64_t i = 1; counts && i < count; i++)
        counts = (uint64_t)fr_get_int(tensor, i) - (uint64_t)fr_get_int(tensor, 0) == (uint64_t)i;
    return counts;
}

bool fr_constant_at(fr_inquiry *q, const fr_weight *weight, const fr_size *const *at, fr_element *out) {
    const fr_shape *form = &weight->tensor.shape;
    int64_t offset = 0;
    for (int axis = 0; axis < form->rank; axis++) {
        if (!fr_size_is_fixed(at[axis])) {
            if (!is_range(&weight->tensor, axis)) return matrix_at(q, weight, at, out);
            return (out->size = fr_size_shift(&q->symbols->table, at[axis], fr_get_int(&weight->tensor, 0)));
        }
        if (at[axis]->constant < 0 || at[axis]->constant >= form->dims[axis]) return false;
        offset = offset * form->dims[axis] + at[axis]->constant;
    }
    return weight->tensor.data && stored_at(q, &weight->tensor, offset, out);
}

bool fr_filled_at(fr_inquiry *q, const fr_node *node, fr_element *out) {
    const fr_attribute *value = ferrule_node_find_attribute(node, "value", FERRULE_ATTRIBUTE_TENSOR);
    if (!value) return fr_element_of_number(q, 0, FERRULE_FLOAT32, out);
    const fr_tensor *tensor = &value->tensor->tensor;
    return tensor->data && fr_shape_count(&tensor->shape) == 1 && stored_at(q, tensor, 0, out);
}

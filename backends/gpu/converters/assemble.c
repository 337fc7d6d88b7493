// Concat, Pad, Tile and their kin: an element's position decides which input element, or which constant, it is.
#include "gpu/converters/converters.h"

// ---- Concat ----

// Up to this many parts are fused into the kernel that reads the result. With more, each is copied to its place.
#define MOST_CHOICES 4

static gpu_expression *join(gpu_expression *x, gpu_expression *y, int64_t outer) {
    static const char code[] = GPU_CODE(
        const int j = take(&i, row);
        return j < head ? x(i * head + j) : y(i * (row.size - head) + j - head););
    gpu_expression *joined = fr_gpu_expression(x->lowering, GPU_LOOKUP, x->dtype, x->count + y->count, code);
    fr_gpu_divisor(joined, "row", joined->count / outer);
    fr_gpu_int(joined, "head", x->count / outer);
    fr_gpu_operand(joined, "x", x);
    fr_gpu_operand(joined, "y", y);
    return joined;
}

static fr_status convert_concat(void *lowering, const fr_node *node) {
    const fr_edge *output = node->outputs[0];
    int axis;
    FR_TRY(fr_node_axis(node, 1, output->shape.rank, &axis));
    int64_t count = fr_shape_count(&output->shape), outer = fr_shape_span(&output->shape, 0, axis);
    bool stores = node->input_count > MOST_CHOICES;
    for (int i = 0; i < node->input_count; i++) stores |= !!fr_gpu_anchor_of(fr_gpu_value(lowering, node->inputs[i]));

    gpu_expression *result = stores ? fr_gpu_new_memory(lowering, output->type.dtype, count) : NULL;
    gpu_view place = {.shape = {2, {outer}}, .strides = {count / outer, 1}};
    for (int i = 0; i < node->input_count; i++) {
        gpu_expression *part = fr_gpu_value(lowering, node->inputs[i]);
        place.offset += place.shape.dims[1];
        place.shape.dims[1] = part->count / outer;
        if (stores)
            fr_gpu_store(part, result, &place);
        else if (part->count)
            result = result ? join(result, part, outer) : part;
    }
    fr_gpu_bind(lowering, output, result);
    return NULL;
}

const ferrule_converter fr_gpu_concat = {GPU_CONVERTER(GPU_DTYPES, convert_concat), .ops = FR_OPS(Concat)};

// ---- Pad, CenterCropPad and Tile ----

// `j` is counted from the first of the `kept` elements, which is element `skipped` of the input.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is text
#define PADDING_CODE(rule) \
    GPU_CODE(const int within = take(&i, inner);                       \
             int j = take(&i, padded) - before;                        \
             rule                                                      \
             return x((i * size + skipped + j) * inner.size + within);)
// NOLINTEND(bugprone-macro-parentheses)

static const char *const padding_codes[] = {
    [FR_PAD_CONSTANT] = PADDING_CODE(if (j < 0 || j >= kept) return filler(0);),
    [FR_PAD_EDGE] = PADDING_CODE(j = j < 0      ? 0
                                     : j < kept ? j
                                                : kept - 1;),
    [FR_PAD_WRAP] = PADDING_CODE(j = j % kept + (j % kept < 0 ? kept : 0);),
    [FR_PAD_REFLECT] = PADDING_CODE(const u32 period = kept > 1 ? 2 * (u32)(kept - 1) : 1;
                                    const u32 phase = (u32)(j < 0 ? -j : j) % period;
                                    j = (int)(phase < (u32)kept ? phase : period - phase);),
};

// Changes the shape to the result's.
static gpu_expression *pad_axis(gpu_expression *x, fr_shape *shape, int axis, const fr_padding *padding,
                                gpu_expression *filler) {
    int64_t size = shape->dims[axis], before = padding->before[axis], after = padding->after[axis];
    shape->dims[axis] += before + after;
    gpu_expression *y =
        fr_gpu_expression(x->lowering, GPU_LOOKUP, x->dtype, fr_shape_count(shape), padding_codes[padding->mode]);
    fr_gpu_divisor(y, "inner", fr_shape_span(shape, axis + 1, shape->rank));
    fr_gpu_divisor(y, "padded", shape->dims[axis]);
    fr_gpu_int(y, "size", size);
    fr_gpu_int(y, "before", fr_max(before, 0));
    fr_gpu_int(y, "skipped", fr_max(-before, 0));
    fr_gpu_int(y, "kept", size + fr_min(before, 0) + fr_min(after, 0));
    fr_gpu_operand(y, "x", y->count > 2 * x->count ? fr_gpu_read_often(x) : fr_gpu_read_once(x));
    if (padding->mode == FR_PAD_CONSTANT) fr_gpu_operand(y, "filler", fr_gpu_read_often(filler));
    return y;
}

static fr_status convert_pad(void *lowering, const fr_node *node) {
    fr_edge_call call;
    fr_padding padding;
    FR_TRY(fr_padding_of(fr_call_from_edges(&call, node), &padding));
    fr_shape shape = node->inputs[0]->shape;
    gpu_expression *y = fr_gpu_value(lowering, node->inputs[0]),
                   *filler = fr_gpu_value(lowering, fr_node_input(node, 2));
    if (!filler || !filler->count) filler = fr_gpu_fill(lowering, y->dtype, ferrule_node_float(node, "value", 0), 1);
    for (int axis = 0; axis < shape.rank; axis++) {
        if (padding.before[axis] || padding.after[axis]) y = pad_axis(y, &shape, axis, &padding, filler);
    }
    fr_gpu_bind(lowering, node->outputs[0], y);
    return NULL;
}

const ferrule_converter fr_gpu_pad = {GPU_CONVERTER(GPU_DTYPES, convert_pad), .ops = FR_OPS(Pad, CenterCropPad, Tile)};

// ---- Range and ConstantOfShape ----

static fr_status convert_generate(void *lowering, const fr_node *node) {
    const fr_edge *output = node->outputs[0];
    ferrule_dtype dtype = output->type.dtype;
    int64_t count = fr_shape_count(&output->shape);
    const fr_attribute *value = ferrule_node_find_attribute(node, "value", FERRULE_ATTRIBUTE_TENSOR);
    gpu_expression *y;
    if (fr_node_is(node, OP_Range)) {
        const char *code = fr_dtype_is_float(dtype) ? "return fma((float)i, delta(0), start(0));"
                                                    : "return (T)((u64)start(0) + (u64)i * (u64)delta(0));";
        y = fr_gpu_expression(lowering, GPU_LOOKUP, dtype, count, code);
        fr_gpu_operand(y, "start", fr_gpu_value(lowering, node->inputs[0]));
        fr_gpu_operand(y, "delta", fr_gpu_value(lowering, node->inputs[2]));
    } else {
        y = value ? fr_gpu_scalar(lowering, &value->tensor->tensor, count) : fr_gpu_fill(lowering, dtype, 0, count);
    }
    fr_gpu_bind(lowering, output, y);
    return NULL;
}

const ferrule_converter fr_gpu_generate = {GPU_CONVERTER(GPU_DTYPES, convert_generate),
                                           .ops = FR_OPS(Range, ConstantOfShape)};

// ---- Trilu ----

static fr_status convert_triangle(void *lowering, const fr_node *node) {
    static const char code[] =
        GPU_CODE(
        const int column = take(&i, columns), diagonal = column - take(&i, rows);
        return upper ? diagonal >= shift(0) : diagonal <= shift(0););
    const fr_shape *shape = &node->inputs[0]->shape;
    gpu_expression *x = fr_gpu_value(lowering, node->inputs[0]),
                   *shift = fr_gpu_value(lowering, fr_node_input(node, 1));
    FR_CHECK_INPUT(!shift || shift->count == 1, "the diagonal must be one number");
    gpu_expression *kept = fr_gpu_expression(lowering, GPU_LOOKUP, FERRULE_BOOL, x->count, code);
    fr_gpu_divisor(kept, "columns", shape->dims[shape->rank - 1]);
    fr_gpu_divisor(kept, "rows", shape->dims[shape->rank - 2]);
    fr_gpu_int(kept, "upper", ferrule_node_int(node, "upper", 1) != 0);
    fr_gpu_operand(kept, "shift", shift ? fr_gpu_read_often(shift) : fr_gpu_fill(lowering, FERRULE_INT64, 0, 1));
    fr_gpu_bind(lowering, node->outputs[0], fr_gpu_formula(x->dtype, "a ? b : 0", kept, x, NULL));
    return NULL;
}

const ferrule_converter fr_gpu_triangle = {GPU_CONVERTER(GPU_DTYPES, convert_triangle), .ops = FR_OPS(Trilu)};

// Operators that surround or repeat their input: Pad, CenterCropPad and Tile.
#include <inttypes.h>

#include "ops/loops.h"
#include "ops/parameters.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

enum { PAD, CENTER_CROP_PAD, TILE };

// The axes that a list of `count` amounts is for.
static fr_status padded_axes(const fr_call *call, int input, int count, fr_int_list *axes) {
    int rank = call->in[0]->shape.rank;
    FR_TRY(fr_call_ints(call, "axes", input, axes));
    for (; !axes->given && axes->count < rank; axes->count++) axes->items[axes->count] = axes->count;
    FR_CHECK_INPUT(count == axes->count, "there are amounts for %d axes instead of %d", count, axes->count);
    return fr_axes_resolve(axes, rank, NULL);
}

static fr_status pad_mode_of(const fr_node *node, int *mode) {
    return FR_CHOICE(node, "mode", mode, "constant", "reflect", "edge", "wrap");
}

static fr_status pad_amounts(const fr_call *call, fr_padding *padding) {
    int mode = 0;
    FR_TRY(pad_mode_of(call->node, &mode));
    padding->mode = (fr_pad_mode)mode;
    fr_int_list pads, axes;
    FR_TRY(fr_call_required_ints(call, call->node->opset < 2 ? "paddings" : "pads", 1, &pads));
    FR_CHECK_INPUT(pads.count % 2 == 0, "'pads' must have two amounts for each axis, but has %d", pads.count);
    FR_TRY(padded_axes(call, 3, pads.count / 2, &axes));
    for (int i = 0; i < axes.count; i++) {
        padding->before[axes.items[i]] = pads.items[i];
        padding->after[axes.items[i]] = pads.items[axes.count + i];
    }
    return NULL;
}

static fr_status centring_amounts(const fr_call *call, fr_padding *padding) {
    fr_int_list sizes, axes;
    FR_TRY(fr_call_ints(call, NULL, 1, &sizes));
    FR_TRY(padded_axes(call, -1, sizes.count, &axes));
    for (int i = 0; i < axes.count; i++) {
        FR_CHECK_INPUT(sizes.items[i] >= 0, "a size cannot be %" PRId64, sizes.items[i]);
        int64_t axis = axes.items[i], growth = sizes.items[i] - call->in[0]->shape.dims[axis];
        padding->before[axis] = growth / 2;
        padding->after[axis] = growth - growth / 2;
    }
    return NULL;
}

// Tiling is padding that wraps round.
static fr_status tiling_amounts(const fr_call *call, fr_padding *padding) {
    const fr_shape *input = &call->in[0]->shape;
    fr_int_list repeats;
    FR_TRY(fr_call_ints(call, NULL, 1, &repeats));
    FR_CHECK_INPUT(repeats.count == input->rank, "there are %d repeats for %d axes", repeats.count, input->rank);
    padding->mode = FR_PAD_WRAP;
    for (int axis = 0; axis < input->rank; axis++) {
        int64_t times = repeats.items[axis];
        FR_CHECK_INPUT(times >= 0 && times <= FR_MAX_ELEMENTS / fr_max(input->dims[axis], 1),
                       "axis %d cannot be repeated %" PRId64 " times", axis, times);
        padding->after[axis] = (times - 1) * input->dims[axis];
    }
    return NULL;
}

static int64_t kept_length(const fr_padding *padding, int axis, int64_t size) {
    return size + fr_min(padding->before[axis], 0) + fr_min(padding->after[axis], 0);
}

fr_status fr_padding_of(const fr_call *call, fr_padding *padding) {
    *padding = (fr_padding){FR_PAD_CONSTANT};
    switch (call->node->op->variant) {
    case PAD: FR_TRY(pad_amounts(call, padding)); break;
    case CENTER_CROP_PAD: FR_TRY(centring_amounts(call, padding)); break;
    default: FR_TRY(tiling_amounts(call, padding));
    }
    const fr_shape *input = &call->in[0]->shape;
    for (int axis = 0; axis < input->rank; axis++) {
        int64_t before = padding->before[axis], after = padding->after[axis], size = input->dims[axis];
        bool fits = fr_max(before, after) <= FR_MAX_ELEMENTS && fr_min(before, after) >= -FR_MAX_ELEMENTS &&
                    before + size + after >= 0;
        // Reflecting, repeating or wrapping needs at least one element to copy.
        if (fits && padding->mode != FR_PAD_CONSTANT)
            fits = kept_length(padding, axis, size) > 0 || before + size + after == 0;
        FR_CHECK_INPUT(fits, "axis %d of shape %s cannot be padded by %" PRId64 " and %" PRId64, axis,
                       fr_shape_text(input).chars, before, after);
    }
    return NULL;
}

static fr_status pad_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    FR_TRY(pad_mode_of(node, &(int){0}));
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    FR_TRY(fr_expect_dtype(node, 1, FR_INDICES));
    FR_TRY(fr_expect_dtype_of(node, 2, 0));
    return fr_expect_dtype(node, 3, FR_INDICES);
}

static fr_status shapes(fr_call *call) {
    fr_padding padding;
    FR_TRY(fr_padding_of(call, &padding));
    const fr_tensor *value = fr_call_input(call, 2);
    FR_CHECK_INPUT(!value || fr_shape_count(&value->shape) <= 1, "the constant must be a scalar, not of shape %s",
                   fr_shape_text(&value->shape).chars);
    fr_shape *output = &call->out[0].shape;
    *output = call->in[0]->shape;
    for (int axis = 0; axis < output->rank; axis++) output->dims[axis] += padding.before[axis] + padding.after[axis];
    return NULL;
}

// The input position that an output position copies along an axis, or -1 for the constant.
static int64_t source_of(const fr_padding *padding, int axis, int64_t size, int64_t position) {
    int64_t first = fr_max(-padding->before[axis], 0), length = kept_length(padding, axis, size);
    int64_t place = position - fr_max(padding->before[axis], 0);
    if (place >= 0 && place < length) return first + place;
    if (padding->mode == FR_PAD_CONSTANT) return -1;
    if (padding->mode == FR_PAD_EDGE || length == 1) return first + fr_clamp(place, 0, length - 1);
    int64_t period = padding->mode == FR_PAD_WRAP ? length : 2 * (length - 1);
    place = (place % period + period) % period;
    return first + (place < length ? place : period - place);
}

typedef struct padder {
    fr_padding padding;
    const fr_shape *input, *output;
    size_t element_size;
    const void *constant;
} padder;

// Writes the block of the output that spans this axis and those after it.
static void pad_block(const padder *work, int axis, char *to, const char *from) {
    const fr_padding *padding = &work->padding;
    int rank = work->input->rank;
    int64_t size = work->input->dims[axis], block = fr_shape_span(work->output, axis + 1, rank);
    int64_t to_pitch = block * (int64_t)work->element_size;
    int64_t from_pitch = fr_shape_span(work->input, axis + 1, rank) * (int64_t)work->element_size;
    int64_t end = fr_max(-padding->before[axis], 0) + kept_length(padding, axis, size);
    for (int64_t position = 0, run; position < work->output->dims[axis]; position += run) {
        int64_t source = source_of(padding, axis, size, position);
        run = 1;
        if (source < 0) {
            fr_copy_run(to + position * to_pitch, 1, work->constant, 0, block, work->element_size);
        } else if (axis < rank - 1) {
            pad_block(work, axis + 1, to + position * to_pitch, from + source * from_pitch);
        } else {
            bool goes_on = padding->mode == FR_PAD_WRAP || position == fr_max(padding->before[axis], 0);
            if (goes_on) run = fr_min(end - source, work->output->dims[axis] - position);
            fr_copy_element(to + position * to_pitch, from + source * from_pitch, (size_t)(run * to_pitch));
        }
    }
}

static fr_status evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0], *value = fr_call_input(call, 2);
    if (input->shape.rank == 0) return fr_evaluate_copy(call);
    double constant[2] = {0}; // room for an element of any type
    padder work = {.input = &input->shape,
                   .output = &call->out[0].shape,
                   .element_size = ferrule_dtype_size(input->dtype),
                   .constant = constant};
    FR_TRY(fr_padding_of(call, &work.padding));
    if (value && fr_shape_count(&value->shape) > 0) {
        work.constant = value->data;
    } else if (fr_dtype_in(input->dtype, FR_NUMBERS)) {
        fr_set_real(&(fr_tensor){.dtype = input->dtype, .data = constant}, 0,
                    ferrule_node_float(call->node, "value", 0));
    }
    if (fr_shape_count(&input->shape) == 0)
        fr_fill(&call->out[0], work.constant);
    else
        pad_block(&work, 0, call->out[0].data, input->data);
    return NULL;
}

static uint32_t changed_axes(const fr_call *call) {
    fr_padding padding;
    fr_status status = fr_padding_of(call, &padding);
    uint32_t axes = status ? UINT32_MAX : 0;
    for (int axis = 0; !status && axis < call->in[0]->shape.rank; axis++)
        axes |= (uint32_t)(padding.before[axis] || padding.after[axis]) << axis;
    ferrule_status_free(status);
    return axes;
}

FR_OPERATOR(Pad, 1, FR_INPUTS(1, 4), .shape_inputs = FR_INPUT(1) | FR_INPUT(3), .variant = PAD,
            .flags = FR_OP_MOVES_DATA, .types = pad_types, .shapes = shapes, .evaluate = evaluate,
            .mixed_axes = changed_axes, .guess_shape = fr_guess_same_rank,
            FR_ATTRIBUTES({"mode", ATTR_STRING}, {"paddings", ATTR_INTS, .until = 2},
                          {"value", ATTR_FLOAT, .until = 11}, {"pads", ATTR_INTS, .since = 2, .until = 11}),
            FR_HISTORY({11, FR_REDEFINED, .old_max_inputs = 1}, {18, FR_GREW, .old_max_inputs = 3}, {19, FR_EXTENDED}));
FR_OPERATOR(CenterCropPad, 18, FR_INPUTS(2, 2), .shape_inputs = FR_INPUT(1), .variant = CENTER_CROP_PAD,
            .flags = FR_OP_MOVES_DATA, .types = fr_types_data_and_indices, .guess_shape = fr_guess_same_rank,
            .shapes = shapes, .evaluate = evaluate, FR_ATTRIBUTES({"axes", ATTR_INTS}));
FR_OPERATOR(Tile, 6, FR_INPUTS(2, 2), .shape_inputs = FR_INPUT(1), .variant = TILE, .types = fr_types_data_and_indices,
            .shapes = shapes, .evaluate = evaluate, .flags = FR_OP_MOVES_DATA, .rows = fr_rows_repeat,
            .guess_shape = fr_guess_same_rank);

#include "gpu/expression.h"

#include <string.h>

#include "base/numbers.h"
#include "gpu/lowering.h"
#include "gpu/source.h"
#include "graph/element.h"

gpu_expression *fr_gpu_expression(gpu_lowering *lowering, gpu_kind kind, ferrule_dtype dtype, int64_t count,
                                  const char *code) {
    fr_gpu_check_size(lowering, count);
    gpu_expression *expression = fr_gpu_keep(lowering, &(gpu_expression){0}, sizeof *expression);
    if (!expression || lowering->status) {
        expression = &lowering->spare;
        kind = GPU_SCALAR;
    }
    *expression = (gpu_expression){
        .lowering = lowering, .kind = kind, .dtype = dtype, .count = count, .code = code, .node = lowering->node};
    return expression;
}

gpu_expression *fr_gpu_helper(gpu_lowering *lowering, ferrule_dtype dtype, const char *indices, const char *code) {
    gpu_expression *helper = fr_gpu_expression(lowering, GPU_LOOKUP, dtype, 0, code);
    helper->indices = indices;
    return helper;
}

gpu_expression *fr_gpu_anchor(gpu_lowering *lowering, const char *label, ferrule_dtype dtype, int64_t count,
                              int64_t groups, const char *code) {
    gpu_expression *anchor = fr_gpu_expression(lowering, GPU_ANCHOR, dtype, count, code);
    anchor->label = label;
    anchor->groups = groups;
    return anchor;
}

// ---- Names ----

static void add_name(gpu_expression *expression, gpu_name name) {
    gpu_lowering *lowering = expression->lowering;
    if (name.words) name.words = fr_gpu_keep(lowering, name.words, name.word_count * sizeof *name.words);
    if (!lowering->status && !FR_PUSH(&lowering->work, expression->names, name)) lowering->status = fr_out_of_memory();
}

static void add_ints(gpu_expression *expression, const char *name, const int64_t *values, int count, bool is_array) {
    int32_t words[FR_MAX_RANK];
    for (int i = 0; i < count; i++) {
        if (values[i] != (int32_t)values[i]) fr_gpu_check_size(expression->lowering, INT64_MAX);
        words[i] = (int32_t)values[i];
    }
    add_name(expression, (gpu_name){GPU_NAME_INTS, name, words, count, is_array});
}

void fr_gpu_int(gpu_expression *expression, const char *name, int64_t value) {
    add_ints(expression, name, &value, 1, false);
}

void fr_gpu_ints(gpu_expression *expression, const char *name, const int64_t *values, int count) {
    add_ints(expression, name, values, count, true);
}

// Granlund and Montgomery's division: n / size = (high_half(n * magic) + n) >> shift, for n below 2^31.
static void write_reciprocal(int64_t size, int32_t *magic_and_shift) {
    int shift = 0;
    size = fr_clamp(size, 1, INT32_MAX);
    while (INT64_C(1) << shift < size) shift++;
    magic_and_shift[0] = (int32_t)(uint32_t)((((INT64_C(1) << shift) - size) << 32) / size + 1);
    magic_and_shift[1] = shift;
}

static void add_divisors(gpu_expression *expression, const char *name, const int64_t *sizes, int count, bool is_array) {
    int32_t words[3 * FR_MAX_RANK];
    for (int i = 0; i < count; i++) {
        fr_gpu_check_size(expression->lowering, sizes[i]);
        words[3 * i] = (int32_t)fr_max(sizes[i], 1);
        write_reciprocal(sizes[i], &words[3 * i + 1]);
    }
    add_name(expression, (gpu_name){GPU_NAME_DIVISORS, name, words, 3 * count, is_array});
}

void fr_gpu_divisor(gpu_expression *expression, const char *name, int64_t size) {
    add_divisors(expression, name, &size, 1, false);
}

void fr_gpu_divisors(gpu_expression *expression, const char *name, const int64_t *sizes, int count) {
    add_divisors(expression, name, sizes, count, true);
}

void fr_gpu_fix_last(gpu_expression *expression) {
    if (!expression->lowering->status) expression->names.items[expression->names.count - 1].is_fixed = true;
}

// The offset of element i is first + i * slope + the sum of (i / span) * jump over some terms, in arithmetic that
// wraps. There is a term for each axis that does not simply continue the axes inside it.
typedef struct map {
    int32_t words[2 + 3 * FR_MAX_RANK]; // first, slope, then a jump and the reciprocal of a span for each term
    int terms;
} map;

static map map_of(const gpu_view *view) {
    map result = {{(int32_t)view->offset}};
    int64_t span = 1, continued = 0;
    for (int axis = view->shape.rank - 1; axis >= 0; axis--) {
        int64_t size = view->shape.dims[axis], stride = view->strides[axis];
        if (size < 2) continue;
        if (span == 1) {
            result.words[1] = (int32_t)stride;
        } else if (stride != continued) {
            int32_t *term = &result.words[2 + 3 * result.terms++];
            term[0] = (int32_t)(uint32_t)(stride - continued);
            write_reciprocal(span, term + 1);
        }
        span *= size;
        continued = stride * size;
    }
    return result;
}

void fr_gpu_map(gpu_expression *expression, const char *name, const gpu_view *view) {
    // Terms come in pairs, so that a size that becomes 1 seldom calls for another kernel.
    map found = map_of(view);
    int terms = (int)fr_round_up(fr_max(found.terms, 1), 2);
    add_name(expression, (gpu_name){GPU_NAME_MAP, name, found.words, 2 + 3 * terms});
}

bool fr_gpu_maps_agree(const gpu_view *a, const gpu_view *b) {
    map first = map_of(a), second = map_of(b);
    return memcmp(&first, &second, sizeof first) == 0;
}

void fr_gpu_define(gpu_expression *expression, const char *name, const char *text) {
    add_name(expression, (gpu_name){GPU_NAME_TEXT, name, .text = text});
}

void fr_gpu_define_int(gpu_expression *expression, const char *name, int64_t value) {
    fr_gpu_define(expression, name, fr_gpu_format(expression->lowering, "%d", (int)value));
}

void fr_gpu_operand(gpu_expression *expression, const char *name, gpu_expression *operand) {
    fr_gpu_fit(operand);
    add_name(expression, (gpu_name){GPU_NAME_OPERAND, name, .operand = operand});
}

void fr_gpu_pointer(gpu_expression *expression, const char *name, int buffer, ferrule_dtype dtype, bool is_written) {
    add_name(expression, (gpu_name){GPU_NAME_BUFFER, name, .buffer = buffer, .dtype = dtype, .is_written = is_written});
}

gpu_expression *fr_gpu_operand_at(const gpu_expression *expression, int index) {
    for (size_t i = 0; i < expression->names.count; i++) {
        if (expression->names.items[i].operand && index-- == 0) return expression->names.items[i].operand;
    }
    return NULL;
}

// ---- Common expressions ----

gpu_expression *fr_gpu_memory(gpu_lowering *lowering, int buffer, ferrule_dtype dtype, int64_t count) {
    const char *code = dtype == FERRULE_FLOAT16 ? "return from_half(data[i]);"
                       : dtype == FERRULE_BOOL  ? "return data[i] != 0;"
                                                : "return data[i];";
    gpu_expression *memory = fr_gpu_expression(lowering, GPU_MEMORY, dtype, count, code);
    memory->buffer = buffer;
    fr_gpu_pointer(memory, "data", buffer, dtype, false);
    return memory;
}

gpu_expression *fr_gpu_scalar(gpu_lowering *lowering, const fr_tensor *tensor, int64_t count) {
    bool is_real = fr_dtype_is_float(tensor->dtype);
    const char *code = is_real ? "return real_of_bits(bits);" : "return (T)((u64)(u32)bits[1] << 32 | (u32)bits[0]);";
    gpu_expression *scalar = fr_gpu_expression(lowering, GPU_SCALAR, tensor->dtype, count, code);
    scalar->number = fr_get_real(tensor, 0);
    if (is_real) {
        int32_t bits;
        memcpy(&bits, &(float){(float)scalar->number}, sizeof bits);
        fr_gpu_int(scalar, "bits", bits);
    } else {
        uint64_t bits = (uint64_t)fr_get_int(tensor, 0);
        fr_gpu_ints(scalar, "bits", (int64_t[]){(int32_t)(uint32_t)bits, (int32_t)(uint32_t)(bits >> 32)}, 2);
    }
    return scalar;
}

gpu_expression *fr_gpu_fill(gpu_lowering *lowering, ferrule_dtype dtype, double value, int64_t count) {
    max_align_t element = {0};
    fr_tensor tensor = {.dtype = dtype, .data = &element};
    fr_set_real(&tensor, 0, value);
    return fr_gpu_scalar(lowering, &tensor, count);
}

gpu_expression *fr_gpu_number(const gpu_expression *like, double value) {
    return fr_gpu_fill(like->lowering, FERRULE_FLOAT32, value, like->count);
}

gpu_expression *fr_gpu_formula(ferrule_dtype dtype, const char *text, gpu_expression *a, gpu_expression *b,
                               gpu_expression *c) {
    static const char *const names[] = {"first", "second", "third"};
    gpu_lowering *lowering = a->lowering;
    gpu_expression *operands[] = {a, b, c}, *formula = fr_gpu_expression(lowering, GPU_FORMULA, dtype, a->count, "");
    for (int i = 0; i < 3 && operands[i]; i++) {
        const gpu_expression *anchor = fr_gpu_anchor_of(operands[i]);
        for (int earlier = 0; anchor && earlier < i; earlier++) {
            if (fr_gpu_anchor_of(operands[earlier]) != anchor) fr_gpu_read_once(operands[earlier]);
        }
        fr_gpu_operand(formula, names[i], operands[i]);
        formula->code = fr_gpu_format(lowering, "%s const %s %c = %s(i);", formula->code,
                                      fr_gpu_value_type(operands[i]->dtype), 'a' + i, names[i]);
    }
    formula->code = fr_gpu_format(lowering, "%s return (T)(%s);", formula->code, text);
    formula->flops = (double)formula->count;
    return formula;
}

// ---- Views ----

gpu_view fr_gpu_dense_view(const fr_shape *shape) {
    gpu_view view = {.shape = *shape};
    fr_view_lay_out(&view, NULL);
    return view;
}

gpu_expression *fr_gpu_view_of(gpu_expression *expression, const fr_shape *shape, gpu_view *view) {
    if (expression->kind == GPU_VIEW && !expression->lowering->status && fr_view_reshape(expression->view, shape, view))
        return fr_gpu_operand_at(expression, 0);
    *view = fr_gpu_dense_view(shape);
    return expression;
}

gpu_expression *fr_gpu_viewed(gpu_expression *base, const gpu_view *view) {
    gpu_lowering *lowering = base->lowering;
    int64_t count = fr_shape_count(&view->shape);
    if (count == base->count && !view->offset && fr_view_is_dense(view, NULL)) return base;
    if (base->kind == GPU_SCALAR) {
        gpu_expression *scalar = fr_gpu_expression(lowering, GPU_SCALAR, base->dtype, count, base->code);
        scalar->number = base->number;
        if (!lowering->status) add_name(scalar, base->names.items[0]);
        return scalar;
    }
    gpu_expression *viewed = fr_gpu_expression(lowering, GPU_VIEW, base->dtype, count, "return x(place(i));");
    viewed->view = fr_gpu_keep(lowering, view, sizeof *view);
    fr_gpu_map(viewed, "place", view);
    fr_gpu_operand(viewed, "x", count > base->count ? fr_gpu_read_often(base) : fr_gpu_read_once(base));
    return viewed;
}

gpu_expression *fr_gpu_broadcast(gpu_expression *expression, const fr_shape *from, const fr_shape *to) {
    if (fr_shape_count(from) == fr_shape_count(to)) return expression;
    gpu_view view;
    gpu_expression *base = fr_gpu_view_of(expression, from, &view);
    view = fr_view_broadcast(&view, to);
    return fr_gpu_viewed(base, &view);
}

gpu_expression *fr_gpu_permute(gpu_expression *expression, const fr_shape *shape, const int *axes) {
    gpu_view view;
    gpu_expression *base = fr_gpu_view_of(expression, shape, &view);
    view = fr_view_permute(&view, axes);
    return fr_gpu_viewed(base, &view);
}

gpu_expression *fr_gpu_spread(gpu_expression *values, int64_t inner, int64_t total) {
    int64_t outer = total / fr_max(values->count * inner, 1);
    return fr_gpu_broadcast(values, &(fr_shape){2, {values->count, 1}}, &(fr_shape){3, {outer, values->count, inner}});
}

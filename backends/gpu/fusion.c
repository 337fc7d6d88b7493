// Where kernels end: when an expression is put in memory, and how.
#include "base/numbers.h"
#include "gpu/library.h"
#include "gpu/lowering.h"
#include "gpu/source.h"

// An expression leaves room for the store that ends its kernel.
#define MOST_WORDS (GPU_MAX_WORDS - 3 - 3 * FR_MAX_RANK)
#define MOST_BUFFERS (GPU_MAX_BUFFERS - 1)
#define MOST_INLINED 96 // functions, each counted as often as it is called
// An expression that calls no more functions than this for each element is cheaper to repeat than to store.
#define LIGHT_WORK 12

typedef struct size {
    int words, buffers;
} size;

static void add_up(gpu_expression *expression, unsigned visit, size *total) {
    if (expression->visit == visit) return;
    expression->visit = visit;
    expression->work = expression->kind != GPU_SCALAR;
    expression->inlined = 1;
    for (size_t i = 0; i < expression->names.count; i++) {
        const gpu_name *name = &expression->names.items[i];
        total->words += name->is_fixed ? 0 : name->word_count;
        total->buffers += name->kind == GPU_NAME_BUFFER;
        if (!name->operand) continue;
        add_up(name->operand, visit, total);
        expression->work += fr_clamp(expression->repeats, 1, INT16_MAX) * fr_min(name->operand->work, INT16_MAX);
        expression->inlined += name->operand->inlined;
    }
}

// Also sets `work` and `inlined`.
static size measure(gpu_expression *expression) {
    size total = {0};
    add_up(expression, ++expression->lowering->visits, &total);
    return total;
}

static bool is_stored(const gpu_expression *expression) {
    return expression->kind == GPU_MEMORY || expression->kind == GPU_SCALAR;
}

static gpu_expression *largest_operand(const gpu_expression *expression) {
    gpu_expression *largest = NULL, *operand;
    for (int i = 0; (operand = fr_gpu_operand_at(expression, i)); i++) {
        if (operand->indices) operand = largest_operand(operand);
        if (operand && !is_stored(operand) && (!largest || operand->inlined > largest->inlined)) largest = operand;
    }
    return largest;
}

void fr_gpu_fit(gpu_expression *expression) {
    while (!expression->lowering->status) {
        size total = measure(expression);
        if (total.words <= MOST_WORDS && total.buffers <= MOST_BUFFERS && expression->inlined <= MOST_INLINED) return;
        gpu_expression *largest = largest_operand(expression);
        if (!largest) return;
        fr_gpu_in_memory(largest);
    }
}

gpu_expression *fr_gpu_anchor_of(gpu_expression *expression) {
    if (expression->kind != GPU_FORMULA) return expression->kind == GPU_ANCHOR ? expression : NULL;
    gpu_expression *anchor = NULL, *operand;
    for (int i = 0; !anchor && (operand = fr_gpu_operand_at(expression, i)); i++) anchor = fr_gpu_anchor_of(operand);
    return anchor;
}

// ---- Stores ----

gpu_expression *fr_gpu_new_memory(gpu_lowering *lowering, ferrule_dtype dtype, int64_t count) {
    int buffer = fr_gpu_arena_buffer(lowering, count * (int64_t)ferrule_dtype_size(dtype));
    return fr_gpu_memory(lowering, buffer, dtype, count);
}

static void become(gpu_expression *expression, const gpu_expression *stored) {
    if (!expression->lowering->status) *expression = *stored;
}

// A library that cannot do the whole epilogue may still do the GEMM or convolution alone.
static void ready_anchor(gpu_expression *value) {
    gpu_expression *anchor = fr_gpu_anchor_of(value);
    if (anchor && anchor->pending) fr_gpu_read_often(anchor->pending);
    if (!anchor || !anchor->library) return;
    gpu_expression *memory = fr_gpu_new_memory(value->lowering, anchor->dtype, anchor->count);
    if (fr_gpu_call_library(anchor, anchor, memory)) become(anchor, memory);
}

// The caller defines place(i), which is where element i goes.
static gpu_expression *start_writer(gpu_expression *value, const gpu_expression *memory) {
    const char *code =
        value->dtype == FERRULE_FLOAT16 ? "data[place(i)] = to_half(value(i));" : "data[place(i)] = value(i);";
    gpu_expression *writer = fr_gpu_expression(value->lowering, GPU_FORMULA, FERRULE_UNDEFINED, value->count, code);
    writer->node = value->node;
    fr_gpu_pointer(writer, "data", memory->buffer, value->dtype, true);
    fr_gpu_operand(writer, "value", value);
    return writer;
}

static void launch(gpu_expression *writer) {
    gpu_lowering *lowering = writer->lowering;
    ready_anchor(writer);
    gpu_expression *anchor = fr_gpu_anchor_of(writer);
    if (!anchor) {
        int64_t groups = fr_ceil_div(writer->count, lowering->traits.group_size);
        anchor = fr_gpu_anchor(lowering, "elements", FERRULE_FLOAT32, writer->count, groups,
                               "const int i = GROUP_INDEX * GROUP + THREAD; if (i < count) store(i);");
        anchor->node = writer->node;
        fr_gpu_int(anchor, "count", writer->count);
    }
    if (!lowering->status) fr_gpu_launch(anchor, writer);
}

void fr_gpu_store(gpu_expression *value, const gpu_expression *memory, const gpu_view *view) {
    if (!value->count || value->lowering->status) return;
    bool is_plain = !view->offset && fr_view_is_dense(view, NULL);
    gpu_expression *anchor = fr_gpu_anchor_of(value);
    if (is_plain && anchor && anchor->library && fr_gpu_call_library(anchor, value, memory)) return;
    gpu_expression *writer = start_writer(value, memory);
    if (is_plain)
        fr_gpu_define(writer, "place(i)", "(i)");
    else
        fr_gpu_map(writer, "place", view);
    launch(writer);
}

void fr_gpu_scatter(gpu_expression *value, const gpu_expression *memory, gpu_expression *places) {
    if (!value->count) return;
    gpu_expression *writer = start_writer(value, memory);
    fr_gpu_operand(writer, "place", places);
    fr_gpu_fit(writer);
    launch(writer);
}

gpu_expression *fr_gpu_in_memory(gpu_expression *expression) {
    if (expression->kind == GPU_MEMORY) return expression;
    gpu_expression *memory = fr_gpu_new_memory(expression->lowering, expression->dtype, expression->count);
    gpu_view dense = fr_gpu_dense_view(&(fr_shape){1, {expression->count}});
    fr_gpu_store(expression, memory, &dense);
    become(expression, memory);
    return expression;
}

void fr_gpu_in_memory_as(gpu_expression *expression, const fr_shape *shape, const int *axes) {
    fr_order order;
    for (int i = 0; i < shape->rank; i++) order.axes[i] = axes[i];
    gpu_view view = {.shape = *shape};
    fr_view_lay_out(&view, &order);
    gpu_expression *memory = fr_gpu_new_memory(expression->lowering, expression->dtype, expression->count);
    fr_gpu_store(expression, memory, &view);
    become(expression, fr_gpu_viewed(memory, &view));
}

// ---- Operands ----

gpu_expression *fr_gpu_read_once(gpu_expression *expression) {
    return fr_gpu_anchor_of(expression) ? fr_gpu_in_memory(expression) : expression;
}

gpu_expression *fr_gpu_read_often(gpu_expression *expression) {
    measure(fr_gpu_read_once(expression));
    return expression->work > LIGHT_WORK ? fr_gpu_settle(expression) : expression;
}

gpu_expression *fr_gpu_settle(gpu_expression *expression) {
    if (is_stored(expression) || expression->lowering->status) return expression;
    gpu_expression *base = expression->kind == GPU_VIEW ? fr_gpu_operand_at(expression, 0) : NULL;
    fr_gpu_in_memory(base && (is_stored(base) || base->count <= expression->count) ? base : expression);
    return expression;
}

gpu_expression *fr_gpu_strided(gpu_expression *expression, const fr_shape *shape, gpu_view *view) {
    gpu_expression *memory = fr_gpu_in_memory(fr_gpu_view_of(fr_gpu_settle(expression), shape, view));
    view->buffer = memory->buffer;
    return memory;
}

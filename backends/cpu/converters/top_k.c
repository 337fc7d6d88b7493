// TopK, with a heap of the best so far.
#include <math.h>
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "cpu/loop_nest.h"
#include "ops/rules.h"

enum { SOURCE, VALUES, INDICES };

typedef struct top_step {
    cpu_ref refs[3], heaps;
    cpu_loop_nest slices;
    cpu_loop along; // the source's length
    int64_t k;
    bool largest;
} top_step;

// A sort key that is greater for a better element: the value's order in the high half, and the inverted index in the
// low half. NaN counts as the largest value, and the first of equal values is the better.
static uint64_t rank_of(float value, int64_t index, bool largest) {
    uint32_t bits;
    value += 0.0f; // -0 becomes 0
    memcpy(&bits, &value, sizeof bits);
    uint32_t order = isnan(value) ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1U << 31;
    return (uint64_t)(largest ? order : ~order) << 32 | (uint32_t) ~(uint32_t)index;
}

// Sifts `rank` down from `place` in a min-heap.
static void sink(uint64_t *heap, int64_t size, int64_t place, uint64_t rank) {
    for (int64_t child; (child = 2 * place + 1) < size; place = child) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] > rank) break;
        heap[place] = heap[child];
    }
    heap[place] = rank;
}

static int64_t index_of(uint64_t rank) {
    return (uint32_t)~rank;
}

static void select_slice(const top_step *step, const float *x, uint64_t *heap, float *values, int64_t *indices) {
    int64_t k = step->k, stride = step->along.strides[SOURCE], length = step->along.size;
    for (int64_t i = k - 1; i >= 0; i--) sink(heap, k, i, rank_of(x[i * stride], i, step->largest));
    float sign = step->largest ? 1 : -1, worst = sign * x[index_of(heap[0]) * stride];
    for (int64_t i = k; i < length; i++) {
        if (sign * x[i * stride] <= worst) continue;
        uint64_t rank = rank_of(x[i * stride], i, step->largest);
        if (rank > heap[0]) sink(heap, k, 0, rank);
        worst = sign * x[index_of(heap[0]) * stride];
    }
    for (int64_t i = k - 1; i >= 0; i--) {
        int64_t index = index_of(heap[0]);
        values[i * step->along.strides[VALUES]] = x[index * stride];
        indices[i * step->along.strides[INDICES]] = index;
        sink(heap, i, 0, heap[i]);
    }
}

// Each thread's heap starts on a cache line of its own.
static int64_t heap_stride(const top_step *step) {
    return fr_round_up(step->k, FR_ALIGNMENT / sizeof(uint64_t));
}

static void select_slices(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const top_step *step = params;
    cpu_cursor cursor;
    fr_cpu_cursor_seek(&cursor, &step->slices, begin);
    for (int64_t slice = begin; slice < end; slice++, cpu_cursor_next(&cursor, &step->slices))
        select_slice(step, (const float *)cpu_at(context, step->refs[SOURCE]) + cursor.offsets[SOURCE],
                     (uint64_t *)cpu_at(context, step->heaps) + thread * heap_stride(step),
                     (float *)cpu_at(context, step->refs[VALUES]) + cursor.offsets[VALUES],
                     (int64_t *)cpu_at(context, step->refs[INDICES]) + cursor.offsets[INDICES]);
}

static fr_status run(const void *params, const cpu_context *context) {
    const top_step *step = params;
    enum { ELEMENT_COST = 4, HEAP_COST = 100 }; // see fr_cpu_parallel
    fr_cpu_parallel(context, fr_cpu_nest_count(&step->slices), ELEMENT_COST * step->along.size + HEAP_COST * step->k,
                    select_slices, step);
    return NULL;
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *x = node->inputs[0], *values = node->outputs[0], *indices = fr_node_output(node, 1);
    const fr_shape *shape = values ? &values->shape : &indices->shape;
    int axis = 0;
    FR_TRY(fr_node_axis(node, -1, x->shape.rank, &axis));
    if (x->shape.dims[axis] > UINT32_MAX) return fr_cpu_generic_step(lowering, node);
    fr_view views[3];
    FR_TRY(fr_cpu_view(lowering, x, &views[SOURCE]));
    FR_TRY(fr_cpu_new_view(lowering, FERRULE_FLOAT32, shape, NULL, &views[VALUES]));
    FR_TRY(fr_cpu_new_view(lowering, FERRULE_INT64, shape, NULL, &views[INDICES]));
    if (values) fr_cpu_bind(lowering, values, &views[VALUES]);
    if (indices) fr_cpu_bind(lowering, indices, &views[INDICES]);

    top_step *step = fr_cpu_add_node_step(lowering, node, "top_k", run, sizeof *step);
    FR_NEED(step);
    for (int i = 0; i < 3; i++) {
        step->refs[i] = fr_cpu_use(lowering, &views[i]);
        step->along.strides[i] = views[i].strides[axis];
    }
    step->along.size = x->shape.dims[axis];
    step->k = shape->dims[axis];
    step->largest = ferrule_node_int(node, "largest", 1);
    fr_cpu_nest_make(&step->slices, views, 3, NULL, 1U << axis);
    return fr_cpu_temporary(lowering, lowering->threads * heap_stride(step) * (int64_t)sizeof(uint64_t), &step->heaps);
}

CPU_CONVERTER(top_k, FR_OPS(TopK), CPU_FLOATS, convert);

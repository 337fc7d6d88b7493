// MaxUnpool and Col2Im, which spread their input over the planes of an image. A task is one plane.
#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/kernels/window.h"
#include "cpu/layout.h"
#include "ops/loops.h"
#include "ops/nn/conv.h"
#include "ops/parameters.h"

typedef struct unpool_step {
    const fr_node *node;
    int64_t planes, inputs, outputs, size; // the last three are of one plane, and of an element
    cpu_ref values, indices, target;
} unpool_step;

typedef struct unpool_job {
    const unpool_step *step;
    atomic_bool *leaves_plane;
} unpool_job;

// Fills the result's planes from `begin` to `end - 1` from the same planes of the input. Stops at an index that is
// outside them, and returns its address.
static const int64_t *unpool(const unpool_step *step, const cpu_context *context, int64_t begin, int64_t end) {
    const int64_t *indices = cpu_at(context, step->indices), size = step->size, last = end * step->inputs;
    const uint64_t low = (uint64_t)(begin * step->outputs), count = (uint64_t)((end - begin) * step->outputs);
    const void *values = cpu_at(context, step->values);
    void *target = (char *)cpu_at(context, step->target) + low * (uint64_t)size;
    memset(target, 0, count * (size_t)size);
    for (int64_t i = begin * step->inputs; i < last; i++) {
        const uint64_t place = (uint64_t)indices[i] - low;
        if (place >= count) return &indices[i];
        if (size == sizeof(float))
            ((float *)target)[place] = ((const float *)values)[i];
        else
            ((double *)target)[place] = ((const double *)values)[i];
    }
    return NULL;
}

static void unpool_planes(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const unpool_job *job = params;
    for (int64_t i = begin; i < end && !atomic_load(job->leaves_plane); i++)
        if (unpool(job->step, context, i, i + 1)) atomic_store(job->leaves_plane, true);
}

// MaxPool's indices stay in their own plane. If others do not, one thread does it all again.
static fr_status run_unpool(const void *params, const cpu_context *context) {
    const unpool_step *step = params;
    atomic_bool leaves_plane = false;
    fr_cpu_parallel(context, step->planes, 4 * step->inputs + step->outputs, unpool_planes,
                    &(unpool_job){step, &leaves_plane});
    const int64_t *bad = atomic_load(&leaves_plane) ? unpool(step, context, 0, step->planes) : NULL;
    if (!bad) return NULL;
    return fr_node_context(fr_error(FERRULE_INVALID_ARGUMENT, "index %" PRId64 " is outside the output %s", *bad,
                                    fr_shape_text(&step->node->outputs[0]->shape).chars),
                           step->node);
}

static fr_status convert_unpool(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_view values, indices, target;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &values));
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[1], NULL, &indices));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &target));
    unpool_step *step = fr_cpu_add_node_step(lowering, node, "unpool", run_unpool, sizeof *step);
    FR_NEED(step);
    int64_t planes = fr_shape_span(&values.shape, 0, 2);
    if (planes != fr_shape_span(&target.shape, 0, 2)) planes = 1;
    *step = (unpool_step){node,
                          planes,
                          fr_shape_count(&values.shape) / planes,
                          fr_shape_count(&target.shape) / planes,
                          (int64_t)ferrule_dtype_size(values.dtype),
                          fr_cpu_use(lowering, &values),
                          fr_cpu_use(lowering, &indices),
                          fr_cpu_use(lowering, &target)};
    return NULL;
}

// A thread sums a plane with its padding in scratch memory, so that no tap needs clipping.
typedef struct fold_step {
    fr_window window;
    int64_t planes, taps, blocks, pixels, size;
    int64_t strides[FR_MAX_SPATIAL], padded_bytes; // of the padded plane
    cpu_ref source, target;
    const cpu_thread_scratch *scratch;
} fold_step;

static void add_taps(const fold_step *step, const cpu_context *context, const char *source, char *padded) {
    const fr_window *window = &step->window;
    const int x = window->rank - 1, outer = x ? x - 1 : 0; // the axes before `outer` are looped over here
    cpu_tap_rows rows = {.is_double = step->size == sizeof(double),
                         .rows = x ? window->output[outer] : 1,
                         .count = window->output[x],
                         .target_row = window->stride[outer] * step->strides[outer],
                         .stride = window->stride[x]};
    int64_t tap[FR_MAX_SPATIAL] = {0}, at[FR_MAX_SPATIAL] = {0};
    do {
        do {
            int64_t offset = 0;
            for (int axis = 0; axis <= x; axis++)
                offset += (at[axis] * window->stride[axis] + tap[axis] * window->dilation[axis]) * step->strides[axis];
            rows.source = source;
            rows.target = padded + offset * step->size;
            context->target->isa.window->add_rows(&rows);
            source += rows.rows * rows.count * step->size;
        } while (fr_index_next(at, window->output, outer));
    } while (fr_index_next(tap, window->kernel, window->rank));
}

static void fold_planes(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const fold_step *step = params;
    const fr_window *window = &step->window;
    const int64_t row_bytes = window->input[window->rank - 1] * step->size;
    char *padded = cpu_scratch_at(context, step->scratch, thread);
    const char *inside = padded + fr_index_offset(window->pad_begin, step->strides, window->rank) * step->size;
    char *target = (char *)cpu_at(context, step->target) + begin * step->pixels * step->size;
    for (int64_t i = begin; i < end; i++) {
        memset(padded, 0, (size_t)step->padded_bytes);
        add_taps(step, context,
                 (const char *)cpu_at(context, step->source) + i * step->taps * step->blocks * step->size, padded);
        int64_t at[FR_MAX_SPATIAL] = {0};
        do {
            memcpy(target, inside + fr_index_offset(at, step->strides, window->rank - 1) * step->size,
                   (size_t)row_bytes);
            target += row_bytes;
        } while (fr_index_next(at, window->input, window->rank - 1));
    }
}

static fr_status run_fold(const void *params, const cpu_context *context) {
    const fold_step *step = params;
    fr_cpu_parallel(context, step->planes, step->taps * step->blocks + step->pixels, fold_planes, step);
    return NULL;
}

static fr_status convert_col2im(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    fr_edge_call call;
    fr_shape image;
    fold_step plan = {.blocks = node->inputs[0]->shape.dims[2],
                      .size = (int64_t)ferrule_dtype_size(node->inputs[0]->type.dtype)};
    FR_TRY(fr_col2im_geometry(fr_call_from_edges(&call, node), &image, &plan.window));
    plan.planes = fr_shape_span(&image, 0, 2);
    plan.pixels = fr_shape_span(&image, 2, image.rank);
    plan.taps = node->inputs[0]->shape.dims[1] / image.dims[1];
    // Padding that dwarfs the data is not worth the memory.
    const double limit = 64 * (double)(plan.pixels + plan.taps * plan.blocks + 1024);
    int64_t elements = 1;
    for (int axis = plan.window.rank - 1; axis >= 0; axis--) {
        int64_t size = plan.window.pad_begin[axis] + plan.window.input[axis] + plan.window.pad_end[axis];
        if ((double)elements * (double)size > limit) return fr_cpu_generic_step(lowering, node);
        if (axis == plan.window.rank - 1) size = fr_round_up(size, CPU_MAX_LANES) + CPU_MAX_LANES;
        plan.strides[axis] = elements;
        elements *= size;
    }
    plan.padded_bytes = elements * plan.size;
    fr_view source, target;
    FR_TRY(fr_cpu_dense_view(lowering, node->inputs[0], NULL, &source));
    FR_TRY(fr_cpu_output(lowering, node->outputs[0], NULL, &target));
    fold_step *step = fr_cpu_add_node_step(lowering, node, "col2im", run_fold, sizeof *step);
    FR_NEED(step);
    *step = plan;
    step->source = fr_cpu_use(lowering, &source);
    step->target = fr_cpu_use(lowering, &target);
    return fr_cpu_thread_scratch(lowering, plan.padded_bytes, &step->scratch);
}

CPU_CONVERTER(unpool, FR_OPS(MaxUnpool), CPU_FLOATS | FERRULE_BIT(FERRULE_FLOAT64), convert_unpool);
CPU_CONVERTER(col2im, FR_OPS(Col2Im), CPU_FLOATS | FERRULE_BIT(FERRULE_FLOAT64), convert_col2im);

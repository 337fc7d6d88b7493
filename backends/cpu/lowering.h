// Lowering a specialised graph into a plan: the functions that converters call.
//
// A converter first gets the views of its inputs and outputs, which may add steps that copy. Then it adds its own step,
// and calls fr_cpu_use for each view that the step touches, which is how buffers get their lifetimes. A converter is
// called only if at least one output and, but for a Concat, its first input have elements. For the converters of
// operators whose shapes depend on data, see sizing_step.h.
//
// Lowering runs for every new signature, so it must be quick. Work on a weight's elements belongs in fr_cpu_prepare,
// whose results are cached.
#ifndef CPU_LOWERING_H
#define CPU_LOWERING_H

#include "backend/prepared.h"
#include "cpu/step.h"
#include "graph/view.h"

typedef struct cpu_plan cpu_plan;
typedef struct cpu_lowering cpu_lowering;

// Lowers a group of nodes when its last node is reached.
typedef fr_status (*cpu_group_fn)(cpu_lowering *lowering, const fr_node *last, const void *group);

struct cpu_lowering {
    const ferrule_device *device;
    const fr_graph *graph;
    const cpu_target *target;
    int threads;
    bool quick;      // the plan is a stand-in, so it packs no weight a second way; see fr_cpu_may_prepare
    fr_arena *arena; // lives as long as the plan, as the graph does
    fr_arena work;   // lives until lowering ends

    cpu_plan *plan;
    struct cpu_edge_state *edges;
    struct cpu_node_state *nodes;
    struct cpu_next_weights *next_weights; // see fr_cpu_link_prefetch
    struct cpu_thread_scratch *thread_scratch;
    bool lost_a_use; // there was no memory to note it
};

// The least precision that is accepted for the node's products.
static inline fr_precision cpu_precision_of(const cpu_lowering *lowering, const fr_node *node) {
    return fr_layer_precision(node->choice, ferrule_device_precision(lowering->device));
}

// ---- Inputs ----

// Whether the edge can be read already: it is a constant or an input, or its producer has been lowered.
bool fr_cpu_is_ready(const cpu_lowering *lowering, const fr_edge *edge);
// Views the edge in place, with any strides. A constant is loaded and stays in memory, so do not ask for one that you
// pack.
fr_status fr_cpu_view(cpu_lowering *lowering, const fr_edge *edge, fr_view *view);
// The edge with no gaps, in this order. If that takes a copy, later consumers share it.
fr_status fr_cpu_dense_view(cpu_lowering *lowering, const fr_edge *edge, const fr_order *order, fr_view *view);
// The edge as rows along `axis` (see fr_view_rows), copied if need be.
fr_status fr_cpu_rows_view(cpu_lowering *lowering, const fr_edge *edge, int axis, fr_view *view, int64_t *row_stride);

// A constant's elements, which are loaded and stay in memory. `step` is 0 for a scalar and otherwise 1, so that channel
// i can read element i * step in both cases.
typedef struct cpu_constant {
    const void *elements;
    int64_t step;
} cpu_constant;

fr_status fr_cpu_read_constant(cpu_lowering *lowering, const fr_edge *edge, cpu_constant *constant);

// ---- Outputs ----

// Gives the edge a new dense buffer.
fr_status fr_cpu_output(cpu_lowering *lowering, const fr_edge *edge, const fr_order *order, fr_view *view);
// Gives the edge rows along `axis`, which may have gaps: where a Concat reads it, it is placed inside the result.
fr_status fr_cpu_rows_output(cpu_lowering *lowering, const fr_edge *edge, int axis, fr_view *view, int64_t *row_stride);
// Makes the edge a view of memory that is already there. The view need not have the edge's shape: it is enough
// that walking it in row-major order gives the edge's elements in that order.
void fr_cpu_bind(cpu_lowering *lowering, const fr_edge *edge, const fr_view *view);
// What was bound to a ready edge, which may have another shape, with no copy.
fr_status fr_cpu_bound_view(cpu_lowering *lowering, const fr_edge *edge, fr_view *view);

// A dense buffer that belongs to no edge.
fr_status fr_cpu_new_view(cpu_lowering *lowering, ferrule_dtype dtype, const fr_shape *shape, const fr_order *order,
                          fr_view *view);
// A row-major view of memory that outlives the plan.
fr_status fr_cpu_constant_view(cpu_lowering *lowering, const fr_tensor *tensor, fr_view *view);

// ---- Steps ----

typedef struct cpu_step_info {
    const fr_node *node; // names the step
    const char *kind;    // for traces
    cpu_step_fn run;
    size_t params_size;
    double flops, bytes;
    bool is_float_gemm;     // the option `flush_subnormals` applies to this step
    fr_precision precision; // that it multiplies float32 values in, if that is less than their own
} cpu_step_info;

// Appends a step, and returns its zeroed parameters; NULL if there is no memory.
void *fr_cpu_add_step(cpu_lowering *lowering, const cpu_step_info *info);
// The view's first element, for the step that was added last.
cpu_ref fr_cpu_use(cpu_lowering *lowering, const fr_view *view);
// Scratch memory for the step that was added last.
fr_status fr_cpu_temporary(cpu_lowering *lowering, int64_t bytes, cpu_ref *ref);

// Scratch memory that holds nothing from step to step. All the steps that ask for it get the same memory, so a thread's
// part is not left in another core's cache, as that of a temporary can be.
typedef struct cpu_thread_scratch {
    cpu_ref first;
    int64_t stride; // the most that any step has asked for
} cpu_thread_scratch;

// Gives the step that was added last at least `bytes` for each thread, once.
fr_status fr_cpu_thread_scratch(cpu_lowering *lowering, int64_t bytes, const cpu_thread_scratch **scratch);

static inline void *cpu_scratch_at(const cpu_context *context, const cpu_thread_scratch *scratch, int thread) {
    return (char *)cpu_at(context, scratch->first) + thread * scratch->stride;
}

// Adds a step that copies between two views of one shape and type. `target` has no stride of 0.
fr_status fr_cpu_copy(cpu_lowering *lowering, const fr_node *node, const fr_view *source, const fr_view *target);
// Adds a step that runs the operator's plain evaluation, for a case that no kernel covers.
fr_status fr_cpu_generic_step(cpu_lowering *lowering, const fr_node *node);

// ---- Fusion ----

// The one node that reads the edge (through any number of its inputs), if the edge is not an output and no
// fusion has taken that node; else NULL.
const fr_node *fr_cpu_sole_reader(const cpu_lowering *lowering, const fr_edge *edge);
bool fr_cpu_is_absorbed(const cpu_lowering *lowering, const fr_node *node);
// Says that another converter's step covers this later node, so that its own converter is not called.
void fr_cpu_absorb(cpu_lowering *lowering, const fr_node *node);
// Absorbs `last`, and has `lower` called when lowering reaches that node. By then, all the inputs of the group are
// ready.
void fr_cpu_defer(cpu_lowering *lowering, const fr_node *last, cpu_group_fn lower, const void *group);

#endif

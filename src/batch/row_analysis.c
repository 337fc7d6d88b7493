#include "batch/row_analysis.h"

#include <stdio.h>
#include <string.h>

#include "base/numbers.h"
#include "ops/row_rules.h"
#include "passes/probe.h"

// Values that follow from shapes are computed in order to compare them, up to this size.
#define MOST_COMPUTED_ELEMENTS (INT64_C(1) << 24)

typedef struct analysis {
    const fr_graph *graph;
    int64_t sizes[FR_SIZES];
    fr_probe probes[FR_SIZES];
    fr_arena arena;
    bool *derived; // by edge id
    fr_rows *rows; // by edge id
    char *reason;  // not empty once the answer is no
} analysis;

static fr_status refuse(analysis *work, const fr_node *node, const char *why) {
    snprintf(work->reason, FR_REASON_SIZE, "node '%.80s' (%.40s) %s", node->name, node->op_type, why);
    return NULL;
}

static void tensors_of(const analysis *work, const fr_edge *edge, const fr_tensor *tensors[FR_SIZES]) {
    for (int size = 0; size < FR_SIZES; size++) tensors[size] = work->probes[size].tensors[edge->id];
}

// The node's call at one size, with copies of its outputs' tensors.
static fr_status call_of(analysis *work, const fr_node *node, int size, fr_call *call) {
    const fr_tensor **known = work->probes[size].tensors;
    const fr_tensor **in = fr_arena_alloc(&work->arena, (size_t)node->input_count, sizeof *in);
    fr_tensor *out = fr_arena_alloc(&work->arena, (size_t)node->output_count, sizeof *out);
    FR_NEED(in && out);
    for (int i = 0; i < node->input_count; i++) in[i] = node->inputs[i] ? known[node->inputs[i]->id] : NULL;
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) out[i] = *known[node->outputs[i]->id];
    }
    *call = (fr_call){node, in, out, &work->arena};
    return NULL;
}

// ---- Values that change with the size of the batch ----

static fr_status evaluate(analysis *work, const fr_node *node, int size) {
    fr_call call;
    FR_TRY(call_of(work, node, size, &call));
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        FR_TRY(fr_shape_check(&call.out[i].shape));
        FR_NEED(call.out[i].data = fr_arena_alloc(&work->arena, 1, fr_tensor_bytes(&call.out[i])));
        work->probes[size].tensors[node->outputs[i]->id] = &call.out[i];
    }
    return fr_call_evaluate(&call);
}

static const fr_edge *first_input_to_compute(const fr_node *node, const fr_tensor **known) {
    for (int i = 0; !(node->op->flags & FR_OP_SHAPE_ONLY) && i < node->input_count; i++) {
        if (node->inputs[i] && !known[node->inputs[i]->id]->data) return node->inputs[i];
    }
    return NULL;
}

// Gives a derived value its elements, and whatever it follows from, unless any of that is too large.
static fr_status compute(analysis *work, const fr_edge *wanted, int size) {
    const fr_tensor **known = work->probes[size].tensors;
    FR_LIST(const fr_edge *) pending = {0};
    FR_NEED(FR_PUSH(&work->arena, pending, wanted));
    while (pending.count) {
        const fr_edge *edge = pending.items[pending.count - 1];
        if (known[edge->id]->data) {
            pending.count--;
            continue;
        }
        if (fr_shape_count(&known[edge->id]->shape) > MOST_COMPUTED_ELEMENTS) return NULL;
        const fr_edge *input = edge->weight ? NULL : first_input_to_compute(edge->producer, known);
        if (input) FR_NEED(FR_PUSH(&work->arena, pending, input));
        if (!input)
            FR_TRY(edge->weight ? fr_probe_load(&work->probes[size], edge) : evaluate(work, edge->producer, size));
    }
    return NULL;
}

// Whether every row of each tensor equals the first row of the first.
static bool rows_are_alike(const fr_tensor *const tensors[FR_SIZES], const int64_t sizes[FR_SIZES], fr_rows rows) {
    const fr_shape *shape = &tensors[0]->shape;
    size_t bytes =
        (size_t)(rows.inner * fr_shape_span(shape, rows.axis + 1, shape->rank)) * ferrule_dtype_size(tensors[0]->dtype);
    for (int size = 0; size < FR_SIZES; size++) {
        for (int64_t run = 0; run < fr_shape_span(shape, 0, rows.axis) * sizes[size]; run++) {
            const char *first = (const char *)tensors[0]->data + (size_t)(run / sizes[size] * sizes[0]) * bytes;
            if (memcmp((const char *)tensors[size]->data + (size_t)run * bytes, first, bytes) != 0) return false;
        }
    }
    return true;
}

// What the elements show, if they are known.
static fr_rows compare_sizes(const analysis *work, const fr_edge *edge) {
    const fr_tensor *tensors[FR_SIZES];
    tensors_of(work, edge, tensors);
    fr_rows unknown = {FR_ROWS_SIZED}, same = {FR_ROWS_SAME};
    if (!tensors[0]->data || !tensors[1]->data || !tensors[2]->data || tensors[0]->dtype == FERRULE_STRING)
        return unknown;
    if (fr_rows_fit_shapes(same, tensors, work->sizes)) {
        size_t bytes = fr_tensor_bytes(tensors[0]);
        bool equal =
            !memcmp(tensors[0]->data, tensors[1]->data, bytes) && !memcmp(tensors[0]->data, tensors[2]->data, bytes);
        return equal ? same : unknown;
    }
    fr_rows rows = fr_rows_from_shapes(tensors, work->sizes);
    return rows.kind == FR_ROWS_SPLIT && rows_are_alike(tensors, work->sizes, rows) ? rows : unknown;
}

static fr_status look_closer(analysis *work, const fr_edge *edge) {
    if (work->rows[edge->id].kind != FR_ROWS_SIZED) return NULL;
    for (int size = 0; size < FR_SIZES; size++) FR_TRY(compute(work, edge, size));
    work->rows[edge->id] = compare_sizes(work, edge);
    // A rule may read the elements at one size only if it can at all of them.
    for (int size = 1; size < FR_SIZES; size++) {
        if (!work->probes[size].tensors[edge->id]->data) return refuse(work, edge->producer, "is too large to compare");
    }
    return NULL;
}

// ---- Nodes ----

static fr_status apply_rule(analysis *work, const fr_node *node, const char **fault) {
    fr_rows *in = fr_arena_alloc(&work->arena, (size_t)node->input_count + (size_t)node->output_count, sizeof *in);
    FR_NEED(in);
    fr_row_case at = {.node = node, .in = in, .out = in + node->input_count};
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]) in[i] = work->rows[node->inputs[i]->id];
        if (in[i].kind == FR_ROWS_SPLIT && fr_decides_shape(node, i)) {
            *fault = "takes a shape from the rows";
            return NULL;
        }
    }
    for (int size = 0; size < FR_SIZES; size++) {
        at.sizes[size] = work->sizes[size];
        FR_TRY(call_of(work, node, size, &at.calls[size]));
    }
    *fault = fr_rows_apply_rule(&at);
    for (int i = 0; !*fault && i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        const fr_tensor *tensors[FR_SIZES];
        tensors_of(work, node->outputs[i], tensors);
        work->rows[node->outputs[i]->id] = at.out[i];
        if (!fr_rows_fit_shapes(at.out[i], tensors, work->sizes))
            *fault = "gives a shape that does not follow the batch";
    }
    return NULL;
}

static bool reads_only_shared_values(const analysis *work, const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && work->rows[node->inputs[i]->id].kind != FR_ROWS_SAME) return false;
    }
    return true;
}

// Where no rule covers shape arithmetic, nothing is lost yet: it is computed if rows ever meet it.
static fr_status follow_derived(analysis *work, const fr_node *node) {
    const char *fault = "reads shapes";
    if (!(node->op->flags & FR_OP_SHAPE_ONLY)) FR_TRY(apply_rule(work, node, &fault));
    for (int i = 0; fault && i < node->output_count; i++) {
        if (node->outputs[i]) work->rows[node->outputs[i]->id] = compare_sizes(work, node->outputs[i]);
    }
    return NULL;
}

static fr_status step_probes(analysis *work, const fr_node *node) {
    for (int size = 0; size < FR_SIZES; size++) {
        if (!fr_probe_can_step(&work->probes[size], node)) {
            return refuse(work, node, "has shapes or control flow that depend on data");
        }
        double flops;
        fr_status failure = fr_probe_step(&work->probes[size], node, &flops);
        if (!failure || ferrule_status_code(failure) == FERRULE_OUT_OF_MEMORY) {
            FR_TRY(failure);
            continue;
        }
        snprintf(work->reason, FR_REASON_SIZE, "with a batch of %lld, %s", (long long)work->sizes[size],
                 ferrule_status_message(failure));
        ferrule_status_free(failure);
        break;
    }
    return NULL;
}

static fr_status follow_node(analysis *work, const fr_node *node) {
    FR_TRY(step_probes(work, node));
    if (*work->reason) return NULL;
    if (node->op->flags & FR_OP_RANDOM) return refuse(work, node, "draws random numbers");
    if (node->op->flags & FR_OP_CUSTOM) return refuse(work, node, "is not known to keep rows apart");
    if (reads_only_shared_values(work, node)) return NULL;
    if (fr_any_output_is(node, work->derived)) return follow_derived(work, node);
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !fr_decides_shape(node, i)) FR_TRY(look_closer(work, node->inputs[i]));
    }
    if (*work->reason || reads_only_shared_values(work, node)) return NULL;
    const char *fault;
    FR_TRY(apply_rule(work, node, &fault));
    return fault ? refuse(work, node, fault) : NULL;
}

// ---- Graphs ----

static fr_status start(analysis *work, const fr_rows_question *question) {
    const fr_graph *graph = work->graph;
    FR_NEED(work->derived = fr_arena_alloc(&work->arena, graph->edges.count, sizeof *work->derived));
    FR_NEED(work->rows = fr_arena_alloc(&work->arena, graph->edges.count, sizeof *work->rows));
    fr_mark_shape_derived(graph, work->derived);
    for (int size = 0; size < FR_SIZES; size++) {
        FR_TRY(fr_probe_start(&work->probes[size], graph, FR_PROBE_SPECIALISE));
        fr_tensor *inputs = fr_arena_copy(&work->arena, question->inputs, graph->inputs.count, sizeof *inputs);
        FR_NEED(inputs);
        for (size_t i = 0; i < graph->inputs.count; i++) {
            size_t id = graph->inputs.items[i]->id;
            int axis = question->input_axes[i];
            inputs[i].data = NULL;
            work->probes[size].tensors[id] = &inputs[i];
            if (axis == FR_NO_AXIS) continue;
            inputs[i].shape.dims[axis] = work->sizes[size];
            work->rows[id] = (fr_rows){FR_ROWS_SPLIT, axis, 1, 1};
        }
    }
    return NULL;
}

static fr_status follow_graph(analysis *work, int *output_axes) {
    const fr_graph *graph = work->graph;
    for (size_t i = 0; !*work->reason && i < graph->nodes.count; i++) FR_TRY(follow_node(work, graph->nodes.items[i]));
    for (size_t i = 0; !*work->reason && i < graph->outputs.count; i++) {
        const fr_edge *output = graph->outputs.items[i];
        FR_TRY(look_closer(work, output));
        fr_rows rows = work->rows[output->id];
        output_axes[i] = rows.kind == FR_ROWS_SPLIT ? rows.axis : FR_NO_AXIS;
        if (rows.kind == FR_ROWS_SAME || (rows.kind == FR_ROWS_SPLIT && rows.outer == 1)) continue;
        snprintf(work->reason, FR_REASON_SIZE, "output '%.80s' %s", output->name,
                 rows.kind == FR_ROWS_SIZED ? "changes with the size of the batch" : "has its rows interleaved");
    }
    return NULL;
}

fr_status fr_rows_analyse(const fr_rows_question *question, int *output_axes, char reason[FR_REASON_SIZE]) {
    analysis work = {
        .graph = question->graph,
        .sizes = {question->rows, question->rows / question->parts, fr_ceil_div(question->rows, question->parts)},
        .reason = reason};
    *reason = '\0';
    fr_status status = start(&work, question);
    if (!status) status = follow_graph(&work, output_axes);
    for (int size = 0; size < FR_SIZES; size++) fr_probe_free(&work.probes[size]);
    fr_arena_free(&work.arena);
    if (!status || ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return status;
    snprintf(reason, FR_REASON_SIZE, "%s", ferrule_status_message(status));
    ferrule_status_free(status);
    return NULL;
}

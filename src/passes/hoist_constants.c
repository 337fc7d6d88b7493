// Computing once for an engine what follows from shapes and weights alone, such as a causal mask or a table of position
// biases. Specialising folds only small values, in plain loops. The larger ones are computed here by the device itself,
// and become constants of the specialised graph, whose memory counts as the engine's.
#include <string.h>

#include "base/numbers.h"
#include "passes/steps.h"

// One engine keeps at most this share of `cache_bytes`, so that the cache still holds many. Beyond the second limit,
// reading a tensor back from memory is no quicker than computing it.
#define CACHE_SHARE 16
#define MOST_BYTES (INT64_C(64) << 20)
// Neither a time limit nor a cancelled request can stop a compile, so it takes on only this much work. That is counted
// in the operations of a product.
#define MOST_WORK 1e10
// A value on the way to a kept one may be this much larger, as int64 positions are beside a mask of flags.
#define MOST_GROWTH 8

typedef struct edge_facts {
    bool is_derived;  // it follows from constants
    bool is_computed; // and is more than another view of a weight or of a smaller value
    bool is_needed;   // by a node that each run computes, or as an output
} edge_facts;

typedef struct hoisting {
    fr_graph *graph;
    const fr_planning *planning;
    fr_arena arena;
    int64_t room, bytes;
    edge_facts *facts;    // by edge id
    fr_node_list derived; // in the graph's order
    fr_edge_list kept;
    const fr_node *too_large; // NULL, or a node that each run computes only because of its size
} hoisting;

static int64_t bytes_of(const fr_edge *edge) {
    return fr_shape_count(&edge->shape) * (int64_t)ferrule_dtype_size(edge->type.dtype);
}

static bool is_view(const fr_node *node) {
    return node->op->flags & FR_OP_RESHAPE || fr_node_is(node, OP_Slice) || fr_node_is(node, OP_Split) ||
           fr_node_is(node, OP_Transpose);
}

// DequantizeLinear stays, so that backends see the small form.
static bool follows_from_constants(const hoisting *work, const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && !input->weight && !work->facts[input->id].is_derived) return false;
    }
    return node->op->evaluate && !(node->op->flags & FR_OP_NEVER_FOLDED) && !fr_node_is(node, OP_DequantizeLinear);
}

static bool is_manageable(const hoisting *work, const fr_node *node) {
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (output && (output->type.dtype == FERRULE_STRING || bytes_of(output) > MOST_GROWTH * work->room))
            return false;
    }
    return true;
}

static fr_status find_derived(hoisting *work) {
    double total = 0;
    for (size_t index = 0; index < work->graph->nodes.count; index++) {
        fr_node *node = work->graph->nodes.items[index];
        if (!follows_from_constants(work, node)) continue;
        const fr_edge *result = fr_node_output(node, 0);
        double cost = node->flops + (result ? FR_FLOPS_PER_ELEMENT * (double)fr_shape_count(&result->shape) : 0);
        if (!is_manageable(work, node) || total + cost > MOST_WORK) {
            if (!is_view(node) && !fr_node_is(node, OP_Expand)) work->too_large = node;
            continue;
        }
        total += cost;
        FR_NEED(FR_PUSH(&work->arena, work->derived, node));
        bool is_computed = is_view(node) ? work->facts[node->inputs[0]->id].is_computed : !fr_node_is(node, OP_Expand);
        for (int i = 0; i < node->output_count; i++) {
            if (node->outputs[i]) work->facts[node->outputs[i]->id] = (edge_facts){true, is_computed};
        }
    }
    return NULL;
}

// Keeps the node's outputs that are needed, or else leaves the node to each run, which then needs its inputs.
static fr_status keep_or_leave(hoisting *work, const fr_node *node) {
    int64_t bytes = 0;
    bool is_needed = false, is_computed = true;
    for (int i = 0; i < node->output_count; i++) {
        const fr_edge *output = node->outputs[i];
        if (!output || !work->facts[output->id].is_needed) continue;
        is_needed = true;
        is_computed &= work->facts[output->id].is_computed;
        bytes += bytes_of(output);
    }
    if (!is_needed) return NULL;
    if (is_computed && work->bytes + bytes <= work->room) {
        work->bytes += bytes;
        for (int i = 0; i < node->output_count; i++) {
            fr_edge *output = node->outputs[i];
            if (output && work->facts[output->id].is_needed) FR_NEED(FR_PUSH(&work->arena, work->kept, output));
        }
        return NULL;
    }
    if (is_computed && !work->too_large) work->too_large = node;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i]) work->facts[node->inputs[i]->id].is_needed = true;
    }
    return NULL;
}

static fr_status copy_derived(hoisting *work, fr_graph *constants) {
    fr_edge **copies = fr_arena_alloc(&work->arena, work->graph->edges.count, sizeof *copies);
    FR_NEED(copies);
    FR_TRY(fr_graph_copy_nodes(constants, &work->derived, copies));
    for (size_t i = 0; i < work->kept.count; i++)
        FR_NEED(FR_PUSH(&constants->arena, constants->outputs, copies[work->kept.items[i]->id]));
    return fr_graph_tidy(constants);
}

static fr_status compute(hoisting *work, ferrule_value **values) {
    fr_graph *constants = fr_graph_create(work->graph->name, work->graph->opset);
    FR_NEED(constants);
    fr_status status = copy_derived(work, constants);
    if (!status) status = work->planning->compute(work->planning->device, constants, values);
    fr_graph_free(constants);
    return status;
}

// The weight has no key, like any other that is folded for one signature. `value` is NULL if nothing is computed.
static fr_status replace_by_constant(fr_graph *graph, fr_edge *edge, const ferrule_value *value) {
    fr_weight weight = {{edge->type.dtype, edge->shape}};
    if (value) {
        size_t bytes = fr_tensor_bytes(&weight.tensor);
        char *room = fr_arena_alloc(&graph->arena, 1, bytes + FR_ALIGNMENT);
        FR_NEED(room);
        weight.tensor.data = room + (FR_ALIGNMENT - (uintptr_t)room % FR_ALIGNMENT) % FR_ALIGNMENT;
        if (bytes) memcpy(weight.tensor.data, value->tensor.data, bytes);
    }
    fr_edge *constant =
        fr_graph_add_constant(graph, edge->name, fr_arena_copy(&graph->arena, &weight, 1, sizeof weight));
    FR_NEED(constant);
    fr_edge_replace(edge, constant);
    return NULL;
}

// If the nodes fail, as on a bad index, they stay for each run to report it.
static fr_status replace_kept(hoisting *work) {
    ferrule_value **values = fr_arena_alloc(&work->arena, work->kept.count, sizeof *values);
    FR_NEED(values);
    fr_status status = work->planning->compute ? compute(work, values) : NULL;
    bool has_failed = status;
    for (size_t i = 0; i < work->kept.count; i++) {
        if (!status) status = replace_by_constant(work->graph, work->kept.items[i], values[i]);
        ferrule_value_release(values[i]);
    }
    if (status) return has_failed ? fr_unless_fatal(status) : status;
    FR_TRY(fr_graph_tidy(work->graph));
    return fr_note_finding(
        work->planning, FR_SKIPPED, NULL, 0,
        "%lld KiB of tensors follow from shapes and weights alone, and are computed once for each engine",
        (long long)fr_ceil_div(work->bytes, 1024));
}

static fr_status hoist(hoisting *work) {
    const fr_graph *graph = work->graph;
    FR_NEED(work->facts = fr_arena_alloc(&work->arena, graph->edges.count, sizeof *work->facts));
    FR_TRY(find_derived(work));
    for (size_t i = 0; i < graph->outputs.count; i++) work->facts[graph->outputs.items[i]->id].is_needed = true;
    for (size_t index = graph->nodes.count; work->derived.count && index-- > 0;)
        FR_TRY(keep_or_leave(work, graph->nodes.items[index]));
    if (work->kept.count) FR_TRY(replace_kept(work));
    if (!work->too_large) return NULL;
    return fr_note_finding(work->planning, FR_STOPPED, work->too_large, 0,
                           "follows from shapes and weights alone, but is too large to keep");
}

fr_status fr_hoist_constants(fr_graph *graph, const fr_planning *planning) {
    if (planning->is_quick) return NULL;
    const fr_settings *settings = planning->settings;
    hoisting work = {graph, planning, .room = fr_min(settings->cache_bytes / CACHE_SHARE, MOST_BYTES)};
    if (settings->run_bytes) work.room = fr_min(work.room, settings->run_bytes / MOST_GROWTH);
    fr_status status = hoist(&work);
    fr_arena_free(&work.arena);
    return status;
}

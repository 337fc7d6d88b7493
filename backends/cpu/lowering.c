// Making a plan: finds the fused groups, calls a converter for each remaining node, and lays out the arena.
#include "backend/planner.h"
#include "backend/sizing.h"
#include "base/numbers.h"
#include "cpu/converters/attention_matched.h"
#include "cpu/converters/rotary.h"
#include "cpu/device.h"
#include "cpu/lowering_state.h"
#include "cpu/passing.h"

void *fr_cpu_add_step(cpu_lowering *lowering, const cpu_step_info *info) {
    void *params = fr_arena_alloc(lowering->arena, 1, info->params_size);
    bool flush = info->is_float_gemm && lowering->device->settings->flush_subnormals;
    cpu_step step = {info->run,         params,         flush, info->node, info->kind, info->flops, info->bytes,
                     info->params_size, info->precision};
    return params && FR_PUSH(NULL, lowering->plan->steps, step) ? params : NULL;
}

static void keep_alive(cpu_lowering *lowering, int index) {
    cpu_buffer *buffer = &lowering->plan->buffers.items[index];
    if (!buffer->steps_through) buffer->steps_before = lowering->plan->steps.count - 1;
    buffer->steps_through = lowering->plan->steps.count;
    cpu_packed_use use = {buffer->steps_through - 1, index};
    if (buffer->token_set) lowering->lost_a_use |= !FR_PUSH(&lowering->plan->arena, lowering->plan->packed_uses, use);
}

cpu_ref fr_cpu_use(cpu_lowering *lowering, const fr_view *view) {
    keep_alive(lowering, view->buffer);
    return (cpu_ref){view->buffer, view->offset * (int64_t)ferrule_dtype_size(view->dtype)};
}

fr_status fr_cpu_temporary(cpu_lowering *lowering, int64_t bytes, cpu_ref *ref) {
    *ref = (cpu_ref){0};
    FR_TRY(fr_cpu_add_buffer(lowering, (cpu_buffer){.kind = CPU_IN_ARENA, .bytes = bytes}, &ref->buffer));
    keep_alive(lowering, ref->buffer);
    return NULL;
}

fr_status fr_cpu_thread_scratch(cpu_lowering *lowering, int64_t bytes, const cpu_thread_scratch **scratch) {
    cpu_thread_scratch *shared = lowering->thread_scratch;
    if (!shared) {
        FR_NEED(shared = fr_arena_alloc(lowering->arena, 1, sizeof *shared));
        FR_TRY(fr_cpu_temporary(lowering, 0, &shared->first));
    }
    shared->stride = fr_max(shared->stride, fr_round_up(bytes, FR_ALIGNMENT));
    lowering->plan->buffers.items[shared->first.buffer].bytes = lowering->threads * shared->stride;
    keep_alive(lowering, shared->first.buffer);
    *scratch = lowering->thread_scratch = shared;
    return NULL;
}

bool fr_cpu_is_absorbed(const cpu_lowering *lowering, const fr_node *node) {
    return lowering->nodes[node->id].absorbed;
}

void fr_cpu_absorb(cpu_lowering *lowering, const fr_node *node) {
    lowering->nodes[node->id].absorbed = true;
}

void fr_cpu_defer(cpu_lowering *lowering, const fr_node *last, cpu_group_fn lower, const void *group) {
    lowering->nodes[last->id] = (cpu_node_state){true, lower, group};
}

const fr_node *fr_cpu_sole_reader(const cpu_lowering *lowering, const fr_edge *edge) {
    if (edge->is_output || !edge->use_count || edge->uses[0] != edge->uses[edge->use_count - 1]) return NULL;
    return fr_cpu_is_absorbed(lowering, edge->uses[0]) ? NULL : edge->uses[0];
}

static bool has_elements(const fr_edge *edge) {
    return edge && fr_shape_count(&edge->shape) > 0;
}

static fr_status lower_node(cpu_lowering *lowering, const fr_node *node) {
    const cpu_node_state *state = &lowering->nodes[node->id];
    if (state->absorbed) return state->lower ? state->lower(lowering, node, state->group) : NULL;

    bool any_output = false;
    for (int i = 0; i < node->output_count; i++) any_output |= has_elements(node->outputs[i]);
    if (!any_output) {
        fr_view view;
        for (int i = 0; i < node->output_count; i++)
            if (node->outputs[i]) FR_TRY(fr_cpu_output(lowering, node->outputs[i], NULL, &view));
        return NULL;
    }
    const ferrule_converter *converter = fr_device_converter(lowering->device, node, NULL);
    if (!converter || !converter->convert || !(has_elements(fr_node_input(node, 0)) || fr_node_is(node, OP_Concat)))
        return fr_cpu_generic_step(lowering, node);
    return converter->convert(lowering, node);
}

static fr_status bind_inputs(cpu_lowering *lowering) {
    for (size_t i = 0; i < lowering->graph->inputs.count; i++) {
        const fr_edge *edge = lowering->graph->inputs.items[i];
        fr_view view = {.dtype = edge->type.dtype, .shape = edge->shape};
        fr_view_lay_out(&view, NULL);
        FR_TRY(fr_cpu_add_buffer(lowering, (cpu_buffer){.kind = CPU_INPUT, .place = (int64_t)i}, &view.buffer));
        fr_cpu_bind(lowering, edge, &view);
    }
    return NULL;
}

// An output that fills a buffer of the arena in row-major order is computed straight into the caller's memory.
static fr_status bind_output(cpu_lowering *lowering, size_t index) {
    const fr_edge *edge = lowering->graph->outputs.items[index];
    if (lowering->edges[edge->id].is_sized_by_step) return NULL;
    fr_view view;
    FR_TRY(fr_cpu_bound_view(lowering, edge, &view));
    const cpu_buffer *own = &lowering->plan->buffers.items[view.buffer];
    int64_t bytes = fr_shape_count(&edge->shape) * (int64_t)ferrule_dtype_size(view.dtype);
    if (own->kind == CPU_INPUT && bytes >= CPU_MIN_PASSED_BYTES && fr_view_is_dense(&view, NULL)) {
        const fr_edge *input = lowering->graph->inputs.items[own->place];
        if (input->type.dtype == view.dtype && fr_shape_count(&input->shape) == fr_shape_count(&edge->shape))
            return fr_cpu_pass_input(lowering, (size_t)own->place, index);
    }
    if (own->kind != CPU_IN_ARENA || own->bytes != bytes || view.offset || !fr_view_is_dense(&view, NULL)) {
        FR_TRY(fr_cpu_new_view(lowering, view.dtype, &edge->shape, NULL, &view));
        FR_TRY(fr_cpu_copy_edge(lowering, edge, &view));
    }
    lowering->plan->buffers.items[view.buffer].kind = CPU_OUTPUT;
    lowering->plan->buffers.items[view.buffer].place = (int64_t)index;
    return NULL;
}

static fr_status lay_out_arena(cpu_lowering *lowering) {
    cpu_plan *plan = lowering->plan;
    fr_lifetime *lifetimes = fr_arena_alloc(&lowering->work, plan->buffers.count, sizeof *lifetimes);
    FR_NEED(lifetimes && !lowering->lost_a_use);
    if (plan->token_sets.count) FR_TRY(fr_cpu_lay_out_rows(lowering, lifetimes));
    for (size_t i = 0; i < plan->buffers.count; i++) {
        const cpu_buffer *buffer = &plan->buffers.items[i];
        lifetimes[i] = (fr_lifetime){0};
        if (buffer->kind == CPU_IN_ARENA && buffer->steps_through && !buffer->is_compact)
            lifetimes[i] = (fr_lifetime){buffer->bytes, buffer->steps_before, buffer->steps_through - 1};
    }
    int64_t bytes;
    FR_TRY(fr_plan_memory(lifetimes, plan->buffers.count, plan->steps.count, &bytes));
    for (size_t i = 0; i < plan->buffers.count; i++) {
        cpu_buffer *buffer = &plan->buffers.items[i];
        if (buffer->kind == CPU_IN_ARENA && !buffer->is_compact)
            buffer->place = plan->arena_bytes + lifetimes[i].offset;
    }
    plan->arena_bytes += bytes;
    return NULL;
}

static fr_status lower_graph(cpu_lowering *lowering) {
    const fr_graph *graph = lowering->graph;
    for (size_t i = 0; i < graph->edges.count; i++) {
        if (graph->edges.items[i]->type.dtype == FERRULE_STRING)
            return fr_error(FERRULE_UNSUPPORTED, "'%s' holds strings", graph->edges.items[i]->name);
    }
    FR_NEED(lowering->edges = fr_arena_alloc(&lowering->work, graph->edges.count, sizeof *lowering->edges));
    FR_NEED(lowering->nodes = fr_arena_alloc(&lowering->work, graph->nodes.count, sizeof *lowering->nodes));
    int none;
    FR_TRY(fr_cpu_add_buffer(lowering, (cpu_buffer){.kind = CPU_CONSTANT}, &none));
    if (fr_is_sizing_segment(lowering->device, graph)) {
        FR_TRY(ferrule_job_convert(&(ferrule_job){lowering->device, graph}, lowering));
        return lay_out_arena(lowering);
    }
    FR_TRY(bind_inputs(lowering));
    FR_TRY(fr_cpu_find_attention(lowering));
    FR_TRY(fr_cpu_find_rotations(lowering));
    for (size_t i = 0; i < graph->nodes.count; i++) FR_TRY(lower_node(lowering, graph->nodes.items[i]));
    for (size_t i = 0; i < graph->outputs.count; i++) FR_TRY(bind_output(lowering, i));
    return lay_out_arena(lowering);
}

fr_status fr_cpu_plan_create(const ferrule_device *device, const fr_graph *graph, bool quick, cpu_plan **result) {
    cpu_plan *plan = fr_alloc(1, sizeof *plan);
    FR_NEED(plan);
    plan->device = device;
    plan->target = &((const cpu_device *)device->state)->target;
    plan->graph = graph;
    cpu_lowering lowering = {
        .device = device,
        .graph = graph,
        .target = plan->target,
        .threads = device->settings->threads,
        .quick = quick,
        .arena = &plan->arena,
        .plan = plan,
    };
    fr_status status = lower_graph(&lowering);
    fr_arena_free(&lowering.work);
    if (status)
        fr_cpu_plan_free(plan);
    else
        *result = plan;
    return status;
}

void fr_cpu_plan_free(cpu_plan *plan) {
    if (!plan) return;
    fr_free(plan->steps.items);
    fr_free(plan->buffers.items);
    fr_arena_free(&plan->arena);
    fr_free(plan);
}

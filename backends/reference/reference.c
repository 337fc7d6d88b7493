// The reference backend: an interpreter that evaluates each node of a segment with its descriptor's plain loops.
#include "backend/engine.h"
#include "backend/prepared.h"
#include "base/clock.h"
#include "base/numbers.h"
#include "ops/rules.h"

typedef struct interpreter {
    const fr_graph *graph;
    ferrule_value **constants; // by edge id
    size_t *output_of_edge;    // by edge id: 1 + its place among the graph's outputs, or 0
    size_t widest;             // the most inputs or outputs that a node has
} interpreter;

static const char *check_node(const ferrule_device *device, const fr_node *node) {
    (void)device;
    const fr_op *op = node->op;
    if (!op) return node->unsupported ? node->unsupported : "Ferrule does not know this operator";
    if (op->flags & FR_OP_CUSTOM) return "it is a custom operator, of which Ferrule knows only the types and shapes";
    if (op->evaluate || op->evaluate_values) return NULL;
    if (!op->expand || ferrule_node_find_attribute(node, "body", FERRULE_ATTRIBUTE_GRAPH))
        return "it has a body, which only the runtime can run";
    if (!fr_input_types_are_known(node))
        return "it cannot be expanded, because the model does not declare the type of one of its inputs";
    return NULL;
}

// ---- Compiling ----

static void release(void *engine) {
    interpreter *program = engine;
    for (size_t id = 0; program->constants && id < program->graph->edges.count; id++) {
        ferrule_value_release(program->constants[id]);
    }
    fr_free(program->constants);
    fr_free(program->output_of_edge);
    fr_free(program);
}

static fr_status load_constant(const ferrule_device *device, const fr_weight *weight, ferrule_value **value) {
    const fr_tensor *tensor = &weight->tensor;
    if (tensor->data || tensor->dtype == FERRULE_STRING) return ferrule_weight_load(weight, value);
    const void *elements = NULL;
    FR_TRY(fr_prepared_elements(device->prepared, weight, &elements));
    return ferrule_tensor_wrap(tensor->dtype, tensor->shape.dims, (size_t)tensor->shape.rank, (void *)elements,
                               fr_tensor_bytes(tensor), NULL, NULL, value);
}

static fr_status build(const ferrule_device *device, interpreter *program) {
    const fr_graph *graph = program->graph;
    FR_NEED(program->constants = fr_alloc(graph->edges.count, sizeof *program->constants));
    FR_NEED(program->output_of_edge = fr_alloc(graph->edges.count, sizeof *program->output_of_edge));
    for (size_t i = 0; i < graph->outputs.count; i++) program->output_of_edge[graph->outputs.items[i]->id] = i + 1;
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        program->widest = (size_t)fr_max((int64_t)program->widest, fr_max(node->input_count, node->output_count));
    }
    for (size_t id = 0; id < graph->edges.count; id++) {
        const fr_weight *weight = graph->edges.items[id]->weight;
        if (weight) FR_TRY(load_constant(device, weight, &program->constants[id]));
    }
    return NULL;
}

static fr_status compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    interpreter *program = fr_alloc(1, sizeof *program);
    FR_NEED(program);
    program->graph = job->graph;
    fr_status status = build(device, program);
    if (status) {
        release(program);
        return status;
    }
    ferrule_job_set_bytes(job, sizeof *program + job->graph->edges.count * (sizeof(ferrule_value *) + sizeof(size_t)));
    *engine = program;
    return NULL;
}

// ---- Running ----

typedef struct frame {
    const interpreter *program;
    ferrule_run *run;
    ferrule_value **values;                            // by edge id; it holds references to nodes' results only
    ferrule_value **inputs, **outputs, **destinations; // of the node in hand
    fr_evaluation evaluation;
} frame;

static double bytes_of(fr_edge *const *edges, ferrule_value *const *values, int count) {
    double bytes = 0;
    for (int i = 0; i < count; i++) {
        if (edges[i] && values[i]->kind == FERRULE_TENSOR) bytes += (double)fr_tensor_bytes(&values[i]->tensor);
    }
    return bytes;
}

static void drop_if_done(frame *state, const fr_edge *edge, const fr_node *node) {
    if (!edge || !edge->producer || edge->is_output) return;
    if (edge->use_count > 0 && edge->uses[edge->use_count - 1] != node) return;
    ferrule_value_release(state->values[edge->id]);
    state->values[edge->id] = NULL;
}

static fr_status run_node(frame *state, const fr_node *node) {
    const ferrule_run *run = state->run;
    FR_TRY(ferrule_run_check(run));
    for (int i = 0; i < node->input_count; i++) {
        state->inputs[i] = node->inputs[i] ? state->values[node->inputs[i]->id] : NULL;
    }
    for (int i = 0; i < node->output_count && run->destinations; i++) {
        size_t place = node->outputs[i] ? state->program->output_of_edge[node->outputs[i]->id] : 0;
        state->destinations[i] = place ? run->destinations[place - 1] : NULL;
    }
    int64_t start_ns = fr_now_ns();
    FR_TRY(fr_evaluation_run(&state->evaluation, node));
    fr_plain_time_add(run->plain_time, node, fr_now_ns() - start_ns);
    fr_arena_reset(&state->evaluation.scratch);
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) state->values[node->outputs[i]->id] = state->outputs[i];
    }
    if (run->trace) {
        double bytes = bytes_of(node->inputs, state->inputs, node->input_count) +
                       bytes_of(node->outputs, state->outputs, node->output_count);
        FR_TRY(fr_trace_add(run->trace, node->name, node->op_type, start_ns, state->evaluation.flops, bytes));
    }
    for (int i = 0; i < node->input_count; i++) drop_if_done(state, node->inputs[i], node);
    for (int i = 0; i < node->output_count; i++) drop_if_done(state, node->outputs[i], node);
    return NULL;
}

static fr_status run_nodes(frame *state) {
    const fr_graph *graph = state->program->graph;
    for (size_t i = 0; i < graph->inputs.count; i++) state->values[graph->inputs.items[i]->id] = state->run->inputs[i];
    for (size_t i = 0; i < graph->nodes.count; i++) FR_TRY(run_node(state, graph->nodes.items[i]));
    for (size_t i = 0; i < graph->outputs.count; i++) {
        ferrule_run_set_output(state->run, i, ferrule_value_retain(state->values[graph->outputs.items[i]->id]));
    }
    return NULL;
}

static fr_status run_segment(void *engine, ferrule_run *run) {
    const interpreter *program = engine;
    const fr_edge_list *edges = &program->graph->edges;
    void *slots = NULL;
    FR_TRY(ferrule_run_scratch(run, (edges->count + 3 * program->widest) * sizeof(ferrule_value *), &slots));
    frame state = {.program = program, .run = run, .values = slots};
    state.inputs = state.values + edges->count;
    state.outputs = state.inputs + program->widest;
    state.destinations = run->destinations ? state.outputs + program->widest : NULL;
    state.evaluation =
        (fr_evaluation){state.inputs, state.outputs, state.destinations, .count_flops = run->trace != NULL};
    for (size_t id = 0; id < edges->count; id++) state.values[id] = program->constants[id];

    fr_status status = run_nodes(&state);
    for (size_t id = 0; id < edges->count; id++) {
        if (state.values[id] && edges->items[id]->producer) ferrule_value_release(state.values[id]);
    }
    fr_arena_free(&state.evaluation.scratch);
    return status;
}

static const ferrule_converter any_known_operator = {
    .size = sizeof(ferrule_converter), .ops = "*", .domain = "*", .check = check_node};

const ferrule_backend fr_reference_backend = {
    .size = sizeof(ferrule_backend),
    .abi = FERRULE_BACKEND_ABI,
    .name = "reference",
    .flags = FERRULE_BACKEND_ANY_SHAPE | FERRULE_BACKEND_ALL_VALUES,
    .converters = (const ferrule_converter *const[]){&any_known_operator, NULL},
    .compile = compile,
    .run = run_segment,
    .release = release,
};

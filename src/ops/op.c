// The drivers that apply a descriptor's rules to a node.
#include "ops/parameters.h"
#include "ops/rules.h"

// Nodes with no more inputs and outputs than this are evaluated without allocating their arrays.
#define FEW 8

static bool is_known_tensor(const fr_edge *edge) {
    return edge->type.kind == FERRULE_TENSOR && edge->type.dtype != FERRULE_UNDEFINED;
}

bool fr_node_is_static(const fr_node *node) {
    if (!node->op || !node->op->shapes) return false;
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !is_known_tensor(node->inputs[i])) return false;
    }
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i] && !is_known_tensor(node->outputs[i])) return false;
    }
    return true;
}

bool fr_input_types_are_known(const fr_node *node) {
    for (int i = 0; i < node->input_count; i++) {
        if (node->inputs[i] && !fr_type_is_known(&node->inputs[i]->type)) return false;
    }
    return true;
}

// ---- Types ----

static fr_status check_arity(const fr_node *node) {
    const fr_op *op = node->op;
    int count = node->input_count - node->capture_count;
    bool variadic = op->max_inputs == FR_ANY_COUNT;
    FR_CHECK_MODEL(count >= op->min_inputs, "it has %d inputs, but needs at least %d", count, op->min_inputs);
    int required = variadic && !(op->flags & FR_OP_CONTROL) ? count : op->min_inputs;
    for (int i = 0; i < count; i++) {
        const fr_edge *input = node->inputs[i];
        FR_CHECK_MODEL(input || i >= required, "input %d is left out, but is not optional", i);
        if (!input) continue;
        FR_CHECK_MODEL(variadic || i < op->max_inputs, "it has %d inputs, but takes at most %d", count, op->max_inputs);
        FR_CHECK_MODEL(input->type.kind == FERRULE_TENSOR || !op->evaluate || op->evaluate_values,
                       "input %d ('%s') must be a tensor", i, input->name);
    }
    FR_CHECK_MODEL(node->output_count > 0, "it has no output");
    if (op->max_outputs == FR_ANY_COUNT) return NULL;
    int most = op->max_outputs ? op->max_outputs : 1;
    for (int i = most; i < node->output_count; i++) {
        FR_CHECK_MODEL(!node->outputs[i], "it has %d outputs, but gives at most %d", node->output_count, most);
    }
    return NULL;
}

static fr_status apply_type_rule(fr_node *node, fr_arena *arena) {
    if (node->op->types) return node->op->types(node, arena);
    const fr_edge *first = fr_node_input(node, 0);
    if (!first || node->op->flags & FR_OP_CONTROL) return NULL;
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) node->outputs[i]->type = first->type;
    }
    return NULL;
}

// Applies the type rule although an input's type is unknown. An output that the rule cannot type keeps its declared
// type. Errors are dropped here, because the rule is applied again to the real types when the node runs.
static fr_status guess_types(fr_node *node, fr_arena *arena) {
    fr_type *declared = fr_arena_alloc(arena, (size_t)node->output_count, sizeof *declared);
    FR_NEED(declared);
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) declared[i] = node->outputs[i]->type;
    }
    fr_status status = apply_type_rule(node, arena);
    for (int i = 0; i < node->output_count; i++) {
        fr_edge *output = node->outputs[i];
        if (!output) continue;
        if (status || (!fr_type_is_known(&output->type) && fr_type_is_known(&declared[i]))) output->type = declared[i];
    }
    if (ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY) return status;
    ferrule_status_free(status);
    return NULL;
}

static fr_status infer_types(fr_node *node, fr_arena *arena) {
    FR_TRY(check_arity(node));
    if (node->op->tabulate && !node->table) {
        const void *table;
        FR_TRY(node->op->tabulate(node, arena, &table));
        node->table = table;
    }
    return fr_input_types_are_known(node) ? apply_type_rule(node, arena) : guess_types(node, arena);
}

fr_status fr_node_infer_types(fr_node *node, fr_arena *arena) {
    return fr_node_context(infer_types(node, arena), node);
}

// ---- Calls ----

static fr_status wrong_type(const fr_edge *edge, const char *found, const char *expected) {
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is %s, but the model has it as %s", edge->name, found, expected);
}

static fr_status call_shapes(fr_call *call) {
    const fr_node *node = call->node;
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *edge = node->inputs[i];
        if (edge && call->in[i]->dtype != edge->type.dtype) {
            return wrong_type(edge, ferrule_dtype_name(call->in[i]->dtype), ferrule_dtype_name(edge->type.dtype));
        }
    }
    for (int i = 0; i < node->output_count; i++) {
        call->out[i].dtype = node->outputs[i] ? node->outputs[i]->type.dtype : FERRULE_UNDEFINED;
        call->out[i].shape.rank = 0;
    }
    FR_TRY(node->op->shapes(call));
    for (int i = 0; i < node->output_count; i++) {
        if (node->outputs[i]) FR_TRY(fr_shape_check(&call->out[i].shape));
    }
    return NULL;
}

fr_status fr_call_shapes(fr_call *call) {
    return fr_node_context(call_shapes(call), call->node);
}

static fr_status call_evaluate(fr_call *call) {
    for (int i = 0; i < call->node->output_count; i++) {
        if (call->node->outputs[i] && fr_shape_count(&call->out[i].shape) > 0) return call->node->op->evaluate(call);
    }
    return NULL;
}

fr_status fr_call_evaluate(fr_call *call) {
    return fr_node_context(call_evaluate(call), call->node);
}

double fr_call_flops(const fr_call *call) {
    const fr_op *op = call->node->op;
    if (op->flops) return op->flops(call);
    if (op->flags & (FR_OP_RESHAPE | FR_OP_SHAPE_ONLY)) return 0;
    double elements = 0;
    for (int i = 0; i < call->node->output_count; i++) {
        if (call->node->outputs[i]) elements += (double)fr_shape_count(&call->out[i].shape);
    }
    return elements;
}

const fr_call *fr_call_from_edges(fr_edge_call *storage, const fr_node *node) {
    for (int i = 0; i < FR_EDGE_CALL_INPUTS; i++) {
        const fr_edge *edge = fr_node_input(node, i);
        storage->in[i] = edge ? &storage->tensors[i] : NULL;
        if (!edge) continue;
        const fr_tensor *constant = fr_edge_tensor(edge);
        storage->tensors[i] = (fr_tensor){edge->type.dtype, edge->shape, constant ? constant->data : NULL};
    }
    storage->call = (fr_call){.node = node, .in = storage->in};
    return &storage->call;
}

// ---- Evaluating values ----

static const char *const kind_names[] = {"a tensor", "a sequence", "a map", "an optional"};

static fr_status check_value(const fr_edge *edge, const fr_type *type, const ferrule_value *value) {
    if (!type || (type->kind == FERRULE_TENSOR && type->dtype == FERRULE_UNDEFINED)) return NULL;
    // A bare value may stand for an optional that holds it.
    if (type->kind == FERRULE_OPTIONAL && value->kind != FERRULE_OPTIONAL) return check_value(edge, type->item, value);
    if (value->kind != type->kind) return wrong_type(edge, kind_names[value->kind], kind_names[type->kind]);
    if (type->kind == FERRULE_TENSOR && value->tensor.dtype != type->dtype) {
        return wrong_type(edge, ferrule_dtype_name(value->tensor.dtype), ferrule_dtype_name(type->dtype));
    }
    // Looking at every item would make a loop that grows a sequence quadratic. Operators check the items they read.
    if (type->kind == FERRULE_MAP || value->item_count == 0) return NULL;
    return check_value(edge, type->item, value->items[0]);
}

static fr_status read_type(const ferrule_value *value, fr_arena *arena, fr_type *type) {
    *type = (fr_type){.kind = value->kind};
    if (value->kind == FERRULE_TENSOR) {
        type->dtype = value->tensor.dtype;
        return NULL;
    }
    fr_type *item = fr_arena_alloc(arena, 1, sizeof *item);
    FR_NEED(item);
    type->item = item;
    if (value->item_count == 0) return NULL;
    if (value->kind == FERRULE_MAP) type->dtype = value->items[0]->tensor.dtype;
    return read_type(value->items[value->kind == FERRULE_MAP], arena, item);
}

// Gives a copy of a node edges of its own, typed by the values that really came.
static fr_status retype(fr_node *node, ferrule_value *const *inputs, fr_arena *arena) {
    FR_NEED(fr_node_detach(node, arena));
    for (int i = 0; i < node->input_count; i++) {
        fr_edge *edge = node->inputs[i];
        if (edge && !fr_type_is_known(&edge->type)) FR_TRY(read_type(inputs[i], arena, &edge->type));
    }
    FR_TRY(check_arity(node));
    return apply_type_rule(node, arena);
}

static bool fits(const ferrule_value *destination, const fr_tensor *result) {
    return destination && destination->kind == FERRULE_TENSOR && result->dtype != FERRULE_STRING &&
           destination->tensor.dtype == result->dtype && fr_shape_equal(&destination->tensor.shape, &result->shape);
}

static fr_status evaluate_tensors(fr_evaluation *work, const fr_node *node) {
    const fr_tensor *few_in[FEW], **in = few_in;
    fr_tensor few_out[FEW], *out = few_out;
    if (node->input_count > FEW) FR_NEED(in = fr_arena_alloc(&work->scratch, (size_t)node->input_count, sizeof *in));
    if (node->output_count > FEW)
        FR_NEED(out = fr_arena_alloc(&work->scratch, (size_t)node->output_count, sizeof *out));
    for (int i = 0; i < node->input_count; i++) in[i] = node->inputs[i] ? &work->inputs[i]->tensor : NULL;
    for (int i = 0; i < node->output_count; i++) out[i].data = NULL;

    fr_call call = {.node = node, .in = in, .out = out, .scratch = &work->scratch};
    FR_TRY(call_shapes(&call));
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        if (work->destinations && fits(work->destinations[i], &out[i])) {
            work->outputs[i] = ferrule_value_retain(work->destinations[i]);
        } else {
            FR_TRY(fr_value_create(out[i].dtype, &out[i].shape, &work->outputs[i]));
        }
        out[i].data = work->outputs[i]->tensor.data;
    }
    if (work->count_flops) work->flops = fr_call_flops(&call);
    FR_TRY(call_evaluate(&call));
    for (int i = 0; i < node->output_count; i++) {
        if (out[i].dtype == FERRULE_STRING) FR_TRY(fr_value_own_strings(work->outputs[i]));
    }
    return NULL;
}

static fr_status evaluate(fr_evaluation *work, const fr_node *node) {
    const fr_op *op = node->op;
    if (!op || (!op->evaluate && !op->evaluate_values)) {
        return fr_error(FERRULE_UNSUPPORTED, "this operator cannot be evaluated directly");
    }
    bool all_tensors = true;
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        FR_TRY(check_value(node->inputs[i], &node->inputs[i]->type, work->inputs[i]));
        all_tensors &= work->inputs[i]->kind == FERRULE_TENSOR && node->inputs[i]->type.kind == FERRULE_TENSOR;
    }
    fr_node typed;
    if (!fr_input_types_are_known(node)) {
        typed = *node;
        FR_TRY(retype(&typed, work->inputs, &work->scratch));
        node = &typed;
    }
    if (node->output_count == 1 && !node->outputs[0]) return NULL;
    if (op->evaluate && (all_tensors || !op->evaluate_values)) return evaluate_tensors(work, node);
    return op->evaluate_values(node, work->inputs, work->outputs);
}

fr_status fr_evaluation_run(fr_evaluation *work, const fr_node *node) {
    for (int i = 0; i < node->output_count; i++) work->outputs[i] = NULL;
    work->flops = 0;
    fr_status status = evaluate(work, node);
    if (!status) return NULL;
    for (int i = 0; i < node->output_count; i++) {
        ferrule_value_release(work->outputs[i]);
        work->outputs[i] = NULL;
    }
    return fr_node_context(status, node);
}

fr_status fr_node_evaluate(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    fr_evaluation work = {.inputs = inputs, .outputs = outputs};
    fr_status status = fr_evaluation_run(&work, node);
    fr_arena_free(&work.scratch);
    return status;
}

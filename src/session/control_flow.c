// If, Loop and Scan. A node's last inputs are the values that its bodies capture, and so are each body's.
#include "base/admission.h"
#include "base/numbers.h"
#include "graph/element.h"
#include "graph/pointer_buffer.h"
#include "graph/slicing.h"
#include "ops/op.h"
#include "ops/parameters.h"
#include "partition/growing_state.h"
#include "session/execute.h"

typedef FR_LIST(ferrule_value *) value_list;

// A body that runs many times. Its inputs start with `state_count` values that it also gives as its first outputs,
// and its other outputs are gathered.
typedef struct iteration {
    const fr_plan *body;
    const fr_execution *execution;
    ferrule_value **inputs, **outputs;
    ferrule_value **state;                         // within `inputs`
    size_t own_count, state_count, gathered_count; // `own_count` leaves out the captures, which are borrowed
    value_list *gathered;
    const fr_node *const *joins; // NULL, or the part's: the body gives only a new piece of those states
    value_list *pieces;          // by state
    bool *stays;                 // NULL, or which outputs the next trip can read in device memory
} iteration;

// A body may declare an optional where its caller has a plain value, or the reverse. This wraps or unwraps the value to
// match the edge.
static fr_status conform(ferrule_value **value, const fr_edge *edge) {
    ferrule_value *given = *value;
    if (!edge || given->kind == edge->type.kind || !fr_type_is_known(&edge->type)) return NULL;
    ferrule_value *changed = NULL;
    if (edge->type.kind == FERRULE_OPTIONAL) {
        FR_TRY(fr_value_move_to(NULL, value));
        given = *value;
        FR_TRY(ferrule_optional_create(given, &changed));
    } else if (given->kind == FERRULE_OPTIONAL && given->item_count && given->items[0]->kind == edge->type.kind) {
        changed = ferrule_value_retain(given->items[0]);
    } else {
        return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' is %s, and got an empty optional or another kind of value",
                        edge->name, fr_type_text(&edge->type).chars);
    }
    ferrule_value_release(given);
    *value = changed;
    return NULL;
}

static fr_status read_scalar(const ferrule_value *value, const char *role, int64_t *number) {
    ferrule_dtype dtype = ferrule_tensor_dtype(value);
    if ((dtype != FERRULE_BOOL && !fr_dtype_is_integer(dtype)) || fr_shape_count(&value->tensor.shape) != 1) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "the %s must be one element, but is %s %s", role,
                        ferrule_dtype_name(dtype), fr_shape_text(&value->tensor.shape).chars);
    }
    *number = fr_get_int(&value->tensor, 0);
    return NULL;
}

// Sets a counter or a flag, reusing the value if the body kept no reference. It is [1] if the body declares so.
static fr_status write_scalar(ferrule_value **value, const fr_edge *edge, ferrule_dtype dtype, int64_t number) {
    if (!*value || atomic_load(&(*value)->references) > 1) {
        fr_values_clear(value, 1);
        FR_TRY(fr_value_create(dtype, &(fr_shape){edge->shape.rank == 1, {1}}, value));
    }
    fr_set_int(&(*value)->tensor, 0, number);
    return NULL;
}

// ---- Iterations ----

static fr_status open_iteration(iteration *loop, const fr_node *node, ferrule_value *const *node_inputs,
                                size_t first_state) {
    const fr_graph *body = loop->body->graph;
    size_t captures = (size_t)node->capture_count;
    if (body->inputs.count < captures + first_state + loop->state_count || body->outputs.count < loop->state_count) {
        return fr_error(FERRULE_INVALID_MODEL, "its body has too few inputs or outputs");
    }
    FR_NEED(loop->inputs = fr_alloc(body->inputs.count + body->outputs.count, sizeof *loop->inputs));
    FR_NEED(loop->gathered = fr_alloc(body->outputs.count - loop->state_count, sizeof *loop->gathered));
    loop->outputs = loop->inputs + body->inputs.count;
    loop->state = loop->inputs + first_state;
    loop->own_count = body->inputs.count - captures;
    loop->gathered_count = body->outputs.count - loop->state_count;
    if (loop->joins) FR_NEED(loop->pieces = fr_alloc(loop->state_count, sizeof *loop->pieces));
    if (loop->body->stays) {
        FR_NEED(loop->stays = fr_alloc(body->outputs.count, sizeof *loop->stays));
        memcpy(loop->stays, loop->body->stays + first_state, loop->state_count * sizeof *loop->stays);
    }
    for (size_t i = 0; i < captures; i++) {
        loop->inputs[loop->own_count + i] = node_inputs[(size_t)node->input_count - captures + i];
    }
    return NULL;
}

static void free_lists(value_list *lists, size_t count) {
    for (size_t i = 0; lists && i < count; i++) {
        fr_values_clear(lists[i].items, lists[i].count);
        fr_free(lists[i].items);
    }
    fr_free(lists);
}

static void close_iteration(iteration *loop) {
    fr_values_clear(loop->inputs, loop->own_count);
    free_lists(loop->gathered, loop->gathered_count);
    free_lists(loop->pieces, loop->state_count);
    fr_free(loop->stays);
    fr_free(loop->inputs);
}

static fr_status iterate(iteration *loop) {
    FR_TRY(fr_stop_check(loop->execution->stop));
    fr_turn_renew();
    const fr_edge_list *edges = &loop->body->graph->inputs;
    for (size_t i = 0; i < loop->own_count; i++) {
        if (!loop->inputs[i]) return fr_error(FERRULE_INVALID_MODEL, "nothing feeds '%s'", edges->items[i]->name);
        FR_TRY(conform(&loop->inputs[i], edges->items[i]));
    }
    FR_TRY(
        fr_plan_run(loop->body, loop->execution, &(fr_plan_call){loop->inputs, loop->outputs, .stays = loop->stays}));
    for (size_t i = 0; i < loop->state_count; i++) {
        ferrule_value_release(loop->state[i]);
        loop->state[i] = loop->outputs[i];
    }
    bool kept = true;
    for (size_t i = 0; i < loop->gathered_count; i++) {
        ferrule_value *item = loop->outputs[loop->state_count + i];
        kept = kept && FR_PUSH(NULL, loop->gathered[i], item);
        if (!kept) ferrule_value_release(item);
    }
    FR_NEED(kept);
    for (value_list *list = loop->gathered; list < loop->gathered + loop->gathered_count; list++) {
        FR_TRY(fr_value_move_to(NULL, &list->items[list->count - 1]));
    }
    return NULL;
}

// The type and shape of a scan output. If there were no trips they come from the body's declaration, with 0 for each
// unknown size.
static fr_tensor gathered_form(const iteration *loop, size_t index) {
    const value_list *items = &loop->gathered[index];
    for (size_t i = 0; i < items->count; i++) {
        if (items->items[i]) return items->items[i]->tensor;
    }
    const fr_edge *edge = loop->body->graph->outputs.items[loop->state_count + index];
    fr_tensor form = {edge->type.dtype ? edge->type.dtype : FERRULE_FLOAT32, edge->shape};
    form.shape.rank = (int)fr_max(form.shape.rank, 0);
    for (int axis = 0; axis < form.shape.rank; axis++) form.shape.dims[axis] = fr_max(form.shape.dims[axis], 0);
    return form;
}

static fr_status stack_gathered(const iteration *loop, size_t index, int64_t axis, ferrule_value **output) {
    fr_tensor form = gathered_form(loop, index);
    int resolved = 0;
    fr_status status = fr_axis_resolve(axis, form.shape.rank + 1, &resolved);
    if (!status)
        status = fr_axis_stack(loop->gathered[index].items, loop->gathered[index].count, &form, resolved, output);
    return fr_context(status, "scan output %zu", index);
}

// ---- If ----

static fr_status run_if(const fr_step *step, const fr_execution *execution, fr_plan_call call) {
    int64_t condition = 0;
    FR_TRY(read_scalar(call.inputs[0], "condition", &condition));
    call.inputs++;
    return fr_plan_run(step->bodies[condition ? 0 : 1], execution, &call);
}

// ---- Loop: the condition is the first of its state ----

// Adds the present value of each state that only grows to its pieces: first the initial one, then what each trip gave.
static fr_status keep_pieces(iteration *loop) {
    for (size_t i = 0; loop->joins && i < loop->state_count; i++) {
        if (!loop->joins[i]) continue;
        if (!loop->state[i]) return fr_error(FERRULE_INVALID_MODEL, "nothing feeds its state %zu", i);
        FR_TRY(conform(&loop->state[i], loop->joins[i]->inputs[0]));
        FR_TRY(fr_value_move_to(NULL, &loop->state[i]));
        FR_NEED(FR_PUSH(NULL, loop->pieces[i], loop->state[i]));
        ferrule_value_retain(loop->state[i]);
    }
    return NULL;
}

static fr_status run_loop(iteration *loop, const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    loop->state_count = (size_t)(node->input_count - node->capture_count - 1);
    FR_TRY(open_iteration(loop, node, inputs, 1));
    fr_edge *const *edges = loop->body->graph->inputs.items;
    int64_t trips = INT64_MAX, going = 1;
    if (inputs[0]) FR_TRY(read_scalar(inputs[0], "trip count", &trips));
    if (inputs[1]) FR_TRY(read_scalar(inputs[1], "condition", &going));
    FR_TRY(write_scalar(&loop->state[0], edges[1], FERRULE_BOOL, going));
    for (size_t i = 1; i < loop->state_count; i++) loop->state[i] = ferrule_value_retain(inputs[1 + i]);
    FR_TRY(keep_pieces(loop));

    for (int64_t trip = 0; trip < trips && going; trip++) {
        FR_TRY(write_scalar(&loop->inputs[0], edges[0], FERRULE_INT64, trip));
        fr_status status = iterate(loop);
        if (!status) status = keep_pieces(loop);
        if (!status) status = fr_value_move_to(NULL, &loop->state[0]);
        if (!status) status = read_scalar(loop->state[0], "body's condition", &going);
        if (status) return fr_context(status, "trip %lld", (long long)trip);
    }
    size_t carried = loop->state_count - 1;
    for (size_t i = 0; i < (size_t)node->output_count && i < carried + loop->gathered_count; i++) {
        if (i >= carried) {
            if (node->outputs[i]) FR_TRY(stack_gathered(loop, i - carried, 0, &outputs[i]));
        } else if (loop->joins && loop->pieces[1 + i].count > 1) {
            FR_TRY(
                fr_join_pieces(loop->joins[1 + i], loop->pieces[1 + i].items, loop->pieces[1 + i].count, &outputs[i]));
        } else {
            outputs[i] = ferrule_value_retain(loop->state[1 + i]);
        }
    }
    return NULL;
}

// ---- Scan ----

static int64_t nth_int(const fr_node *node, const char *attribute, size_t index) {
    size_t count;
    const int64_t *values = ferrule_node_ints(node, attribute, &count);
    return index < count ? values[index] : 0;
}

// The inputs before `first` are neither state nor scanned.
static fr_status open_scan(iteration *loop, const fr_node *node, ferrule_value *const *inputs, int first) {
    int64_t given = node->input_count - node->capture_count - first;
    int64_t scanned = ferrule_node_int(node, "num_scan_inputs", 0);
    if (scanned < 1 || scanned > given) {
        return fr_error(FERRULE_INVALID_MODEL, "num_scan_inputs is %lld, with %lld inputs", (long long)scanned,
                        (long long)given);
    }
    loop->state_count = (size_t)(given - scanned);
    FR_TRY(open_iteration(loop, node, inputs, 0));
    if (loop->own_count != (size_t)given) return fr_error(FERRULE_INVALID_MODEL, "its inputs do not match its body's");
    for (int64_t i = first; i < first + given; i++) {
        if (!inputs[i] || inputs[i]->kind != FERRULE_TENSOR) {
            return fr_error(FERRULE_INVALID_MODEL, "input %lld is not a tensor", (long long)i);
        }
    }
    return NULL;
}

// Checks that the tensor has the axis, and that its length is `*length`, unless that is still negative.
static fr_status agree_on_length(const ferrule_value *tensor, int64_t axis, int64_t *length) {
    int resolved = 0;
    FR_TRY(fr_axis_resolve(axis, tensor->tensor.shape.rank, &resolved));
    int64_t own = tensor->tensor.shape.dims[resolved];
    if (*length >= 0 && own != *length) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "its inputs have lengths %lld and %lld along axis %d",
                        (long long)*length, (long long)own, resolved);
    }
    *length = own;
    return NULL;
}

// Runs the body on the first `length` positions of each sequence, starting from the state that is set.
static fr_status scan(iteration *loop, const fr_node *node, ferrule_value *const *sequences, int64_t length) {
    const char *directions = fr_scan_is_batched(node) ? "directions" : "scan_input_directions";
    for (int64_t trip = 0; trip < length; trip++) {
        for (size_t i = 0; i < loop->own_count - loop->state_count; i++) {
            ferrule_value **item = &loop->inputs[loop->state_count + i];
            int axis = 0;
            fr_values_clear(item, 1);
            FR_TRY(fr_axis_resolve(nth_int(node, "scan_input_axes", i), sequences[i]->tensor.shape.rank, &axis));
            FR_TRY(fr_axis_pick(sequences[i], axis, nth_int(node, directions, i) ? length - 1 - trip : trip, item));
        }
        fr_status status = iterate(loop);
        if (status) return fr_context(status, "trip %lld", (long long)trip);
    }
    return NULL;
}

static void reverse(value_list *list) {
    for (size_t i = 0; i < list->count / 2; i++) {
        ferrule_value *first = list->items[i];
        list->items[i] = list->items[list->count - 1 - i];
        list->items[list->count - 1 - i] = first;
    }
}

static fr_status run_scan(iteration *loop, const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    FR_TRY(open_scan(loop, node, inputs, 0));
    size_t states = loop->state_count;
    int64_t length = -1;
    for (size_t i = states; i < loop->own_count; i++) {
        FR_TRY(agree_on_length(inputs[i], nth_int(node, "scan_input_axes", i - states), &length));
    }
    for (size_t i = 0; i < states; i++) loop->state[i] = ferrule_value_retain(inputs[i]);
    FR_TRY(scan(loop, node, inputs + states, length));
    for (size_t i = 0; i < (size_t)node->output_count && i < states + loop->gathered_count; i++) {
        if (i < states) outputs[i] = ferrule_value_retain(loop->state[i]);
        if (i < states || !node->outputs[i]) continue;
        if (nth_int(node, "scan_output_directions", i - states)) reverse(&loop->gathered[i - states]);
        FR_TRY(stack_gathered(loop, i - states, nth_int(node, "scan_output_axes", i - states), &outputs[i]));
    }
    return NULL;
}

// ---- Scan at opset 8: every value has a batch axis first, and each row may have its own length ----

typedef struct scan_batch {
    int64_t rows, length;
    ferrule_value **sequences; // of the row in hand
    ferrule_value **finals;    // by state, then by row
} scan_batch;

static fr_status scan_row(iteration *loop, const fr_node *node, ferrule_value *const *inputs, scan_batch *batch,
                          int64_t row) {
    int64_t length = inputs[0] ? fr_get_int(&inputs[0]->tensor, row) : batch->length;
    if (length < 0 || length > batch->length) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "sequence_lens has %lld, but the sequences are %lld long",
                        (long long)length, (long long)batch->length);
    }
    for (size_t i = 0; i < loop->own_count; i++) {
        ferrule_value **item = i < loop->state_count ? &loop->state[i] : &batch->sequences[i - loop->state_count];
        fr_values_clear(item, 1);
        FR_TRY(fr_axis_pick(inputs[1 + i], 0, row, item));
    }
    FR_TRY(scan(loop, node, batch->sequences, length));
    for (size_t i = 0; i < loop->state_count; i++) {
        FR_TRY(fr_value_move_to(NULL, &loop->state[i]));
        batch->finals[i * (size_t)batch->rows + (size_t)row] = ferrule_value_retain(loop->state[i]);
    }
    for (size_t i = 0; i < loop->gathered_count; i++) {
        for (int64_t gap = length; gap < batch->length; gap++) FR_NEED(FR_PUSH(NULL, loop->gathered[i], NULL));
    }
    return NULL;
}

// The gathered values of all rows are one list, whose axis then becomes two.
static fr_status stack_rows(const iteration *loop, size_t index, const scan_batch *batch, ferrule_value **output) {
    FR_TRY(stack_gathered(loop, index, 0, output));
    fr_shape *shape = &(*output)->tensor.shape;
    int64_t dims[FR_MAX_RANK + 1] = {batch->rows, batch->length};
    for (int axis = 1; axis < shape->rank; axis++) dims[axis + 1] = shape->dims[axis];
    return fr_shape_make(dims, (size_t)shape->rank + 1, shape);
}

static fr_status scan_rows(iteration *loop, const fr_node *node, ferrule_value *const *inputs, scan_batch *batch,
                           ferrule_value **outputs) {
    for (int64_t row = 0; row < batch->rows; row++) FR_TRY(scan_row(loop, node, inputs, batch, row));
    size_t states = loop->state_count, rows = (size_t)batch->rows;
    for (size_t i = 0; i < (size_t)node->output_count && i < states + loop->gathered_count; i++) {
        if (i >= states) {
            FR_TRY(stack_rows(loop, i - states, batch, &outputs[i]));
        } else if (rows) {
            ferrule_value **finals = &batch->finals[i * rows];
            FR_TRY(fr_axis_stack(finals, rows, &finals[0]->tensor, 0, &outputs[i]));
        } else {
            outputs[i] = ferrule_value_retain(inputs[1 + i]);
        }
    }
    return NULL;
}

static fr_status run_batched_scan(iteration *loop, const fr_node *node, ferrule_value *const *inputs,
                                  ferrule_value **outputs) {
    FR_TRY(open_scan(loop, node, inputs, 1));
    scan_batch batch = {.rows = -1, .length = -1};
    for (size_t i = 0; i < loop->own_count; i++) {
        FR_TRY(agree_on_length(inputs[1 + i], 0, &batch.rows));
        if (i >= loop->state_count) FR_TRY(agree_on_length(inputs[1 + i], 1, &batch.length));
    }
    if (inputs[0] && (!fr_dtype_is_integer(ferrule_tensor_dtype(inputs[0])) ||
                      ferrule_tensor_count(inputs[0]) != (size_t)batch.rows)) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "sequence_lens must have an integer for each of the %lld rows",
                        (long long)batch.rows);
    }
    size_t sequence_count = loop->own_count - loop->state_count;
    size_t count = sequence_count + loop->state_count * (size_t)batch.rows;
    FR_NEED(batch.sequences = fr_alloc(count, sizeof *batch.sequences));
    batch.finals = batch.sequences + sequence_count;
    fr_status status = scan_rows(loop, node, inputs, &batch, outputs);
    fr_values_clear(batch.sequences, count);
    fr_free(batch.sequences);
    return status;
}

fr_status fr_control_run(const fr_step *step, const fr_execution *execution, const fr_plan_call *call) {
    const fr_node *node = step->part->control;
    ferrule_value *const *inputs = call->inputs;
    ferrule_value **outputs = call->outputs;
    iteration loop = {.body = step->bodies[0], .execution = execution, .joins = step->part->joins};
    fr_status status;
    if (step->bodies[1]) {
        status = run_if(step, execution, *call);
    } else if (fr_node_is(node, OP_Loop)) {
        status = run_loop(&loop, node, inputs, outputs);
    } else {
        status = fr_scan_is_batched(node) ? run_batched_scan(&loop, node, inputs, outputs)
                                          : run_scan(&loop, node, inputs, outputs);
    }
    close_iteration(&loop);
    for (int i = 0; !status && i < node->output_count; i++) {
        if (!node->outputs[i] || (call->wanted && !call->wanted[i])) continue;
        status = outputs[i] ? conform(&outputs[i], node->outputs[i])
                            : fr_error(FERRULE_INVALID_MODEL, "nothing gives its output %d", i);
    }
    return status ? fr_node_context(status, node) : NULL;
}

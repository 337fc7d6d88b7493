#include "passes/folded_weight.h"

#include "base/float_mode.h"
#include "base/numbers.h"

// A weight that is folded from an element-wise node is computed in chunks of this many elements.
#define CHUNK_ELEMENTS 16384

typedef struct recipe {
    fr_node node;
    int output;
    fr_fold_cost inputs;
} recipe;

fr_status fr_evaluate_constants(const fr_node *node, ferrule_value **outputs) {
    ferrule_value **inputs = fr_alloc((size_t)node->input_count, sizeof *inputs);
    FR_NEED(inputs);
    fr_status status = NULL;
    for (int i = 0; i < node->input_count && !status; i++) {
        if (node->inputs[i]) status = ferrule_weight_load(node->inputs[i]->weight, &inputs[i]);
    }
    if (!status) status = fr_node_evaluate(node, inputs, outputs);
    for (int i = 0; i < node->input_count; i++) ferrule_value_release(inputs[i]);
    fr_free(inputs);
    return status;
}

// The call's arrays, and every output but the wanted one, are in its scratch memory.
static fr_status start_call(const recipe *how, fr_arena *scratch, fr_tensor **inputs, fr_call *call) {
    const fr_node *node = &how->node;
    const fr_tensor **in = fr_arena_alloc(scratch, (size_t)node->input_count, sizeof *in);
    *inputs = fr_arena_alloc(scratch, (size_t)node->input_count, sizeof **inputs);
    *call = (fr_call){node, in, fr_arena_alloc(scratch, (size_t)node->output_count, sizeof(fr_tensor)), scratch};
    FR_NEED(in && *inputs && call->out);
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        (*inputs)[i] = node->inputs[i]->weight->tensor;
        in[i] = &(*inputs)[i];
    }
    return NULL;
}

static fr_status finish_call(const recipe *how, fr_call *call, void *elements) {
    FR_TRY(fr_call_shapes(call));
    for (int i = 0; i < how->node.output_count; i++) {
        if (!how->node.outputs[i]) continue;
        fr_tensor *out = &call->out[i];
        FR_NEED(out->data = i == how->output ? elements : fr_arena_alloc(call->scratch, 1, fr_tensor_bytes(out)));
    }
    fr_float_mode callers = fr_float_mode_enter(); // any thread may be the first to read the weight
    fr_status status = fr_call_evaluate(call);
    fr_float_mode_set(callers);
    return status;
}

static fr_status compute_whole(const recipe *how, fr_arena *scratch, void *elements) {
    fr_tensor *inputs;
    fr_call call;
    FR_TRY(start_call(how, scratch, &inputs, &call));
    for (int i = 0; i < how->node.input_count; i++) {
        if (!call.in[i] || inputs[i].data) continue;
        FR_NEED(inputs[i].data = fr_arena_alloc(scratch, 1, fr_tensor_bytes(&inputs[i])));
        FR_TRY(ferrule_weight_read(how->node.inputs[i]->weight, 0, fr_shape_count(&inputs[i].shape), inputs[i].data));
    }
    return finish_call(how, &call, elements);
}

static fr_status compute_folded(const fr_weight *weight, void *elements) {
    const recipe *how = weight->origin;
    if (how->node.op->flags & FR_OP_RESHAPE) {
        return ferrule_weight_read(how->node.inputs[0]->weight, 0, fr_shape_count(&weight->tensor.shape), elements);
    }
    fr_arena scratch = {0};
    fr_status status = compute_whole(how, &scratch, elements);
    fr_arena_free(&scratch);
    return status;
}

static fr_status read_reshaped(const fr_weight *weight, int64_t first, int64_t count, void *elements) {
    const recipe *how = weight->origin;
    return ferrule_weight_read(how->node.inputs[0]->weight, first, count, elements);
}

static fr_status read_chunk(const recipe *how, int64_t first, int64_t count, fr_arena *scratch, void *elements) {
    fr_tensor *inputs;
    fr_call call;
    FR_TRY(start_call(how, scratch, &inputs, &call));
    for (int i = 0; i < how->node.input_count; i++) {
        if (!call.in[i]) continue;
        bool is_scalar = fr_shape_count(&inputs[i].shape) == 1;
        inputs[i].shape = (fr_shape){!is_scalar, {count}};
        if (is_scalar) continue;
        FR_NEED(inputs[i].data = fr_arena_alloc(scratch, 1, fr_tensor_bytes(&inputs[i])));
        FR_TRY(ferrule_weight_read(how->node.inputs[i]->weight, first, count, inputs[i].data));
    }
    return finish_call(how, &call, elements);
}

static fr_status read_elementwise(const fr_weight *weight, int64_t first, int64_t count, void *elements) {
    size_t size = ferrule_dtype_size(weight->tensor.dtype);
    fr_arena scratch = {0};
    fr_status status = NULL;
    for (int64_t done = 0; done < count && !status; done += CHUNK_ELEMENTS) {
        int64_t length = fr_min(CHUNK_ELEMENTS, count - done);
        status = read_chunk(weight->origin, first + done, length, &scratch, (char *)elements + (size_t)done * size);
        fr_arena_reset(&scratch);
    }
    fr_arena_free(&scratch);
    return status;
}

// Whether each input is one element, or has one for each of the result's, which can be read in parts.
static bool lines_up(const fr_node *node, const fr_shape *shape) {
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        const fr_weight *input = node->inputs[i]->weight;
        int64_t count = fr_shape_count(&input->tensor.shape);
        if (!fr_weight_reads_in_parts(input) || (count != 1 && count != fr_shape_count(shape))) return false;
    }
    return true;
}

static const recipe *recipe_of(const fr_edge *edge) {
    return edge && edge->weight && edge->weight->compute == compute_folded ? edge->weight->origin : NULL;
}

const fr_node *fr_folded_from(const fr_edge *edge) {
    return recipe_of(edge) ? &recipe_of(edge)->node : NULL;
}

fr_fold_cost fr_fold_cost_of(const fr_node *node) {
    fr_fold_cost cost = {0};
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        const recipe *how = recipe_of(node->inputs[i]);
        int64_t elements = how ? how->inputs.elements : fr_shape_count(&node->inputs[i]->shape);
        cost.steps += how ? how->inputs.steps + 1 : 0;
        cost.elements = fr_min(cost.elements + elements, FR_MAX_ELEMENTS);
    }
    return cost;
}

fr_weight *fr_folded_weight_create(fr_arena *arena, const fr_node *node, int output, const fr_shape *shape) {
    recipe *how = fr_arena_alloc(arena, 1, sizeof *how);
    fr_weight *weight = fr_arena_alloc(arena, 1, sizeof *weight);
    if (!how || !weight) return NULL;
    *how = (recipe){*node, output, fr_fold_cost_of(node)};
    if (!fr_node_detach(&how->node, arena)) return NULL; // so that later rewrites cannot change the weight
    how->node.outputs[output]->shape = *shape;

    *weight = (fr_weight){.tensor = {node->outputs[output]->type.dtype, *shape},
                          .key = fr_key_int(fr_node_key(node), output),
                          .compute = compute_folded,
                          .origin = how};
    if (node->op->flags & FR_OP_RESHAPE) {
        if (fr_weight_reads_in_parts(node->inputs[0]->weight)) weight->read = read_reshaped;
    } else if (node->op->flags & FR_OP_ELEMENTWISE && lines_up(node, shape)) {
        weight->read = read_elementwise;
    }
    return weight;
}

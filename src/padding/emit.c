#include "padding/emit.h"

#include <string.h>

#include "graph/calibrated.h"
#include "ops/nn/packed_tokens.h"

// ---- Nodes ----

static fr_status set_axis(fr_arena *arena, fr_node *node, int64_t axis) {
    fr_attribute *attributes = fr_arena_alloc(arena, (size_t)node->attribute_count + 1, sizeof *attributes);
    const int64_t *value = fr_arena_copy(arena, &axis, 1, sizeof axis);
    FR_NEED(attributes && value);
    int count = 0;
    for (int i = 0; i < node->attribute_count; i++)
        if (strcmp(node->attributes[i].name, "axis") != 0) attributes[count++] = node->attributes[i];
    attributes[count++] = (fr_attribute){"axis", FERRULE_ATTRIBUTE_INT, 1, .ints = value};
    node->attributes = attributes;
    node->attribute_count = count;
    return NULL;
}

static fr_status copy_node(fr_graph *graph, const fr_node *node, fr_edge *const *inputs, int axis, fr_node **result) {
    fr_node *copy = *result = fr_graph_add_node(graph, node);
    FR_NEED(copy);
    if (axis != FR_NO_AXIS) FR_TRY(set_axis(&graph->arena, copy, axis));
    for (int i = 0; i < node->input_count; i++) copy->inputs[i] = fr_edge_resolve(inputs[i]);
    fr_inherit_input_calibration(copy, node);
    for (int i = 0; i < node->output_count; i++) {
        if (!node->outputs[i]) continue;
        FR_NEED(copy->outputs[i] = fr_graph_add_edge(graph, node->outputs[i]->name));
        copy->outputs[i]->producer = copy;
    }
    FR_TRY(fr_node_infer_types(copy, &graph->arena));
    return fr_update_shapes(copy);
}

fr_node *fr_emit_like(fr_builder *b, const fr_node *node, fr_edge *const *inputs, int axis) {
    fr_node *copy = NULL;
    if (!b->status) b->status = copy_node(b->graph, node, inputs, axis, &copy);
    return b->status ? NULL : copy;
}

// ---- Views ----

static fr_edge *reshape_constant(fr_builder *b, const fr_edge *x, const fr_shape *shape) {
    fr_weight weight = *x->weight;
    weight.tensor.shape = *shape;
    if (!fr_key_equal(weight.key, (fr_key){0}))
        weight.key = fr_key_bytes(weight.key, shape->dims, (size_t)shape->rank * sizeof *shape->dims);
    fr_edge *edge =
        fr_graph_add_constant(b->graph, x->name, fr_arena_copy(&b->graph->arena, &weight, 1, sizeof weight));
    return fr_builder_need(b, edge);
}

fr_edge *fr_reshape_to(fr_builder *b, fr_edge *x, const fr_shape *shape) {
    if (b->status) return NULL;
    if (fr_shape_equal(&x->shape, shape)) return x;
    return x->weight ? reshape_constant(b, x, shape) : fr_exact_reshape(b, x, shape);
}

fr_edge *fr_cast_to(fr_builder *b, fr_edge *x, ferrule_dtype dtype) {
    if (b->status) return NULL;
    if (x->type.dtype == dtype) return x;
    fr_with_int(b, "to", dtype);
    return FR_EMIT_EXACT(b, OP_Cast, x);
}

fr_edge *fr_permute(fr_builder *b, fr_edge *x, const int64_t *axes) {
    if (b->status) return NULL;
    fr_shape shape = x->shape;
    int64_t last_moved = -1;
    bool keeps_order = true;
    for (int axis = 0; axis < shape.rank; axis++) {
        shape.dims[axis] = x->shape.dims[axes[axis]];
        if (shape.dims[axis] == 1) continue;
        keeps_order &= axes[axis] > last_moved;
        last_moved = axes[axis];
    }
    if (keeps_order) return fr_reshape_to(b, x, &shape);
    fr_with_ints(b, "perm", axes, (size_t)shape.rank);
    return FR_EMIT_EXACT(b, OP_Transpose, x);
}

// ---- The edge of a region ----

// A tensor as [before, one factor, between, the other, after], less the groups other than the factors that have one
// element. `order` puts the batch and the sequence first.
typedef struct grouping {
    fr_shape shape;
    int64_t order[FR_MAX_RANK];
} grouping;

static grouping group_by_tokens(const fr_shape *shape, const fr_token_axes *tokens) {
    int64_t left = fr_shape_count(shape), sizes[FR_TOKEN_FACTORS], strides[FR_TOKEN_FACTORS];
    for (int f = 0; f < FR_TOKEN_FACTORS; f++) {
        bool is_absent = tokens->of[f].axis == FR_NO_AXIS;
        sizes[f] = is_absent ? 1 : tokens->of[f].size;
        strides[f] = is_absent ? left : fr_factor_stride(shape, &tokens->of[f]);
    }
    grouping g = {0};
    int others = FR_TOKEN_FACTORS, outer = strides[FR_SEQUENCE] > strides[FR_BATCH] ? FR_SEQUENCE : FR_BATCH;
    for (int i = 0; i < FR_TOKEN_FACTORS; i++) {
        int f = i ? 1 - outer : outer;
        if (left > strides[f] * sizes[f]) {
            g.order[others++] = g.shape.rank;
            g.shape.dims[g.shape.rank++] = left / (strides[f] * sizes[f]);
        }
        g.order[f] = g.shape.rank;
        g.shape.dims[g.shape.rank++] = sizes[f];
        left = strides[f];
    }
    if (left > 1 || others == FR_TOKEN_FACTORS) {
        g.order[others] = g.shape.rank;
        g.shape.dims[g.shape.rank++] = left;
    }
    return g;
}

fr_edge *fr_emit_tokens_first(fr_builder *b, fr_edge *x, const fr_token_axes *tokens) {
    if (b->status) return NULL;
    grouping g = group_by_tokens(&x->shape, tokens);
    return fr_permute(b, fr_reshape_to(b, x, &g.shape), g.order);
}

fr_edge *fr_emit_unpacked(fr_builder *b, fr_edge *table, fr_edge *packed, const fr_shape *shape,
                          const fr_token_axes *tokens, int64_t first) {
    if (b->status) return NULL;
    grouping g = group_by_tokens(shape, tokens);
    fr_shape rows = {g.shape.rank - 1, {packed->shape.dims[0]}};
    int64_t back[FR_MAX_RANK];
    for (int axis = 0; axis < g.shape.rank; axis++) {
        back[g.order[axis]] = axis;
        if (axis >= FR_TOKEN_FACTORS) rows.dims[axis - 1] = g.shape.dims[g.order[axis]];
    }
    fr_edge *dense = fr_exact(b, fr_emit_unpack(b, table, fr_reshape_to(b, packed, &rows),
                                                (fr_position_range){first, tokens->of[FR_SEQUENCE].size}));
    return fr_reshape_to(b, fr_permute(b, dense, back), shape);
}

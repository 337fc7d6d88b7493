// With a and b two slices of the last axis of x, the nodes are
//
//     Concat(a * cos - b * sin, a * sin + b * cos)
//
// Where a and b alternate, the two results get a new last axis to be joined along, and are then reshaped. The rest of x
// may be joined on after them. Casts from and to float16, beyond a reshape at each end, belong to the step too.
#include "cpu/converters/rotary.h"

#include "base/numbers.h"
#include "cpu/kernels/rotary.h"
#include "cpu/loop_nest.h"
#include "ops/parameters.h"
#include "rewrites/patterns.h"

#define MAX_NODES 18 // in the longest form, beside the last

enum { Y, X, COS, SIN, OPERANDS };

typedef struct rotation {
    const fr_edge *operands[OPERANDS];
    fr_shape shape; // under which x and y have their pairs along the last axis
    int64_t pairs;
    bool is_interleaved;
    int node_count;
    const fr_node *nodes[MAX_NODES];
} rotation;

typedef struct rotary_step {
    cpu_rotated_rows rows;
    cpu_tiling tiling;
    cpu_ref operands[OPERANDS];
} rotary_step;

static void rotate_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const rotary_step *step = params;
    const cpu_tiling *tiling = &step->tiling;
    cpu_rotated_rows rows = step->rows;
    const int64_t size = rows.is_float16 ? sizeof(uint16_t) : sizeof(float);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, tiling)) {
        rows.rows = tile.rows;
        rows.y = (char *)cpu_at(context, step->operands[Y]) + cpu_tile_offset(&tile, tiling, Y) * size;
        rows.x = (char *)cpu_at(context, step->operands[X]) + cpu_tile_offset(&tile, tiling, X) * size;
        rows.cos = (float *)cpu_at(context, step->operands[COS]) + cpu_tile_offset(&tile, tiling, COS);
        rows.sin = (float *)cpu_at(context, step->operands[SIN]) + cpu_tile_offset(&tile, tiling, SIN);
        context->target->isa.rotary->rotate(&rows);
    }
}

static fr_status run_rotary(const void *params, const cpu_context *context) {
    const rotary_step *step = params;
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling), 2 * step->tiling.tile_rows * step->rows.length,
                    rotate_tiles, step);
    return NULL;
}

// ---- Lowering ----

// The edge under this shape, with its last axis contiguous.
static fr_status view_rows(cpu_lowering *lowering, const fr_edge *edge, const fr_shape *shape, fr_view *view) {
    const int last = shape->rank - 1;
    fr_view own;
    FR_TRY(fr_cpu_view(lowering, edge, &own));
    if (fr_view_reshape(&own, shape, view) && (shape->dims[last] == 1 || view->strides[last] == 1)) return NULL;
    FR_TRY(fr_cpu_dense_view(lowering, edge, NULL, &own));
    fr_view_reshape(&own, shape, view);
    return NULL;
}

static fr_status lower_rotation(cpu_lowering *lowering, const fr_node *last, const void *group) {
    const rotation *r = group;
    const int axis = r->shape.rank - 1;
    fr_shape halves = r->shape;
    halves.dims[axis] = r->pairs;
    fr_view views[OPERANDS], result;
    FR_TRY(view_rows(lowering, r->operands[X], &r->shape, &views[X]));
    for (int i = COS; i <= SIN; i++) {
        FR_TRY(view_rows(lowering, r->operands[i], &r->operands[i]->shape, &views[i]));
        views[i] = fr_view_broadcast(&views[i], &halves);
    }
    FR_TRY(fr_cpu_output(lowering, r->operands[Y], NULL, &result));
    fr_view_reshape(&result, &r->shape, &views[Y]);

    const double elements = (double)fr_shape_count(&r->shape);
    rotary_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){last, "rotary", run_rotary, sizeof *step, 3 * elements,
                                                   2 * elements * (double)ferrule_dtype_size(result.dtype)});
    FR_NEED(step);
    for (int i = 0; i < OPERANDS; i++) step->operands[i] = fr_cpu_use(lowering, &views[i]);
    cpu_tiling *tiling = &step->tiling;
    fr_cpu_nest_make(&tiling->outer, views, OPERANDS, NULL, 1u << axis);
    tiling->rows = cpu_nest_take_innermost(&tiling->outer);
    tiling->columns = (cpu_loop){.size = 1};
    tiling->tile_columns = 1;
    tiling->tile_rows =
        fr_clamp(lowering->target->blocking->copy.tile_elements / r->shape.dims[axis], 1, tiling->rows.size);
    const int64_t *strides = tiling->rows.strides;
    step->rows = (cpu_rotated_rows){.x_stride = strides[X],
                                    .y_stride = strides[Y],
                                    .cos_stride = strides[COS],
                                    .sin_stride = strides[SIN],
                                    .pairs = r->pairs,
                                    .length = r->shape.dims[axis],
                                    .is_interleaved = r->is_interleaved,
                                    .is_float16 = result.dtype == FERRULE_FLOAT16};
    return NULL;
}

// ---- Matching ----

// Adds the edge's producer to the rotation, if it is this operator and the edge has just these readers. Else NULL.
static const fr_node *take(rotation *r, const fr_edge *edge, fr_opcode opcode, int readers) {
    const fr_node *node = edge ? fr_made_by(edge, opcode) : NULL;
    if (!node || edge->is_output || edge->use_count != readers || edge->token_set) return NULL;
    return r->nodes[r->node_count++] = node;
}

static bool joins_last_axis(const fr_node *node) {
    if (!fr_node_is(node, OP_Concat) || !node->outputs[0]) return false;
    const int64_t axis = ferrule_node_int(node, "axis", 1);
    return axis == -1 || axis == node->outputs[0]->shape.rank - 1;
}

// Takes the Slice that makes the edge, if that is `count` elements of each row of x, from `start` on.
static bool take_slice(rotation *r, const fr_edge *edge, int readers, int64_t start, int64_t step, int64_t count) {
    const fr_node *node = take(r, edge, OP_Slice, readers);
    if (!node) return false;
    if (!r->operands[X]) r->operands[X] = node->inputs[0];
    fr_edge_call call;
    fr_slice slice;
    fr_status status = fr_slice_of(fr_call_from_edges(&call, node), &slice);
    const fr_shape *whole = &node->inputs[0]->shape;
    bool fits = !status && node->inputs[0] == r->operands[X] && whole->rank > 0;
    ferrule_status_free(status);
    for (int axis = 0; fits && axis < whole->rank; axis++) {
        const bool is_last = axis == whole->rank - 1;
        fits = slice.start[axis] == (is_last ? start : 0) && slice.step[axis] == (is_last && count > 1 ? step : 1) &&
               slice.shape.dims[axis] == (is_last ? count : whole->dims[axis]);
    }
    return fits;
}

static bool take_products(rotation *r, const fr_edge *re, const fr_edge *im) {
    const fr_node *difference = take(r, re, OP_Sub, 1), *sum = take(r, im, OP_Add, 1), *products[4];
    if (!difference || !sum || re->type.dtype != FERRULE_FLOAT32 || re->shape.rank == 0) return false;
    for (int i = 0; i < 4; i++) {
        products[i] = take(r, (i < 2 ? difference : sum)->inputs[i % 2], OP_Mul, 1);
        if (!products[i] || !(products[i]->op->flags & FR_OP_ELEMENTWISE)) return false;
    }
    const fr_edge *a = products[0]->inputs[0], *b = products[1]->inputs[0];
    r->pairs = re->shape.dims[re->shape.rank - 1];
    for (int i = 0; i < 2; i++) {
        const fr_edge *table = r->operands[COS + i] = products[i]->inputs[1];
        if (products[3 - i]->inputs[1] != table || products[2 + i]->inputs[0] != (i ? b : a) ||
            table->shape.rank == 0 || table->shape.dims[table->shape.rank - 1] != r->pairs)
            return false;
    }
    const int64_t step = r->is_interleaved ? 2 : 1;
    return fr_shape_equal(&a->shape, &re->shape) && take_slice(r, a, 2, 0, step, r->pairs) &&
           take_slice(r, b, 2, r->is_interleaved ? 1 : r->pairs, step, r->pairs);
}

static bool take_interleaved(rotation *r, const fr_node *join) {
    r->is_interleaved = true;
    if (!join || !joins_last_axis(join) || join->input_count != 2) return false;
    const fr_node *re = take(r, join->inputs[0], OP_Unsqueeze, 1), *im = take(r, join->inputs[1], OP_Unsqueeze, 1);
    const fr_shape *joined = &join->outputs[0]->shape;
    return re && im && joined->dims[joined->rank - 1] == 2 && take_products(r, re->inputs[0], im->inputs[0]);
}

// Matches the nodes up to this Concat. With `ends_with_rest`, its last input is the part of x that is not rotated.
static bool match(const fr_node *join, bool is_interleaved, bool ends_with_rest, rotation *r) {
    *r = (rotation){.operands[Y] = join->outputs[0]};
    if (join->input_count != (is_interleaved && ends_with_rest ? 1 : 2) + ends_with_rest) return false;
    bool matches;
    if (is_interleaved && ends_with_rest) {
        const fr_node *reshape = take(r, join->inputs[0], OP_Reshape, 1);
        matches = reshape && take_interleaved(r, take(r, reshape->inputs[0], OP_Concat, 1));
    } else {
        matches = is_interleaved ? take_interleaved(r, join) : take_products(r, join->inputs[0], join->inputs[1]);
    }
    if (!matches) return false;
    r->shape = r->operands[X]->shape;
    if (fr_shape_count(&r->shape) == 0 || fr_shape_count(&r->shape) != fr_shape_count(&join->outputs[0]->shape))
        return false;
    const int64_t rest = r->shape.dims[r->shape.rank - 1] - 2 * r->pairs;
    return !ends_with_rest ||
           (rest > 0 && take_slice(r, join->inputs[join->input_count - 1], 1, 2 * r->pairs, 1, rest));
}

// Extends the rotation over casts from and to float16, if it has both.
static void take_casts(const cpu_lowering *lowering, rotation *r, int slices) {
    rotation wider = *r;
    const fr_node *reshape = take(&wider, r->operands[X], OP_Reshape, slices);
    const fr_node *widen =
        reshape ? take(&wider, reshape->inputs[0], OP_Cast, 1) : take(&wider, r->operands[X], OP_Cast, slices);
    const fr_edge *y = r->operands[Y];
    const fr_node *next = fr_cpu_sole_reader(lowering, y);
    for (int i = 0; i < 2 && fr_node_is(next, OP_Reshape); i++) {
        wider.nodes[wider.node_count++] = y->producer;
        next = fr_cpu_sole_reader(lowering, y = next->outputs[0]);
    }
    if (!widen || widen->inputs[0]->type.dtype != FERRULE_FLOAT16 || !fr_node_is(next, OP_Cast) ||
        next->outputs[0]->type.dtype != FERRULE_FLOAT16)
        return;
    wider.nodes[wider.node_count++] = y->producer;
    wider.operands[X] = widen->inputs[0];
    wider.operands[Y] = next->outputs[0];
    *r = wider;
}

static bool is_free(const cpu_lowering *lowering, const rotation *r) {
    for (int i = 0; i < r->node_count; i++)
        if (fr_cpu_is_absorbed(lowering, r->nodes[i])) return false;
    return !fr_cpu_is_absorbed(lowering, r->operands[Y]->producer);
}

fr_status fr_cpu_find_rotations(cpu_lowering *lowering) {
    // Backwards, so that a Concat with the rest of x is seen before the one that interleaves.
    for (size_t index = lowering->graph->nodes.count; index-- > 0;) {
        const fr_node *node = lowering->graph->nodes.items[index];
        for (int form = 0; form < 4 && joins_last_axis(node); form++) {
            const bool ends_with_rest = form / 2;
            rotation found;
            if (!match(node, form % 2, ends_with_rest, &found)) continue;
            take_casts(lowering, &found, 2 + ends_with_rest);
            if (!is_free(lowering, &found)) continue;
            const rotation *kept = fr_arena_copy(&lowering->work, &found, 1, sizeof found);
            FR_NEED(kept);
            for (int i = 0; i < found.node_count; i++) fr_cpu_absorb(lowering, found.nodes[i]);
            fr_cpu_defer(lowering, found.operands[Y]->producer, lower_rotation, kept);
        }
    }
    return NULL;
}

// The tuples are cut into tiles, whose offsets stay in the cache between being found and being used. Only where the
// offsets serve more than once are they all found first.
#include "cpu/indexed_step.h"

#include <stdatomic.h>

#include "cpu/live_rows.h"
#include "ops/rules.h"

enum { DENSE, DATA, INDICES, OPERANDS };

#define TILE_TUPLES 1024
// With rows this long, a tile is one row, so that plain indices serve as offsets as they are.
#define LONG_ROW 64
// Threads share a scatter of slices this long by each taking those that go to its own part of the data.
#define LONG_SLICE_BYTES 128

typedef struct indexed_step {
    const fr_node *node;
    cpu_ref data, indices, dense;
    cpu_ref offsets; // of all the tuples, or null
    cpu_slices_fn *scatter;
    cpu_table *table;
    const fr_weight *table_weight;
    cpu_tiling tiling; // over the tuples
    int64_t index_size, index_stride;
    int depth;
    int64_t sizes[FR_MAX_RANK], strides[FR_MAX_RANK]; // of the data's axes that a tuple indexes
    int64_t tuples, repeats, repeat_stride, slice_length, element_size, dense_size, data_elements;
} indexed_step;

typedef struct indexed_call {
    const indexed_step *step;
    atomic_bool has_failed;
    int64_t bad_index, bad_size; // written by the task that sets `has_failed`
} indexed_call;

// Returns offsets from `*base`, or NULL for a bad index. They may be the indices themselves, if `base` is not NULL.
static const int64_t *find_offsets(indexed_call *call, const cpu_context *context, const cpu_tiling *tiling,
                                   const cpu_tile *tile, int64_t *room, int64_t *base) {
    const indexed_step *step = call->step;
    const int64_t first = cpu_tile_offset(tile, tiling, INDICES), own_base = cpu_tile_offset(tile, tiling, DATA);
    cpu_index_tile indices = {.is_wide = step->index_size == sizeof(int64_t),
                              .rows = tile->rows,
                              .columns = tile->columns,
                              .index_row = tiling->rows.strides[INDICES],
                              .index_column = tiling->columns.strides[INDICES],
                              .base = base ? 0 : own_base,
                              .base_row = tiling->rows.strides[DATA],
                              .base_column = tiling->columns.strides[DATA]};
    const int64_t *offsets = room;
    for (int k = 0; k < step->depth; k++, indices.accumulates = true) {
        indices.indices =
            (const char *)cpu_at(context, step->indices) + (first + k * step->index_stride) * step->index_size;
        indices.size = step->sizes[k];
        indices.stride = step->strides[k];
        int64_t bad = 0;
        if (!(offsets = context->target->isa.indexed->resolve(&indices, room, &bad))) {
            if (atomic_exchange(&call->has_failed, true)) return NULL;
            call->bad_index = bad;
            call->bad_size = indices.size;
            return NULL;
        }
        if (offsets != room && (!base || step->depth > 1))
            offsets = memcpy(room, offsets, (size_t)tile->columns * sizeof *room);
    }
    if (base) *base = own_base;
    return offsets;
}

// The slices of tuples `first` to `first + count` - 1, without their offsets.
static cpu_slices slices_at(const indexed_step *step, const cpu_context *context, int64_t base, int64_t first,
                            int64_t count) {
    return (cpu_slices){.data = (char *)cpu_at(context, step->data) + base * step->element_size,
                        .dense = (char *)cpu_at(context, step->dense) + first * step->slice_length * step->dense_size,
                        .count = count,
                        .length = step->slice_length,
                        .element_size = step->element_size};
}

// ---- A tile at a time ----

static void move_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    indexed_call *call = *(indexed_call *const *)params;
    const indexed_step *step = call->step;
    const cpu_tiling *tiling = &step->tiling;
    int64_t room[TILE_TUPLES], base = 0;
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, tiling)) {
        const int64_t *offsets = find_offsets(call, context, tiling, &tile, room, &base);
        if (!offsets) return;
        cpu_slices slices =
            slices_at(step, context, base, cpu_tile_offset(&tile, tiling, DENSE), tile.rows * tile.columns);
        slices.offsets = offsets;
        (step->scatter ? step->scatter : context->target->isa.indexed->gather)(&slices);
    }
}

// An index may come twice, and its updates must then be made in order. So a scatter's threads get whole groups of
// tiles that lie apart in the data, whatever their indices. This returns how many tiles such a group has.
static int64_t tiles_in_order(const cpu_tiling *tiling) {
    const cpu_loop_nest *outer = &tiling->outer;
    int64_t tiles = fr_cpu_tile_count(tiling);
    int level = 0;
    for (; level < outer->rank && outer->loops[level].strides[DATA]; level++) tiles /= outer->loops[level].size;
    if (level < outer->rank || (tiling->rows.size > 1 && !tiling->rows.strides[DATA])) return tiles;
    return fr_ceil_div(tiling->columns.size, tiling->tile_columns);
}

static void scatter_groups(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const int64_t tiles = tiles_in_order(&(*(indexed_call *const *)params)->step->tiling);
    move_tiles(params, context, begin * tiles, end * tiles, thread);
}

// ---- With all the offsets ----

static void resolve_tiles(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    indexed_call *call = *(indexed_call *const *)params;
    const cpu_tiling *tiling = &call->step->tiling;
    int64_t *offsets = cpu_at(context, call->step->offsets);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, tiling, begin);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, tiling)) {
        if (!find_offsets(call, context, tiling, &tile, offsets + cpu_tile_offset(&tile, tiling, DENSE), NULL)) return;
    }
}

static void gather_slices(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const indexed_step *step = params;
    int64_t first = begin % step->tuples;
    for (int64_t repeat = begin / step->tuples; begin < end; repeat++, first = 0) {
        cpu_slices slices =
            slices_at(step, context, repeat * step->repeat_stride, begin, fr_min(step->tuples - first, end - begin));
        slices.offsets = (const int64_t *)cpu_at(context, step->offsets) + first;
        context->target->isa.indexed->gather(&slices);
        begin += slices.count;
    }
}

// Two slices are either the same or apart, so it is enough to look at where each starts.
static void scatter_to_parts(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const indexed_step *step = params;
    const int64_t *offsets = cpu_at(context, step->offsets), part = fr_ceil_div(step->data_elements, context->threads);
    for (int64_t i = 0, first = 0; i <= step->tuples; i++) {
        if (i < step->tuples && offsets[i] >= begin * part && offsets[i] < end * part) continue;
        if (i > first) {
            cpu_slices slices = slices_at(step, context, 0, first, i - first);
            slices.offsets = offsets + first;
            step->scatter(&slices);
        }
        first = i + 1;
    }
}

static fr_status run(const void *params, const cpu_context *context) {
    const indexed_step *step = params;
    const int64_t tiles = fr_cpu_tile_count(&step->tiling),
                  cost = cpu_slice_cost(step->slice_length * step->element_size);
    const int64_t tile_tuples = step->tiling.tile_rows * step->tiling.tile_columns;
    indexed_call call = {step}, *shared = &call;
    if (step->offsets.buffer) {
        fr_cpu_parallel(context, tiles, 4 * tile_tuples * step->depth, resolve_tiles, &shared);
    } else {
        const int64_t group = step->scatter ? tiles_in_order(&step->tiling) : 1;
        fr_cpu_parallel(context, tiles / group, group * tile_tuples * cost, step->scatter ? scatter_groups : move_tiles,
                        &shared);
    }
    if (call.has_failed) return fr_node_context(fr_index_resolve(&call.bad_index, call.bad_size), step->node);
    if (!step->offsets.buffer) return NULL;
    for (int64_t i = 0; step->table && i < step->tuples; i++) {
        const int64_t byte = ((const int64_t *)cpu_at(context, step->offsets))[i] * step->element_size;
        FR_TRY(fr_cpu_table_fetch(step->table, step->table_weight, &byte, 1));
    }
    if (step->scatter)
        fr_cpu_parallel(context, context->threads, step->tuples * cost / context->threads, scatter_to_parts, step);
    else
        fr_cpu_parallel(context, step->repeats * step->tuples, cost, gather_slices, step);
    return NULL;
}

// ---- Lowering ----

static void plan_tiles(cpu_tiling *tiling, const fr_view *data, const cpu_indexing *how) {
    fr_view views[OPERANDS] = {how->indices, how->indices, how->indices};
    for (int i = 0; i < OPERANDS; i++) views[i].shape.rank = how->tuple_rank;
    fr_view_lay_out(&views[DENSE], NULL);
    for (int axis = 0; axis < how->tuple_rank; axis++)
        views[DATA].strides[axis] = how->shared >> axis & 1 ? data->strides[axis] : 0;
    fr_cpu_nest_make(&tiling->outer, views, OPERANDS, NULL, 0);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows = cpu_nest_take_innermost(&tiling->outer);
    tiling->tile_columns = fr_min(tiling->columns.size, TILE_TUPLES);
    tiling->tile_rows =
        tiling->tile_columns >= LONG_ROW ? 1 : fr_min(tiling->rows.size, TILE_TUPLES / tiling->tile_columns);
}

fr_status fr_cpu_indexed_step(cpu_lowering *lowering, const fr_node *node, const fr_view *data, const fr_view *dense,
                              const cpu_indexing *how) {
    const int64_t dense_size = (int64_t)ferrule_dtype_size(dense->dtype);
    indexed_step *step = fr_cpu_add_step(
        lowering, &(cpu_step_info){node, how->scatter ? "scatter" : "gather", run, sizeof *step,
                                   .bytes = 2.0 * (double)(fr_shape_count(&dense->shape) * dense_size)});
    FR_NEED(step);
    *step = (indexed_step){.node = node,
                           .data = fr_cpu_use(lowering, data),
                           .indices = fr_cpu_use(lowering, &how->indices),
                           .dense = fr_cpu_use(lowering, dense),
                           .scatter = how->scatter,
                           .table = how->table,
                           .table_weight = how->table_weight,
                           .index_size = (int64_t)ferrule_dtype_size(how->indices.dtype),
                           .index_stride = how->depth > 1 ? how->indices.strides[how->tuple_rank] : 0,
                           .depth = how->depth,
                           .tuples = fr_shape_span(&how->indices.shape, 0, how->tuple_rank),
                           .repeats = fr_shape_span(&data->shape, 0, how->repeat_rank),
                           .slice_length = fr_shape_span(&data->shape, how->slice_axis, data->shape.rank),
                           .element_size = (int64_t)ferrule_dtype_size(data->dtype),
                           .dense_size = dense_size,
                           .data_elements = fr_shape_count(&data->shape)};
    for (int k = 0; k < how->depth; k++) {
        step->sizes[k] = data->shape.dims[how->axis + k];
        step->strides[k] = data->strides[how->axis + k];
    }
    fr_view_merge(data, 0, how->repeat_rank, &step->repeat_stride);
    plan_tiles(&step->tiling, data, how);
    const bool has_long_slices = step->slice_length * step->element_size >= LONG_SLICE_BYTES;
    if (!how->table && step->repeats == 1 && !has_long_slices) {
        if (!how->scatter && step->slice_length == 1)
            fr_cpu_follow_tiles(lowering, &step->tiling, (const fr_view *[OPERANDS]){[DENSE] = dense});
        return NULL;
    }
    if (!how->scatter) fr_cpu_follow_rows(lowering, dense, &step->repeats);
    return fr_cpu_temporary(lowering, step->tuples * (int64_t)sizeof(int64_t), &step->offsets);
}

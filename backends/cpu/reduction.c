#include "cpu/reduction.h"

#include "base/numbers.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"

// Where many slices go into one total, they are summed in batches of this many, which bounds the rounding error.
#define BATCH_SLICES 64
// The totals that one batch has room for.
#define TILE_COLUMNS 128
#define MIN_CALL_ELEMENTS 256
// The kernel may fold contiguous slices up to this size together, one for each lane of a vector.
#define BRIEF_BYTES 512

enum { SOURCE, TARGET };

// The tiling walks the kept axes, along which the target is contiguous.
typedef struct reduce_step {
    const cpu_reduce_kernels *kernels;
    cpu_reduction kind;
    cpu_ref source, target, partial; // the last has the totals of each part
    cpu_tiling tiling;
    cpu_loop_nest slices; // the outer reduced axes: the slices that go into one total
    cpu_loop along;
    int64_t parts, totals;
    int64_t part_slices, part_length; // a part has some of the slices, or a piece of each
    ferrule_dtype dtype, total_dtype;
    int64_t size, total_size; // of an element of each, in bytes
    int64_t divisor;          // of a mean, or 0
    bool interleaved, wants_index, takes_last;
} reduce_step;

// The reduction that combines partial results.
static cpu_reduction combiner(cpu_reduction kind) {
    return kind == CPU_SUM_OF_SQUARES || kind == CPU_SUM_OF_ABS || kind == CPU_WIDE_SUM ? CPU_SUM : kind;
}

// Reduces one part's slices, from `first` on, into one tile of totals.
static void reduce_slices(const reduce_step *step, cpu_reduced_slices slices, int64_t first, void *totals) {
    const char *source = slices.source;
    int64_t count = fr_min(step->part_slices, fr_cpu_nest_count(&step->slices) - first);
    _Alignas(double) char batch[TILE_COLUMNS * sizeof(double)];
    bool in_batches = count > BATCH_SLICES && slices.count <= TILE_COLUMNS;
    cpu_reduced_slices combined = {combiner(step->kind), step->total_dtype, batch, slices.count, 1, 0, true};
    cpu_cursor cursor;
    fr_cpu_cursor_seek(&cursor, &step->slices, first);
    for (int64_t i = 0; i < count; i++, cpu_cursor_next(&cursor, &step->slices)) {
        slices.source = source + cursor.offsets[SOURCE] * step->size;
        step->kernels->reduce(&slices, in_batches ? i % BATCH_SLICES > 0 : i > 0, in_batches ? batch : totals);
        if (in_batches && ((i + 1) % BATCH_SLICES == 0 || i + 1 == count))
            step->kernels->reduce(&combined, i >= BATCH_SLICES, totals);
    }
}

static void reduce_tile(const reduce_step *step, const cpu_context *context, const cpu_tile *tile, int64_t part) {
    const bool has_pieces = step->part_length < step->along.size;
    const int64_t start = has_pieces ? part * step->part_length : 0;
    int64_t first = cpu_tile_offset(tile, &step->tiling, SOURCE) + start * step->along.strides[SOURCE];
    cpu_reduced_slices slices = {.kind = step->kind,
                                 .dtype = step->dtype,
                                 .source = (const char *)cpu_at(context, step->source) + first * step->size,
                                 .count = tile->columns,
                                 .length = fr_min(step->part_length, step->along.size - start),
                                 .stride = (step->interleaved ? &step->along : &step->tiling.columns)->strides[SOURCE],
                                 .interleaved = step->interleaved};
    int64_t place = part * step->totals + cpu_tile_offset(tile, &step->tiling, TARGET);
    if (step->wants_index) {
        step->kernels->arg_extreme(&slices, step->takes_last, (int64_t *)cpu_at(context, step->target) + place);
        return;
    }
    char *totals = (char *)cpu_at(context, step->parts > 1 ? step->partial : step->target) + place * step->total_size;
    reduce_slices(step, slices, has_pieces ? 0 : part * step->part_slices, totals);
    if (step->divisor != 0 && step->parts == 1)
        step->kernels->divide(step->total_dtype, totals, tile->columns, step->divisor);
}

static void run_tasks(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const reduce_step *step = params;
    int64_t tiles = fr_cpu_tile_count(&step->tiling);
    cpu_tile tile;
    fr_cpu_tile_seek(&tile, &step->tiling, begin % tiles);
    for (int64_t i = begin; i < end; i++, fr_cpu_tile_next(&tile, &step->tiling))
        reduce_tile(step, context, &tile, i / tiles);
}

static fr_status run(const void *params, const cpu_context *context) {
    const reduce_step *step = params;
    int64_t cost =
        step->tiling.tile_columns * step->part_length * step->part_slices * step->size / (int64_t)sizeof(float);
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling) * step->parts, cost, run_tasks, step);
    if (step->parts == 1) return NULL;
    cpu_reduced_slices parts = {combiner(step->kind),
                                step->total_dtype,
                                cpu_at(context, step->partial),
                                step->totals,
                                step->parts,
                                step->totals,
                                true};
    step->kernels->reduce(&parts, false, cpu_at(context, step->target));
    if (step->divisor != 0)
        step->kernels->divide(step->total_dtype, cpu_at(context, step->target), step->totals, step->divisor);
    return NULL;
}

// False if the source is contiguous along neither its innermost reduced axis nor its innermost kept one.
static bool plan_loops(reduce_step *step, const fr_view *source, const fr_view *target, uint32_t axes) {
    fr_view views[] = {[SOURCE] = *source, [TARGET] = fr_view_broadcast(target, &source->shape)};
    fr_order order = fr_view_order(source);
    cpu_tiling *tiling = &step->tiling;
    fr_cpu_nest_make(&tiling->outer, views, 2, &order, axes);
    fr_cpu_nest_make(&step->slices, views, 1, &order, ~axes);
    tiling->columns = cpu_nest_take_innermost(&tiling->outer);
    tiling->rows = (cpu_loop){.size = 1};
    tiling->tile_rows = 1;
    step->along = cpu_nest_take_innermost(&step->slices);
    step->interleaved = tiling->columns.strides[SOURCE] == 1;
    return step->interleaved || step->along.size == 1 || step->along.strides[SOURCE] == 1;
}

static void plan_tasks(const cpu_blocking *blocking, reduce_step *step) {
    cpu_tiling *tiling = &step->tiling;
    int64_t elements = blocking->reduce.tile_elements * fr_ceil_div(sizeof(float), step->size);
    int64_t slices = fr_cpu_nest_count(&step->slices), most = fr_ceil_div(elements, step->along.size * slices);
    // Each call of the kernel takes one of the slices, and should be worth making.
    most = fr_max(most, MIN_CALL_ELEMENTS / step->along.size);
    if (step->interleaved)
        most = fr_round_up(most, TILE_COLUMNS);
    else if (step->along.size * step->size <= BRIEF_BYTES)
        most = fr_round_up(most, CPU_MAX_LANES);
    tiling->tile_columns = fr_min(tiling->columns.size, most);
    int64_t wanted = step->wants_index ? 1 : blocking->reduce.min_tasks / fr_cpu_tile_count(tiling);
    int64_t parts = fr_min(wanted, step->along.size * slices * tiling->tile_columns / elements);
    step->part_slices = slices;
    step->part_length = step->along.size;
    if (parts > slices)
        step->part_length = fr_min(step->along.size, fr_round_up(fr_ceil_div(step->along.size, parts), CPU_MAX_LANES));
    else if (parts > 1)
        step->part_slices = fr_ceil_div(slices, parts);
    step->parts = fr_ceil_div(slices, step->part_slices) * fr_ceil_div(step->along.size, step->part_length);
}

fr_status fr_cpu_new_totals(cpu_lowering *lowering, const fr_view *source, uint32_t axes, ferrule_dtype dtype,
                            fr_view *totals) {
    fr_shape shape = source->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (axes >> axis & 1) shape.dims[axis] = 1;
    fr_order order = fr_view_order(source);
    FR_TRY(fr_cpu_new_view(lowering, dtype, &shape, &order, totals));
    fr_cpu_pack_like(lowering, source, totals);
    return NULL;
}

fr_status fr_cpu_make_reducible(cpu_lowering *lowering, const fr_node *node, uint32_t axes, fr_view *view) {
    reduce_step unused;
    if (plan_loops(&unused, view, view, axes)) return NULL;
    fr_view source = *view;
    FR_TRY(fr_cpu_new_totals(lowering, &source, 0, source.dtype, view));
    return fr_cpu_copy(lowering, node, &source, view);
}

fr_status fr_cpu_add_reduction(cpu_lowering *lowering, const fr_node *node, const fr_view *source, uint32_t axes,
                               const cpu_reduction_settings *settings, fr_view *totals) {
    ferrule_dtype dtype = settings->wants_index ? FERRULE_INT64 : source->dtype;
    if (settings->kind == CPU_WIDE_SUM) dtype = dtype == FERRULE_INT32 ? FERRULE_INT64 : FERRULE_UINT64;
    FR_TRY(fr_cpu_new_totals(lowering, source, axes, dtype, totals));
    reduce_step *step = fr_cpu_add_node_step(lowering, node, "reduce", run, sizeof *step);
    FR_NEED(step);
    *step = (reduce_step){.kind = settings->kind,
                          .divisor = settings->divisor,
                          .wants_index = settings->wants_index,
                          .takes_last = settings->takes_last};
    step->kernels = lowering->target->isa.reduce;
    step->dtype = source->dtype;
    step->total_dtype = dtype;
    step->size = (int64_t)ferrule_dtype_size(source->dtype);
    step->total_size = (int64_t)ferrule_dtype_size(dtype);
    step->source = fr_cpu_use(lowering, source);
    step->target = fr_cpu_use(lowering, totals);
    step->totals = fr_shape_count(&totals->shape);
    plan_loops(step, source, totals, axes);
    plan_tasks(lowering->target->blocking, step);
    if (fr_cpu_follow_tiles(lowering, &step->tiling, (const fr_view *[]){[SOURCE] = NULL, [TARGET] = totals}))
        fr_cpu_follow_rows(lowering, totals, &step->totals);
    if (step->parts == 1) return NULL;
    return fr_cpu_temporary(lowering, step->parts * step->totals * step->total_size, &step->partial);
}

// Reductions over any axes, global pooling, ArgMax, ArgMin, and Einsum of one operand.
#include "cpu/kernels/reduce.h"

#include <math.h>

#include "base/numbers.h"
#include "cpu/converters/converters.h"
#include "cpu/layout.h"
#include "cpu/live_rows.h"
#include "cpu/program.h"
#include "ops/nn/einsum.h"
#include "ops/parameters.h"
#include "ops/rules.h"

// Where many slices go into one total, they are summed in batches of this many, which bounds the rounding error.
#define BATCH_SLICES 64
// The totals that one batch has room for.
#define TILE_COLUMNS 128
// The kernel for ArgMax and ArgMin counts in float32, which is exact below this.
#define MAX_ARG_LENGTH (1 << 24)

enum { SOURCE, TARGET };

// The tiling walks the kept axes, along which the target is contiguous.
typedef struct reduce_step {
    const cpu_reduce_kernels *kernels;
    cpu_reduction kind;
    cpu_ref source, target, partial; // the last has the totals of each part
    cpu_tiling tiling;
    cpu_loop_nest slices; // the outer reduced axes: the slices that go into one total
    cpu_loop along;
    int64_t parts, part_length, totals;
    float divisor; // of a mean, or 0. A reciprocal would not give 1 as the mean of 41 ones.
    bool interleaved, wants_index, takes_last;
} reduce_step;

// The reduction that combines partial results.
static cpu_reduction combiner(cpu_reduction kind) {
    return kind == CPU_SUM_OF_SQUARES || kind == CPU_SUM_OF_ABS ? CPU_SUM : kind;
}

// Reduces all the slices that go into one tile of totals.
static void reduce_slices(const reduce_step *step, cpu_reduced_slices slices, float *totals) {
    const float *source = slices.source;
    int64_t count = fr_cpu_nest_count(&step->slices);
    float batch[TILE_COLUMNS];
    bool in_batches = count > BATCH_SLICES && slices.count <= TILE_COLUMNS;
    cpu_reduced_slices combined = {combiner(step->kind), batch, slices.count, 1, 0, true};
    cpu_cursor cursor;
    fr_cpu_cursor_seek(&cursor, &step->slices, 0);
    for (int64_t i = 0; i < count; i++, cpu_cursor_next(&cursor, &step->slices)) {
        slices.source = source + cursor.offsets[SOURCE];
        step->kernels->reduce(&slices, in_batches ? i % BATCH_SLICES > 0 : i > 0, in_batches ? batch : totals);
        if (in_batches && ((i + 1) % BATCH_SLICES == 0 || i + 1 == count))
            step->kernels->reduce(&combined, i >= BATCH_SLICES, totals);
    }
}

static void reduce_tile(const reduce_step *step, const cpu_context *context, const cpu_tile *tile, int64_t part) {
    const float *source = (const float *)cpu_at(context, step->source) + cpu_tile_offset(tile, &step->tiling, SOURCE) +
                          part * step->part_length * step->along.strides[SOURCE];
    cpu_reduced_slices slices = {.kind = step->kind,
                                 .source = source,
                                 .count = tile->columns,
                                 .length = fr_min(step->part_length, step->along.size - part * step->part_length),
                                 .stride = (step->interleaved ? &step->along : &step->tiling.columns)->strides[SOURCE],
                                 .interleaved = step->interleaved};
    int64_t place = part * step->totals + cpu_tile_offset(tile, &step->tiling, TARGET);
    if (step->wants_index) {
        step->kernels->arg_extreme(&slices, step->takes_last, (int64_t *)cpu_at(context, step->target) + place);
        return;
    }
    float *totals = (float *)cpu_at(context, step->parts > 1 ? step->partial : step->target) + place;
    reduce_slices(step, slices, totals);
    if (step->divisor != 0 && step->parts == 1) step->kernels->divide(totals, tile->columns, step->divisor);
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
    int64_t cost = step->tiling.tile_columns * step->part_length * fr_cpu_nest_count(&step->slices);
    fr_cpu_parallel(context, fr_cpu_tile_count(&step->tiling) * step->parts, cost, run_tasks, step);
    if (step->parts == 1) return NULL;
    cpu_reduced_slices parts = {
        combiner(step->kind), cpu_at(context, step->partial), step->totals, step->parts, step->totals, true};
    step->kernels->reduce(&parts, false, cpu_at(context, step->target));
    if (step->divisor != 0) step->kernels->divide(cpu_at(context, step->target), step->totals, step->divisor);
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
    int64_t slices = fr_cpu_nest_count(&step->slices),
            most = fr_ceil_div(blocking->reduce.tile_elements, step->along.size * slices);
    tiling->tile_columns = fr_min(tiling->columns.size, step->interleaved ? fr_round_up(most, TILE_COLUMNS) : most);
    int64_t wanted = step->wants_index ? 1 : blocking->reduce.min_tasks / fr_cpu_tile_count(tiling);
    int64_t parts = fr_min(wanted, step->along.size * slices * tiling->tile_columns / blocking->reduce.tile_elements);
    step->part_length = fr_round_up(fr_ceil_div(step->along.size, fr_max(parts, 1)), CPU_MAX_LANES);
    step->parts = fr_ceil_div(step->along.size, step->part_length);
    step->part_length = fr_min(step->part_length, step->along.size);
}

// A buffer for the totals, with the source's rank and order.
static fr_status new_totals(cpu_lowering *lowering, const fr_view *source, uint32_t axes, ferrule_dtype dtype,
                            fr_view *totals) {
    fr_shape shape = source->shape;
    for (int axis = 0; axis < shape.rank; axis++)
        if (axes >> axis & 1) shape.dims[axis] = 1;
    fr_order order = fr_view_order(source);
    FR_TRY(fr_cpu_new_view(lowering, dtype, &shape, &order, totals));
    fr_cpu_pack_like(lowering, source, totals);
    return NULL;
}

// Replaces the view with a dense copy if the kernels cannot walk it.
static fr_status make_reducible(cpu_lowering *lowering, const fr_node *node, uint32_t axes, fr_view *view) {
    reduce_step unused;
    if (plan_loops(&unused, view, view, axes)) return NULL;
    fr_view source = *view;
    FR_TRY(new_totals(lowering, &source, 0, FERRULE_FLOAT32, view));
    return fr_cpu_copy(lowering, node, &source, view);
}

static fr_status add_reduction(cpu_lowering *lowering, const fr_node *node, const fr_view *source, uint32_t axes,
                               const reduce_step *settings, fr_view *totals) {
    FR_TRY(new_totals(lowering, source, axes, settings->wants_index ? FERRULE_INT64 : FERRULE_FLOAT32, totals));
    reduce_step *step = fr_cpu_add_node_step(lowering, node, "reduce", run, sizeof *step);
    FR_NEED(step);
    *step = *settings;
    step->kernels = lowering->target->isa.reduce;
    step->source = fr_cpu_use(lowering, source);
    step->target = fr_cpu_use(lowering, totals);
    step->totals = fr_shape_count(&totals->shape);
    plan_loops(step, source, totals, axes);
    plan_tasks(lowering->target->blocking, step);
    if (fr_cpu_follow_tiles(lowering, &step->tiling, (const fr_view *[]){[SOURCE] = NULL, [TARGET] = totals}))
        fr_cpu_follow_rows(lowering, totals, &step->totals);
    if (step->parts == 1) return NULL;
    return fr_cpu_temporary(lowering, step->parts * step->totals * (int64_t)sizeof(float), &step->partial);
}

// Adds the program as a step that stores `value` in a new buffer, which is laid out as `like` is.
static fr_status store_program(cpu_lowering *lowering, const fr_node *node, cpu_program *program, int value,
                               const fr_view *like, fr_view *result) {
    FR_TRY(new_totals(lowering, like, 0, FERRULE_FLOAT32, result));
    fr_cpu_program_output(program, value, result);
    return fr_cpu_program_add_step(lowering, node, "elementwise", program);
}

// The greatest term, or 0 if that is not finite.
static int finite_shift(cpu_program *program, const fr_view *greatest) {
    int value = fr_cpu_program_input(program, greatest), size = cpu_program_unary(program, CPU_OP_ABS, value);
    int is_finite = cpu_program_binary(program, CPU_OP_LESS, size, fr_cpu_program_constant(program, INFINITY));
    return cpu_program_ternary(program, CPU_OP_SELECT, is_finite, value, fr_cpu_program_constant(program, 0));
}

static fr_status add_log_sum_exp(cpu_lowering *lowering, const fr_node *node, const fr_view *source, uint32_t axes,
                                 fr_view *result) {
    fr_view greatest, powers, sums;
    cpu_program program;
    FR_TRY(add_reduction(lowering, node, source, axes, &(reduce_step){.kind = CPU_MAX}, &greatest));
    fr_cpu_program_start(&program, &source->shape);
    int x = fr_cpu_program_input(&program, source);
    int shifted = cpu_program_binary(&program, CPU_OP_SUBTRACT, x, finite_shift(&program, &greatest));
    FR_TRY(store_program(lowering, node, &program, cpu_program_unary(&program, CPU_OP_Exp, shifted), source, &powers));
    FR_TRY(add_reduction(lowering, node, &powers, axes, &(reduce_step){.kind = CPU_SUM}, &sums));
    fr_cpu_program_start(&program, &sums.shape);
    int logarithm = cpu_program_unary(&program, CPU_OP_Log, fr_cpu_program_input(&program, &sums));
    return store_program(lowering, node, &program,
                         cpu_program_binary(&program, CPU_OP_ADD, logarithm, finite_shift(&program, &greatest)), &sums,
                         result);
}

typedef struct reduce_rule {
    fr_opcode op;
    cpu_reduction kind;
    enum { THEN_NOTHING, THEN_AVERAGE, THEN_ROOT, THEN_LOG, THEN_INDEX } then;
} reduce_rule;

static const reduce_rule rules[] = {
    {OP_GlobalAveragePool, CPU_SUM, THEN_AVERAGE},
    {OP_GlobalMaxPool, CPU_MAX},
    {OP_ReduceMean, CPU_SUM, THEN_AVERAGE},
    {OP_ReduceSum, CPU_SUM},
    {OP_ReduceMax, CPU_MAX},
    {OP_ReduceMin, CPU_MIN},
    {OP_ReduceProd, CPU_PRODUCT},
    {OP_ReduceL1, CPU_SUM_OF_ABS},
    {OP_ReduceL2, CPU_SUM_OF_SQUARES, THEN_ROOT},
    {OP_ReduceSumSquare, CPU_SUM_OF_SQUARES},
    {OP_ReduceLogSum, CPU_SUM, THEN_LOG},
    {OP_ArgMax, CPU_MAX, THEN_INDEX},
    {OP_ArgMin, CPU_MIN, THEN_INDEX},
};

static fr_status add_by_rule(cpu_lowering *lowering, const fr_node *node, const fr_view *source, uint32_t axes,
                             fr_view *result) {
    const reduce_rule *rule = rules;
    while (!fr_node_is(node, rule->op)) rule++;
    double terms = (double)fr_shape_count(&source->shape) / (double)fr_shape_count(&node->outputs[0]->shape);
    reduce_step settings = {.kind = rule->kind,
                            .divisor = rule->then == THEN_AVERAGE ? (float)terms : 0,
                            .wants_index = rule->then == THEN_INDEX,
                            .takes_last = ferrule_node_int(node, "select_last_index", 0)};
    FR_TRY(add_reduction(lowering, node, source, axes, &settings, result));
    if (rule->then != THEN_ROOT && rule->then != THEN_LOG) return NULL;
    fr_view totals = *result;
    cpu_program program;
    fr_cpu_program_start(&program, &totals.shape);
    int value = cpu_program_unary(&program, rule->then == THEN_ROOT ? CPU_OP_Sqrt : CPU_OP_Log,
                                  fr_cpu_program_input(&program, &totals));
    return store_program(lowering, node, &program, value, &totals, result);
}

static fr_status convert(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    const fr_edge *x = node->inputs[0], *y = node->outputs[0];
    // Models reduce integers only to count a mask or find a length. That is too little work to need a kernel, or to end
    // a segment for.
    if (x->type.dtype != FERRULE_FLOAT32) return fr_cpu_generic_step(lowering, node);
    uint32_t axes = (1U << x->shape.rank) - (1U << 2); // global pooling reduces all but the batch and the channels
    fr_edge_call call;
    if (!fr_node_is(node, OP_GlobalAveragePool) && !fr_node_is(node, OP_GlobalMaxPool))
        FR_TRY(fr_reduced_axes_of(fr_call_from_edges(&call, node), &axes));
    if (y->type.dtype == FERRULE_INT64 && fr_shape_count(&x->shape) / fr_shape_count(&y->shape) >= MAX_ARG_LENGTH)
        return fr_cpu_generic_step(lowering, node);

    fr_view source, result;
    FR_TRY(fr_cpu_view(lowering, x, &source));
    FR_TRY(make_reducible(lowering, node, axes, &source));
    if (fr_node_is(node, OP_ReduceLogSumExp))
        FR_TRY(add_log_sum_exp(lowering, node, &source, axes, &result));
    else
        FR_TRY(add_by_rule(lowering, node, &source, axes, &result));
    fr_cpu_bind(lowering, y, &result);
    return NULL;
}

// Einsum of one operand is a view, with the output's labels first, and then a sum over the others.
static fr_status convert_einsum(void *builder, const fr_node *node) {
    cpu_lowering *lowering = builder;
    if (node->input_count > 1) return fr_cpu_generic_step(lowering, node);
    fr_edge_call call;
    fr_einsum einsum;
    fr_view input;
    FR_TRY(fr_einsum_of(fr_call_from_edges(&call, node), &einsum));
    FR_TRY(fr_cpu_view(lowering, node->inputs[0], &input));
    fr_einsum_term *labelled = &einsum.output;
    fr_view view = {input.dtype, node->outputs[0]->shape, .buffer = input.buffer, .offset = input.offset};
    for (int axis = 0; axis < input.shape.rank; axis++) {
        uint8_t label = einsum.operands[0].labels[axis];
        if (input.shape.dims[axis] == 1) continue;
        int place = 0;
        while (place < view.shape.rank && labelled->labels[place] != label) place++;
        if (place == view.shape.rank) {
            labelled->labels[place] = label;
            view.shape.dims[view.shape.rank++] = input.shape.dims[axis];
        }
        view.strides[place] += input.strides[axis];
    }
    uint32_t summed = (1U << view.shape.rank) - (1U << labelled->rank);
    fr_view result = view;
    if (summed) FR_TRY(make_reducible(lowering, node, summed, &view));
    if (summed) FR_TRY(add_reduction(lowering, node, &view, summed, &(reduce_step){.kind = CPU_SUM}, &result));
    fr_cpu_bind(lowering, node->outputs[0], &result);
    return NULL;
}

CPU_CONVERTER(einsum, FR_OPS(Einsum), CPU_FLOATS, convert_einsum);
CPU_CONVERTER(reduce,
              FR_OPS(ReduceSum, ReduceMean, ReduceMax, ReduceMin, ReduceProd, ReduceL1, ReduceL2, ReduceSumSquare,
                     ReduceLogSum, ReduceLogSumExp, ArgMax, ArgMin, GlobalAveragePool, GlobalMaxPool),
              CPU_FLOATS | FR_INDICES, convert);

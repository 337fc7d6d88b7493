// Reductions, and the cumulative operators.
#include "graph/element.h"
#include "ops/arithmetic.h"
#include "ops/loops.h"
#include "ops/parameters.h"
#include "ops/row_rules.h"
#include "ops/rules.h"

typedef enum reduction { SUM, MEAN, PRODUCT, MAXIMUM, MINIMUM, L1, SUM_SQUARE, L2, LOG_SUM, LOG_SUM_EXP } reduction;

// The totals of a result this small stay on the stack, so that shape arithmetic allocates nothing.
#define FEW_TOTALS 32

static fr_operation operation_of(reduction kind) {
    return kind == PRODUCT ? FR_MUL : kind == MAXIMUM ? FR_MAX : kind == MINIMUM ? FR_MIN : FR_ADD;
}

fr_status fr_reduced_axes_of(const fr_call *call, uint32_t *axes) {
    const fr_node *node = call->node;
    int rank = call->in[0]->shape.rank;
    fr_int_list list = {true, 1, {ferrule_node_int(node, "axis", 0)}};
    if (!fr_node_is(node, OP_ArgMax) && !fr_node_is(node, OP_ArgMin)) FR_TRY(fr_call_ints(call, "axes", 1, &list));
    *axes = list.count > 0 || ferrule_node_int(node, "noop_with_empty_axes", 0) ? 0 : (1u << rank) - 1;
    for (int i = 0; i < list.count; i++) {
        int axis = 0;
        FR_TRY(fr_axis_resolve(list.items[i], rank, &axis));
        *axes |= 1u << axis;
    }
    return NULL;
}

static fr_shape reduced_shape(const fr_shape *input, uint32_t axes, bool keeps_axes) {
    fr_shape shape = {0};
    for (int axis = 0; axis < input->rank; axis++) {
        if (!(axes >> axis & 1))
            shape.dims[shape.rank++] = input->dims[axis];
        else if (keeps_axes)
            shape.dims[shape.rank++] = 1;
    }
    return shape;
}

static fr_status reduce_types(fr_node *node, fr_arena *arena) {
    bool orders = node->op->variant == MAXIMUM || node->op->variant == MINIMUM;
    FR_TRY(fr_expect_dtype(node, 0, orders ? FR_NUMBERS | FR_BOOLS : FR_NUMBERS));
    return fr_types_data_and_indices(node, arena);
}

static fr_status reduce_shapes(fr_call *call) {
    uint32_t axes = 0;
    FR_TRY(fr_reduced_axes_of(call, &axes));
    call->out[0].shape = reduced_shape(&call->in[0]->shape, axes, ferrule_node_int(call->node, "keepdims", 1));
    return NULL;
}

static double reduce_flops(const fr_call *call) {
    return (double)fr_shape_count(&call->in[0]->shape);
}

// ---- Reduce ----

typedef struct reducing {
    const fr_tensor *input;
    int64_t strides[1][FR_MAX_RANK]; // from a place in the input to its total
    int64_t total_count, terms;      // `terms` go into each total
} reducing;

// log(exp(a) + exp(b)), which neither overflows nor loses a term that is tiny beside the other.
static double log_add_exp(double a, double b) {
    if (a == b) return a + M_LN2; // equal infinities would give NaN below
    return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

static void total_reals(reducing *work, reduction kind, double *totals) {
    fr_operation operation = operation_of(kind);
    double neutral = kind == PRODUCT                          ? 1
                     : kind == MAXIMUM || kind == LOG_SUM_EXP ? -INFINITY
                     : kind == MINIMUM                        ? INFINITY
                                                              : 0;
    for (int64_t i = 0; i < work->total_count; i++) totals[i] = neutral;
    fr_walk walk;
    for (fr_walk_start(&walk, &work->input->shape, work->strides, 1, FR_RUN); walk.length > 0; fr_walk_next(&walk)) {
        double terms[FR_RUN];
        fr_load_reals(work->input, walk.position, 1, walk.length, terms);
        for (int64_t i = 0, at = walk.offset[0]; i < walk.length; i++, at += walk.step[0]) {
            double term = terms[i];
            if (kind == L1)
                term = fabs(term);
            else if (kind == SUM_SQUARE || kind == L2)
                term *= term;
            totals[at] =
                kind == LOG_SUM_EXP ? log_add_exp(totals[at], term) : fr_combine_reals(operation, totals[at], term);
        }
    }
}

static fr_status reduce_reals(fr_call *call, reducing *work, reduction kind) {
    double few[FEW_TOTALS], *totals = few;
    size_t count = (size_t)work->total_count;
    if (count > FEW_TOTALS) FR_NEED(totals = fr_arena_alloc(call->scratch, count, sizeof *totals));
    total_reals(work, kind, totals);
    for (size_t i = 0; i < count; i++) {
        if (kind == MEAN)
            totals[i] /= (double)work->terms;
        else if (kind == L2)
            totals[i] = sqrt(totals[i]);
        else if (kind == LOG_SUM)
            totals[i] = log(totals[i]);
    }
    fr_store_reals(&call->out[0], 0, work->total_count, totals);
    return NULL;
}

static int64_t neutral_int(reduction kind, ferrule_dtype dtype) {
    if (kind != MAXIMUM && kind != MINIMUM) return kind == PRODUCT;
    if (dtype == FERRULE_BOOL) return kind == MINIMUM;
    bool is_signed = fr_dtype_is_signed(dtype);
    int64_t highest = (int64_t)(UINT64_MAX >> (64 - fr_dtype_bits(dtype) + is_signed));
    return kind == MINIMUM ? highest : is_signed ? -highest - 1 : 0;
}

static fr_status reduce_ints(fr_call *call, reducing *work, reduction kind) {
    int64_t few[FEW_TOTALS], *totals = few, count = work->total_count, neutral = neutral_int(kind, work->input->dtype);
    if (count > FEW_TOTALS) FR_NEED(totals = fr_arena_alloc(call->scratch, (size_t)count, sizeof *totals));
    for (int64_t i = 0; i < count; i++) totals[i] = neutral;
    fr_operation operation = operation_of(kind);
    bool is_unsigned = work->input->dtype == FERRULE_UINT64;
    fr_walk walk;
    for (fr_walk_start(&walk, &work->input->shape, work->strides, 1, FR_RUN); walk.length > 0; fr_walk_next(&walk)) {
        int64_t terms[FR_RUN];
        fr_load_ints(work->input, walk.position, 1, walk.length, terms);
        for (int64_t i = 0, at = walk.offset[0]; i < walk.length; i++, at += walk.step[0]) {
            int64_t term = terms[i];
            if (kind == L1 && fr_int_less(term, 0, is_unsigned)) term = fr_combine_ints(FR_SUB, 0, term, false);
            if (kind == SUM_SQUARE) term = fr_combine_ints(FR_MUL, term, term, false);
            totals[at] = fr_combine_ints(operation, totals[at], term, is_unsigned);
        }
    }
    for (int64_t i = 0; i < count && kind == MEAN; i++)
        totals[i] = fr_int_quotient(totals[i], work->terms, is_unsigned);
    fr_store_ints(&call->out[0], 0, count, totals);
    return NULL;
}

static fr_status reduce_evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0];
    uint32_t axes = 0;
    FR_TRY(fr_reduced_axes_of(call, &axes));
    fr_shape kept = reduced_shape(&input->shape, axes, true);
    reducing work = {.input = input, .total_count = fr_shape_count(&kept)};
    work.terms = fr_shape_count(&input->shape) / work.total_count;
    fr_broadcast_strides(&kept, &input->shape, work.strides[0]);
    reduction kind = (reduction)call->node->op->variant;
    bool real = fr_dtype_is_float(input->dtype) || kind == L2 || kind == LOG_SUM || kind == LOG_SUM_EXP;
    return real ? reduce_reals(call, &work, kind) : reduce_ints(call, &work, kind);
}

// ---- ArgMax and ArgMin ----

static fr_status arg_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_INT64);
    return fr_expect_dtype(node, 0, FR_NUMBERS);
}

// ArgMax and ArgMin both choose a NaN over any number.
static int64_t find_extreme(const fr_tensor *input, int64_t first, fr_around around, bool largest, bool takes_last) {
    bool real = fr_dtype_is_float(input->dtype);
    uint64_t best = 0, keys[FR_RUN];
    int64_t found = 0;
    for (int64_t start = 0; start < around.size; start += FR_RUN) {
        int64_t length = fr_min(FR_RUN, around.size - start);
        fr_load_order_keys(input, first + start * around.inner, around.inner, length, keys);
        for (int64_t i = 0; i < length; i++) {
            uint64_t key = largest || (real && keys[i] == FR_NAN_KEY) ? keys[i] : ~keys[i];
            if (key < best || (key == best && !takes_last)) continue;
            best = key;
            found = start + i;
        }
    }
    return found;
}

static fr_status arg_evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0];
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, 0, input->shape.rank, &axis));
    fr_around around = fr_around_axis(&input->shape, axis);
    FR_CHECK_INPUT(around.size > 0, "axis %d of shape %s is empty", axis, fr_shape_text(&input->shape).chars);
    bool largest = call->node->op->variant == MAXIMUM,
         takes_last = ferrule_node_int(call->node, "select_last_index", 0);
    int64_t *found = call->out[0].data;
    for (int64_t outer = 0; outer < around.outer; outer++) {
        for (int64_t inner = 0; inner < around.inner; inner++) {
            *found++ = find_extreme(input, outer * around.size * around.inner + inner, around, largest, takes_last);
        }
    }
    return NULL;
}

// ---- CumSum, CumProd and LogCumSumExp ----

static void accumulate_line(const fr_call *call, int64_t at, int64_t step, int64_t count, bool exclusive) {
    const fr_tensor *input = call->in[0], *output = &call->out[0];
    reduction kind = (reduction)call->node->op->variant;
    fr_operation operation = operation_of(kind);
    if (fr_dtype_is_float(input->dtype)) {
        double total = kind == LOG_SUM_EXP ? -INFINITY : (double)(kind == PRODUCT);
        for (int64_t i = 0; i < count; i++, at += step) {
            double term = fr_get_real(input, at);
            double next = kind == LOG_SUM_EXP ? log_add_exp(total, term) : fr_combine_reals(operation, total, term);
            fr_set_real(output, at, exclusive ? total : next);
            total = next;
        }
        return;
    }
    int64_t total = operation == FR_MUL;
    for (int64_t i = 0; i < count; i++, at += step) {
        int64_t next = fr_combine_ints(operation, total, fr_get_int(input, at), false);
        fr_set_int(output, at, exclusive ? total : next);
        total = next;
    }
}

static fr_status cumulative_evaluate(fr_call *call) {
    int64_t given_axis = ferrule_node_int(call->node, "axis", 0);
    int axis = 0;
    FR_TRY(fr_call_int(call, 1, &given_axis));
    FR_TRY(fr_axis_resolve(given_axis, call->in[0]->shape.rank, &axis));
    fr_around around = fr_around_axis(&call->in[0]->shape, axis);
    bool exclusive = ferrule_node_int(call->node, "exclusive", 0), reverse = ferrule_node_int(call->node, "reverse", 0);
    for (int64_t outer = 0; outer < around.outer; outer++) {
        int64_t first = (outer * around.size + (reverse ? around.size - 1 : 0)) * around.inner;
        for (int64_t inner = 0; inner < around.inner; inner++) {
            accumulate_line(call, first + inner, reverse ? -around.inner : around.inner, around.size, exclusive);
        }
    }
    return NULL;
}

static uint32_t accumulated_axis(const fr_call *call) {
    const fr_tensor *input = call->in[1];
    if (!input->data || fr_shape_count(&input->shape) != 1) return UINT32_MAX;
    int64_t axis = fr_get_int(input, 0);
    return fr_only_axis(axis < 0 ? axis + call->in[0]->shape.rank : axis);
}

// At opset `moved`, the axes went from an attribute to an input.
#define REDUCE(kind, moved)                                                                                          \
    FR_INPUTS(1, 2), .shape_inputs = FR_INPUT(1), .variant = (kind), .types = reduce_types, .shapes = reduce_shapes, \
                     .evaluate = reduce_evaluate, .flops = reduce_flops, .rows = fr_rows_reduce,                     \
                     FR_ATTRIBUTES({"axes", ATTR_INTS, .until = (moved)}, {"keepdims", ATTR_SWITCH},                 \
                                   {"noop_with_empty_axes", ATTR_SWITCH, .since = (moved)}),                         \
                     FR_HISTORY({moved, FR_REDEFINED, .old_max_inputs = 1})
#define ARG(kind)                                                                                                      \
    FR_INPUTS(1, 1),                                                                                                   \
        .variant = (kind), .types = arg_types, .shapes = reduce_shapes, .evaluate = arg_evaluate,                      \
        .flops = reduce_flops, .rows = fr_rows_reduce,                                                                 \
        FR_ATTRIBUTES({"axis", ATTR_INT}, {"keepdims", ATTR_SWITCH}, {"select_last_index", ATTR_SWITCH, .since = 12}), \
        FR_HISTORY({11, FR_EXTENDED})
#define CUMULATIVE(kind)                                                                       \
    FR_INPUTS(2, 2), .variant = (kind), .types = reduce_types, .shapes = fr_shapes_like_input, \
                     .evaluate = cumulative_evaluate,                                          \
                     FR_ATTRIBUTES({"exclusive", ATTR_SWITCH}, {"reverse", ATTR_SWITCH})

FR_OPERATOR(ReduceSum, 1, REDUCE(SUM, 13));
FR_OPERATOR(ReduceMean, 1, REDUCE(MEAN, 18));
FR_OPERATOR(ReduceProd, 1, REDUCE(PRODUCT, 18));
FR_OPERATOR(ReduceMax, 1, REDUCE(MAXIMUM, 18));
FR_OPERATOR(ReduceMin, 1, REDUCE(MINIMUM, 18));
FR_OPERATOR(ReduceL1, 1, REDUCE(L1, 18));
FR_OPERATOR(ReduceL2, 1, REDUCE(L2, 18));
FR_OPERATOR(ReduceSumSquare, 1, REDUCE(SUM_SQUARE, 18));
FR_OPERATOR(ReduceLogSum, 1, REDUCE(LOG_SUM, 18));
FR_OPERATOR(ReduceLogSumExp, 1, REDUCE(LOG_SUM_EXP, 18));
FR_OPERATOR(ArgMax, 1, ARG(MAXIMUM));
FR_OPERATOR(ArgMin, 1, ARG(MINIMUM));
FR_OPERATOR(CumSum, 11, CUMULATIVE(SUM), .mixed_axes = accumulated_axis);
FR_OPERATOR(CumProd, 26, CUMULATIVE(PRODUCT));
FR_OPERATOR(LogCumSumExp, 29, FR_INPUTS(1, 1), .variant = LOG_SUM_EXP, .types = fr_types_all_floats,
            .shapes = fr_shapes_like_input, .evaluate = cumulative_evaluate, .mixed_axes = fr_mixes_axis_or_first,
            FR_ATTRIBUTES({"axis", ATTR_INT}));

// Element-wise operators between DequantizeLinear and QuantizeLinear with one scale each, as QLinearAdd and its kin
// expand to. A sum or a product is one pass over the bytes, and a function of one tensor is a table of 256 results.
#include "cpu/kernels/levels.h"

#include <math.h>

#include "base/numbers.h"
#include "cpu/converters/quantisers.h"
#include "cpu/kernels/integer.h"
#include "cpu/layout.h"
#include "ops/op.h"
#include "rewrites/patterns.h"

#define PIECE_BYTES 4096
#define MAX_CHAIN 8             // nodes in a table's function, with its two quantisers
#define MAX_CHAIN_INPUTS 4      // of each
#define MIN_LOOKED_UP (1 << 14) // fewer elements do not repay making the table
#define MAX_UNROUNDED 0x1p21    // the kernel rounds no larger number

typedef struct levels_step {
    cpu_level_arithmetic arithmetic;
    const uint8_t *table; // takes its place if not NULL
    cpu_ref a, b, result;
    int64_t count;
} levels_step;

static void run_pieces(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    (void)thread;
    const levels_step *step = params;
    const int64_t first = begin * PIECE_BYTES, count = fr_min(end * PIECE_BYTES, step->count) - first;
    const uint8_t *a = (const uint8_t *)cpu_at(context, step->a) + first, *b = cpu_at(context, step->b);
    uint8_t *result = (uint8_t *)cpu_at(context, step->result) + first;
    if (step->table)
        context->target->isa.levels->look_up(step->table, a, result, count);
    else
        context->target->isa.levels->combine(&step->arithmetic, a, b + first, result, count);
}

static fr_status run_levels(const void *params, const cpu_context *context) {
    const levels_step *step = params;
    fr_cpu_parallel(context, fr_ceil_div(step->count, PIECE_BYTES), PIECE_BYTES, run_pieces, step);
    return NULL;
}

// `b` may be NULL. The views are dense, in one order, which the result gets too.
static fr_status add_step(cpu_lowering *lowering, const fr_node *quantiser, const fr_view *a, const fr_view *b,
                          levels_step made) {
    const fr_order order = fr_view_order(a);
    fr_view result;
    FR_TRY(fr_cpu_output(lowering, quantiser->outputs[0], &order, &result));
    made.count = fr_shape_count(&result.shape);
    levels_step *step =
        fr_cpu_add_step(lowering, &(cpu_step_info){quantiser, b ? "int8 arithmetic" : "int8 table", run_levels,
                                                   sizeof *step, (double)made.count, (b ? 3 : 2) * (double)made.count});
    FR_NEED(step);
    *step = made;
    step->a = fr_cpu_use(lowering, a);
    if (b) step->b = fr_cpu_use(lowering, b);
    step->result = fr_cpu_use(lowering, &result);
    return NULL;
}

// ---- Matching ----

static fr_status match_per_tensor(cpu_lowering *lowering, const fr_node *node, fr_opcode op, cpu_quantiser *q) {
    FR_TRY(fr_cpu_match_quantiser(lowering, node, op, 1, q));
    if (q->node && fr_shape_count(&node->inputs[1]->shape) != 1) q->node = NULL;
    return NULL;
}

// Clears q->node unless it is a DequantizeLinear of bytes that are in memory already, with no gaps.
static fr_status match_source(cpu_lowering *lowering, const fr_node *node, cpu_quantiser *q, fr_view *bytes) {
    FR_TRY(match_per_tensor(lowering, node, OP_DequantizeLinear, q));
    if (!q->node) return NULL;
    const fr_edge *edge = node->inputs[0];
    q->node = NULL;
    if (edge->weight || edge->token_set || !fr_cpu_is_ready(lowering, edge)) return NULL;
    FR_TRY(fr_cpu_bound_view(lowering, edge, bytes));
    if (!fr_view_reshape(bytes, &edge->shape, bytes)) return NULL;
    const fr_order order = fr_view_order(bytes);
    if (fr_view_is_dense(bytes, &order)) q->node = node;
    return NULL;
}

static cpu_levels levels_of(const cpu_quantiser *q) {
    const uint8_t flip = q->is_signed ? CPU_SIGN_BIT : 0;
    return (cpu_levels){cpu_scale_at(q, 0), (uint8_t)(q->zero + flip), flip};
}

// `largest` bounds the magnitude of the quotient.
static cpu_fixed_sum fixed_sum_of(const cpu_level_arithmetic *how, float largest) {
    const int bits = 29 - ilogbf(largest + 1);
    const uint32_t a = (uint32_t)lrint(ldexp((double)how->a.scale / how->result.scale, bits));
    const uint32_t b = (uint32_t)lrint(ldexp((double)how->b.scale / how->result.scale, bits));
    return (cpu_fixed_sum){{a, b}, (1u << (bits - 1)) - CPU_FIXED_SUM_ERROR - a * how->a.zero - b * how->b.zero, bits};
}

static fr_status fuse_arithmetic(cpu_lowering *lowering, const cpu_quantiser *a, const fr_view *a_bytes,
                                 const fr_node *node, bool *fused) {
    const fr_edge *own = a->node->outputs[0], *other = node->inputs[node->inputs[0] == own];
    if (other == own || fr_cpu_sole_reader(lowering, other) != node || fr_cpu_is_ready(lowering, other) ||
        fr_cpu_is_absorbed(lowering, other->producer) || !fr_shape_equal(&own->shape, &other->shape))
        return NULL;
    cpu_quantiser b, result;
    fr_view b_bytes;
    FR_TRY(match_source(lowering, other->producer, &b, &b_bytes));
    FR_TRY(match_per_tensor(lowering, fr_cpu_sole_reader(lowering, node->outputs[0]), OP_QuantizeLinear, &result));
    const fr_order order = fr_view_order(a_bytes);
    if (!b.node || !result.node || !fr_view_is_dense(&b_bytes, &order)) return NULL;
    cpu_level_arithmetic how = {levels_of(a), levels_of(&b), levels_of(&result), fr_node_is(node, OP_Mul)};
    const float x = UINT8_MAX * how.a.scale, y = UINT8_MAX * how.b.scale;
    const float largest = (how.multiplies ? x * y : x + y) / how.result.scale;
    if (!(largest < MAX_UNROUNDED)) return NULL;
    if (!how.multiplies) how.fixed = fixed_sum_of(&how, largest);
    fr_cpu_absorb(lowering, b.node);
    fr_cpu_absorb(lowering, node);
    fr_cpu_absorb(lowering, result.node);
    *fused = true;
    return add_step(lowering, result.node, a_bytes, &b_bytes, (levels_step){how});
}

// Whether the node is an element-wise function of its first input, and of constants with one element.
static bool is_function(const fr_node *node, const fr_edge *input) {
    if (!node || !node->op || !node->op->evaluate || node->op->flags & FR_OP_NEVER_FOLDED || node->output_count != 1 ||
        node->input_count > MAX_CHAIN_INPUTS || node->inputs[0] != input)
        return false;
    for (int i = 1; i < node->input_count; i++)
        if (node->inputs[i] && (!node->inputs[i]->weight || fr_shape_count(&node->inputs[i]->shape) != 1)) return false;
    const bool is_elementwise = node->op->flags & FR_OP_ELEMENTWISE && node->outputs[0]->type.dtype == FERRULE_FLOAT32;
    return (is_elementwise || fr_node_is(node, OP_QuantizeLinear)) &&
           fr_shape_equal(&node->outputs[0]->shape, &input->shape);
}

// Replaces `value` by the node's result on it.
static fr_status apply(const fr_node *node, ferrule_value **value) {
    ferrule_value *inputs[MAX_CHAIN_INPUTS] = {*value};
    fr_status status = NULL;
    *value = NULL;
    for (int i = 1; !status && i < node->input_count; i++)
        if (node->inputs[i]) status = ferrule_weight_load(node->inputs[i]->weight, &inputs[i]);
    if (!status) status = fr_node_evaluate(node, inputs, value);
    for (int i = 0; i < node->input_count; i++) ferrule_value_release(inputs[i]);
    return status;
}

static fr_status fuse_table(cpu_lowering *lowering, const fr_node *first, const fr_view *bytes, bool *fused) {
    if (fr_shape_count(&bytes->shape) < MIN_LOOKED_UP || first->input_count > MAX_CHAIN_INPUTS) return NULL;
    const fr_node *chain[MAX_CHAIN] = {first};
    int count = 1;
    for (; !fr_node_is(chain[count - 1], OP_QuantizeLinear); count++) {
        const fr_edge *edge = chain[count - 1]->outputs[0];
        const fr_node *reader = fr_cpu_sole_reader(lowering, edge);
        if (count == MAX_CHAIN || !is_function(reader, edge)) return NULL;
        chain[count] = reader;
    }
    cpu_quantiser result;
    FR_TRY(match_per_tensor(lowering, chain[count - 1], OP_QuantizeLinear, &result));
    if (!result.node) return NULL;

    enum { ENTRIES = UINT8_MAX + 1 };
    uint8_t *table = fr_arena_alloc(lowering->arena, ENTRIES, 1);
    FR_NEED(table);
    for (int i = 0; i < ENTRIES; i++) table[i] = (uint8_t)i;
    fr_shape shape = bytes->shape; // of the same rank, which attributes and constants may rely on
    for (int axis = 0; axis < shape.rank; axis++) shape.dims[axis] = axis + 1 < shape.rank ? 1 : ENTRIES;
    ferrule_value *value;
    FR_TRY(fr_value_from_tensor(&(fr_tensor){bytes->dtype, shape, table}, &value));
    for (int i = 0; i < count; i++) FR_TRY(apply(chain[i], &value));
    memcpy(table, value->tensor.data, ENTRIES);
    ferrule_value_release(value);
    for (int i = 1; i < count; i++) fr_cpu_absorb(lowering, chain[i]);
    *fused = true;
    return add_step(lowering, result.node, bytes, NULL, (levels_step){.table = table});
}

fr_status fr_cpu_fuse_levels(cpu_lowering *lowering, const fr_node *node, bool *fused) {
    const fr_node *reader = fr_cpu_sole_reader(lowering, node->outputs[0]);
    cpu_quantiser from;
    fr_view bytes;
    if (!reader || ferrule_node_int(node, "block_size", 0)) return NULL;
    FR_TRY(match_source(lowering, node, &from, &bytes));
    if (!from.node) return NULL;
    if (fr_is_plain(reader, OP_Add) || fr_is_plain(reader, OP_Mul))
        FR_TRY(fuse_arithmetic(lowering, &from, &bytes, reader, fused));
    return *fused ? NULL : fuse_table(lowering, node, &bytes, fused);
}

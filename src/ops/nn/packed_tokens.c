// The descriptors of the operators that skip padding, and how their scorings are kept as attributes.
#include "ops/nn/packed_tokens.h"

#include "ops/rules.h"

// ---- Attributes ----

// Scorings are kept as a list of integers and a list of floats. `transfer` walks the fields in one order for both
// writing and reading. A mask is kept as the number of its input, and 0 stands for none.
#define MAX_INTS (FR_MAX_SCORINGS * (9 + FR_MAX_ADJUSTMENTS * (3 + FR_FILL_CASES)))
#define MAX_FLOATS (FR_MAX_SCORINGS * (7 + FR_MAX_ADJUSTMENTS * (1 + FR_FILL_CASES)))
#define MAX_INPUTS (FR_PACKED_MASKS + FR_MAX_SCORINGS * FR_MAX_ADJUSTMENTS * 2)

typedef struct record {
    bool is_written;
    int64_t *ints;
    float *floats;
    fr_edge **inputs;
    size_t int_count, float_count;
    int input_count;
} record;

static int64_t transfer_int(record *r, int64_t value) {
    if (r->is_written) r->ints[r->int_count] = value;
    return r->ints[r->int_count++];
}

static float transfer_float(record *r, float value) {
    if (r->is_written) r->floats[r->float_count] = value;
    return r->floats[r->float_count++];
}

static fr_edge *transfer_mask(record *r, fr_edge *mask) {
    if (r->is_written && mask) r->inputs[r->input_count++] = mask;
    int64_t input = transfer_int(r, mask ? r->input_count - 1 : 0);
    return input ? r->inputs[input] : NULL;
}

static void transfer_rounding(record *r, fr_rounding *rounding) {
    rounding->step = transfer_float(r, rounding->step);
    rounding->low = transfer_float(r, rounding->low);
    rounding->high = transfer_float(r, rounding->high);
}

static void transfer(record *r, fr_scoring *s) {
    s->scale = transfer_float(r, s->scale);
    transfer_rounding(r, &s->score_rounding);
    transfer_rounding(r, &s->weight_rounding);
    s->masked_rows = (fr_masked_rows)transfer_int(r, s->masked_rows);
    s->zeroes_ruled_out = transfer_int(r, s->zeroes_ruled_out);
    s->causal = transfer_int(r, s->causal);
    s->may_skip = transfer_int(r, s->may_skip);
    s->lookahead = transfer_int(r, s->lookahead);
    s->window = transfer_int(r, s->window);
    s->dense_queries = transfer_int(r, s->dense_queries);
    s->first_query = transfer_int(r, s->first_query);
    s->adjustment_count = (int)transfer_int(r, s->adjustment_count);
    for (fr_adjustment *a = s->adjustments; a < s->adjustments + s->adjustment_count; a++) {
        a->kind = (fr_adjustment_kind)transfer_int(r, a->kind);
        a->value = transfer_float(r, a->value);
        for (int i = 0; i < 2; i++) a->masks[i] = transfer_mask(r, a->masks[i]);
        for (int i = 0; i < FR_FILL_CASES; i++) {
            a->fills[i].value = transfer_float(r, a->fills[i].value);
            a->fills[i].replaces = transfer_int(r, a->fills[i].replaces);
        }
    }
}

int fr_scorings_of(const fr_node *node, fr_scoring *scorings) {
    size_t int_count = 0, float_count = 0;
    record r = {.ints = (int64_t *)ferrule_node_ints(node, "scorings", &int_count),
                .floats = (float *)ferrule_node_floats(node, "values", &float_count),
                .inputs = node->inputs};
    int count = 0;
    for (; r.int_count < int_count; count++) {
        scorings[count] = (fr_scoring){0};
        transfer(&r, &scorings[count]);
    }
    return count;
}

fr_token_set fr_token_set_of(const fr_node *node) {
    size_t count;
    const int64_t *set = ferrule_node_ints(node, "set", &count);
    return (fr_token_set){(int)set[0], set[1], set[2], set[3]};
}

fr_position_range fr_unpacked_positions(const fr_node *node) {
    size_t count;
    const int64_t *range = ferrule_node_ints(node, "positions", &count);
    return (fr_position_range){range[0], range[1]};
}

// ---- Emitting ----

// The masks follow the first `input_count` inputs.
static fr_edge *emit(fr_builder *b, fr_opcode op, const fr_token_set *set, fr_edge **inputs, int input_count,
                     const fr_scoring *scorings, int scoring_count) {
    int64_t ints[MAX_INTS];
    float floats[MAX_FLOATS];
    record r = {true, ints, floats, inputs, .input_count = input_count};
    for (int i = 0; i < scoring_count; i++) {
        fr_scoring scoring = scorings[i];
        transfer(&r, &scoring);
    }
    fr_with_ints(b, "set", (int64_t[]){set->number, set->batch, set->length, set->wants_unmasked}, 4);
    if (scoring_count) {
        fr_with_ints(b, "scorings", ints, r.int_count);
        fr_with_floats(b, "values", floats, r.float_count);
    }
    return fr_emit_edge(b, op, inputs, r.input_count);
}

fr_edge *fr_emit_live_tokens(fr_builder *b, const fr_token_set *set, fr_edge *wanted, const fr_scoring *scorings,
                             int count) {
    return emit(b, OP_INNER_LiveTokens, set, (fr_edge *[MAX_INPUTS]){wanted}, FR_LIVE_MASKS, scorings, count);
}

static fr_edge *emit_for_table(fr_builder *b, fr_opcode op, fr_edge **inputs, const fr_scoring *scoring, bool packs) {
    if (b->status) return NULL;
    fr_token_set set = fr_token_set_of(inputs[FR_PACKED_TABLE]->producer);
    fr_edge *result = emit(b, op, &set, inputs, scoring ? FR_PACKED_MASKS : FR_PACKED_DATA + 1, scoring, !!scoring);
    if (result && packs) result->token_set = set.number;
    return result;
}

fr_edge *fr_emit_pack(fr_builder *b, fr_edge *table, fr_edge *dense) {
    return emit_for_table(b, OP_INNER_Pack, (fr_edge *[]){table, dense}, NULL, true);
}

fr_edge *fr_emit_unpack(fr_builder *b, fr_edge *table, fr_edge *packed, fr_position_range positions) {
    fr_with_ints(b, "positions", (int64_t[]){positions.first, positions.count}, 2);
    return emit_for_table(b, OP_INNER_Unpack, (fr_edge *[]){table, packed}, NULL, false);
}

fr_edge *fr_emit_packed_attention(fr_builder *b, fr_edge *table, fr_edge *const operands[3],
                                  const fr_scoring *scoring) {
    fr_edge *inputs[MAX_INPUTS] = {table, operands[0], operands[1], operands[2]};
    return emit_for_table(b, OP_INNER_PackedAttention, inputs, scoring, !scoring->dense_queries);
}

// ---- Rules ----

static fr_status table_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, FERRULE_INT64);
    return fr_expect_dtype(node, FR_LIVE_WANTED, FR_BOOLS);
}

static fr_status data_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, FR_PACKED_DATA));
    return NULL;
}

static fr_status table_shapes(fr_call *call) {
    fr_token_set set = fr_token_set_of(call->node);
    call->out[0].shape = (fr_shape){1, {fr_token_table_size(set.batch, set.length)}};
    return NULL;
}

static fr_status pack_shapes(fr_call *call) {
    fr_token_set set = fr_token_set_of(call->node);
    const fr_shape *dense = &call->in[FR_PACKED_DATA]->shape;
    call->out[0].shape = (fr_shape){1, {set.batch * set.length}};
    return fr_shape_append_span(&call->out[0].shape, dense, 2, dense->rank);
}

static fr_status unpack_shapes(fr_call *call) {
    fr_token_set set = fr_token_set_of(call->node);
    const fr_shape *packed = &call->in[FR_PACKED_DATA]->shape;
    call->out[0].shape = (fr_shape){2, {set.batch, fr_unpacked_positions(call->node).count}};
    return fr_shape_append_span(&call->out[0].shape, packed, 1, packed->rank);
}

static fr_status attention_shapes(fr_call *call) {
    fr_shape *y = &call->out[0].shape;
    *y = call->in[FR_PACKED_Q]->shape;
    y->dims[y->rank - 1] = call->in[FR_PACKED_V]->shape.dims[2];
    return NULL;
}

// Counts the two products as if every token were live.
static double attention_flops(const fr_call *call) {
    double per_key =
        (double)fr_shape_count(&call->in[FR_PACKED_Q]->shape) + (double)fr_shape_count(&call->out[0].shape);
    return 2 * per_key * (double)fr_token_set_of(call->node).length;
}

static double no_flops(const fr_call *call) {
    (void)call;
    return 0;
}

FR_OPERATOR(INNER_LiveTokens, 1, FR_INPUTS(1, FR_ANY_COUNT), .types = table_types, .shapes = table_shapes,
            .flops = no_flops);
FR_OPERATOR(INNER_Pack, 1, FR_INPUTS(2, 2), .types = data_types, .shapes = pack_shapes, .flops = no_flops);
FR_OPERATOR(INNER_Unpack, 1, FR_INPUTS(2, 2), .types = data_types, .shapes = unpack_shapes, .flops = no_flops);
FR_OPERATOR(INNER_PackedAttention, 1, FR_INPUTS(FR_PACKED_MASKS, FR_ANY_COUNT), .flags = FR_OP_HEAVY,
            .types = data_types, .shapes = attention_shapes, .flops = attention_flops);

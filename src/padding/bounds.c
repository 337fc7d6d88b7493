#include "padding/bounds.h"

#include <string.h>

#include "ops/nn/packed_tokens.h"
#include "ops/rules.h"
#include "padding/ranges.h"

// A score below this leaves -FLT_MAX as it is, so a dead query that is masked throughout does not become NaN.
#define LARGEST_SCORE 1e29
// exp(-104) rounds to 0 in float32.
#define UNDERFLOW_GAP 104

static fr_range_rule rule_of(const fr_node *node) {
    if (!node->op || !fr_node_output(node, 0)) return NULL;
    return node->op->flags & FR_OP_ELEMENTWISE ? fr_elementwise_range_rule(node) : fr_row_range_rule(node);
}

// The narrowest floats are left out, since some of them turn an overflow into a NaN.
static bool has_plain_type(const fr_edge *edge) {
    if (!edge) return true;
    ferrule_dtype dtype = edge->type.dtype;
    return dtype == FERRULE_BOOL || fr_dtype_is_integer(dtype) || fr_dtype_in(dtype, FR_FLOATS);
}

bool fr_bounds_has_rule(const fr_node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (!has_plain_type(node->inputs[i])) return false;
    return rule_of(node) && has_plain_type(node->outputs[0]);
}

// ---- Where values enter and leave ----

static fr_value_range pack_range(fr_range_call *call, const fr_measured *measured) {
    if (call->node->outputs[0]->type.dtype == FERRULE_BOOL) return fr_integer_range(FERRULE_BOOL);
    if (!isfinite(measured->largest)) return fr_range_fault(call, "reads an infinity or a NaN");
    return fr_range_within(measured->largest, INFINITY);
}

// Whether the dead rows of an unpacked tensor are only ever passed over, and never multiplied by 0.
static bool is_only_selected_from(const fr_edge *edge) {
    for (int i = 0; i < edge->use_count; i++) {
        const fr_node *reader = edge->uses[i];
        fr_opcode op = reader->opcode;
        bool rearranges = reader->op->flags & FR_OP_RESHAPE || op == OP_Transpose;
        bool selects =
            op == OP_Gather || op == OP_GatherND || op == OP_GatherElements || op == OP_Slice || op == OP_Where;
        if (rearranges ? !is_only_selected_from(reader->outputs[0]) : !selects) return false;
    }
    return true;
}

// ---- Attention ----

// The largest Euclidean norm of one head of a packed operand.
static double head_norm(fr_range_call *call, int input) {
    const fr_shape *shape = &call->node->inputs[input]->shape;
    fr_value_range range = fr_input_range(call, input);
    return fmin(range.norm, fr_range_largest(range) * sqrt((double)shape->dims[shape->rank - 1]));
}

// The largest magnitude of a bias that the region itself computes, which is not among the masks of its LiveTokens. It
// is 0 for any other mask.
static double computed_bias(const fr_range_call *call, const fr_edge *mask) {
    const fr_node *node = mask->producer;
    while (fr_node_is(node, OP_Reshape) || fr_node_is(node, OP_Transpose)) node = node->inputs[0]->producer;
    return fr_node_is(node, OP_INNER_Unpack) ? fr_range_largest(call->ranges[node->inputs[FR_PACKED_DATA]->id]) : 0;
}

// How far a score can be from its key's bias, if the product of the query and the key is at most `product`. Infinite if
// a step on the way is too large.
static double reach_of_score(const fr_range_call *call, const fr_scoring *scoring, double product) {
    double reach = product * fabsf(scoring->scale);
    bool fits = product < LARGEST_SCORE && reach < LARGEST_SCORE;
    if (scoring->score_rounding.step != 0) reach *= 2; // rounding takes no number to more than twice its size
    for (int i = 0; i < scoring->adjustment_count; i++) {
        const fr_adjustment *step = &scoring->adjustments[i];
        if (step->kind == FR_SCALE_SCORES) reach *= fabsf(step->value);
        if (step->kind == FR_CAP_SCORES) reach = fmin(reach, 2 * fabsf(step->value));
        if (step->kind == FR_ADD_MASK) reach += computed_bias(call, step->masks[0]);
        fits &= reach < LARGEST_SCORE;
    }
    return fits ? reach : INFINITY;
}

// Each head of the result is a weighted mean of values, or 0.
static fr_value_range attention_range(fr_range_call *call, const fr_measured *all) {
    const fr_node *node = call->node;
    const fr_measured *own = &all[node->id], *live = &all[node->inputs[FR_PACKED_TABLE]->producer->id];
    fr_scoring scoring;
    fr_scorings_of(node, &scoring);
    double query = scoring.dense_queries ? own->query_norm : head_norm(call, FR_PACKED_Q);
    double key = head_norm(call, FR_PACKED_K), value = fr_range_largest(fr_input_range(call, FR_PACKED_V));
    if (isinf(reach_of_score(call, &scoring, query * key)))
        return fr_range_fault(call, "may have scores that overflow");

    // A dead key's weight rounds to 0, and in any wider type it is still too small for its value to show.
    double needed = UNDERFLOW_GAP + log1p(value) + reach_of_score(call, &scoring, (double)own->query_norm * key) +
                    reach_of_score(call, &scoring, (double)own->query_norm * own->key_norm);
    if (live->has_gap && !(live->gap >= needed * 1.01))
        return fr_range_fault(call, "has a mask that is too weak for the size of its scores");
    // Rounded weights sum to at most 2, unless they were NaNs, which round to the lowest value.
    const fr_rounding *weights = &scoring.weight_rounding;
    if (weights->step != 0) value *= fmax(2, -weights->low * weights->step * (double)fr_token_set_of(node).length);
    return fr_range_within(value, INFINITY);
}

// ---- The walk ----

size_t fr_bounds_scratch_bytes(const fr_graph *packed) {
    return packed->edges.count * sizeof(fr_value_range);
}

// The number of tokens in the region that the node belongs to or reads; 0 if there is none.
static int64_t tokens_of(const fr_node *node, const fr_value_range *ranges) {
    if (fr_node_is(node, OP_INNER_Pack)) return node->outputs[0]->shape.dims[0];
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && ranges[node->inputs[i]->id].tokens) return ranges[node->inputs[i]->id].tokens;
    return 0;
}

static fr_value_range apply_rule(fr_range_call *call, const fr_measured *measured) {
    const fr_node *node = call->node;
    if (fr_node_is(node, OP_INNER_Pack)) return pack_range(call, &measured[node->id]);
    if (fr_node_is(node, OP_INNER_PackedAttention)) return attention_range(call, measured);
    if (fr_node_is(node, OP_INNER_Unpack)) return fr_stored_range(call, FR_PACKED_DATA);
    fr_range_rule rule = rule_of(node);
    return rule ? rule(call) : fr_range_fault(call, "has no known bound");
}

// A doubtful value does no harm while it stays in its own token's row, so its fault is passed on until it could leave.
static bool spreads_faults(const fr_node *node) {
    if (!fr_node_is(node, OP_INNER_Unpack)) return fr_node_is(node, OP_INNER_PackedAttention);
    bool has_dead_rows = fr_unpacked_positions(node).count == fr_token_set_of(node).length;
    return has_dead_rows && !is_only_selected_from(node->outputs[0]);
}

fr_status fr_bounds_check(const fr_graph *packed, const fr_measured *measured, const fr_summariser *summariser,
                          void *scratch, fr_bounds_fault *fault) {
    fr_value_range *ranges = memset(scratch, 0, fr_bounds_scratch_bytes(packed));
    *fault = (fr_bounds_fault){0};
    for (size_t index = 0; index < packed->nodes.count; index++) {
        const fr_node *node = packed->nodes.items[index];
        fr_range_call call = {node, ranges, summariser, tokens_of(node, ranges)};
        if (!call.tokens) continue;
        fr_value_range result = apply_rule(&call, measured);
        FR_TRY(call.status);
        if (call.fault.node && spreads_faults(node)) {
            *fault = call.fault;
            return NULL;
        }
        for (int i = 0; i < node->output_count; i++) {
            const fr_edge *output = node->outputs[i];
            if (output && output->token_set) ranges[output->id] = fr_range_of_result(&call, result, output);
        }
    }
    return NULL;
}

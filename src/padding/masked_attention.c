#include "padding/masked_attention.h"

#include <math.h>
#include <string.h>

// How many nodes are looked at to see whether a tensor comes from the tokens.
#define MAX_STEPS_BACK 32

static const char odd_shapes[] = "is attention whose operands do not divide into sequences and heads";

bool fr_has_run_time_mask(const fr_scoring *scoring, const bool *is_run_time) {
    for (int i = 0; i < 2 * scoring->adjustment_count; i++) {
        const fr_edge *mask = scoring->adjustments[i / 2].masks[i % 2];
        if (mask && is_run_time[mask->id] && mask->shape.rank && mask->shape.dims[mask->shape.rank - 1] > 1)
            return true;
    }
    return false;
}

// The tokens of an operand whose sequences are outermost, and whose positions are along `axis`.
static bool place_tokens(const fr_edge *edge, int64_t batch, int axis, fr_token_axes *tokens) {
    const fr_shape *shape = &edge->shape;
    *tokens = (fr_token_axes){{{batch}, {shape->dims[axis], axis, 1}}};
    return fr_shape_span(shape, 0, shape->rank - 2) % batch == 0 &&
           fr_place_factor(shape, fr_shape_count(shape) / batch, &tokens->of[FR_BATCH]);
}

static bool place_operands(fr_masked_attention *a, bool keys_are_transposed) {
    for (int i = a->pattern.scoring.dense_queries ? FR_KEYS : FR_QUERIES; i < FR_OPERANDS; i++) {
        int axis = a->operands[i]->shape.rank - (i == FR_KEYS && keys_are_transposed ? 1 : 2);
        if (!place_tokens(a->operands[i], a->batch, axis, &a->tokens[i])) return false;
    }
    const fr_edge *result = a->pattern.last->outputs[0];
    return a->pattern.scoring.dense_queries ||
           place_tokens(result, a->batch, result->shape.rank - 2, &a->result_tokens);
}

// ---- Spelled out ----

static bool reaches_product(const fr_edge *edge, const fr_token_axes *tokens, int *steps_left) {
    const fr_node *node = edge->producer;
    if (--*steps_left < 0 || !node || edge->type.dtype == FERRULE_BOOL || !fr_token_rule_of(node)) return false;
    for (int i = 0; i < node->input_count; i++) {
        fr_token_axes before;
        if (fr_is_token_input(node, i) && fr_tokens_before(node, i, tokens, &before) && fr_has_all_tokens(&before) &&
            (fr_may_begin_region(node) || reaches_product(node->inputs[i], &before, steps_left)))
            return true;
    }
    return false;
}

// Whether the tokens can be followed back through numbers to a product or a norm.
static bool comes_from_tokens(const fr_edge *edge, const fr_token_axes *tokens) {
    return reaches_product(edge, tokens, &(int){MAX_STEPS_BACK});
}

// The first axis may hold the batch, the heads or both. The batch is its largest factor that the values' projection
// keeps apart. This is only a guess, and a wrong one makes the regions smaller but no less exact.
static int64_t guess_batch(const fr_edge *values) {
    int64_t first = values->shape.rank > 2 ? values->shape.dims[0] : 1;
    for (int64_t batch = first; batch > 0; batch--) {
        fr_token_axes tokens;
        if (first % batch == 0 && place_tokens(values, batch, values->shape.rank - 2, &tokens) &&
            comes_from_tokens(values, &tokens))
            return batch;
    }
    return first;
}

// The number of matrices in an operand of a matmul, if each serves a run of the result's; otherwise 0.
static int64_t count_matrices(const fr_shape *operand, const fr_shape *result) {
    bool repeats = false;
    for (int axis = 0; axis < result->rank - 2; axis++) {
        int own = axis - (result->rank - operand->rank);
        int64_t size = own < 0 ? 1 : operand->dims[own];
        if (size > 1 && repeats) return 0;
        repeats |= size != result->dims[axis];
    }
    return fr_shape_span(operand, 0, operand->rank - 2);
}

static bool match_token_bias(const fr_masked_attention *a, fr_edge *edge, const fr_shape *scores, fr_token_bias *bias) {
    if (!fr_shape_equal(&edge->shape, scores)) return false;
    for (int axis = scores->rank - (a->pattern.scoring.dense_queries ? 1 : 2); axis < scores->rank; axis++) {
        *bias = (fr_token_bias){edge};
        if (place_tokens(edge, a->batch, axis, &bias->tokens) && comes_from_tokens(edge, &bias->tokens)) return true;
    }
    return false;
}

// A bias by queries and one by keys have no common rows, so their sum becomes two adjustments.
static void split_sum_of_biases(fr_masked_attention *a, int index) {
    fr_attention_pattern *p = &a->pattern;
    fr_scoring *scoring = &p->scoring;
    const fr_edge *sum = scoring->adjustments[index].masks[0];
    const fr_node *add = sum->producer;
    const fr_shape *scores = &p->masked[index]->shape;
    if (scoring->dense_queries || scoring->adjustment_count == FR_MAX_ADJUSTMENTS ||
        p->node_count == FR_MAX_PATTERN_NODES || !fr_node_is(add, OP_Add) || !(add->op->flags & FR_OP_ELEMENTWISE) ||
        sum->use_count > 1 || sum->is_output)
        return;
    fr_token_bias bias;
    if (!match_token_bias(a, add->inputs[0], scores, &bias) && !match_token_bias(a, add->inputs[1], scores, &bias))
        return;
    for (int i = scoring->adjustment_count++; i > index; i--) {
        scoring->adjustments[i] = scoring->adjustments[i - 1];
        p->masked[i] = p->masked[i - 1];
    }
    for (int i = 0; i < 2; i++) scoring->adjustments[index + i].masks[0] = add->inputs[i];
    p->nodes[p->node_count++] = add;
}

static void find_token_biases(fr_masked_attention *a) {
    fr_scoring *scoring = &a->pattern.scoring;
    for (int i = 0; i < scoring->adjustment_count; i++) {
        if (scoring->adjustments[i].kind != FR_ADD_MASK) continue;
        split_sum_of_biases(a, i);
        fr_token_bias bias;
        if (!match_token_bias(a, scoring->adjustments[i].masks[0], &a->pattern.masked[i]->shape, &bias)) continue;
        a->biases[i] = bias;
        scoring->adjustments[i].masks[0] = NULL;
    }
}

static const char *measure_pattern(fr_masked_attention *a) {
    fr_attention_pattern *p = &a->pattern;
    const fr_shape *scores = &p->scores->shape, *result = &p->last->outputs[0]->shape;
    int64_t matrices = fr_shape_span(scores, 0, scores->rank - 2), queries = scores->dims[scores->rank - 2];
    int64_t key_matrices = count_matrices(&p->keys->shape, scores);
    memcpy(a->operands, (fr_edge *[]){p->queries, p->keys, p->values}, sizeof a->operands);
    a->length = scores->dims[scores->rank - 1];
    a->batch = guess_batch(p->values);
    if (!key_matrices || key_matrices != count_matrices(&p->values->shape, result) || key_matrices % a->batch)
        return odd_shapes;
    a->heads = matrices / a->batch;
    a->key_heads = key_matrices / a->batch;
    a->size = p->queries->shape.dims[p->queries->shape.rank - 1];
    a->value_size = result->dims[result->rank - 1];
    if (queries != a->length || count_matrices(&p->queries->shape, scores) != matrices)
        p->scoring.dense_queries = queries;
    if (!place_operands(a, true)) return odd_shapes;
    find_token_biases(a);
    return NULL;
}

// ---- ferrule.Attention ----

static void adjust(fr_scoring *scoring, fr_adjustment adjustment) {
    scoring->adjustments[scoring->adjustment_count++] = adjustment;
}

// PADDING becomes the second mask of FR_RULE_OUT.
static fr_scoring scoring_of(const fr_node *node, const fr_attention_parameters *p, const fr_attention_sizes *z) {
    fr_scoring scoring = {.scale = (float)z->scale,
                          .masked_rows = p->masked_rows,
                          .causal = z->causal,
                          .may_skip = p->may_skip,
                          .lookahead = p->lookahead,
                          .window = p->window};
    fr_edge *bias = fr_node_input(node, FR_ATTENTION_BIAS), *mask = fr_node_input(node, FR_ATTENTION_MASK);
    fr_edge *flags = mask && mask->type.dtype == FERRULE_BOOL ? mask : NULL;
    fr_adjustment rule_out = {FR_RULE_OUT, 0, {flags, fr_node_input(node, FR_ATTENTION_PADDING)}};
    memcpy(rule_out.fills, p->fills, sizeof rule_out.fills);
    if (p->softcap != 0) adjust(&scoring, (fr_adjustment){FR_CAP_SCORES, fabsf(p->softcap)});
    if (bias) adjust(&scoring, (fr_adjustment){FR_ADD_MASK, 0, {bias}});
    if (z->causal || p->window || flags || rule_out.masks[1]) adjust(&scoring, rule_out);
    if (mask && !flags) adjust(&scoring, (fr_adjustment){FR_ADD_MASK, 0, {mask}});
    if (z->queries != z->added || z->skipped) {
        scoring.dense_queries = z->queries;
        scoring.first_query = p->alignment == FR_ALIGN_END ? z->added - z->queries : z->skipped;
    }
    return scoring;
}

static const char *check_inputs(const fr_node *node, const fr_attention_parameters *p, int64_t length) {
    for (int i = FR_ATTENTION_PRESENT_K; i < node->output_count; i++)
        if (node->outputs[i] && fr_edge_is_read(node->outputs[i])) return "keeps the keys of all tokens in a cache";
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (!input || i == FR_ATTENTION_ASSUMED) continue;
        if (i == FR_ATTENTION_PAST_K) return "reads a cache";
        if (i > FR_ATTENTION_PADDING || p->packed) return "is a form of attention that cannot be packed";
        if (i <= FR_ATTENTION_V && input->type.dtype != FERRULE_FLOAT32)
            return "is attention in a type other than float32";
        bool has_own_length = i == FR_ATTENTION_PADDING || (i >= FR_ATTENTION_MASK && p->ragged_masks);
        if (has_own_length && input->shape.dims[input->shape.rank - 1] != length)
            return "has a mask that is not as long as the sequence";
    }
    return NULL;
}

static const char *measure_node(const fr_node *node, fr_masked_attention *a) {
    fr_attention_parameters p = fr_attention_parameters_of(node);
    fr_tensor tensors[FR_ATTENTION_INPUTS];
    const fr_tensor *in[FR_ATTENTION_INPUTS] = {0};
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i]) continue;
        tensors[i] = (fr_tensor){node->inputs[i]->type.dtype, node->inputs[i]->shape};
        in[i] = &tensors[i];
    }
    fr_attention_sizes z = {0};
    fr_status misfit = fr_attention_measure(&p, in, &z);
    ferrule_status_free(misfit);
    a->pattern = (fr_attention_pattern){.scoring = scoring_of(node, &p, &z), .last = node};
    const char *obstacle = check_inputs(node, &p, z.added);
    if (obstacle) return obstacle;
    const fr_edge *result = node->outputs[FR_ATTENTION_Y];
    if (misfit || z.last_sees_all || z.added < 2 || !z.size || !result || !fr_shape_count(&result->shape))
        return odd_shapes;
    memcpy(a->operands, node->inputs, sizeof a->operands);
    a->batch = z.batch, a->length = z.added, a->heads = z.heads, a->key_heads = z.key_heads;
    a->size = z.size, a->value_size = z.value_size;
    return place_operands(a, false) ? NULL : odd_shapes;
}

bool fr_find_masked_attention(const fr_node *node, bool *taken, const bool *is_run_time, fr_masked_attention *found,
                              const char **obstacle) {
    bool is_whole = fr_node_is(node, OP_INNER_Attention);
    if (!is_whole && !fr_node_is(node, OP_Softmax)) return false;
    *found = (fr_masked_attention){0};
    if (is_whole)
        *obstacle = measure_node(node, found);
    else if (!fr_match_attention(node, taken, &found->pattern))
        return false;
    const fr_scoring *scoring = &found->pattern.scoring;
    if (!is_whole && fr_has_run_time_mask(scoring, is_run_time)) *obstacle = measure_pattern(found);
    if (!fr_has_run_time_mask(scoring, is_run_time))
        *obstacle = "is attention without a run-time mask, so it reads all tokens";
    return true;
}

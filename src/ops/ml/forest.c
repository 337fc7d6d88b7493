#include "ops/ml/forest.h"

#include <inttypes.h>
#include <math.h>

#include "ops/loops.h"
#include "ops/ml/scores.h"
#include "ops/row_rules.h"

// ---- The table ----

static bool lists_parents_first(const fr_forest *forest) {
    for (int64_t i = 0; i < forest->node_count; i++) {
        const fr_tree_node *node = &forest->nodes[i];
        if (node->mode != FR_LEAF && fr_min(node->next[0], node->next[1]) <= i) return false;
    }
    return true;
}

// Kahn's algorithm. Returns false if some nodes are left, which takes a cycle.
static bool sort_nodes(fr_forest *forest, int32_t *parents) {
    const fr_tree_node *nodes = forest->nodes;
    int64_t sorted = 0;
    for (int64_t i = 0; i < forest->node_count; i++) {
        for (int side = 0; nodes[i].mode != FR_LEAF && side < 2; side++) parents[nodes[i].next[side]]++;
    }
    for (int64_t i = 0; i < forest->node_count; i++) {
        if (!parents[i]) forest->order[sorted++] = (int32_t)i;
    }
    for (int64_t i = 0; i < sorted; i++) {
        const fr_tree_node *node = &nodes[forest->order[i]];
        for (int side = 0; node->mode != FR_LEAF && side < 2; side++) {
            if (!--parents[node->next[side]]) forest->order[sorted++] = node->next[side];
        }
    }
    return sorted == forest->node_count;
}

// The model's own order is kept if it serves, since later passes then read memory in order.
static fr_status order_nodes(fr_forest *forest, fr_arena *arena) {
    FR_NEED(forest->order = fr_arena_alloc(arena, (size_t)forest->node_count, sizeof *forest->order));
    if (lists_parents_first(forest)) {
        for (int32_t i = 0; i < forest->node_count; i++) forest->order[i] = i;
        return NULL;
    }
    int32_t *parents = fr_alloc((size_t)forest->node_count, sizeof *parents);
    FR_NEED(parents);
    bool is_sorted = sort_nodes(forest, parents);
    fr_free(parents);
    FR_CHECK_MODEL(is_sorted, "one of its trees has a cycle");
    return NULL;
}

static fr_key add_array(fr_key key, const void *items, int64_t count, size_t size) {
    return fr_key_bytes(fr_key_int(key, count), count ? items : "", (size_t)count * size);
}

fr_status fr_forest_finish(fr_forest *forest, fr_arena *arena) {
    FR_TRY(order_nodes(forest, arena));
    for (int64_t i = 0; i < forest->node_count; i++) {
        const fr_tree_node *node = &forest->nodes[i];
        if (node->mode != FR_LEAF) forest->feature_count = fr_max(forest->feature_count, node->feature + 1);
    }
    fr_key key = fr_key_int((fr_key){forest->aggregate}, forest->target_count);
    key = add_array(key, forest->nodes, forest->node_count, sizeof *forest->nodes);
    key = add_array(key, forest->roots, forest->tree_count, sizeof *forest->roots);
    key = add_array(key, forest->votes, forest->vote_count, sizeof *forest->votes);
    key = add_array(key, forest->members, forest->member_count, sizeof *forest->members);
    forest->key = add_array(key, forest->bases, forest->base_count, sizeof *forest->bases);
    return NULL;
}

// The attribute stands for the table wherever nodes are compared or hashed.
fr_node *fr_emit_forest(fr_builder *b, fr_edge *samples, const fr_forest *forest) {
    fr_edge *x =
        fr_emit_samples(b, samples, forest->has_doubles ? FERRULE_FLOAT64 : fr_working_dtype(samples->type.dtype));
    fr_with_ints(b, "key", (int64_t[]){(int64_t)forest->key.low, (int64_t)forest->key.high}, 2);
    fr_node *node = fr_emit_node(b, OP_INNER_Forest, &x, 1, 2);
    if (node) node->table = forest;
    return node;
}

// ---- The operator ----

static fr_status types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    fr_set_output_dtype(node, 1, FERRULE_INT64);
    return NULL;
}

static fr_status shapes(fr_call *call) {
    const fr_forest *forest = call->node->table;
    const int64_t *dims = call->in[0]->shape.dims;
    FR_CHECK_INPUT(dims[1] >= forest->feature_count,
                   "its trees read feature %" PRId64 ", but a sample has only %" PRId64, forest->feature_count - 1,
                   dims[1]);
    call->out[0].shape = (fr_shape){2, {dims[0], forest->target_count}};
    if (fr_call_output(call, 1)) call->out[1].shape = (fr_shape){1, {dims[0]}};
    return NULL;
}

static bool holds(const fr_forest *forest, const fr_tree_node *node, double x) {
    if (isnan(x) && node->holds_if_missing) return true;
    switch (node->mode) {
    case FR_BRANCH_LEQ: return x <= node->threshold;
    case FR_BRANCH_LT: return x < node->threshold;
    case FR_BRANCH_GTE: return x >= node->threshold;
    case FR_BRANCH_GT: return x > node->threshold;
    case FR_BRANCH_EQ: return x == node->threshold;
    case FR_BRANCH_NEQ: return x != node->threshold;
    default: break;
    }
    for (int32_t i = 0; i < node->count; i++) {
        if (x == forest->members[node->first + i]) return true;
    }
    return false;
}

typedef struct tally {
    double score;
    bool has_vote;
} tally;

// Each step is rounded to the samples' type, so that a tie between two classes falls as it does in ONNX Runtime.
static double rounded(double value, ferrule_dtype dtype) {
    return dtype == FERRULE_FLOAT32 ? (float)value : value;
}

static void count_votes(const fr_forest *forest, const double *sample, ferrule_dtype dtype, tally *tallies) {
    for (int64_t tree = 0; tree < forest->tree_count; tree++) {
        const fr_tree_node *node = &forest->nodes[forest->roots[tree]];
        while (node->mode != FR_LEAF) node = &forest->nodes[node->next[holds(forest, node, sample[node->feature])]];
        for (int32_t i = 0; i < node->count; i++) {
            fr_vote vote = forest->votes[node->first + i];
            tally *so_far = &tallies[vote.target];
            if (forest->aggregate < FR_AGGREGATE_MIN)
                so_far->score = rounded(so_far->score + vote.weight, dtype);
            else if (!so_far->has_vote)
                so_far->score = vote.weight;
            else
                so_far->score = (forest->aggregate == FR_AGGREGATE_MIN ? fmin : fmax)(so_far->score, vote.weight);
            so_far->has_vote = true;
        }
    }
}

static fr_status evaluate(fr_call *call) {
    const fr_forest *forest = call->node->table;
    const fr_tensor *x = call->in[0], *scores = fr_call_output(call, 0), *best = fr_call_output(call, 1);
    int64_t targets = forest->target_count;
    double *sample = fr_arena_alloc(call->scratch, (size_t)forest->feature_count, sizeof *sample);
    tally *tallies = fr_arena_alloc(call->scratch, (size_t)targets, sizeof *tallies);
    FR_NEED(sample && tallies);
    for (int64_t row = 0; row < x->shape.dims[0]; row++) {
        fr_load_reals(x, row * x->shape.dims[1], 1, forest->feature_count, sample);
        memset(tallies, 0, (size_t)targets * sizeof *tallies);
        count_votes(forest, sample, x->dtype, tallies);
        int64_t winner = -1;
        for (int64_t i = 0; i < targets; i++) {
            double *score = &tallies[i].score;
            if (forest->aggregate == FR_AGGREGATE_AVERAGE)
                *score = rounded(*score / (double)forest->tree_count, x->dtype);
            if (i < forest->base_count) *score = rounded(*score + forest->bases[i], x->dtype);
            if (scores) fr_set_real(scores, row * targets + i, *score);
            if ((tallies[i].has_vote || i < forest->base_count) && (winner < 0 || *score > tallies[winner].score))
                winner = i;
        }
        if (best) fr_set_int(best, row, fr_max(winner, 0));
    }
    return NULL;
}

// A visit to a node counts as a pass over one element, and the trees are taken to be balanced.
static double flops(const fr_call *call) {
    const fr_forest *forest = call->node->table;
    double trees = (double)forest->tree_count, depth = log2(1 + (double)forest->node_count / trees);
    return FR_FLOPS_PER_ELEMENT * (double)call->in[0]->shape.dims[0] * trees * depth;
}

FR_OPERATOR(INNER_Forest, 1, FR_INPUTS(1, 1), .max_outputs = 2, .flags = FR_OP_HEAVY, .types = types, .shapes = shapes,
            .evaluate = evaluate, .flops = flops, .mixed_axes = fr_mixes_image_axes);

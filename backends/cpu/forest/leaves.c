#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/forest/build.h"
#include "graph/element.h"
#include "ops/dictionary.h"

// Rows of weights are used while they hold at most this many times as many numbers as there are votes.
#define MAX_ROW_WASTE 16
enum { NO_TARGET = -1, MANY_TARGETS = -2 };

// A weight of -0 would look like no vote.
static double weight_of(const fr_vote *vote) {
    return vote->weight + 0.0;
}

// Whether all the leaves of each tree have one vote at most, and for one target. If so, the trees get their targets.
static bool find_tree_targets(cpu_forest_build *build, int32_t *targets) {
    const fr_forest *source = build->source;
    for (int64_t i = source->node_count; i-- > 0;) {
        const fr_tree_node *node = &source->nodes[source->order[i]];
        int32_t *target = &targets[source->order[i]];
        if (node->mode == FR_LEAF) {
            *target = node->count > 1 ? MANY_TARGETS
                      : node->count   ? (int32_t)source->votes[node->first].target
                                      : NO_TARGET;
        } else {
            int32_t a = targets[node->next[0]], b = targets[node->next[1]];
            *target = a == b || b == NO_TARGET ? a : a == NO_TARGET ? b : MANY_TARGETS;
        }
        if (*target == MANY_TARGETS) return false;
    }
    for (int64_t i = 0; i < source->tree_count; i++)
        build->trees[i].target = (int32_t)fr_max(targets[source->roots[i]], 0);
    return true;
}

static fr_status write_single_weights(cpu_forest_build *build, int64_t leaf_count) {
    const fr_forest *source = build->source;
    double *doubles = NULL;
    if (build->counts.is_double) {
        build->leaf_bytes = (size_t)leaf_count * sizeof *doubles;
        FR_NEED(build->leaves = doubles = fr_arena_alloc(&build->arena, 1, build->leaf_bytes));
    }
    for (int64_t i = 0, written = 0; i < source->node_count; i++) {
        const fr_tree_node *node = &source->nodes[i];
        if (node->mode != FR_LEAF) continue;
        double weight = node->count ? weight_of(&source->votes[node->first]) : -0.0;
        if (doubles) {
            build->payloads[i] = (uint32_t)written;
            doubles[written++] = weight;
        } else {
            memcpy(&build->payloads[i], &(float){(float)weight}, sizeof(float));
        }
    }
    return NULL;
}

// A row cannot hold two votes for one target, since each must be rounded into the score on its own.
static bool has_repeated_targets(const fr_forest *source, int64_t *last_voter) {
    for (int64_t i = 0; i < source->node_count; i++) {
        const fr_tree_node *node = &source->nodes[i];
        for (int32_t k = 0; node->mode == FR_LEAF && k < node->count; k++) {
            int64_t *last = &last_voter[source->votes[node->first + k].target];
            if (*last == i + 1) return true;
            *last = i + 1;
        }
    }
    return false;
}

// Equal rows are stored once. Most leaves of a deep forest vote for a single class, so little is left of them.
static fr_status write_rows(cpu_forest_build *build, int64_t leaf_count) {
    const fr_forest *source = build->source;
    int64_t width = build->counts.width;
    fr_tensor row = {build->counts.is_double ? FERRULE_FLOAT64 : FERRULE_FLOAT32, {1, {width}}};
    size_t row_bytes = fr_tensor_bytes(&row);
    fr_dictionary seen;
    FR_TRY(fr_dictionary_create(&build->arena, leaf_count, true, &seen));
    char *rows = build->leaves = fr_arena_alloc(&build->arena, (size_t)leaf_count, row_bytes);
    FR_NEED(rows);
    int32_t distinct = 0;
    for (int64_t i = 0; i < source->node_count; i++) {
        const fr_tree_node *node = &source->nodes[i];
        if (node->mode != FR_LEAF) continue;
        row.data = rows + distinct * row_bytes;
        for (int64_t k = 0; k < width; k++) fr_set_real(&row, k, -0.0);
        for (const fr_vote *vote = source->votes + node->first; vote < source->votes + node->first + node->count;
             vote++)
            fr_set_real(&row, vote->target, weight_of(vote));
        int32_t number = fr_dictionary_add_string(&seen, (fr_string){row.data, row_bytes}, distinct);
        distinct += number == distinct;
        build->payloads[i] = (uint32_t)(number * width);
    }
    build->leaf_bytes = distinct * row_bytes;
    return NULL;
}

// A leaf with no vote gets one that changes nothing.
static fr_status write_lists(cpu_forest_build *build, int64_t leaf_count) {
    const fr_forest *source = build->source;
    cpu_leaf_vote *votes = fr_arena_alloc(&build->arena, (size_t)(source->vote_count + leaf_count), sizeof *votes);
    FR_NEED(build->leaves = votes);
    uint32_t written = 0;
    for (int64_t i = 0; i < source->node_count; i++) {
        const fr_tree_node *node = &source->nodes[i];
        if (node->mode != FR_LEAF) continue;
        build->payloads[i] = written;
        if (!node->count) votes[written++].weight = build->counts.extreme ? NAN : -0.0;
        for (const fr_vote *vote = source->votes + node->first; vote < source->votes + node->first + node->count;
             vote++)
            votes[written++] = (cpu_leaf_vote){(int32_t)vote->target, false, weight_of(vote)};
        votes[written - 1].is_last = true;
    }
    build->leaf_bytes = written * sizeof *votes;
    return NULL;
}

fr_status fr_cpu_forest_leaves(cpu_forest_build *build) {
    const fr_forest *source = build->source;
    cpu_forest_counts *counts = &build->counts;
    int32_t *targets = fr_arena_alloc(&build->arena, (size_t)source->node_count, sizeof *targets);
    FR_NEED(build->payloads = (uint32_t *)targets); // the targets are done with before any payload is written
    FR_NEED(build->trees = fr_arena_alloc(&build->arena, (size_t)source->tree_count, sizeof *build->trees));
    int64_t leaf_count = 0, row_width = fr_round_up(source->target_count, 4);
    for (int64_t i = 0; i < source->node_count; i++) leaf_count += source->nodes[i].mode == FR_LEAF;

    counts->width = source->target_count;
    counts->extreme = source->aggregate == FR_AGGREGATE_MIN ? -1 : source->aggregate == FR_AGGREGATE_MAX;
    if (!counts->extreme && find_tree_targets(build, targets)) {
        counts->leaf_kind = CPU_LEAF_ONE;
        return write_single_weights(build, leaf_count);
    }
    if (!counts->extreme && leaf_count * row_width <= MAX_ROW_WASTE * source->vote_count) {
        int64_t *last_voter = fr_arena_alloc(&build->arena, (size_t)source->target_count, sizeof *last_voter);
        FR_NEED(last_voter);
        if (!has_repeated_targets(source, last_voter)) {
            counts->leaf_kind = CPU_LEAF_ROW;
            counts->width = row_width;
            return write_rows(build, leaf_count);
        }
    }
    counts->leaf_kind = CPU_LEAF_LIST;
    return write_lists(build, leaf_count);
}

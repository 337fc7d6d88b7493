#include "ops/ml/tree_attributes.h"

#include <inttypes.h>
#include <math.h>

#include "ops/dictionary.h"
#include "ops/loops.h"
#include "ops/ml/attributes.h"

typedef struct reader {
    const fr_node *node;
    fr_forest *forest;
    fr_arena *arena;
    fr_arena scratch;
} reader;

// ---- Lists ----

static fr_status read_length(const reader *in, const char *name, int64_t *length) {
    *length = fr_list_length(fr_list_attribute(in->node, name));
    FR_CHECK_SUPPORT(*length <= FR_FOREST_LIMIT, "attribute '%s' has over %d elements", name, FR_FOREST_LIMIT);
    return NULL;
}

static fr_status read_ints(const reader *in, const char *name, int64_t length, const int64_t **ints) {
    fr_tensor list = fr_list_attribute(in->node, name);
    *ints = list.data;
    return fr_expect_length(list, name, length);
}

// Reads floats from the attribute `name`, or else from `tensor_name`, which may be NULL.
static fr_status read_reals(reader *in, const char *name, const char *tensor_name, fr_tensor *list) {
    FR_TRY(FR_ONE_LIST_OF(in->node, &in->scratch, list, name, tensor_name));
    FR_CHECK_MODEL(!fr_list_length(*list) || fr_dtype_in(list->dtype, FR_FLOATS), "attribute '%s' must hold floats",
                   tensor_name ? tensor_name : name);
    FR_CHECK_SUPPORT(fr_list_length(*list) <= FR_FOREST_LIMIT, "attribute '%s' has over %d elements", name,
                     FR_FOREST_LIMIT);
    in->forest->has_doubles |= list->dtype == FERRULE_FLOAT64;
    return NULL;
}

static fr_status widen(fr_tensor list, fr_arena *arena, double **reals) {
    FR_NEED(*reals = fr_arena_alloc(arena, (size_t)fr_list_length(list), sizeof **reals));
    if (fr_list_length(list)) fr_load_reals(&list, 0, 1, fr_list_length(list), *reals);
    return NULL;
}

static fr_status read_doubles(reader *in, const char *name, const char *tensor_name, int64_t length, double **reals) {
    fr_tensor list;
    FR_TRY(read_reals(in, name, tensor_name, &list));
    FR_TRY(fr_expect_length(list, name, length));
    return widen(list, &in->scratch, reals);
}

static fr_status check_index(const char *name, int64_t index, int64_t count) {
    FR_CHECK_MODEL(index >= 0 && index < count, "attribute '%s' has %" PRId64 ", which is not from 0 to %" PRId64, name,
                   index, count - 1);
    return NULL;
}

// Fills in the tests of the first `count` nodes, which have their modes.
static fr_status read_tests(reader *in, int64_t count, const char *thresholds_name, const char *tensor_name) {
    const char *missing_name = "nodes_missing_value_tracks_true";
    const int64_t *features, *missing = NULL;
    double *thresholds;
    FR_TRY(read_ints(in, "nodes_featureids", count, &features));
    FR_TRY(read_doubles(in, thresholds_name, tensor_name, count, &thresholds));
    if (fr_list_length(fr_list_attribute(in->node, missing_name))) FR_TRY(read_ints(in, missing_name, count, &missing));
    for (int64_t i = 0; i < count; i++) {
        fr_tree_node *node = &in->forest->nodes[i];
        if (node->mode == FR_LEAF) continue;
        FR_TRY(check_index("nodes_featureids", features[i], INT32_MAX));
        node->feature = (int32_t)features[i];
        node->threshold = thresholds[i];
        node->holds_if_missing = missing && missing[i];
    }
    return NULL;
}

static fr_status allocate(reader *in, int64_t nodes, int64_t votes) {
    fr_forest *forest = in->forest;
    forest->node_count = nodes;
    FR_NEED(forest->nodes = fr_arena_alloc(in->arena, (size_t)nodes, sizeof *forest->nodes));
    FR_NEED(forest->votes = fr_arena_alloc(in->arena, (size_t)votes, sizeof *forest->votes));
    return NULL;
}

// ---- Nodes that are named by ids ----

static fr_status read_mode_names(const reader *in) {
    static const char *const names[] = {"BRANCH_LEQ", "BRANCH_LT",  "BRANCH_GTE",      "BRANCH_GT",
                                        "BRANCH_EQ",  "BRANCH_NEQ", [FR_LEAF] = "LEAF"};
    fr_tensor list = fr_list_attribute(in->node, "nodes_modes");
    FR_TRY(fr_expect_length(list, "nodes_modes", in->forest->node_count));
    for (int64_t i = 0; i < in->forest->node_count; i++) {
        const char *name = ((const fr_string *)list.data)[i].bytes;
        int mode = name[0] == 'L' ? FR_LEAF : 0;
        while (mode <= FR_LEAF && !(names[mode] && !strcmp(name, names[mode]))) mode++;
        FR_CHECK_SUPPORT(mode <= FR_LEAF, "attribute 'nodes_modes' has the unknown mode '%.40s'", name);
        in->forest->nodes[i].mode = (uint16_t)mode;
    }
    return NULL;
}

static bool fits_key(int64_t tree, int64_t id) {
    return tree == (int32_t)tree && id == (int32_t)id;
}

static int64_t key_of(int64_t tree, int64_t id) {
    return (int64_t)((uint64_t)tree << 32 | (uint32_t)id);
}

typedef struct node_index {
    fr_dictionary trees; // from a tree's id to its number
    // Most converters list each tree's nodes together, with ids that count from 0. Then `nodes` is not needed.
    bool is_regular;
    fr_dictionary nodes; // from key_of to a node's position
} node_index;

static int32_t position_of(const fr_forest *forest, const node_index *index, int64_t tree, int64_t id) {
    if (!index->is_regular)
        return fits_key(tree, id) ? fr_dictionary_find_int(&index->nodes, key_of(tree, id)) : FR_NO_ENTRY;
    int32_t number = fr_dictionary_find_int(&index->trees, tree);
    if (number == FR_NO_ENTRY) return FR_NO_ENTRY;
    int64_t first = forest->roots[number];
    int64_t end = number + 1 < forest->tree_count ? forest->roots[number + 1] : forest->node_count;
    return id >= 0 && id < end - first ? (int32_t)(first + id) : FR_NO_ENTRY;
}

static fr_status find_node(const reader *in, const node_index *index, const char *name, int64_t tree, int64_t id,
                           int32_t *found) {
    *found = position_of(in->forest, index, tree, id);
    FR_CHECK_MODEL(*found != FR_NO_ENTRY,
                   "attribute '%s' names node %" PRId64 " of tree %" PRId64 ", which is not there", name, id, tree);
    return NULL;
}

// A tree's root is the first of its nodes in the list.
static fr_status index_nodes(reader *in, const int64_t *trees, const int64_t *ids, node_index *index) {
    fr_forest *forest = in->forest;
    int64_t runs = 0;
    for (int64_t i = 0; i < forest->node_count; i++) runs += !i || trees[i] != trees[i - 1];
    FR_TRY(fr_dictionary_create(&in->scratch, runs, false, &index->trees));
    FR_NEED(forest->roots = fr_arena_alloc(in->arena, (size_t)runs, sizeof *forest->roots));
    bool ids_count_up = true;
    for (int32_t i = 0, start = 0; i < forest->node_count; i++) {
        if (!i || trees[i] != trees[i - 1]) {
            start = i;
            if (fr_dictionary_add_int(&index->trees, trees[i], (int32_t)forest->tree_count) == forest->tree_count)
                forest->roots[forest->tree_count++] = i;
        }
        ids_count_up &= ids[i] == i - start;
    }
    index->is_regular = ids_count_up && runs == forest->tree_count;
    if (index->is_regular) return NULL;
    FR_TRY(fr_dictionary_create(&in->scratch, forest->node_count, false, &index->nodes));
    for (int32_t i = 0; i < forest->node_count; i++) {
        FR_CHECK_SUPPORT(fits_key(trees[i], ids[i]), "the ids of its trees and nodes must fit in 32 bits");
        FR_CHECK_MODEL(fr_dictionary_add_int(&index->nodes, key_of(trees[i], ids[i]), i) == i,
                       "it has node %" PRId64 " of tree %" PRId64 " twice", ids[i], trees[i]);
    }
    return NULL;
}

static fr_status link_nodes(reader *in, node_index *index) {
    static const char *const sides[] = {"nodes_falsenodeids", "nodes_truenodeids"};
    int64_t count = in->forest->node_count;
    const int64_t *trees, *ids, *children[2];
    FR_TRY(read_ints(in, "nodes_treeids", count, &trees));
    FR_TRY(read_ints(in, "nodes_nodeids", count, &ids));
    FR_TRY(index_nodes(in, trees, ids, index));
    for (int side = 0; side < 2; side++) FR_TRY(read_ints(in, sides[side], count, &children[side]));
    for (int64_t i = 0; i < count; i++) {
        fr_tree_node *node = &in->forest->nodes[i];
        for (int side = 0; node->mode != FR_LEAF && side < 2; side++)
            FR_TRY(find_node(in, index, sides[side], trees[i], children[side][i], &node->next[side]));
    }
    return NULL;
}

// Sorts the votes by leaf. Old converters wrote votes for branches too, which count for nothing.
static fr_status attach_votes(reader *in, const fr_vote_names *names, int64_t count, const node_index *index) {
    fr_forest *forest = in->forest;
    const int64_t *trees, *ids, *targets;
    double *weights;
    FR_TRY(read_ints(in, names->trees, count, &trees));
    FR_TRY(read_ints(in, names->nodes, count, &ids));
    FR_TRY(read_ints(in, names->targets, count, &targets));
    FR_TRY(read_doubles(in, names->weights, names->weights_tensor, count, &weights));
    int32_t *voters = fr_arena_alloc(&in->scratch, (size_t)count, sizeof *voters);
    FR_NEED(voters);
    for (int64_t i = 0; i < count; i++) {
        FR_TRY(check_index(names->targets, targets[i], forest->target_count));
        FR_TRY(find_node(in, index, names->nodes, trees[i], ids[i], &voters[i]));
        forest->nodes[voters[i]].count += forest->nodes[voters[i]].mode == FR_LEAF;
    }
    for (fr_tree_node *node = forest->nodes; node < forest->nodes + forest->node_count; node++) {
        node->first = (int32_t)forest->vote_count;
        forest->vote_count += node->count;
        node->count = 0;
    }
    for (int64_t i = 0; i < count; i++) {
        fr_tree_node *node = &forest->nodes[voters[i]];
        if (node->mode == FR_LEAF) forest->votes[node->first + node->count++] = (fr_vote){targets[i], weights[i]};
    }
    return NULL;
}

static fr_status read_by_id(reader *in, const fr_vote_names *names) {
    int64_t nodes, votes;
    FR_TRY(read_length(in, "nodes_nodeids", &nodes));
    FR_TRY(read_length(in, names->targets, &votes));
    FR_CHECK_MODEL(nodes > 0, "it has no tree");
    FR_TRY(allocate(in, nodes, votes));
    FR_TRY(read_mode_names(in));
    FR_TRY(read_tests(in, nodes, "nodes_values", "nodes_values_as_tensor"));
    node_index index;
    FR_TRY(link_nodes(in, &index));
    FR_TRY(attach_votes(in, names, votes, &index));
    fr_tensor bases;
    FR_TRY(read_reals(in, "base_values", "base_values_as_tensor", &bases));
    in->forest->base_count = fr_list_length(bases);
    return widen(bases, in->arena, &in->forest->bases);
}

fr_status fr_read_trees_by_id(const fr_node *node, const fr_vote_names *names, fr_arena *arena, fr_forest *forest) {
    reader in = {node, forest, arena};
    fr_status status = read_by_id(&in, names);
    fr_arena_free(&in.scratch);
    return status;
}

// ---- Nodes that are named by positions. In the forest the leaves follow the branches. ----

static fr_status read_mode_numbers(reader *in, int64_t branches) {
    fr_tensor modes;
    FR_TRY(FR_ONE_LIST_OF(in->node, &in->scratch, &modes, "nodes_modes"));
    FR_TRY(fr_expect_length(modes, "nodes_modes", branches));
    FR_CHECK_MODEL(fr_dtype_is_integer(modes.dtype), "attribute 'nodes_modes' must hold integers");
    for (int64_t i = 0; i < branches; i++) {
        int64_t mode = fr_get_int(&modes, i);
        FR_CHECK_SUPPORT(mode >= 0 && mode < FR_LEAF, "attribute 'nodes_modes' has the unknown mode %" PRId64, mode);
        in->forest->nodes[i].mode = (uint16_t)mode;
    }
    return NULL;
}

// The sets come in the order of their branches, each ended by a NaN or by the end of the list.
static fr_status read_sets(reader *in, int64_t branches) {
    fr_forest *forest = in->forest;
    fr_tensor list;
    FR_TRY(read_reals(in, "membership_values", NULL, &list));
    FR_TRY(widen(list, in->arena, &forest->members));
    forest->member_count = fr_list_length(list);
    int32_t next = 0;
    for (fr_tree_node *node = forest->nodes; node < forest->nodes + branches; node++) {
        if (node->mode != FR_BRANCH_MEMBER) continue;
        FR_CHECK_MODEL(next < forest->member_count, "attribute 'membership_values' has too few sets");
        node->first = next;
        while (next < forest->member_count && !isnan(forest->members[next++])) node->count++;
    }
    FR_CHECK_MODEL(next == forest->member_count, "attribute 'membership_values' has too many sets");
    return NULL;
}

static fr_status link_side(reader *in, int side, const char *ids_name, const char *flags_name, int64_t branches) {
    const int64_t *ids, *is_leaf;
    FR_TRY(read_ints(in, ids_name, branches, &ids));
    FR_TRY(read_ints(in, flags_name, branches, &is_leaf));
    for (int64_t i = 0; i < branches; i++) {
        FR_TRY(check_index(ids_name, ids[i], is_leaf[i] ? in->forest->node_count - branches : branches));
        in->forest->nodes[i].next[side] = (int32_t)(is_leaf[i] ? branches + ids[i] : ids[i]);
    }
    return NULL;
}

static fr_status read_leaves(reader *in, int64_t branches, int64_t leaves) {
    fr_forest *forest = in->forest;
    const int64_t *targets = fr_list_attribute(in->node, "leaf_targetids").data;
    double *weights;
    FR_TRY(read_doubles(in, "leaf_weights", NULL, leaves, &weights));
    for (int32_t i = 0; i < leaves; i++) {
        FR_TRY(check_index("leaf_targetids", targets[i], forest->target_count));
        forest->nodes[branches + i] = (fr_tree_node){.first = i, .count = 1, .mode = FR_LEAF};
        forest->votes[forest->vote_count++] = (fr_vote){targets[i], weights[i]};
    }
    return NULL;
}

static fr_status read_by_position(reader *in) {
    fr_forest *forest = in->forest;
    int64_t branches, leaves;
    FR_TRY(read_length(in, "nodes_featureids", &branches));
    FR_TRY(read_length(in, "leaf_targetids", &leaves));
    FR_TRY(read_length(in, "tree_roots", &forest->tree_count));
    FR_CHECK_MODEL(forest->tree_count > 0, "it has no tree");
    FR_TRY(allocate(in, branches + leaves, leaves));
    FR_TRY(read_mode_numbers(in, branches));
    FR_TRY(read_tests(in, branches, "nodes_splits", NULL));
    FR_TRY(read_sets(in, branches));
    FR_TRY(link_side(in, 0, "nodes_falsenodeids", "nodes_falseleafs", branches));
    FR_TRY(link_side(in, 1, "nodes_truenodeids", "nodes_trueleafs", branches));
    FR_TRY(read_leaves(in, branches, leaves));
    const int64_t *roots = fr_list_attribute(in->node, "tree_roots").data;
    FR_NEED(forest->roots = fr_arena_alloc(in->arena, (size_t)forest->tree_count, sizeof *forest->roots));
    for (int64_t i = 0; i < forest->tree_count; i++) {
        FR_TRY(check_index("tree_roots", roots[i], branches));
        forest->roots[i] = (int32_t)roots[i];
    }
    return NULL;
}

fr_status fr_read_trees_by_position(const fr_node *node, fr_arena *arena, fr_forest *forest) {
    reader in = {node, forest, arena};
    fr_status status = read_by_position(&in);
    fr_arena_free(&in.scratch);
    return status;
}

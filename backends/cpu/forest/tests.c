// Restating a forest's branches as tests on the keys of columns; see kernels/forest.h.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "cpu/forest/build.h"
#include "ops/dictionary.h"

#define MISSING_BIT (UINT32_C(1) << CPU_SET_BITS)
#define NONE (-1)

// A number that a column's keys are worked out from. Each feature has a group of them for its sets, and in a forest
// of float64 another for its thresholds.
typedef struct point {
    int64_t group;
    double value;
} point;

typedef struct restating {
    cpu_forest_build *build;
    const fr_tree_node *nodes;
    point *points; // sorted and distinct; the build's `points` are their values
    fr_dictionary column_numbers;
    int32_t *parents;        // how many each node has, counting a tree as its root's
    bool *is_absorbed;       // by its parent's set
    int32_t *test_of_column; // for a set's column: the last test that was made on it
} restating;

static bool is_set(const fr_tree_node *node) {
    return node->mode == FR_BRANCH_EQ || node->mode == FR_BRANCH_NEQ || node->mode == FR_BRANCH_MEMBER;
}

static int64_t group_of(const fr_tree_node *node) {
    return 2 * (int64_t)node->feature + is_set(node);
}

// The numbers that the node compares with.
static const double *values_of(const fr_forest *source, const fr_tree_node *node, int32_t *count) {
    *count = node->mode == FR_BRANCH_MEMBER ? node->count : 1;
    return node->mode == FR_BRANCH_MEMBER ? source->members + node->first : &node->threshold;
}

// ---- Points ----

static bool equal_goes_right(const fr_tree_node *node) {
    return node->mode == FR_BRANCH_LT || node->mode == FR_BRANCH_GTE;
}

// A threshold's point is the highest number that goes left. A NaN is equal to nothing and ordered with nothing, so it
// is never looked for. As a point it counts as infinity, which only makes sure that its group is not empty.
static point point_of(const fr_tree_node *node, double value) {
    if (equal_goes_right(node)) value = nextafter(value, -INFINITY);
    return (point){group_of(node), isnan(value) ? INFINITY : value};
}

static int compare_points(const void *first, const void *second) {
    const point *a = first, *b = second;
    return a->group != b->group ? (a->group > b->group) - (a->group < b->group)
                                : (a->value > b->value) - (a->value < b->value);
}

static fr_status collect_points(restating *state) {
    cpu_forest_build *build = state->build;
    FR_LIST(point) all = {0};
    for (const fr_tree_node *node = state->nodes; node < state->nodes + build->source->node_count; node++) {
        if (node->mode == FR_LEAF || !(is_set(node) || build->counts.is_double)) continue;
        int32_t count;
        const double *values = values_of(build->source, node, &count);
        for (int32_t i = 0; i < fr_max(count, 1); i++)
            FR_NEED(FR_PUSH(&build->arena, all, point_of(node, count ? values[i] : NAN)));
        build->counts.has_sets |= is_set(node);
    }
    if (all.count) qsort(all.items, all.count, sizeof *all.items, compare_points);
    state->points = all.items;
    FR_NEED(build->points = fr_arena_alloc(&build->arena, all.count, sizeof *build->points));
    for (size_t i = 0; i < all.count; i++) {
        if (build->point_count && !compare_points(&all.items[i], &all.items[build->point_count - 1])) continue;
        build->points[build->point_count] = all.items[i].value;
        all.items[build->point_count++] = all.items[i];
    }
    return NULL;
}

// How many points come before this one.
static int32_t place_of(const restating *state, point wanted) {
    int64_t low = 0, high = state->build->point_count;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (compare_points(&state->points[middle], &wanted) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return (int32_t)low;
}

// ---- Columns ----

// Finds or adds a column of the node's group. `variant` is 1 if NaN goes right; for a set, it counts the group's points
// in runs of CPU_SET_BITS.
static fr_status find_column(restating *state, const fr_tree_node *node, int32_t variant, uint32_t *number) {
    cpu_forest_build *build = state->build;
    int64_t group = group_of(node), key = (int64_t)variant << 32 | group;
    *number = (uint32_t)fr_dictionary_add_int(&state->column_numbers, key, (int32_t)build->columns.count);
    if (*number < build->columns.count) return NULL;
    cpu_forest_column column = {CPU_ORDER_COLUMN, node->feature, variant ? UINT32_MAX : 0};
    if (is_set(node) || build->counts.is_double) {
        column.kind = CPU_RANK_COLUMN;
        column.first_point = place_of(state, (point){group, -INFINITY});
        column.point_count = place_of(state, (point){group + 1, -INFINITY}) - column.first_point;
    }
    if (is_set(node)) {
        int32_t before = variant * CPU_SET_BITS;
        column = (cpu_forest_column){CPU_SET_COLUMN, node->feature, MISSING_BIT, column.first_point + before,
                                     (int32_t)fr_min(CPU_SET_BITS, column.point_count - before)};
    }
    FR_NEED(FR_PUSH(&build->arena, build->columns, column));
    return NULL;
}

// ---- Tests ----

static fr_status add_test(cpu_forest_build *build, cpu_tree_test test, int32_t *number) {
    const cpu_tree_test *tests = build->tests.items;
    if (test.column) test.height = 1 + (int32_t)fr_max(tests[test.next[0]].height, tests[test.next[1]].height);
    *number = (int32_t)build->tests.count;
    FR_NEED(FR_PUSH(&build->arena, build->tests, test));
    return NULL;
}

static fr_status restate_order(restating *state, const fr_tree_node *node, int32_t *number) {
    cpu_forest_build *build = state->build;
    // The side of low numbers is the left. No number passes a test against NaN, so all of them go right.
    bool holds_right = !isnan(node->threshold) && (node->mode == FR_BRANCH_GT || node->mode == FR_BRANCH_GTE);
    cpu_tree_test test = {.mask = UINT32_MAX,
                          .next = {build->test_of[node->next[!holds_right]], build->test_of[node->next[holds_right]]}};
    FR_TRY(find_column(state, node, node->holds_if_missing == holds_right, &test.column));
    if (isnan(node->threshold)) return add_test(build, test, number);
    if (!build->counts.is_double) {
        uint32_t bits;
        memcpy(&bits, &(float){(float)node->threshold}, sizeof bits);
        test.threshold = cpu_float_key(bits) - equal_goes_right(node);
    } else if (!equal_goes_right(node) || node->threshold > -INFINITY) {
        int32_t first = build->columns.items[test.column].first_point;
        test.threshold = (uint32_t)(1 + place_of(state, point_of(node, node->threshold)) - first);
    }
    return add_test(build, test, number);
}

// Converters spell a set as a chain of tests for equality that lead to one node. This gives the next link, or NONE.
static int32_t next_in_set(const restating *state, const fr_tree_node *node) {
    if (!is_set(node) || node->mode == FR_BRANCH_NEQ || state->parents[node->next[0]] > 1) return NONE;
    const fr_tree_node *next = &state->nodes[node->next[0]];
    bool is_alike = is_set(next) && next->mode != FR_BRANCH_NEQ && next->feature == node->feature;
    return is_alike && next->next[1] == node->next[1] ? node->next[0] : NONE;
}

// A set under construction: a chain of tests, one for each column that it has members in.
typedef struct set_chain {
    int32_t first_test; // tests from this one on are the set's
    int32_t head, inside;
} set_chain;

static fr_status add_bits(restating *state, const fr_tree_node *node, int32_t run, uint32_t bits, set_chain *set) {
    uint32_t column;
    FR_TRY(find_column(state, node, run, &column));
    int32_t *test = &state->test_of_column[column];
    if (*test < set->first_test) {
        FR_TRY(add_test(state->build, (cpu_tree_test){.column = column, .next = {set->head, set->inside}}, test));
        set->head = *test;
    }
    state->build->tests.items[*test].mask |= bits;
    return NULL;
}

static fr_status restate_set(restating *state, int32_t index, int32_t *number) {
    cpu_forest_build *build = state->build;
    const fr_tree_node *head = &state->nodes[index], *last = head;
    while (next_in_set(state, last) != NONE) last = &state->nodes[last->next[0]];
    bool holds_inside = head->mode != FR_BRANCH_NEQ, has_missing = false;
    set_chain set = {(int32_t)build->tests.count, build->test_of[last->next[!holds_inside]],
                     build->test_of[last->next[holds_inside]]};
    int32_t first_point = place_of(state, (point){group_of(head), -INFINITY}), run = 0;
    for (; index != NONE; index = next_in_set(state, &state->nodes[index])) {
        int32_t count;
        const double *values = values_of(build->source, &state->nodes[index], &count);
        for (int32_t i = 0; i < count; i++) {
            if (isnan(values[i])) continue;
            int32_t place = place_of(state, point_of(head, values[i])) - first_point;
            run = place / CPU_SET_BITS;
            FR_TRY(add_bits(state, head, run, UINT32_C(1) << place % CPU_SET_BITS, &set));
        }
        has_missing |= holds_inside && state->nodes[index].holds_if_missing;
    }
    if (has_missing) FR_TRY(add_bits(state, head, run, MISSING_BIT, &set));
    *number = set.head;
    return NULL;
}

static fr_status find_chains(restating *state) {
    const fr_forest *source = state->build->source;
    fr_arena *arena = &state->build->arena;
    FR_NEED(state->parents = fr_arena_alloc(arena, (size_t)source->node_count, sizeof *state->parents));
    FR_NEED(state->is_absorbed = fr_arena_alloc(arena, (size_t)source->node_count, sizeof *state->is_absorbed));
    if (!state->build->counts.has_sets) return NULL;
    for (int64_t i = 0; i < source->tree_count; i++) state->parents[source->roots[i]]++;
    for (int64_t i = 0; i < source->node_count; i++) {
        for (int side = 0; state->nodes[i].mode != FR_LEAF && side < 2; side++)
            state->parents[state->nodes[i].next[side]]++;
    }
    for (int64_t i = 0; i < source->node_count; i++) {
        int32_t next = next_in_set(state, &state->nodes[i]);
        if (next != NONE) state->is_absorbed[next] = true;
    }
    return NULL;
}

fr_status fr_cpu_forest_tests(cpu_forest_build *build) {
    const fr_forest *source = build->source;
    restating state = {build, source->nodes};
    FR_TRY(collect_points(&state));
    FR_TRY(find_chains(&state));
    size_t most_columns = (size_t)(1 + fr_min(2 * source->feature_count, source->node_count) + build->point_count);
    FR_TRY(fr_dictionary_create(&build->arena, (int64_t)most_columns, false, &state.column_numbers));
    FR_NEED(state.test_of_column = fr_arena_alloc(&build->arena, most_columns, sizeof *state.test_of_column));
    FR_NEED(build->test_of = fr_arena_alloc(&build->arena, (size_t)source->node_count, sizeof *build->test_of));
    build->tests.capacity = (size_t)source->node_count;
    FR_NEED(build->tests.items = fr_arena_alloc(&build->arena, build->tests.capacity, sizeof *build->tests.items));
    FR_NEED(FR_PUSH(&build->arena, build->columns, (cpu_forest_column){0}));
    // Children come first. So test 0 is a leaf, and a 0 in `test_of_column` is no set's test.
    for (int64_t i = source->node_count; i-- > 0;) {
        int32_t index = source->order[i], *number = &build->test_of[index];
        const fr_tree_node *node = &source->nodes[index];
        if (state.is_absorbed[index]) continue;
        if (node->mode == FR_LEAF)
            FR_TRY(add_test(build, (cpu_tree_test){.threshold = build->payloads[index]}, number));
        else
            FR_TRY(is_set(node) ? restate_set(&state, index, number) : restate_order(&state, node, number));
    }
    build->counts.columns = (int64_t)build->columns.count;
    return NULL;
}

// Each tree is laid out level by level. A slot holds a copy of a test, and slots 2i and 2i + 1 are siblings. A test
// with several parents has a slot under each of them, but its own children have one pair, so nothing is duplicated
// further down.
#include "cpu/forest/layout.h"

#include <string.h>

#include "base/numbers.h"
#include "cpu/forest/build.h"

// A step of a walk that drops finished walkers costs about this many plain steps.
#define RAGGED_STEP_COST 1.5

// The most nodes of one tree that are swept.
#define MAX_SWEPT 256

typedef struct slot {
    int32_t test, depth;
    bool has_own_children; // they were placed for it, and not for another copy of its test
    bool continues_set;    // it is a left child, and goes right to the same test as its parent does
} slot;

enum { COLUMNS, POINTS, NODES, SWEPT, ROOTS, TREES, BLOCK_WALKS, LEAVES, ARRAY_COUNT };

// The start of the prepared form. Its arrays follow.
typedef struct header {
    cpu_forest_counts counts;
    int64_t offsets[ARRAY_COUNT];
} header;

typedef struct layout {
    cpu_forest_build build;
    FR_LIST(slot) slots;
    int32_t *children; // for each test, the slot of its left child; 0 until it has one
    FR_LIST(cpu_swept_node) swept;
    uint32_t *roots;
    cpu_walk *block_walks;
    header header;
    const void *arrays[ARRAY_COUNT]; // but not the nodes, which are written straight into the form
    int64_t bytes[ARRAY_COUNT], total_bytes;
} layout;

static uint32_t node_at(const layout *work, int64_t index) {
    int64_t pair_words = work->build.counts.has_sets ? CPU_NODE_MASK + 2 : CPU_NODE_MASK;
    return (uint32_t)(index / 2 * pair_words + index % 2);
}

static const cpu_tree_test *test_at(const layout *work, int64_t index) {
    return &work->build.tests.items[work->slots.items[index].test];
}

static bool add_pair(layout *work, int32_t left, int32_t right, int32_t depth) {
    return FR_PUSH(&work->build.arena, work->slots, ((slot){left, depth})) &&
           FR_PUSH(&work->build.arena, work->slots, ((slot){right, depth}));
}

// A root's sibling is never reached. Test 0, which is a leaf, fills its slot.
static fr_status place_tree(layout *work, int32_t root) {
    size_t first = work->slots.count;
    FR_NEED(add_pair(work, root, 0, 0));
    for (size_t i = first; i < work->slots.count; i++) {
        slot parent = work->slots.items[i];
        const cpu_tree_test *test = test_at(work, (int64_t)i);
        if (!test->column || work->children[parent.test]) continue;
        work->slots.items[i].has_own_children = true;
        work->children[parent.test] = (int32_t)work->slots.count;
        FR_NEED(add_pair(work, test->next[0], test->next[1], parent.depth + 1));
        const cpu_tree_test *left = &work->build.tests.items[test->next[0]];
        work->slots.items[work->slots.count - 2].continues_set = left->column && left->next[1] == test->next[1];
    }
    return NULL;
}

// ---- Planning walks ----

// For walkers that need at most `height` steps, and about `typical` on average.
static cpu_walk plan_walk(int32_t height, double typical) {
    int32_t steps = (int32_t)(typical > 0 ? typical * 0.8 : 0);
    double ragged_cost = steps + RAGGED_STEP_COST * (typical - steps + 2);
    return height <= ragged_cost || height <= 2 ? (cpu_walk){height} : (cpu_walk){steps, true};
}

// Training puts about as many samples in one leaf as in another, so this estimates the length of a sample's path.
static double mean_leaf_depth(const layout *work, int64_t first) {
    double total = 0, leaves = 0;
    for (int64_t i = first + 2; i < (int64_t)work->slots.count; i++) {
        if (test_at(work, i)->column) continue;
        total += work->slots.items[i].depth;
        leaves++;
    }
    return leaves ? total / leaves : 0;
}

// Returns the slot after the last one to sweep. Levels are swept from the root down, while that costs less than the
// steps that it saves: sweeping about as many nodes as a vector has lanes costs as much as one step.
static int64_t choose_sweep(const layout *work, int64_t first, double typical) {
    int64_t end = (int64_t)work->slots.count, best = first, branches = 0;
    int32_t height = test_at(work, first)->height;
    double least = -1;
    for (int64_t i = first; i <= end && branches <= MAX_SWEPT; i++) {
        if (i == first || i == end || work->slots.items[i].depth != work->slots.items[i - 1].depth) {
            int32_t depth = i == end ? height : work->slots.items[i].depth;
            double left = typical > depth ? typical - depth : 0;
            cpu_walk walk = plan_walk(height - depth, left);
            double cost = (double)branches / work->build.lanes + walk.steps +
                          (walk.is_ragged ? RAGGED_STEP_COST * (left - walk.steps + 2) : 0);
            if (least < 0 || cost < least) {
                least = cost;
                best = i;
            }
        }
        branches += i < end && test_at(work, i)->column;
    }
    return best;
}

// Only a slot with its own children is swept, so the swept part is a tree and no two of its exits are one slot.
static bool is_swept(const layout *work, int64_t index, int64_t end) {
    return index < end && work->slots.items[index].has_own_children;
}

static int64_t left_child(const layout *work, int64_t index) {
    return work->children[work->slots.items[index].test];
}

// The slot where a sample that always goes left from `index` leaves the swept part.
static int64_t exit_of(const layout *work, int64_t index, int64_t end) {
    while (is_swept(work, index, end)) index = left_child(work, index);
    return index;
}

static fr_status plan_tree(layout *work, int64_t first, double typical, cpu_tree *tree) {
    int64_t end = choose_sweep(work, first, typical), leftmost = exit_of(work, first, end);
    int32_t height = test_at(work, leftmost)->height;
    tree->first_place = node_at(work, leftmost);
    tree->first_swept = (int32_t)work->swept.count;
    for (int64_t i = first; i < end; i++) {
        if (!is_swept(work, i, end) || work->slots.items[i].continues_set) continue;
        // The tests of one set are swept in a row, so they can all send samples to the first one's right child.
        int64_t right = exit_of(work, left_child(work, i) + 1, end), link = i;
        uint32_t place = node_at(work, exit_of(work, i, end));
        do {
            const cpu_tree_test *test = test_at(work, link);
            cpu_swept_node swept = {test->column * CPU_FOREST_STRIDE, test->mask, test->threshold, place,
                                    node_at(work, right)};
            FR_NEED(FR_PUSH(&work->build.arena, work->swept, swept));
            tree->swept_count++;
            link = left_child(work, link);
        } while (is_swept(work, link, end) && work->slots.items[link].continues_set);
        height = (int32_t)fr_max(height, test_at(work, right)->height);
    }
    int32_t swept_levels = end == first ? 0 : work->slots.items[end - 1].depth + 1;
    tree->walk = plan_walk(height, typical > swept_levels ? typical - swept_levels : 0);
    return NULL;
}

static fr_status place_trees(layout *work) {
    cpu_forest_build *build = &work->build;
    int64_t trees = build->counts.trees;
    FR_NEED(work->children = fr_arena_alloc(&build->arena, build->tests.count, sizeof *work->children));
    FR_NEED(work->roots = fr_arena_alloc(&build->arena, (size_t)trees, sizeof *work->roots));
    FR_NEED(work->block_walks =
                fr_arena_alloc(&build->arena, (size_t)fr_ceil_div(trees, CPU_FOREST_BLOCK), sizeof *work->block_walks));
    work->slots.capacity = build->tests.count + (size_t)trees;
    FR_NEED(work->slots.items = fr_arena_alloc(&build->arena, work->slots.capacity, sizeof *work->slots.items));
    for (int64_t start = 0; start < trees; start += CPU_FOREST_BLOCK) {
        int64_t count = fr_min(CPU_FOREST_BLOCK, trees - start), height = 0;
        double total_depth = 0;
        for (int64_t i = start; i < start + count; i++) {
            int64_t first = (int64_t)work->slots.count;
            FR_TRY(place_tree(work, build->test_of[build->source->roots[i]]));
            work->roots[i] = node_at(work, first);
            double typical = mean_leaf_depth(work, first);
            FR_TRY(plan_tree(work, first, typical, &build->trees[i]));
            height = fr_max(height, test_at(work, first)->height);
            total_depth += typical;
        }
        work->block_walks[start / CPU_FOREST_BLOCK] = plan_walk((int32_t)height, total_depth / (double)count);
    }
    return NULL;
}

// ---- The prepared form ----

static void add_array(layout *work, int which, const void *items, int64_t count, size_t size) {
    work->arrays[which] = items;
    work->bytes[which] = count * (int64_t)size;
    work->header.offsets[which] = fr_round_up(work->total_bytes, FR_ALIGNMENT);
    work->total_bytes = work->header.offsets[which] + work->bytes[which];
}

// Does nothing the second time.
static fr_status lay_out(layout *work) {
    if (work->total_bytes) return NULL;
    cpu_forest_build *build = &work->build;
    FR_TRY(fr_cpu_forest_leaves(build));
    FR_TRY(fr_cpu_forest_tests(build));
    if (build->counts.columns > UINT32_MAX / CPU_FOREST_STRIDE)
        return fr_error(FERRULE_LIMIT_EXCEEDED, "its trees read too many features");
    FR_TRY(place_trees(work));
    int64_t trees = build->counts.trees;
    work->header.counts = build->counts;
    work->total_bytes = sizeof(header);
    add_array(work, COLUMNS, build->columns.items, build->counts.columns, sizeof *build->columns.items);
    add_array(work, POINTS, build->points, build->point_count, sizeof *build->points);
    add_array(work, NODES, NULL, node_at(work, (int64_t)work->slots.count), sizeof(uint32_t));
    add_array(work, SWEPT, work->swept.items, (int64_t)work->swept.count, sizeof *work->swept.items);
    add_array(work, ROOTS, work->roots, trees, sizeof *work->roots);
    add_array(work, TREES, build->trees, trees, sizeof *build->trees);
    add_array(work, BLOCK_WALKS, work->block_walks, fr_ceil_div(trees, CPU_FOREST_BLOCK), sizeof *work->block_walks);
    add_array(work, LEAVES, build->leaves, (int64_t)build->leaf_bytes, 1);
    return NULL;
}

static fr_status fill_size(const void *context, void *bytes) {
    layout *work = *(layout *const *)context;
    FR_TRY(lay_out(work));
    *(int64_t *)bytes = work->total_bytes;
    return NULL;
}

static fr_status fill_form(const void *context, void *bytes) {
    layout *work = *(layout *const *)context;
    FR_TRY(lay_out(work));
    *(header *)bytes = work->header;
    for (int i = 0; i < ARRAY_COUNT; i++) {
        if (work->arrays[i]) memcpy((char *)bytes + work->header.offsets[i], work->arrays[i], (size_t)work->bytes[i]);
    }
    uint32_t *nodes = (uint32_t *)((char *)bytes + work->header.offsets[NODES]);
    for (int64_t i = 0; i < (int64_t)work->slots.count; i++) {
        const cpu_tree_test *test = test_at(work, i);
        uint32_t *node = nodes + node_at(work, i);
        node[CPU_NODE_THRESHOLD] = test->threshold;
        node[CPU_NODE_COLUMN] = test->column * CPU_FOREST_STRIDE;
        node[CPU_NODE_CHILD] = node_at(work, test->column ? left_child(work, i) : i);
        if (work->build.counts.has_sets) node[CPU_NODE_MASK] = test->mask;
    }
    return NULL;
}

// The form's size is known only once it has been worked out, so the size is a prepared weight too.
static fr_status get_form(const cpu_lowering *lowering, layout *work, const void **form) {
    fr_key key = fr_key_int(fr_key_join(work->build.source->key, lowering->target->layout_key), work->build.lanes);
    key = fr_key_string(key, work->build.counts.is_double ? "float64 forest" : "float32 forest");
    fr_prepared *store = lowering->device->prepared;
    const void *size;
    FR_TRY(fr_prepared_get(store, fr_key_string(key, "size"), sizeof(int64_t), fill_size, &work, &size));
    return fr_prepared_get(store, key, (size_t) * (const int64_t *)size, fill_form, &work, form);
}

static const void *array_of(const header *form, int which) {
    return (const char *)form + form->offsets[which];
}

fr_status fr_cpu_prepare_forest(cpu_lowering *lowering, const fr_forest *source, ferrule_dtype dtype,
                                cpu_forest *forest) {
    cpu_forest_counts counts = {
        .trees = source->tree_count, .targets = source->target_count, .is_double = dtype == FERRULE_FLOAT64};
    layout work = {.build = {source, lowering->target->isa.lanes, .counts = counts}};
    const void *bytes = NULL;
    fr_status status = get_form(lowering, &work, &bytes);
    fr_arena_free(&work.build.arena);
    FR_TRY(status);
    const header *form = bytes;
    *forest = (cpu_forest){.counts = form->counts,
                           .columns = array_of(form, COLUMNS),
                           .points = array_of(form, POINTS),
                           .nodes = array_of(form, NODES),
                           .swept = array_of(form, SWEPT),
                           .roots = array_of(form, ROOTS),
                           .trees = array_of(form, TREES),
                           .block_walks = array_of(form, BLOCK_WALKS),
                           .leaves = array_of(form, LEAVES),
                           .bases = source->bases,
                           .base_count = source->base_count,
                           .divisor = source->aggregate == FR_AGGREGATE_AVERAGE ? source->tree_count : 1};
    return NULL;
}

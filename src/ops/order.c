// Operators that sort: TopK and Unique. NaN counts as larger than any number.
#include <inttypes.h>
#include <stdlib.h>

#include "ops/dictionary.h"
#include "ops/filter.h"
#include "ops/guesses.h"
#include "ops/loops.h"
#include "ops/row_rules.h"
#include "ops/rules.h"
#include "ops/string_order.h"

// ---- TopK ----

static fr_status top_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_set_output_dtype(node, 0, fr_input_dtype(node, 0));
    fr_set_output_dtype(node, 1, FERRULE_INT64);
    FR_TRY(fr_expect_dtype(node, 0, FR_NUMBERS));
    return fr_expect_dtype(node, 1, FR_INDICES);
}

static fr_status top_shapes(fr_call *call) {
    fr_shape shape = call->in[0]->shape;
    int axis = 0;
    int64_t k = ferrule_node_int(call->node, "k", -1);
    FR_TRY(fr_node_axis(call->node, -1, shape.rank, &axis));
    FR_TRY(fr_call_int(call, 1, &k));
    FR_CHECK_INPUT(k >= 0 && k <= shape.dims[axis], "k is %" PRId64 ", but must be from 0 to %" PRId64, k,
                   shape.dims[axis]);
    shape.dims[axis] = k;
    for (int i = 0; i < call->node->output_count; i++) call->out[i].shape = shape;
    return NULL;
}

// Of two equal elements, the one with the lower index ranks higher.
static bool is_worse(const uint64_t *keys, int64_t a, int64_t b) {
    return keys[a] != keys[b] ? keys[a] < keys[b] : a > b;
}

// Puts `item` into a heap of positions with the worst on top, starting from an empty place.
static void sift_down(const uint64_t *keys, int64_t *heap, int64_t count, int64_t place, int64_t item) {
    for (int64_t child = 2 * place + 1; child < count; place = child, child = 2 * place + 1) {
        if (child + 1 < count && is_worse(keys, heap[child + 1], heap[child])) child++;
        if (!is_worse(keys, heap[child], item)) break;
        heap[place] = heap[child];
    }
    heap[place] = item;
}

// Finds the positions of the k largest keys, best first.
static void select_best(const uint64_t *keys, int64_t count, int64_t k, int64_t *best) {
    for (int64_t i = k - 1; i >= 0; i--) sift_down(keys, best, k, i, i);
    for (int64_t i = k; i < count; i++) {
        if (keys[i] > keys[best[0]]) sift_down(keys, best, k, 0, i);
    }
    for (int64_t last = k - 1; last > 0; last--) {
        int64_t worst = best[0];
        sift_down(keys, best, last, 0, best[last]);
        best[last] = worst;
    }
}

static fr_status top_evaluate(fr_call *call) {
    const fr_tensor *input = call->in[0], *values = fr_call_output(call, 0), *indices = fr_call_output(call, 1);
    int axis = 0;
    FR_TRY(fr_node_axis(call->node, -1, input->shape.rank, &axis));
    fr_around around = fr_around_axis(&input->shape, axis);
    int64_t k = call->out[0].shape.dims[axis];
    uint64_t *keys = fr_arena_alloc(call->scratch, (size_t)around.size, sizeof *keys);
    int64_t *best = fr_arena_alloc(call->scratch, (size_t)k, sizeof *best);
    FR_NEED(keys && best);
    bool largest = ferrule_node_int(call->node, "largest", 1);
    for (int64_t outer = 0; outer < around.outer; outer++) {
        for (int64_t inner = 0; inner < around.inner; inner++) {
            int64_t from = outer * around.size * around.inner + inner, to = outer * k * around.inner + inner;
            fr_load_order_keys(input, from, around.inner, around.size, keys);
            for (int64_t i = 0; i < around.size && !largest; i++) keys[i] = ~keys[i];
            select_best(keys, around.size, k, best);
            for (int64_t i = 0; i < k; i++, to += around.inner) {
                if (indices) ((int64_t *)indices->data)[to] = best[i];
                if (!values) continue;
                fr_copy_element(fr_element_at(values, to), fr_element_at(input, from + best[i] * around.inner),
                                ferrule_dtype_size(input->dtype));
            }
        }
    }
    return NULL;
}

// ---- Unique ----

// The slices of a tensor along an axis.
typedef struct slices {
    fr_around around;
    const uint64_t *keys;
    const fr_string *strings; // instead of keys
} slices;

static int compare_slices(const slices *all, int64_t a, int64_t b) {
    fr_around around = all->around;
    for (int64_t outer = 0; outer < around.outer; outer++) {
        for (int64_t inner = 0; inner < around.inner; inner++) {
            int64_t x = (outer * around.size + a) * around.inner + inner, y = x + (b - a) * around.inner;
            int order = all->strings ? fr_string_compare(all->strings[x], all->strings[y])
                                     : (all->keys[x] > all->keys[y]) - (all->keys[x] < all->keys[y]);
            if (order) return order;
        }
    }
    return 0;
}

static int compare_stably(const void *left, const void *right, void *all) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    int order = compare_slices(all, a, b);
    return order ? order : (a > b) - (a < b);
}

// Unique's outputs after the first, which are lists of integers.
typedef struct groups {
    int64_t count;
    int64_t *firsts, *of_slice, *sizes;
} groups;

static fr_status group_slices(slices *all, bool sorted, fr_arena *arena, groups *found) {
    int64_t count = all->around.size, *order = fr_arena_alloc(arena, (size_t)count, 5 * sizeof *order);
    FR_NEED(order);
    int64_t *leader = order + count; // the first slice that equals each
    *found = (groups){0, order + 2 * count, order + 3 * count, order + 4 * count};
    for (int64_t i = 0; i < count; i++) order[i] = i;
    qsort_r(order, (size_t)count, sizeof *order, compare_stably, all);
    for (int64_t i = 0; i < count; i++) {
        leader[order[i]] = i > 0 && compare_slices(all, order[i - 1], order[i]) == 0 ? leader[order[i - 1]] : order[i];
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t slice = sorted ? order[i] : i;
        if (leader[slice] == slice) found->firsts[found->count++] = slice;
        found->of_slice[slice] = leader[slice] == slice ? found->count - 1 : found->of_slice[leader[slice]];
        found->sizes[found->of_slice[slice]]++;
    }
    return NULL;
}

static int64_t add_element(fr_dictionary *seen, const slices *all, int64_t index, int64_t group) {
    return all->strings ? fr_dictionary_add_string(seen, all->strings[index], (int32_t)group)
                        : fr_dictionary_add_int(seen, (int64_t)all->keys[index], (int32_t)group);
}

// The same for slices of one element. They are grouped by hashing, so that only the distinct ones need sorting.
static fr_status group_elements(slices *all, bool sorted, fr_arena *arena, groups *found) {
    int64_t count = all->around.size, *lists = fr_arena_alloc(arena, (size_t)count, 2 * sizeof *lists);
    FR_NEED(lists);
    *found = (groups){0, lists, lists + count};
    fr_dictionary seen = {0};
    for (int64_t i = 0, room = 0; i < count; i++) {
        if (found->count == room) { // a table for every element would be slow where few are distinct
            room = fr_min(count, fr_max(1024, 8 * room));
            FR_TRY(fr_dictionary_create(arena, room, all->strings, &seen));
            for (int64_t group = 0; group < found->count; group++) add_element(&seen, all, found->firsts[group], group);
        }
        found->of_slice[i] = add_element(&seen, all, i, found->count);
        if (found->of_slice[i] == found->count) found->firsts[found->count++] = i;
    }
    int64_t *places = fr_arena_alloc(arena, (size_t)found->count, 2 * sizeof *places);
    FR_NEED(places);
    found->sizes = places + found->count;
    if (sorted) qsort_r(found->firsts, (size_t)found->count, sizeof *found->firsts, compare_stably, all);
    for (int64_t group = 0; group < found->count; group++) places[found->of_slice[found->firsts[group]]] = group;
    for (int64_t i = 0; i < count; i++) found->sizes[found->of_slice[i] = places[found->of_slice[i]]]++;
    return NULL;
}

static fr_status unique_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    for (int i = 0; i < node->output_count; i++)
        fr_set_output_dtype(node, i, i ? FERRULE_INT64 : fr_input_dtype(node, 0));
    return fr_expect_dtype(node, 0, FR_REALS | FR_STRINGS);
}

static fr_status find_unique(const fr_node *node, fr_tensor input, fr_arena *arena, ferrule_value **outputs) {
    int axis = 0;
    FR_TRY(fr_axis_or_flatten(node, &input.shape, &axis));
    slices all = {fr_around_axis(&input.shape, axis)};
    if (input.dtype == FERRULE_STRING) {
        all.strings = input.data;
    } else {
        int64_t count = fr_shape_count(&input.shape);
        uint64_t *keys = fr_arena_alloc(arena, (size_t)count, sizeof *keys);
        FR_NEED(all.keys = keys);
        fr_load_order_keys(&input, 0, 1, count, keys);
    }
    groups found;
    bool of_elements = all.around.outer == 1 && all.around.inner == 1;
    FR_TRY((of_elements ? group_elements : group_slices)(&all, ferrule_node_int(node, "sorted", 1), arena, &found));
    if (node->outputs[0]) FR_TRY(fr_take_slices(&input, axis, found.firsts, found.count, &outputs[0]));
    int64_t *lists[] = {NULL, found.firsts, found.of_slice, found.sizes};
    for (int i = 1; i < (int)FR_COUNT_OF(lists); i++) {
        fr_tensor list = {FERRULE_INT64, {1, {i == 2 ? all.around.size : found.count}}, lists[i]};
        if (fr_node_output(node, i)) FR_TRY(fr_value_from_tensor(&list, &outputs[i]));
    }
    return NULL;
}

static fr_status unique_values(const fr_node *node, ferrule_value *const *inputs, ferrule_value **outputs) {
    fr_arena arena = {0};
    fr_status status = find_unique(node, inputs[0]->tensor, &arena, outputs);
    fr_arena_free(&arena);
    return status;
}

FR_OPERATOR(TopK, 1, FR_INPUTS(1, 2), .max_outputs = 2, .shape_inputs = FR_INPUT(1), .types = top_types,
            .shapes = top_shapes, .evaluate = top_evaluate, .mixed_axes = fr_mixes_axis_or_last,
            .guess_shape = fr_guess_same_rank,
            FR_ATTRIBUTES({"axis", ATTR_INT}, {"k", ATTR_INT, .until = 10}, {"largest", ATTR_SWITCH, .since = 11},
                          {"sorted", ATTR_SWITCH, .since = 11}),
            FR_HISTORY({10, FR_REDEFINED, .old_max_inputs = 1}, {11, FR_EXTENDED}));
FR_OPERATOR(Unique, 11, FR_INPUTS(1, 1), .max_outputs = 4, .types = unique_types, .guess_shape = fr_guess_selection,
            .evaluate_values = unique_values, FR_ATTRIBUTES({"axis", ATTR_INT}, {"sorted", ATTR_SWITCH}));

// Unique of numbers. A hash table groups equal slices in the order in which they first come, and only the groups are
// sorted.
#include <stdlib.h>
#include <string.h>

#include "cpu/converters/converters.h"
#include "cpu/kernels/element_types.h"
#include "cpu/sizing_step.h"
#include "cpu/sort_keys.h"
#include "ops/filter.h"
#include "ops/loops.h"
#include "ops/rules.h"

enum { VALUES, FIRSTS, INVERSE, COUNTS };

#define FIRST_TABLE_BITS 8
#define GOLDEN_RATIO UINT64_C(0x9E3779B97F4A7C15)

typedef struct grouping {
    const uint64_t *keys; // `width` for each slice
    int64_t slices, width;
    int64_t *table; // a group's number + 1, or 0
    int bits;
    int64_t count, *firsts, *sizes; // of the groups
} grouping;

// ---- Keys ----

// How an element's bits become a key that orders as it does. Both zeros get one key, and every NaN gets the greatest.
typedef struct key_form {
    uint64_t sign;     // 0 for an unsigned type
    uint64_t infinity; // 0 for an integer
    bool is_bool;
} key_form;

static key_form form_of(ferrule_dtype dtype) {
    const uint64_t sign = UINT64_C(1) << (8 * ferrule_dtype_size(dtype) - 1);
    switch (dtype) {
    case FERRULE_FLOAT16: return (key_form){sign, 0x7C00};
    case FERRULE_BFLOAT16: return (key_form){sign, 0x7F80};
    case FERRULE_FLOAT32: return (key_form){sign, 0x7F800000};
    case FERRULE_FLOAT64: return (key_form){sign, UINT64_C(0x7FF) << 52};
    default:
        return (key_form){fr_dtype_in(dtype, CPU_DTYPES_OF(CPU_SIGNED_TYPES)) ? sign : 0, 0, dtype == FERRULE_BOOL};
    }
}

static inline uint64_t key_of(key_form form, uint64_t bits) {
    if (!form.infinity) return form.is_bool ? bits != 0 : bits ^ form.sign;
    const uint64_t magnitude = bits & ~form.sign, negative = 0 - (uint64_t)(bits != magnitude);
    return form.sign + (magnitude > form.infinity ? form.infinity + 1 : (magnitude ^ negative) - negative);
}

// Writes the keys slice by slice.
static void load_keys(const fr_tensor *input, fr_around around, uint64_t *keys) {
    const key_form form = form_of(input->dtype);
    const size_t size = ferrule_dtype_size(input->dtype);
    if (around.outer == 1) around = (fr_around){.outer = 1, .size = 1, .inner = around.size * around.inner};
    for (int64_t row = 0; around.inner && row < around.outer * around.size; row++) {
        uint64_t *next = keys + (row % around.size * around.outer + row / around.size) * around.inner;
#define LOAD_KEYS(bytes, T)                                       \
    for (int64_t i = 0; size == (bytes) && i < around.inner; i++) \
        next[i] = key_of(form, ((const T *)input->data)[row * around.inner + i]);
        CPU_ELEMENT_SIZES(LOAD_KEYS)
    }
}

// ---- Groups ----

// The place in the table that has these keys' group, or is free for it. `width` is a constant for single elements.
static inline __attribute__((always_inline)) int64_t *find(const grouping *g, const uint64_t *keys, int64_t width) {
    uint64_t hash = 0;
    for (int64_t i = 0; i < width; i++) {
        hash = (hash ^ keys[i]) * GOLDEN_RATIO;
        hash = (hash ^ hash >> 32) * GOLDEN_RATIO;
    }
    for (uint64_t at = hash >> (64 - g->bits);; at = (at + 1) & ((UINT64_C(1) << g->bits) - 1)) {
        if (!g->table[at] || !memcmp(g->keys + g->firsts[g->table[at] - 1] * width, keys, (size_t)width * sizeof *keys))
            return &g->table[at];
    }
}

static fr_status make_table(cpu_sizing *call, grouping *g, int bits) {
    g->bits = bits;
    FR_NEED(g->table = fr_cpu_sized_temporary(call, INT64_C(1) << bits, sizeof *g->table));
    memset(g->table, 0, sizeof *g->table << bits);
    for (int64_t group = 0; group < g->count; group++)
        *find(g, g->keys + g->firsts[group] * g->width, g->width) = group + 1;
    return NULL;
}

// `inverse` may be NULL. The table is kept under a quarter full, since a collision costs a mispredicted branch.
static inline __attribute__((always_inline)) fr_status find_groups(cpu_sizing *call, grouping *g, int64_t width,
                                                                   int64_t *inverse) {
    for (int64_t slice = 0; slice < g->slices; slice++) {
        int64_t *place = find(g, g->keys + slice * width, width), group = *place - 1;
        if (group < 0) {
            group = g->count;
            g->firsts[group] = slice;
            g->sizes[group] = 0;
            *place = ++g->count;
            if (4 * g->count > INT64_C(1) << g->bits) FR_TRY(make_table(call, g, g->bits + 2));
        }
        g->sizes[group]++;
        if (inverse) inverse[slice] = group;
    }
    return NULL;
}

static int compare_groups(const void *left, const void *right, void *context) {
    const grouping *g = context;
    const uint64_t *a = g->keys + g->firsts[*(const uint64_t *)left] * g->width;
    const uint64_t *b = g->keys + g->firsts[*(const uint64_t *)right] * g->width;
    for (int64_t i = 0; i < g->width; i++) {
        if (a[i] != b[i]) return a[i] < b[i] ? -1 : 1;
    }
    return 0;
}

// Renumbers the groups in ascending order.
static fr_status sort_groups(cpu_sizing *call, grouping *g, int64_t *inverse) {
    uint64_t *order = fr_cpu_sized_temporary(call, 4 * g->count, sizeof *order);
    FR_NEED(order);
    uint64_t *numbers = order + g->count;
    if (g->width == 1) {
        for (int64_t i = 0; i < g->count; i++) order[i] = g->keys[g->firsts[i]];
        fr_cpu_sort_keys(order, numbers, g->count);
        for (int64_t i = 0; i < g->count; i++) order[i] = (uint64_t)*find(g, &order[i], 1) - 1;
    } else {
        for (int64_t i = 0; i < g->count; i++) order[i] = (uint64_t)i;
        qsort_r(order, (size_t)g->count, sizeof *order, compare_groups, g);
    }
    int64_t *firsts = (int64_t *)numbers + g->count, *sizes = firsts + g->count;
    for (int64_t i = 0; i < g->count; i++) {
        numbers[order[i]] = (uint64_t)i;
        firsts[i] = g->firsts[order[i]];
        sizes[i] = g->sizes[order[i]];
    }
    g->firsts = firsts;
    g->sizes = sizes;
    for (int64_t slice = 0; inverse && slice < g->slices; slice++) inverse[slice] = (int64_t)numbers[inverse[slice]];
    return NULL;
}

static fr_status output_list(cpu_sizing *call, int index, const int64_t *items, int64_t count) {
    void *result;
    FR_TRY(fr_cpu_sized_output(call, index, (fr_shape){1, {count}}, &result));
    if (result) memcpy(result, items, (size_t)count * sizeof *items);
    return NULL;
}

static fr_status run(cpu_sizing *call) {
    fr_tensor input = *call->in[0];
    int axis = 0;
    FR_TRY(fr_axis_or_flatten(call->node, &input.shape, &axis));
    const fr_around around = fr_around_axis(&input.shape, axis);
    uint64_t *keys = fr_cpu_sized_temporary(call, fr_shape_count(&input.shape), sizeof *keys);
    grouping g = {keys, around.size, around.outer * around.inner};
    FR_NEED(keys && (g.firsts = fr_cpu_sized_temporary(call, g.slices, 2 * sizeof *g.firsts)));
    g.sizes = g.firsts + g.slices;
    load_keys(&input, around, keys);

    void *inverse;
    FR_TRY(fr_cpu_sized_output(call, INVERSE, (fr_shape){1, {g.slices}}, &inverse));
    FR_TRY(make_table(call, &g, FIRST_TABLE_BITS));
    FR_TRY(g.width == 1 ? find_groups(call, &g, 1, inverse) : find_groups(call, &g, g.width, inverse));
    if (ferrule_node_int(call->node, "sorted", 1)) FR_TRY(sort_groups(call, &g, inverse));
    FR_TRY(output_list(call, FIRSTS, g.firsts, g.count));
    FR_TRY(output_list(call, COUNTS, g.sizes, g.count));
    return fr_cpu_output_slices(call, &input, axis, g.firsts, g.count);
}

static fr_status convert(void *builder, const fr_node *node) {
    return fr_cpu_sizing_step(builder, node, "unique", run);
}

CPU_CONVERTER(unique, FR_OPS(Unique), FR_NUMBERS | FR_BOOLS, convert);

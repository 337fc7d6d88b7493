// The descriptor of ferrule.Attention, and how its parameters are kept as attributes.
#include "ops/nn/inner_attention.h"

#include <stddef.h>
#include <string.h>

#include "ops/nn/checks.h"
#include "ops/nn/inner_attention_rules.h"
#include "ops/row_rules.h"

// ---- Parameters ----

typedef enum field_kind { COUNT, FLAG, CHOICE, REAL } field_kind; // int64_t, bool, an enum, float

typedef struct field {
    const char *name;
    size_t offset;
    field_kind kind;
} field;

#define NAMED(name, member, kind) \
    { name, offsetof(fr_attention_parameters, member), kind }
#define FIELD(member, kind) NAMED(#member, member, kind)

// A field that is zero has no attribute.
static const field fields[] = {
    FIELD(heads, COUNT),
    FIELD(key_heads, COUNT),
    FIELD(packed, FLAG),
    FIELD(cache, CHOICE),
    FIELD(evicts, FLAG),
    FIELD(has_scale, FLAG),
    FIELD(scale, REAL),
    FIELD(softcap, REAL),
    FIELD(skipped_queries, COUNT),
    FIELD(alignment, CHOICE),
    FIELD(causal, FLAG),
    FIELD(lookahead, COUNT),
    FIELD(window, COUNT),
    NAMED("position_fill", fills[FR_BY_POSITION].value, REAL),
    NAMED("position_replaces", fills[FR_BY_POSITION].replaces, FLAG),
    NAMED("flag_fill", fills[FR_BY_FLAG].value, REAL),
    NAMED("flag_replaces", fills[FR_BY_FLAG].replaces, FLAG),
    NAMED("both_fill", fills[FR_BY_BOTH].value, REAL),
    NAMED("both_replaces", fills[FR_BY_BOTH].replaces, FLAG),
    FIELD(masked_rows, CHOICE),
    FIELD(may_skip, FLAG),
    FIELD(ragged_masks, FLAG),
    FIELD(interleaved, FLAG),
    FIELD(q_epsilon, REAL),
    FIELD(k_epsilon, REAL),
};

static void with_field(fr_builder *b, const field *f, const void *at) {
    if (f->kind == REAL) {
        if (*(const float *)at != 0) fr_with_float(b, f->name, *(const float *)at);
        return;
    }
    int64_t value = f->kind == COUNT ? *(const int64_t *)at : f->kind == FLAG ? *(const bool *)at : *(const int *)at;
    if (value) fr_with_int(b, f->name, value);
}

static void set_field(const field *f, const fr_attribute *attribute, void *at) {
    if (f->kind == REAL) *(float *)at = attribute->floats[0];
    if (f->kind == COUNT) *(int64_t *)at = attribute->ints[0];
    if (f->kind == FLAG) *(bool *)at = attribute->ints[0];
    if (f->kind == CHOICE) *(int *)at = (int)attribute->ints[0];
}

void fr_attention_fill_all(fr_attention_parameters *parameters, float value, bool replaces) {
    for (int i = 0; i < FR_FILL_CASES; i++) parameters->fills[i] = (fr_attention_fill){value, replaces};
}

fr_node *fr_emit_inner_attention(fr_builder *b, const fr_attention_parameters *parameters,
                                 fr_edge *const inputs[FR_ATTENTION_INPUTS]) {
    for (size_t i = 0; i < FR_COUNT_OF(fields); i++)
        with_field(b, &fields[i], (const char *)parameters + fields[i].offset);
    int count = FR_ATTENTION_INPUTS;
    while (count > 1 && !inputs[count - 1]) count--;
    return fr_emit_node(b, OP_INNER_Attention, inputs, count, FR_ATTENTION_OUTPUTS);
}

// The attributes are in the order of `fields`, so one pass finds them.
fr_attention_parameters fr_attention_parameters_of(const fr_node *node) {
    fr_attention_parameters parameters = {0};
    const fr_attribute *next = node->attributes;
    for (size_t i = 0, left = (size_t)node->attribute_count; left && i < FR_COUNT_OF(fields); i++) {
        if (strcmp(next->name, fields[i].name) != 0) continue;
        set_field(&fields[i], next++, (char *)&parameters + fields[i].offset);
        left--;
    }
    return parameters;
}

// ---- Rules ----

static bool has(const fr_node *node, int input) {
    return fr_node_input(node, input);
}

// Only Ferrule's own code makes these nodes, so a combination that means nothing is its fault.
static bool is_well_formed(const fr_node *node, const fr_attention_parameters *p) {
    bool has_past = has(node, FR_ATTENTION_PAST_K), has_keys = has(node, FR_ATTENTION_K);
    bool has_total = has(node, FR_ATTENTION_TOTAL), at_length = p->cache == FR_CACHE_AT_LENGTH;
    if (has_keys != has(node, FR_ATTENTION_V) || has_past != has(node, FR_ATTENTION_PAST_V)) return false;
    if (p->packed ? has_keys || p->skipped_queries || !p->heads || !p->key_heads : !has_keys && !has_past) return false;
    if (has(node, FR_ATTENTION_COS) != has(node, FR_ATTENTION_SIN)) return false;
    if (at_length ? !has(node, FR_ATTENTION_LENGTHS) || !(has_past || has_total) : has_total) return false;
    bool has_masks = has(node, FR_ATTENTION_MASK) || has(node, FR_ATTENTION_BIAS) || has(node, FR_ATTENTION_PADDING);
    if (p->evicts && (!has_total || !has_past || !p->window || has_masks)) return false;
    if (has(node, FR_ATTENTION_STARTS) && (!at_length || has_total)) return false;
    return (has_total || !has(node, FR_ATTENTION_QUERY_COUNTS)) && p->lookahead >= 0 && p->window >= 0;
}

static fr_status inner_attention_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    fr_attention_parameters p = fr_attention_parameters_of(node);
    if (!is_well_formed(node, &p)) return fr_error(FERRULE_INTERNAL_ERROR, "its inputs do not fit its parameters");
    fr_type_outputs_as_input(node);
    for (int i = 0; i < 2; i++) {
        int like = has(node, FR_ATTENTION_PAST_K) ? FR_ATTENTION_PAST_K + i : FR_ATTENTION_K + i;
        if (has(node, like)) fr_set_output_dtype(node, FR_ATTENTION_PRESENT_K + i, fr_input_dtype(node, like));
    }
    uint32_t integers = FR_INPUT(FR_ATTENTION_LENGTHS) | FR_INPUT(FR_ATTENTION_TOTAL) | FR_INPUT(FR_ATTENTION_STARTS) |
                        FR_INPUT(FR_ATTENTION_QUERY_COUNTS) | FR_INPUT(FR_ATTENTION_POSITIONS) |
                        FR_INPUT(FR_ATTENTION_ASSUMED);
    FR_TRY(fr_inputs_among(node, integers, FR_INDICES));
    FR_TRY(fr_expect_dtype(node, FR_ATTENTION_MASK, FR_FLOATS | FR_BOOLS));
    FR_TRY(fr_expect_dtype(node, FR_ATTENTION_PADDING, FR_BOOLS));
    return fr_inputs_among(node, ~(integers | FR_INPUT(FR_ATTENTION_MASK) | FR_INPUT(FR_ATTENTION_PADDING)), FR_FLOATS);
}

static fr_status inner_attention_shapes(fr_call *call) {
    fr_attention_parameters p = fr_attention_parameters_of(call->node);
    const fr_tensor *in[FR_ATTENTION_INPUTS];
    fr_attention_sizes sizes;
    fr_attention_inputs_of(call, in);
    FR_TRY(fr_attention_measure(&p, in, &sizes));
    for (int i = 0; i < FR_ATTENTION_OUTPUTS; i++) fr_shape_output(call, i, fr_attention_output_shape(&sizes, in, i));
    return NULL;
}

// Y's shape. Made-up sizes seldom fit a mask, which is as long as the past and the new keys together.
static fr_shape guess_shape(const fr_node *node) {
    fr_attention_parameters p = fr_attention_parameters_of(node);
    fr_shape y = node->inputs[FR_ATTENTION_Q]->shape;
    if (y.rank != 3 && y.rank != 4) return fr_any_sizes(p.heads ? FR_UNKNOWN : 4);
    int64_t *width = &y.dims[y.rank - 1], size = FR_UNKNOWN;
    const fr_edge *values = fr_node_input(node, has(node, FR_ATTENTION_V) ? FR_ATTENTION_V : FR_ATTENTION_PAST_V);
    if (p.packed) {
        if (*width > 0) size = *width / (p.heads + 2 * p.key_heads);
    } else if (values->shape.rank == 4) {
        size = values->shape.dims[3];
    } else if (values->shape.rank == 3 && p.key_heads && values->shape.dims[2] > 0) {
        size = values->shape.dims[2] / p.key_heads;
    }
    *width = size < 0 || size > INT32_MAX ? FR_UNKNOWN : y.rank == 4 ? size : size * p.heads;
    return y;
}

// Counts the two products, over the keys that their position does not rule out. Live lengths are data, so each row
// counts as full.
static double inner_attention_flops(const fr_call *call) {
    fr_attention_parameters p = fr_attention_parameters_of(call->node);
    const fr_tensor *in[FR_ATTENTION_INPUTS];
    fr_attention_sizes z = {0};
    fr_attention_inputs_of(call, in);
    ferrule_status_free(fr_attention_measure(&p, in, &z));
    double queries = (double)z.queries, keys = (double)z.present;
    double hidden = z.causal ? (double)fr_max(0, fr_min(z.queries, z.present) - 1 - p.lookahead) : 0;
    double pairs = queries * keys - hidden * (hidden + 1) / 2;
    if (z.causal && p.window && pairs > queries * (double)(p.window + p.lookahead))
        pairs = queries * (double)(p.window + p.lookahead);
    return 2 * (double)z.batch * (double)z.heads * pairs * (double)(z.size + z.value_size);
}

static const char *inner_attention_rows(fr_row_case *at) {
    static const fr_batch_roles roles = {.inputs = {[FR_ATTENTION_Q] = FR_BATCH_FIRST,
                                                    [FR_ATTENTION_K] = FR_BATCH_FIRST,
                                                    [FR_ATTENTION_V] = FR_BATCH_FIRST,
                                                    [FR_ATTENTION_PAST_K] = FR_BATCH_FIRST,
                                                    [FR_ATTENTION_PAST_V] = FR_BATCH_FIRST,
                                                    [FR_ATTENTION_MASK] = FR_BATCH_FIRST_IF_4D,
                                                    [FR_ATTENTION_BIAS] = FR_BATCH_FIRST_IF_4D,
                                                    [FR_ATTENTION_PADDING] = FR_BATCH_FIRST_OR_SHARED,
                                                    [FR_ATTENTION_LENGTHS] = FR_BATCH_FIRST,
                                                    [FR_ATTENTION_STARTS] = FR_BATCH_FIRST,
                                                    [FR_ATTENTION_QUERY_COUNTS] = FR_BATCH_FIRST,
                                                    [FR_ATTENTION_POSITIONS] = FR_BATCH_FIRST_OR_SHARED},
                                         .outputs = {FR_BATCH_FIRST, FR_BATCH_FIRST, FR_BATCH_FIRST}};
    fr_attention_parameters p = fr_attention_parameters_of(at->node);
    const fr_tensor *in[FR_ATTENTION_INPUTS];
    fr_attention_sizes z = {0};
    fr_attention_inputs_of(&at->calls[0], in);
    ferrule_status_free(fr_attention_measure(&p, in, &z));
    if (z.is_prompt && in[FR_ATTENTION_POSITIONS] && at->in[FR_ATTENTION_POSITIONS].kind != FR_ROWS_SAME)
        return "counts every row's positions from the first row's";
    return fr_rows_by_roles(at, &roles);
}

FR_OPERATOR(INNER_Attention, 1, FR_INPUTS(1, FR_ATTENTION_INPUTS), .max_outputs = FR_ATTENTION_OUTPUTS,
            .flags = FR_OP_HEAVY | FR_OP_INNER, .shape_inputs = FR_INPUT(FR_ATTENTION_TOTAL),
            .types = inner_attention_types, .shapes = inner_attention_shapes, .evaluate = fr_inner_attention_evaluate,
            .expand = fr_inner_attention_expand, .flops = inner_attention_flops, .guess_shape = guess_shape,
            .rows = inner_attention_rows);

// LinearAttention. Each head keeps a state matrix. Every token decays it, adds its key and value to it, and then
// multiplies its query by it.
#include <math.h>
#include <string.h>

#include "ops/nn/attention.h"
#include "ops/nn/checks.h"
#include "ops/nn/reals.h"

enum { QUERY, KEY, VALUE, PAST_STATE, DECAY, BETA };
enum { OUTPUT, PRESENT_STATE, STATES };

// Either several queries read one state, or several states share a query and a key.
typedef struct geometry {
    int64_t query_heads, key_heads, state_heads, output_heads;
    int64_t batch, length, key_size, value_size;
} geometry;

static fr_status read_heads(const fr_node *node, geometry *g) {
    FR_TRY(fr_heads_attribute(node, "q_num_heads", true, &g->query_heads));
    FR_TRY(fr_heads_attribute(node, "kv_num_heads", true, &g->key_heads));
    FR_TRY(fr_heads_attribute(node, "v_num_heads", false, &g->state_heads));
    FR_CHECK_MODEL(g->query_heads % g->key_heads == 0, "'q_num_heads' is not a multiple of 'kv_num_heads'");
    FR_CHECK_MODEL(!g->state_heads || (g->query_heads == g->key_heads && g->state_heads % g->key_heads == 0),
                   "'v_num_heads' must be a multiple of 'kv_num_heads', which must equal 'q_num_heads'");
    if (!g->state_heads) g->state_heads = g->key_heads;
    g->output_heads = fr_max(g->query_heads, g->state_heads);
    return NULL;
}

static fr_status check_rule(const fr_node *node) {
    const char *rule = ferrule_node_string(node, "update_rule", "gated_delta");
    bool both = strcmp(rule, "gated_delta") == 0;
    bool gated = both || strcmp(rule, "gated") == 0, delta = both || strcmp(rule, "delta") == 0;
    FR_CHECK_SUPPORT(gated || delta || strcmp(rule, "linear") == 0, "the 'update_rule' \"%s\" is not supported", rule);
    FR_CHECK_MODEL(gated == !!fr_node_input(node, DECAY), "the rule \"%s\" %s 'decay'", rule,
                   gated ? "needs" : "takes no");
    FR_CHECK_MODEL(delta == !!fr_node_input(node, BETA), "the rule \"%s\" %s 'beta'", rule,
                   delta ? "needs" : "takes no");
    return NULL;
}

static fr_status linear_attention_types(fr_node *node, fr_arena *arena) {
    (void)arena;
    geometry g;
    fr_type_outputs_as_input(node);
    for (int i = PRESENT_STATE; i <= STATES && fr_node_input(node, PAST_STATE); i++)
        fr_set_output_dtype(node, i, fr_input_dtype(node, PAST_STATE));
    FR_TRY(fr_inputs_alike(node, ~FR_INPUT(PAST_STATE), FR_FLOATS));
    FR_TRY(fr_expect_dtype(node, PAST_STATE, FR_FLOATS));
    FR_TRY(check_rule(node));
    return read_heads(node, &g);
}

static fr_status geometry_of(const fr_call *call, geometry *g) {
    FR_TRY(read_heads(call->node, g));
    for (int i = QUERY; i <= BETA; i++)
        if (i != PAST_STATE) FR_TRY(fr_input_has_rank(call, i, 3, 3));
    const int64_t *query = call->in[QUERY]->shape.dims;
    g->batch = query[0];
    g->length = query[1];
    g->key_size = query[2] / g->query_heads;
    g->value_size = call->in[VALUE]->shape.dims[2] / g->state_heads;
    FR_CHECK_INPUT(g->key_size > 0 && g->value_size > 0, "its queries or values have fewer elements than heads");
    return NULL;
}

// The elements that an input has for each token; 0 if it is left out.
static int64_t width_of(const fr_call *call, int input) {
    return fr_call_input(call, input) ? call->in[input]->shape.dims[2] : 0;
}

static fr_status has_width(const fr_call *call, const geometry *g, int input, int64_t width) {
    return fr_input_has_shape(call, input, FR_SHAPE(g->batch, g->length, width));
}

static fr_status linear_attention_shapes(fr_call *call) {
    geometry g;
    FR_TRY(geometry_of(call, &g));
    FR_CHECK_INPUT(fr_max(g.key_size, g.value_size) <= FR_MAX_ELEMENTS / g.output_heads, "its heads are too large");
    FR_TRY(has_width(call, &g, QUERY, g.query_heads * g.key_size));
    FR_TRY(has_width(call, &g, KEY, g.key_heads * g.key_size));
    FR_TRY(has_width(call, &g, VALUE, g.state_heads * g.value_size));
    FR_TRY(has_width(call, &g, DECAY, g.state_heads * (width_of(call, DECAY) == g.state_heads ? 1 : g.key_size)));
    FR_TRY(has_width(call, &g, BETA, width_of(call, BETA) == 1 ? 1 : g.state_heads));
    fr_shape state = FR_SHAPE(g.batch, g.state_heads, g.key_size, g.value_size);
    FR_TRY(fr_shape_check(&state));
    fr_shape_output(call, OUTPUT, FR_SHAPE(g.batch, g.length, g.output_heads * g.value_size));
    fr_shape_output(call, PRESENT_STATE, state);
    fr_shape_output(call, STATES, FR_SHAPE(g.batch, g.length, g.state_heads, g.key_size, g.value_size));
    return fr_input_has_shape(call, PAST_STATE, state);
}

static double linear_attention_flops(const fr_call *call) {
    geometry g = {0};
    ferrule_status_free(geometry_of(call, &g));
    double passes = (double)g.output_heads + (double)g.state_heads * (fr_call_input(call, BETA) ? 2 : 1);
    return 2 * passes * (double)g.batch * (double)g.length * (double)g.key_size * (double)g.value_size;
}

// One head of one row of the batch. `token` counts through the whole batch.
typedef struct recurrence {
    const fr_call *call;
    geometry g;
    int64_t head, token;
    double *state;        // [key_size, value_size]
    double *key, *query;  // [key_size]
    double *value, *read; // [value_size]
} recurrence;

static void load_head(const recurrence *r, int input, int64_t head, int64_t size, double *values) {
    fr_load_reals(r->call->in[input], r->token * width_of(r->call, input) + head * size, 1, size, values);
}

// read = vector' state
static void read_state(const recurrence *r, const double *vector) {
    memset(r->read, 0, (size_t)r->g.value_size * sizeof *r->read);
    for (int64_t i = 0; i < r->g.key_size; i++)
        for (int64_t j = 0; j < r->g.value_size; j++) r->read[j] += vector[i] * r->state[i * r->g.value_size + j];
}

static void decay_state(const recurrence *r) {
    int64_t gates = width_of(r->call, DECAY) / r->g.state_heads;
    int64_t run = r->g.key_size / gates * r->g.value_size, first = (r->token * r->g.state_heads + r->head) * gates;
    for (int64_t gate = 0; gate < gates; gate++) {
        double factor = exp(fr_get_real(r->call->in[DECAY], first + gate));
        for (int64_t i = gate * run; i < (gate + 1) * run; i++) r->state[i] *= factor;
    }
}

static void write_state(const recurrence *r) {
    const geometry *g = &r->g;
    load_head(r, KEY, r->head / (g->state_heads / g->key_heads), g->key_size, r->key);
    load_head(r, VALUE, r->head, g->value_size, r->value);
    if (fr_call_input(r->call, BETA)) {
        double beta;
        load_head(r, BETA, width_of(r->call, BETA) == 1 ? 0 : r->head, 1, &beta);
        read_state(r, r->key);
        for (int64_t j = 0; j < g->value_size; j++) r->value[j] = beta * (r->value[j] - r->read[j]);
    }
    for (int64_t i = 0; i < g->key_size; i++)
        for (int64_t j = 0; j < g->value_size; j++) r->state[i * g->value_size + j] += r->key[i] * r->value[j];
}

static void answer_queries(const recurrence *r, double scale) {
    const geometry *g = &r->g;
    int64_t readers = g->output_heads / g->state_heads;
    for (int64_t head = r->head * readers; head < (r->head + 1) * readers; head++) {
        load_head(r, QUERY, head / (g->output_heads / g->query_heads), g->key_size, r->query);
        read_state(r, r->query);
        for (int64_t j = 0; j < g->value_size; j++) r->read[j] *= scale;
        fr_store_reals(&r->call->out[OUTPUT], (r->token * g->output_heads + head) * g->value_size, g->value_size,
                       r->read);
    }
}

static void store_state(const recurrence *r, int output, int64_t row) {
    int64_t size = r->g.key_size * r->g.value_size;
    if (fr_call_output(r->call, output))
        fr_store_reals(&r->call->out[output], (row * r->g.state_heads + r->head) * size, size, r->state);
}

static fr_status linear_attention_evaluate(fr_call *call) {
    recurrence r = {call};
    FR_TRY(geometry_of(call, &r.g));
    const geometry *g = &r.g;
    int64_t size = g->key_size * g->value_size;
    FR_NEED((r.state = fr_zeros(call, size)) && (r.key = fr_zeros(call, g->key_size)) &&
            (r.query = fr_zeros(call, g->key_size)) && (r.value = fr_zeros(call, g->value_size)) &&
            (r.read = fr_zeros(call, g->value_size)));
    double scale = ferrule_node_float(call->node, "scale", 0);
    if (scale == 0) scale = 1 / sqrt((double)g->key_size);
    for (int64_t index = 0; index < g->batch * g->state_heads; index++) {
        int64_t row = index / g->state_heads;
        r.head = index % g->state_heads;
        memset(r.state, 0, (size_t)size * sizeof *r.state);
        if (fr_call_input(call, PAST_STATE)) fr_load_reals(call->in[PAST_STATE], index * size, 1, size, r.state);
        for (r.token = row * g->length; r.token < (row + 1) * g->length; r.token++) {
            if (fr_call_input(call, DECAY)) decay_state(&r);
            write_state(&r);
            if (fr_call_output(call, OUTPUT)) answer_queries(&r, scale);
            store_state(&r, STATES, r.token);
        }
        store_state(&r, PRESENT_STATE, row);
    }
    return NULL;
}

FR_OPERATOR(LinearAttention, 27, FR_INPUTS(3, 6), .max_outputs = 3, .types = linear_attention_types,
            .shapes = linear_attention_shapes, .evaluate = linear_attention_evaluate, .flops = linear_attention_flops,
            .flags = FR_OP_HEAVY,
            FR_ATTRIBUTES({"chunk_size", ATTR_INT}, {"kv_num_heads", ATTR_INT}, {"q_num_heads", ATTR_INT},
                          {"scale", ATTR_FLOAT}, {"update_rule", ATTR_STRING}, {"v_num_heads", ATTR_INT, .since = 29}),
            FR_HISTORY({29, FR_EXTENDED, .old_max_outputs = 2}));

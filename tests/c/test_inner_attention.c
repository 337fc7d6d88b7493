// ferrule.Attention with parameters that no source operator gives it. Its plain evaluation, its expansion on
// `reference` and cpu's kernel are three separate implementations, and must agree.
#include <float.h>
#include <math.h>

#include "backend/engine.h"
#include "graph/element.h"
#include "ops/nn/checks.h"
#include "ops/nn/inner_attention.h"
#include "session/session.h"
#include "support/offload.h"

typedef struct trial {
    uint64_t seed;
    fr_attention_parameters p;
    fr_graph *graph;
    fr_edge *edges[FR_ATTENTION_INPUTS];
    ferrule_value *values[FR_ATTENTION_INPUTS];
} trial;

static int64_t below(trial *t, int64_t bound) {
    t->seed = t->seed * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(t->seed >> 33) % bound;
}

#define PICK(t, type, ...) (((type[]){__VA_ARGS__})[below(t, FR_COUNT_OF(((type[]){__VA_ARGS__})))])

// Floats are multiples of 1/16 in [-1, 1], so that scores stay exact when -10000 is added. Other types are in [0,
// most].
static const fr_tensor *add_input(trial *t, int input, ferrule_dtype dtype, fr_shape shape, int64_t most) {
    assert_ok(fr_value_create(dtype, &shape, &t->values[input]));
    const fr_tensor *tensor = &t->values[input]->tensor;
    for (int64_t i = 0; i < fr_shape_count(&shape); i++)
        fr_set_real(tensor, i,
                    dtype == FERRULE_FLOAT32 ? (double)(below(t, 33) - 16) / 16 : (double)below(t, most + 1));
    fr_edge *edge = t->edges[input] = fr_graph_add_edge(t->graph, fr_arena_format(&t->graph->arena, "in%d", input));
    edge->type.dtype = dtype;
    assert_true(FR_PUSH(&t->graph->arena, t->graph->inputs, edge));
    return tensor;
}

static void draw_parameters(trial *t) {
    t->p = (fr_attention_parameters){.has_scale = true, .scale = 0.25f};
    t->p.alignment = PICK(t, fr_alignment, FR_ALIGN_NEW_KEYS, FR_ALIGN_END, FR_ALIGN_LAST_SEES_ALL);
    t->p.causal = below(t, 3);
    t->p.lookahead = PICK(t, int64_t, 0, 0, 2);
    t->p.window = PICK(t, int64_t, 0, 0, 1, 5);
    t->p.masked_rows = PICK(t, fr_masked_rows, FR_MASKED_ROWS_PLAIN, FR_MASKED_ROWS_ZERO, FR_NAN_WEIGHTS_ZERO);
    for (int i = 0; i < FR_FILL_CASES; i++) {
        t->p.fills[i].value = PICK(t, float, -INFINITY, -FLT_MAX, -10000, -2);
        t->p.fills[i].replaces = below(t, 2);
    }
    if (below(t, 2)) fr_attention_fill_all(&t->p, t->p.fills[0].value, t->p.fills[0].replaces);
}

static void draw_masks(trial *t, int64_t batch, int64_t heads, int64_t queries, int64_t keys) {
    t->p.ragged_masks = !below(t, 4);
    for (int input = FR_ATTENTION_MASK; input <= FR_ATTENTION_BIAS; input++) {
        if (below(t, 3)) continue;
        fr_shape shape = FR_SHAPE(batch, heads, queries, t->p.ragged_masks ? below(t, keys + 1) : keys);
        for (int axis = 0; axis < 4; axis++) shape.dims[axis] = below(t, 3) || !shape.dims[axis] ? shape.dims[axis] : 1;
        add_input(t, input, input == FR_ATTENTION_MASK && below(t, 2) ? FERRULE_BOOL : FERRULE_FLOAT32, shape, 2);
    }
    if (!below(t, 2)) add_input(t, FR_ATTENTION_PADDING, FERRULE_BOOL, FR_SHAPE(below(t, 2) ? batch : 1, keys + 1), 1);
    if (!below(t, 5)) add_input(t, FR_ATTENTION_SINKS, FERRULE_FLOAT32, FR_SHAPE(heads), 0);
}

static void draw_inputs(trial *t) {
    int64_t batch = 1 + below(t, 2), groups = 1 + below(t, 2), heads = groups * (1 + below(t, 3)), size = 8;
    int64_t queries = PICK(t, int64_t, 1, 2, 19), added = PICK(t, int64_t, queries, queries, 0, 3);
    int64_t past = PICK(t, int64_t, 0, 4, 70), keys = past + added;
    add_input(t, FR_ATTENTION_Q, FERRULE_FLOAT32, FR_SHAPE(batch, heads, queries, size), 0);
    for (int i = 0; i < 2; i++) {
        if (added) add_input(t, FR_ATTENTION_K + i, FERRULE_FLOAT32, FR_SHAPE(batch, groups, added, size + i), 0);
        if (past || !added)
            add_input(t, FR_ATTENTION_PAST_K + i, FERRULE_FLOAT32, FR_SHAPE(batch, groups, past, size + i), 0);
    }
    if (past && past >= added && !below(t, 4)) {
        t->p.cache = FR_CACHE_AT_LENGTH;
        keys = past;
        add_input(t, FR_ATTENTION_STARTS, FERRULE_INT64, FR_SHAPE(batch), past - added);
    }
    if (t->p.cache == FR_CACHE_AT_LENGTH || !below(t, 4))
        add_input(t, FR_ATTENTION_LENGTHS, FERRULE_INT64, FR_SHAPE(batch), keys);
    draw_masks(t, batch, heads, queries, keys);

    const ferrule_value *spoilt = t->values[below(t, FR_ATTENTION_INPUTS)];
    if (spoilt && spoilt->tensor.dtype == FERRULE_FLOAT32 && fr_shape_count(&spoilt->tensor.shape))
        fr_set_real(&spoilt->tensor, below(t, fr_shape_count(&spoilt->tensor.shape)), NAN);
}

static void run_on(const ferrule_device *device, const trial *t, ferrule_value **outputs) {
    ferrule_value *inputs[FR_ATTENTION_INPUTS];
    fr_tensor shapes[FR_ATTENTION_INPUTS];
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) {
        for (size_t port = 0; port < t->graph->inputs.count; port++) {
            if (t->graph->inputs.items[port] != t->edges[i]) continue;
            inputs[port] = t->values[i];
            shapes[port] = (fr_tensor){t->values[i]->tensor.dtype, t->values[i]->tensor.shape};
        }
    }
    fr_graph *prepared;
    fr_engine engine;
    fr_scratch scratch = {0};
    assert_ok(fr_engine_prepare(device, t->graph, NULL, &prepared));
    assert_ok(fr_engine_compile(&(ferrule_job){device, prepared}, shapes, &engine));
    assert_ok(fr_engine_run(&engine, &(ferrule_run){inputs, outputs, .input_count = t->graph->inputs.count,
                                                    .output_count = t->graph->outputs.count, .scratch = &scratch}));
    fr_scratch_free(&scratch);
    fr_engine_release(&engine);
    fr_graph_free(prepared);
}

static void assert_agrees(const ferrule_value *got, const ferrule_value *expected, const char *name, int number) {
    assert_true(fr_shape_equal(&got->tensor.shape, &expected->tensor.shape));
    for (int64_t i = 0; i < fr_shape_count(&got->tensor.shape); i++) {
        double x = fr_get_real(&got->tensor, i), y = fr_get_real(&expected->tensor, i);
        if (isnan(y) ? !isnan(x) : !(fabs(x - y) < 1e-5))
            fail_msg("trial %d on %s: element %lld is %g, not %g", number, name, (long long)i, x, y);
    }
}

static void evaluation_expansion_and_kernel_agree(void **state) {
    (void)state;
    ferrule_session *session = offload_open("x: y = Relu x: y", "backends=cpu");
    const ferrule_device *devices[] = {session->devices.reference, session->devices.stand_in};
    for (int number = 0; number < 600; number++) {
        trial t = {.seed = (uint64_t)number * 0x9e3779b97f4a7c15u, .graph = fr_graph_create("trial", FR_BASE_OPSET)};
        draw_parameters(&t);
        draw_inputs(&t);
        fr_builder builder = {.graph = t.graph};
        fr_node *node = fr_emit_inner_attention(&builder, &t.p, t.edges);
        assert_ok(builder.status);
        size_t count = t.edges[FR_ATTENTION_K] && t.edges[FR_ATTENTION_PAST_K] ? FR_ATTENTION_OUTPUTS : 1;
        for (size_t i = 0; i < FR_ATTENTION_OUTPUTS; i++) {
            if (i >= count) node->outputs[i] = NULL;
            if (i < count) assert_true(FR_PUSH(&t.graph->arena, t.graph->outputs, node->outputs[i]));
        }
        assert_ok(fr_graph_tidy(t.graph));

        ferrule_value *expected[FR_ATTENTION_OUTPUTS];
        assert_ok(fr_node_evaluate(node, t.values, expected));
        for (size_t d = 0; d < FR_COUNT_OF(devices); d++) {
            ferrule_value *got[FR_ATTENTION_OUTPUTS] = {NULL};
            run_on(devices[d], &t, got);
            for (size_t i = 0; i < count; i++) assert_agrees(got[i], expected[i], devices[d]->name, number);
            for (size_t i = 0; i < count; i++) ferrule_value_release(got[i]);
        }
        for (size_t i = 0; i < count; i++) ferrule_value_release(expected[i]);
        for (int i = 0; i < FR_ATTENTION_INPUTS; i++) ferrule_value_release(t.values[i]);
        fr_graph_free(t.graph);
    }
    ferrule_session_release(session);
}

int main(void) {
    const struct CMUnitTest tests[] = {OFFLOAD_TEST(evaluation_expansion_and_kernel_agree)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

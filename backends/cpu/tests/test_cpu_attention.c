// cpu's step for ferrule.Attention on seeded random cases, dense and paged, under each instruction set. The expected
// values are the operator's plain evaluation in float64, which the Python tests hold to NumPy and ONNX Runtime.
#include <float.h>
#include <math.h>
#include <string.h>

#include "backend/device_set.h"
#include "backend/engine.h"
#include "backend/prepared.h"
#include "cpu/options.h"
#include "graph/element.h"
#include "graph/paged_cache.h"
#include "ops/nn/checks.h"
#include "ops/nn/inner_attention.h"
#include "passes/passes.h"
#include "support/check.h"

#define CASES 900
#define MAX_BATCH 3
#define MAX_PAGES 10

static uint64_t seed;

static int64_t below(int64_t count) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(seed >> 33) % count;
}

static bool one_in(int count) {
    return below(count) == 0;
}

#define ANY(...) ((const int64_t[]){__VA_ARGS__})[below(FR_COUNT_OF(((const int64_t[]){__VA_ARGS__})))]

typedef enum storage { DENSE, IN_PLACE, PAGED } storage;

typedef struct example {
    fr_attention_parameters p;
    int64_t batch, heads, key_heads, queries, added, past, present, size, value_size;
    ferrule_value *in[FR_ATTENTION_INPUTS];
    storage storage;
    bool has_presents;
    fr_precision precision;  // which is forced, so that it applies at every size
    int64_t held[MAX_BATCH]; // the positions of the past that each row's pages hold
} example;

static fr_tensor *add_input(example *e, int input, ferrule_dtype dtype, fr_shape shape) {
    assert_ok(fr_value_create(dtype, &shape, &e->in[input]));
    fr_tensor *tensor = &e->in[input]->tensor;
    for (int64_t i = 0; i < fr_shape_count(&shape); i++)
        fr_set_real(tensor, i, dtype == FERRULE_BOOL ? !one_in(5) : (double)below(4001) / 1000 - 2);
    return tensor;
}

static void add_heads(example *e, int input, int64_t heads, int64_t length, int64_t size) {
    add_input(e, input, FERRULE_FLOAT32,
              e->p.heads ? FR_SHAPE(e->batch, length, heads * size) : FR_SHAPE(e->batch, heads, length, size));
}

static void choose_operands(example *e) {
    e->batch = ANY(1, 1, 2, MAX_BATCH);
    e->key_heads = ANY(1, 2, 3);
    e->heads = e->key_heads * ANY(1, 1, 2, 3, 7);
    e->queries = e->added = e->heads > 4 ? ANY(1, 1, 1, 2, 4, 23) : ANY(1, 1, 3, 17, 70, 150);
    e->size = e->queries > 20 ? ANY(2, 8, 19) : ANY(1, 8, 19, 64, 80, 96, 130);
    e->value_size = one_in(3) ? ANY(1, 16, 35) : e->size;
    e->past = e->queries > 20 ? ANY(0, 0, 5, 64, 130) : ANY(0, 1, 63, 64, 100, 129, 390);
    if (e->past && one_in(8)) e->added = 0;
    if (one_in(2)) e->p.heads = e->heads, e->p.key_heads = e->key_heads;
    e->p.packed = e->p.heads && e->added && e->size == e->value_size && one_in(2);
    add_heads(e, FR_ATTENTION_Q, e->heads + 2 * e->key_heads * e->p.packed, e->queries, e->size);
    for (int i = 0; i < 2 && e->added && !e->p.packed; i++)
        add_heads(e, FR_ATTENTION_K + i, e->key_heads, e->added, i ? e->value_size : e->size);
}

static void choose_cache(example *e) {
    enum { CONCAT, GROUPED, SCATTERED } form = e->past ? ANY(CONCAT, CONCAT, GROUPED, GROUPED, SCATTERED) : below(2);
    if ((form == SCATTERED && e->added > e->past) || (form == GROUPED && !e->added)) form = CONCAT;
    e->storage = form == SCATTERED ? below(2) : form == GROUPED ? below(3) : ANY(DENSE, PAGED);
    if (e->storage == IN_PLACE && e->added >= e->past) e->storage = DENSE;
    e->has_presents = e->storage == DENSE ? !one_in(4) : e->added > 0;
    const bool has_room = form == SCATTERED || e->storage == IN_PLACE;
    e->present = has_room ? e->past : e->past + e->added;
    const ferrule_dtype dtype = one_in(4) ? FERRULE_FLOAT16 : FERRULE_FLOAT32;
    for (int i = 0; i < 2 && (e->past || e->storage == PAGED || one_in(1 + !i * 2) || e->in[FR_ATTENTION_PAST_K]); i++)
        add_input(e, FR_ATTENTION_PAST_K + i, dtype,
                  FR_SHAPE(e->batch, e->key_heads, e->past, i ? e->value_size : e->size));
    const int64_t longest = e->present - e->added;
    for (int64_t b = 0; b < e->batch; b++) e->held[b] = b && one_in(2) ? below(longest + 1) : longest;
    if (form == CONCAT) {
        e->p.alignment = below(3);
        return;
    }
    e->p.cache = FR_CACHE_AT_LENGTH;
    fr_tensor *lengths = add_input(e, FR_ATTENTION_LENGTHS, FERRULE_INT32, FR_SHAPE(e->batch));
    fr_tensor *other = form == GROUPED ? add_input(e, FR_ATTENTION_TOTAL, FERRULE_INT32, FR_SHAPE(1))
                                       : add_input(e, FR_ATTENTION_STARTS, FERRULE_INT64, FR_SHAPE(e->batch));
    for (int64_t b = 0; b < e->batch; b++) {
        fr_set_int(lengths, b, form == GROUPED ? e->held[b] + e->added - 1 : below(e->present + 1));
        fr_set_int(other, form == GROUPED ? 0 : b, form == GROUPED ? e->present : e->held[b]);
    }
}

// A causal mask as exporters write it, with padding on the left, or else a random one.
static void add_mask(example *e, int input, ferrule_dtype dtype) {
    const bool is_regular = input == FR_ATTENTION_MASK && !one_in(3);
    const int64_t keys = e->p.ragged_masks ? below(e->present + 1) : one_in(9) ? 1 : e->present;
    const int64_t queries = one_in(4) ? 1 : e->queries, padding = one_in(2) ? below(e->present) : 0;
    const double low = dtype == FERRULE_BOOL ? 0 : (double[]){-INFINITY, -FLT_MAX, -1e9}[below(3)];
    fr_tensor *mask = add_input(e, input, dtype, FR_SHAPE(ANY(1, e->batch), ANY(1, 1, e->heads), queries, keys));
    for (int64_t i = 0; is_regular && i < fr_shape_count(&mask->shape); i++) {
        bool is_seen = i % keys >= padding && i % keys <= e->present - queries + i / keys % queries;
        fr_set_real(mask, i, is_seen ? dtype == FERRULE_BOOL : low);
    }
}

static void choose_masks(example *e) {
    fr_attention_parameters *p = &e->p;
    p->causal = !one_in(3);
    p->lookahead = ANY(0, 0, 0, 3);
    p->window = ANY(0, 0, 0, 5, 70);
    p->masked_rows = below(3);
    p->ragged_masks = one_in(6);
    p->may_skip = one_in(2);
    for (int i = 0; i < FR_FILL_CASES; i++) {
        p->fills[i] = (fr_attention_fill){(float[]){-INFINITY, -INFINITY, -FLT_MAX, -3}[below(4)], one_in(2)};
        if (p->may_skip && i != FR_BY_FLAG) p->fills[i] = (fr_attention_fill){-INFINITY, true};
    }
    if (one_in(4)) add_mask(e, FR_ATTENTION_BIAS, ANY(FERRULE_FLOAT32, FERRULE_FLOAT32, FERRULE_FLOAT16));
    if (e->storage == PAGED && p->cache == FR_CACHE_CONCAT) { // what the pages lack must be masked in the dense past
        fr_tensor *padding = add_input(e, FR_ATTENTION_PADDING, FERRULE_BOOL, FR_SHAPE(e->batch, e->present));
        for (int64_t i = 0; i < e->batch * e->present; i++)
            fr_set_int(padding, i, i % e->present >= e->past - e->held[i / e->present]);
        p->fills[FR_BY_FLAG] = p->fills[FR_BY_BOTH] = (fr_attention_fill){-INFINITY, true};
        p->masked_rows = FR_MASKED_ROWS_ZERO;
    } else if (one_in(4)) {
        add_input(e, FR_ATTENTION_PADDING, FERRULE_BOOL, FR_SHAPE(ANY(1, e->batch), e->present + below(3)));
    }
    if (one_in(2)) add_mask(e, FR_ATTENTION_MASK, ANY(FERRULE_BOOL, FERRULE_FLOAT32, FERRULE_FLOAT32));
}

static void choose_extras(example *e) {
    fr_attention_parameters *p = &e->p;
    p->softcap = one_in(6) ? 2 : 0;
    p->has_scale = one_in(4);
    p->scale = one_in(2) ? -0.3f : 1.5f;
    p->q_epsilon = p->k_epsilon = 0.01f;
    if (one_in(4)) add_input(e, FR_ATTENTION_SINKS, FERRULE_FLOAT32, FR_SHAPE(ANY(1, e->heads)));
    for (int i = FR_ATTENTION_Q_NORM; i <= FR_ATTENTION_K_NORM; i++)
        if (one_in(5)) add_input(e, i, FERRULE_FLOAT32, FR_SHAPE(e->size));
    if (e->size < 2 || one_in(2)) return;
    p->interleaved = one_in(2);
    const int64_t pairs = one_in(2) ? e->size / 2 : 1 + below(e->size / 2), angles = 5;
    for (int i = FR_ATTENTION_COS; i <= FR_ATTENTION_SIN; i++)
        add_input(e, i, FERRULE_FLOAT32, FR_SHAPE(angles + e->queries, pairs));
    fr_tensor *positions = add_input(e, FR_ATTENTION_POSITIONS, FERRULE_INT64, FR_SHAPE(e->batch, e->queries));
    for (int64_t i = 0; i < e->batch * e->queries; i++) fr_set_int(positions, i, below(angles));
}

// With `may_skip`, it is not defined which queries such a number reaches.
static void add_a_strange_number(example *e) {
    const int input = (int)below(FR_ATTENTION_BIAS + 1);
    fr_tensor *tensor = e->in[input] ? &e->in[input]->tensor : NULL;
    if (!tensor || tensor->dtype == FERRULE_BOOL || !fr_shape_count(&tensor->shape) || e->p.may_skip) return;
    if (e->storage == PAGED) return; // the pages may lack it
    const bool is_value = input == FR_ATTENTION_V || input == FR_ATTENTION_PAST_V;
    const double huge =
        is_value && e->in[FR_ATTENTION_PAST_V] && e->in[FR_ATTENTION_PAST_V]->tensor.dtype == FERRULE_FLOAT32 ? 1e36
                                                                                                              : NAN;
    fr_set_real(tensor, below(fr_shape_count(&tensor->shape)), one_in(2) ? NAN : huge);
}

// With scores of 100, bfloat16 would leave nothing to compare.
static void shrink_scores(example *e) {
    e->p.has_scale = true;
    e->p.scale = copysignf(0.25f / sqrtf((float)e->size), e->p.scale);
}

static fr_graph *graph_of(const example *e, fr_node **node) {
    fr_graph *graph = fr_graph_create("attention", FR_NEWEST_OPSET);
    fr_edge *inputs[FR_ATTENTION_INPUTS] = {0};
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) {
        if (!e->in[i]) continue;
        inputs[i] = fr_graph_add_edge(graph, "input");
        inputs[i]->type = (fr_type){FERRULE_TENSOR, e->in[i]->tensor.dtype};
        assert_true(FR_PUSH(&graph->arena, graph->inputs, inputs[i]));
    }
    fr_builder builder = {graph, "attention"};
    *node = fr_emit_inner_attention(&builder, &e->p, inputs);
    assert_ok(builder.status);
    (*node)->choice = (fr_layer_choice){e->precision, true};
    for (int i = 0; i < (e->has_presents ? FR_ATTENTION_OUTPUTS : 1); i++)
        assert_true(FR_PUSH(&graph->arena, graph->outputs, (*node)->outputs[i]));
    assert_ok(fr_graph_tidy(graph));
    return graph;
}

static void evaluate(const example *e, const fr_node *node, fr_arena *arena, fr_tensor *out) {
    const fr_tensor *in[FR_ATTENTION_INPUTS];
    for (int i = 0; i < FR_ATTENTION_INPUTS; i++) in[i] = e->in[i] ? &e->in[i]->tensor : NULL;
    fr_call call = {node, in, out, arena};
    for (int i = 0; i < node->output_count; i++)
        out[i] = (fr_tensor){node->outputs[i] ? node->outputs[i]->type.dtype : FERRULE_FLOAT32};
    assert_ok(fr_call_shapes(&call));
    for (int i = 0; i < node->output_count; i++)
        if (node->outputs[i]) out[i].data = fr_arena_alloc(arena, 1, fr_tensor_bytes(&out[i]));
    assert_ok(fr_call_evaluate(&call));
}

static void assert_near(double got, double wanted, double tolerance, int number) {
    if ((isnan(got) && isnan(wanted)) || got == wanted || fabs(got - wanted) <= tolerance * fmax(1, fabs(wanted)))
        return;
    fail_msg("case %d gives %g for %g", number, got, wanted);
}

// ---- Pages ----

typedef struct pages {
    char *table[MAX_BATCH][MAX_PAGES];
    fr_paged_row rows[MAX_BATCH];
    fr_paged paged;
} pages;

// Copies the positions that the pages hold from a dense tensor; or, with a tolerance, compares them with it.
static void visit_pages(const example *e, const pages *p, const fr_tensor *dense, int64_t added, double tolerance,
                        int number) {
    const int64_t positions = dense->shape.dims[2], size = dense->shape.dims[3];
    for (int64_t head = 0; head < e->batch * e->key_heads; head++) {
        const int64_t b = head / e->key_heads, origin = e->p.cache == FR_CACHE_CONCAT ? e->past - e->held[b] : 0;
        for (int64_t i = 0; i < (e->held[b] + added) * size; i++) {
            fr_tensor page = {p->paged.dtype, .data = p->table[b][i / size / FR_PAGE_POSITIONS] + p->paged.offset};
            int64_t at =
                fr_page_index(p->paged.is_keys, size, head % e->key_heads, i / size % FR_PAGE_POSITIONS, i % size);
            double value = fr_get_real(dense, (head * positions + origin) * size + i);
            if (tolerance != 0)
                assert_near(fr_get_real(&page, at), value, tolerance, number);
            else
                fr_set_real(&page, at, value);
        }
    }
}

static ferrule_value *paged_past(const example *e, int input, fr_arena *arena, pages *p) {
    const fr_tensor *past = &e->in[input]->tensor;
    p->paged = (fr_paged){p->rows, FR_ALIGNMENT, past->dtype, input == FR_ATTENTION_PAST_K};
    size_t elements = (size_t)(e->key_heads * past->shape.dims[3] * FR_PAGE_POSITIONS);
    for (int64_t b = 0; b < e->batch; b++) {
        p->rows[b] = (fr_paged_row){p->table[b], e->held[b], e->held[b] + e->added};
        for (int64_t i = 0; i < fr_page_count(p->rows[b].capacity); i++)
            p->table[b][i] = fr_arena_alloc(arena, 1, FR_ALIGNMENT + elements * ferrule_dtype_size(past->dtype));
    }
    visit_pages(e, p, past, 0, 0, 0);
    ferrule_value *value;
    assert_ok(fr_paged_value_create(past->dtype, &past->shape, &p->paged, &value));
    return value;
}

// ---- Running ----

static void compare(const example *e, int output, const fr_tensor *got, const fr_tensor *wanted, double tolerance,
                    int number) {
    assert_true(fr_shape_equal(&got->shape, &wanted->shape));
    for (int64_t i = 0, count = fr_shape_count(&got->shape); i < count; i++) {
        const int64_t *dims = got->shape.dims;
        if (output && e->storage == IN_PLACE && i / dims[3] % dims[2] >= e->held[i / (count / e->batch)] + e->added)
            continue;
        assert_near(fr_get_real(got, i), fr_get_real(wanted, i), tolerance, number);
    }
}

static void check_example(const ferrule_device *device, example *e, int number) {
    fr_node *node;
    fr_graph *graph = graph_of(e, &node);
    fr_arena arena = {0};
    fr_tensor wanted[FR_ATTENTION_OUTPUTS], signature[FR_ATTENTION_INPUTS];
    evaluate(e, node, &arena, wanted);

    pages caches[2];
    fr_cache_input uses[FR_ATTENTION_INPUTS] = {0};
    ferrule_value *inputs[FR_ATTENTION_INPUTS], *outputs[FR_ATTENTION_OUTPUTS] = {0},
                                                *targets[FR_ATTENTION_OUTPUTS] = {0};
    for (int i = 0, count = 0; i < FR_ATTENTION_INPUTS; i++) {
        if (!e->in[i]) continue;
        const int cache = i - FR_ATTENTION_PAST_K;
        const storage kind = cache == 0 || cache == 1 ? e->storage : DENSE;
        signature[count] = e->in[i]->tensor;
        if (i != FR_ATTENTION_TOTAL) signature[count].data = NULL; // or it would count as a constant
        if (kind == PAGED) uses[count].port.use = e->p.cache == FR_CACHE_CONCAT ? FR_PAGES_CONCAT : FR_PAGES_AT_LENGTH;
        inputs[count++] = kind == PAGED ? paged_past(e, i, &arena, &caches[cache]) : ferrule_value_retain(e->in[i]);
        if (kind == IN_PLACE) targets[1 + cache] = e->in[i];
    }
    fr_engine engine;
    fr_scratch scratch = {0};
    fr_trace trace = {.segment = graph->name};
    assert_ok(fr_engine_compile(&(ferrule_job){device, graph, .caches = uses}, signature, &engine));
    assert_ok(fr_engine_run(&engine, &(ferrule_run){inputs, outputs, targets, .input_count = graph->inputs.count,
                                                    .output_count = graph->outputs.count, .scratch = &scratch,
                                                    .trace = &trace}));
    assert_string_equal(trace.steps.items[0].kind, "attention");

    // A new key that is next to a tie may round the other way into a float16 cache. Scores reach 100, so 16-bit
    // products move some weights by a hundredth; the Python tests hold their error to that of float16.
    const bool is_f16 = e->in[FR_ATTENTION_PAST_K] && e->in[FR_ATTENTION_PAST_K]->tensor.dtype == FERRULE_FLOAT16;
    const double tolerance = e->precision != FR_PRECISION_F32 ? 2e-2 : is_f16 ? 1e-2 : 3e-4;
    for (size_t i = 0; i < graph->outputs.count; i++) {
        if (i && e->storage == PAGED)
            visit_pages(e, &caches[i - 1], &wanted[i], e->added, tolerance, number);
        else
            compare(e, (int)i, &outputs[i]->tensor, &wanted[i], tolerance, number);
        ferrule_value_release(outputs[i]);
    }
    for (size_t i = 0; i < graph->inputs.count; i++) ferrule_value_release(inputs[i]);
    fr_arena_free(&trace.arena);
    fr_arena_free(&arena);
    fr_scratch_free(&scratch);
    fr_engine_release(&engine);
    fr_graph_free(graph);
}

static void check_examples(int isa, int threads) {
    fr_option_value limit = {&fr_cpu_isa_option, isa};
    const fr_settings settings = {
        .threads = threads, .precision = "f32", .backend_options = {.items = &limit, .count = 1}};
    fr_device_set devices = {.settings = &settings};
    const ferrule_device *cpu;
    assert_ok(fr_registry_create(&devices.registry));
    assert_ok(fr_pool_create(&devices.pool));
    assert_ok(fr_prepared_create(&devices.prepared));
    assert_ok(fr_device_set_open(&devices));
    assert_ok(fr_device_set_get(&devices, "cpu", &cpu));
    for (int i = 0; i < CASES; i++) {
        const int number = (isa * 100 + threads) * 10000 + i;
        example e = {0};
        seed = (uint64_t)number * 0x9e3779b97f4a7c15U;
        choose_operands(&e);
        choose_cache(&e);
        choose_masks(&e);
        choose_extras(&e);
        if (one_in(2)) add_a_strange_number(&e);
        e.precision = i % 3 ? FR_PRECISION_F32 : i % 2 ? FR_PRECISION_F16 : FR_PRECISION_BF16;
        if (e.precision == FR_PRECISION_BF16) shrink_scores(&e);
        check_example(cpu, &e, number);
        for (int input = 0; input < FR_ATTENTION_INPUTS; input++) ferrule_value_release(e.in[input]);
    }
    const fr_device_set opened = devices; // closing clears it
    fr_device_set_close(&devices);
    fr_prepared_free(opened.prepared);
    fr_pool_free(opened.pool);
    fr_registry_free(opened.registry);
}

static void widest_vectors_on_two_threads(void **state) {
    (void)state;
    check_examples(CPU_ISA_BEST, 2);
}

static void avx2_or_neon_on_sixteen_threads(void **state) {
    (void)state;
    check_examples(CPU_ISA_AVX2, 16);
}

static void portable_on_three_threads(void **state) {
    (void)state;
    check_examples(CPU_ISA_PORTABLE, 3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(widest_vectors_on_two_threads),
        cmocka_unit_test(avx2_or_neon_on_sixteen_threads),
        cmocka_unit_test(portable_on_three_threads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

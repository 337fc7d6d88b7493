// The pipeline as backends see it: composite operators that are kept whole, lists of rewrites, and the verifier.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "partition/subgraph.h"
#include "pipeline/invariants.h"
#include "rewrites/rewrites.h"
#include "support/offload.h"

// ---- A backend for exact shapes, which computes one SwiGLU itself and only looks at any other segment ----

static struct {
    char seen[256]; // the operators of the last segment that it compiled, with their shapes
    bool fails_to_build;
    void (*damage)(fr_graph *segment);
} mock;

static ferrule_status *prepare(const ferrule_device *device, ferrule_graph *segment) {
    (void)device;
    if (mock.damage) mock.damage(segment);
    return NULL;
}

static ferrule_status *compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    (void)device;
    if (mock.fails_to_build) return ferrule_status_create(FERRULE_BACKEND_ERROR, "the compiler gave up");
    const fr_graph *graph = ferrule_job_graph(job);
    int length = 0;
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        length += snprintf(mock.seen + length, sizeof mock.seen - (size_t)length, "%s%s%s", i ? " " : "", node->op_type,
                           fr_shape_text(&node->outputs[0]->shape).chars);
    }
    *engine = (void *)graph;
    return ferrule_job_convert(job, NULL);
}

static ferrule_status *run_swiglu(void *engine, ferrule_run *run) {
    const fr_graph *graph = engine;
    const fr_node *node = graph->nodes.items[0];
    const float *in[2];
    for (size_t i = 0; i < 2; i++)
        in[node->inputs[1] == graph->inputs.items[i]] = ferrule_tensor_data(ferrule_run_input(run, i));
    const fr_shape *shape = &node->outputs[0]->shape;
    float *out;
    FR_TRY(ferrule_run_output(run, 0, FERRULE_FLOAT32, shape->dims, (size_t)shape->rank, (void **)&out));
    for (int64_t i = 0; i < fr_shape_count(shape); i++) out[i] = in[0][i] / (1 + expf(-in[0][i])) * in[1][i];
    return NULL;
}

static ferrule_status *add_mock(const char *ops, int min_opset, const char *rewrites) {
    static ferrule_converter converter;
    static const ferrule_converter *const converters[] = {&converter, NULL};
    converter = (ferrule_converter){sizeof converter, ops, .min_opset = min_opset};
    memset(&mock, 0, sizeof mock);
    return ferrule_runtime_add_backend(offload.runtime, &(ferrule_backend){.size = sizeof(ferrule_backend),
                                                                           .abi = FERRULE_BACKEND_ABI,
                                                                           .name = "mock",
                                                                           .converters = converters,
                                                                           .prepare = prepare,
                                                                           .compile = compile,
                                                                           .run = run_swiglu,
                                                                           .rewrites = rewrites});
}

static void assert_dump(ferrule_session *session, const char *stage, const char *words, bool expected) {
    char *text;
    assert_ok(ferrule_session_dump(session, stage, &text));
    bool found = strstr(text, words);
    if (found != expected) print_error("\"%s\" is %s in:\n%s", words, found ? "found" : "not found", text);
    ferrule_string_free(text);
    assert_true(found == expected);
}

// ---- Composite operators in a session ----

#define GATED "x: a = Neg x; g = SwiGLU a x; y = Abs g: y"

static void assert_gated_answer(ferrule_session *session, int64_t length) {
    ferrule_value *y = offload_run(session, length);
    assert_int_equal(ferrule_tensor_count(y), length);
    for (int64_t i = 0; i < length; i++) {
        double x = (double)i - 1.5;
        assert_float_equal(((const float *)ferrule_tensor_data(y))[i], x * x / (1 + exp(x)), 1e-6);
    }
    ferrule_value_release(y);
}

static void a_backend_that_names_a_composite_gets_it_whole_with_exact_shapes(void **state) {
    (void)state;
    assert_ok(add_mock("SwiGLU", 0, NULL));
    ferrule_session *session = offload_open(GATED, "backends=mock,cpu");
    assert_string_equal(offload_layout(session), "cpu(a) mock(g) cpu(y)");
    assert_gated_answer(session, 4);
    assert_string_equal(mock.seen, "SwiGLU[4]");
    assert_gated_answer(session, 7);
    assert_string_equal(mock.seen, "SwiGLU[7]");
    ferrule_session_release(session);
}

static void other_backends_get_the_expansion(void **state) {
    (void)state;
    assert_ok(add_mock("SwiGLU", 0, NULL));
    static const char *const options[] = {"backends=cpu,mock", "backends=rigid,mock", "backends=reference",
                                          "backends=mock,cpu exclude_ops=SwiGLU", "backends=mock,cpu placement=g=cpu"};
    for (size_t i = 0; i < FR_COUNT_OF(options); i++) {
        ferrule_session *session = offload_open(GATED, options[i]);
        assert_dump(session, "load", "SwiGLU(", true);
        assert_dump(session, "expand", "SwiGLU(", false);
        assert_gated_answer(session, 4);
        assert_string_equal(mock.seen, "");
        ferrule_session_release(session);
    }
}

static void the_backend_that_takes_over_gets_the_expansion(void **state) {
    (void)state;
    assert_ok(add_mock("SwiGLU", 0, NULL));
    mock.fails_to_build = true;
    ferrule_session *session = offload_open(GATED, "backends=mock,cpu");
    assert_gated_answer(session, 4);
    assert_string_equal(offload_layout(session), "cpu(a) cpu(g) cpu(y)");
    assert_dump(session, "partition", "SwiGLU(", true);
    assert_dump(session, "expand_for_device", "SwiGLU(", false);
    ferrule_session_release(session);
}

static void a_converter_for_the_plain_gemm_does_not_get_the_composite_one(void **state) {
    (void)state;
    assert_ok(add_mock("Gemm", 0, NULL));
    ferrule_session *session = offload_open("a b: y = Gemm a b: y", "backends=mock,cpu");
    assert_dump(session, "partition", "Gemm(", false);
    ferrule_session_release(session);
}

static void a_converter_for_the_composite_gemm_gets_it(void **state) {
    (void)state;
    assert_ok(add_mock("Gemm", 29, NULL));
    ferrule_session *session = offload_open("a b: y = Gemm a b: y", "backends=mock,cpu");
    assert_string_equal(offload_layout(session), "mock(y)");
    ferrule_session_release(session);
}

static void a_failed_allocation_is_an_error_and_nothing_more(void **state) {
    (void)state;
    assert_ok(add_mock("SwiGLU", 0, "fuse_activations"));
    for (bool reached = true; reached;) {
        ferrule_session *session;
        char *model = NULL, *segments = NULL;
        offload.failing_allocation++;
        ferrule_status *status = offload_try_open(GATED, "backends=mock,cpu", &session);
        if (!status) status = ferrule_session_dump(session, "expand_refused", &model);
        if (!status) status = ferrule_session_dump(session, "specialise", &segments);
        reached = !fr_fail_allocation_after(-1);
        assert_true(status ? ferrule_status_code(status) == FERRULE_OUT_OF_MEMORY
                           : strstr(segments, "float32[16] = SwiGLU(") != NULL);
        if (session) assert_gated_answer(session, 3);
        ferrule_status_free(status);
        ferrule_string_free(model);
        ferrule_string_free(segments);
        ferrule_session_release(session);
    }
}

// ---- The rules that come from an expansion ----

static fr_edge *add_input(fr_builder *b, ferrule_dtype dtype, fr_shape shape) {
    fr_edge *edge = fr_graph_add_edge(b->graph, "input");
    edge->type.dtype = dtype;
    edge->shape = shape;
    assert_true(FR_PUSH(&b->graph->arena, b->graph->inputs, edge));
    return edge;
}

static fr_graph *finish(fr_builder *b, const fr_node *last, fr_keep_fn keep) {
    assert_ok(b->status);
    for (int i = 0; i < last->output_count; i++)
        assert_true(FR_PUSH(&b->graph->arena, b->graph->outputs, last->outputs[i]));
    assert_ok(fr_graph_tidy(b->graph));
    assert_ok(fr_run_model_stages(b->graph, &(fr_pipeline){keep}));
    return b->graph;
}

static fr_keeping keep_all(const fr_node *node, void *context) {
    (void)node, (void)context;
    return FR_KEEP_IF_STATIC;
}

static void assert_output_shape(const fr_graph *graph, size_t output, const char *expected) {
    assert_string_equal(fr_shape_text(&graph->outputs.items[output]->shape).chars, expected);
}

// Four query heads share two key heads of size 8, and values have size 6. The shapes are those of ONNX's specification.
static void attention_has_the_shapes_of_its_expansion(void **state) {
    (void)state;
    fr_builder b = {fr_graph_create("test", FR_NEWEST_OPSET), "test"};
    fr_edge *in[6] = {0};
    in[0] = add_input(&b, FERRULE_FLOAT32, (fr_shape){4, {1, 4, FR_UNKNOWN, 8}});
    in[1] = add_input(&b, FERRULE_FLOAT32, (fr_shape){4, {1, 2, FR_UNKNOWN, 8}});
    in[2] = add_input(&b, FERRULE_FLOAT32, (fr_shape){4, {1, 2, FR_UNKNOWN, 6}});
    in[4] = add_input(&b, FERRULE_FLOAT32, (fr_shape){4, {1, 2, FR_UNKNOWN, 8}});
    in[5] = add_input(&b, FERRULE_FLOAT32, (fr_shape){4, {1, 2, FR_UNKNOWN, 6}});
    fr_graph *graph = finish(&b, fr_emit_node(&b, OP_Attention, in, 6, 3), keep_all), *special;
    assert_int_equal(graph->nodes.count, 1);
    assert_output_shape(graph, 0, "[1, 4, ?, 6]");

    fr_tensor signature[] = {{FERRULE_FLOAT32, {4, {1, 4, 3, 8}}},
                             {FERRULE_FLOAT32, {4, {1, 2, 3, 8}}},
                             {FERRULE_FLOAT32, {4, {1, 2, 3, 6}}},
                             {FERRULE_FLOAT32, {4, {1, 2, 10, 8}}},
                             {FERRULE_FLOAT32, {4, {1, 2, 10, 6}}}};
    assert_ok(fr_run_signature_stages(graph, NULL, signature, NULL, &(fr_prelude){0}, &special));
    assert_true(special->nodes.count == 1 && fr_node_is(special->nodes.items[0], OP_Attention));
    assert_output_shape(special, 0, "[1, 4, 3, 6]");
    assert_output_shape(special, 1, "[1, 2, 13, 8]");
    assert_output_shape(special, 2, "[1, 2, 13, 6]");
    assert_true(special->nodes.items[0]->flops >= 2.0 * 4 * 3 * 13 * (8 + 6));
    fr_graph_free(special);

    signature[1].shape.dims[3] = 5;
    assert_fails(fr_run_signature_stages(graph, NULL, signature, NULL, &(fr_prelude){0}, &special),
                 FERRULE_INVALID_ARGUMENT, "(Attention)");
    fr_graph_free(graph);
}

// The cache that comes out has room for `total_sequence_length` keys, and `seqlens_k` only says which are live.
static void an_input_that_decides_a_shape_of_the_expansion_joins_the_signature(void **state) {
    (void)state;
    enum { SEQLENS_K = 5, TOTAL_SEQUENCE_LENGTH };
    fr_builder b = {fr_graph_create("test", FR_NEWEST_OPSET), "test"};
    const fr_tensor token = {FERRULE_FLOAT32, {3, {1, 1, 16}}}, past = {FERRULE_FLOAT32, {4, {1, 2, 4, 8}}};
    fr_tensor signature[] = {token, token, token, past, past, {FERRULE_INT32, {1, {1}}}, {FERRULE_INT32}};
    fr_edge *in[FR_COUNT_OF(signature)];
    for (size_t i = 0; i < FR_COUNT_OF(in); i++) in[i] = add_input(&b, signature[i].dtype, signature[i].shape);
    fr_with_int(&b, "num_heads", 2);
    fr_with_int(&b, "kv_num_heads", 2);
    fr_graph *graph = finish(&b, fr_emit_node(&b, OP_MS_GroupQueryAttention, in, FR_COUNT_OF(in), 3), keep_all);
    bool derived[FR_COUNT_OF(in)] = {0}, keyed[FR_COUNT_OF(in)];
    fr_demands demands;
    assert_ok(fr_subgraph_demands(graph, derived, keyed, &demands));
    assert_true(demands.specialisable && keyed[TOTAL_SEQUENCE_LENGTH] && !keyed[SEQLENS_K] && !keyed[0]);

    fr_graph *special;
    assert_fails(fr_run_signature_stages(graph, NULL, signature, NULL, &(fr_prelude){0}, &special), FERRULE_UNSUPPORTED,
                 "do not follow");
    signature[TOTAL_SEQUENCE_LENGTH].data = &(int32_t){5};
    assert_ok(fr_run_signature_stages(graph, NULL, signature, NULL, &(fr_prelude){0}, &special));
    assert_int_equal(special->nodes.count, 1);
    assert_output_shape(special, 0, "[1, 1, 16]");
    assert_output_shape(special, 1, "[1, 2, 5, 8]");
    fr_graph_free(special);
    fr_graph_free(graph);
}

static void a_kept_composite_of_constants_is_folded(void **state) {
    (void)state;
    fr_builder b = {fr_graph_create("test", FR_NEWEST_OPSET), "test"};
    fr_edge *in[] = {fr_emit_scalar(&b, FERRULE_FLOAT32, 2), fr_emit_scalar(&b, FERRULE_FLOAT32, 3)};
    fr_graph *graph = finish(&b, fr_emit_node(&b, OP_SwiGLU, in, 2, 1), keep_all);
    double value;
    assert_true(fr_edge_scalar(graph->outputs.items[0], &value));
    assert_float_equal(value, 2 / (1 + exp(-2)) * 3, 1e-6);
    fr_graph_free(graph);
}

static fr_keeping keep_unless_matrix(const fr_node *node, void *context) {
    (void)context;
    return node->inputs[0]->shape.rank == 2 ? FR_EXPAND : FR_KEEP_IF_STATIC;
}

static void a_composite_that_is_refused_once_shapes_are_known_is_expanded(void **state) {
    (void)state;
    for (int rank = 1; rank <= 2; rank++) {
        fr_builder b = {fr_graph_create("test", FR_NEWEST_OPSET), "test"};
        fr_edge *x = FR_EMIT(&b, OP_Neg, add_input(&b, FERRULE_FLOAT32, (fr_shape){rank, {3, 5}}));
        fr_graph *graph = finish(&b, fr_emit_node(&b, OP_SwiGLU, (fr_edge *[]){x, x}, 2, 1), keep_unless_matrix);
        assert_int_equal(fr_graph_has_composites(graph), rank == 1);
        assert_output_shape(graph, 0, rank == 1 ? "[3]" : "[3, 5]");
        fr_graph_free(graph);
    }
}

// ---- Lists of rewrites ----

#define SPELLED_SWISH "x: s = Sigmoid x; y = Mul x s: y"

static void a_backend_gets_the_rewrites_that_it_lists(void **state) {
    (void)state;
    assert_ok(add_mock("Sigmoid Mul Swish", 0, " fuse_norms  fuse_activations"));
    ferrule_session *session = offload_open(SPELLED_SWISH, "backends=mock");
    assert_ok(ferrule_session_dry_run(session));
    assert_string_equal(mock.seen, "Swish[16]");
    assert_dump(session, "widen_float16", "Swish(", false);
    assert_dump(session, "fuse_activations", "Swish(", true);
    ferrule_session_release(session);
}

static void a_backend_gets_no_other_rewrite(void **state) {
    (void)state;
    assert_ok(add_mock("Sigmoid Mul Swish", 0, "fuse_norms"));
    ferrule_session *session = offload_open(SPELLED_SWISH, "backends=mock");
    assert_ok(ferrule_session_dry_run(session));
    assert_string_equal(mock.seen, "Sigmoid[16] Mul[16]");
    ferrule_session_release(session);
}

static void an_unknown_rewrite_is_refused(void **state) {
    (void)state;
    assert_fails(add_mock("Neg", 0, "fuse_norms fuse_norm"), FERRULE_INVALID_ARGUMENT,
                 "backend 'mock': unknown rewrite 'fuse_norm'; the rewrites are unsigned_activations integer_matmul");
}

// Each differs from the others, so that nodes that read them are not merged.
static fr_edge *add_weight(fr_builder *b, ferrule_dtype dtype) {
    float elements[64 * 64] = {(float)b->graph->edges.count};
    return fr_emit_constant(b, &(fr_tensor){dtype, {2, {64, 64}}, elements});
}

// A backend with a wildcard converter also gets nodes with attributes that Ferrule does not know, and these have no
// descriptor. This gives the number of nodes of `opcode` after a rewrite, if the first of `unknown` is such a node.
static size_t count_after(const char *rewrite, fr_opcode unknown, fr_opcode opcode) {
    fr_builder b = {fr_graph_create("test", FR_NEWEST_OPSET), "test"};
    fr_edge *x = add_input(&b, FERRULE_FLOAT32, (fr_shape){2, {1, 64}});
    fr_edge *first = FR_EMIT(&b, OP_MatMul, x, add_weight(&b, FERRULE_FLOAT32));
    fr_edge *biased =
        FR_EMIT(&b, OP_Add, first, fr_emit_constant(&b, &(fr_tensor){FERRULE_FLOAT32, {1, {64}}, (float[64]){1}}));
    fr_edge *sum = FR_EMIT(&b, OP_Add, biased, FR_EMIT(&b, OP_MatMul, x, add_weight(&b, FERRULE_FLOAT32)));
    fr_edge *scale = fr_emit_scalar(&b, FERRULE_FLOAT32, 2);
    fr_edge *y = FR_EMIT(&b, OP_MatMul, sum, FR_EMIT(&b, OP_DequantizeLinear, add_weight(&b, FERRULE_INT8), scale));
    fr_graph *graph = finish(&b, y->producer, NULL);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        if (!fr_node_is(graph->nodes.items[i], unknown)) continue;
        graph->nodes.items[i]->op = NULL;
        break;
    }
    assert_ok(fr_rewrite_apply(fr_rewrite_find((fr_string){rewrite, strlen(rewrite)}), graph, NULL));
    size_t count = 0;
    for (size_t i = 0; i < graph->nodes.count; i++) count += fr_node_is(graph->nodes.items[i], opcode);
    fr_graph_free(graph);
    return count;
}

static void rewrites_leave_unknown_forms_alone(void **state) {
    (void)state;
    assert_int_equal(count_after("lowbit_matmul", OP_UNKNOWN, OP_DequantizeLinear), 0);
    assert_int_equal(count_after("lowbit_matmul", OP_DequantizeLinear, OP_DequantizeLinear), 1);
    assert_int_equal(count_after("merge_sibling_matmuls", OP_UNKNOWN, OP_MatMul), 2);
    assert_int_equal(count_after("merge_sibling_matmuls", OP_MatMul, OP_MatMul), 3);
    assert_int_equal(count_after("merge_sibling_matmuls", OP_Add, OP_MatMul), 2);
}

// ---- The verifier ----

static void swap_nodes(fr_graph *segment) {
    fr_node **nodes = segment->nodes.items, *first = nodes[0];
    nodes[0] = nodes[1];
    nodes[1] = first;
    nodes[0]->id = 0;
    nodes[1]->id = 1;
}

static void change_an_inner_type(fr_graph *segment) {
    segment->nodes.items[0]->outputs[0]->type.dtype = FERRULE_FLOAT64;
}

static void drop_an_output(fr_graph *segment) {
    segment->outputs.count--;
    assert_ok(fr_graph_tidy(segment));
}

static fr_status emit_swiglu(fr_builder *builder, fr_node *node, void *context) {
    (void)context;
    fr_emit_result(builder, node, 0, FR_EMIT(builder, OP_SwiGLU, node->inputs[0], node->inputs[0]));
    return NULL;
}

static void emit_composites(fr_graph *segment) {
    assert_ok(fr_graph_rewrite(segment, emit_swiglu, NULL));
}

static void the_verifier_names_the_stage_that_broke_the_graph(void **state) {
    (void)state;
    static const struct {
        void (*damage)(fr_graph *segment);
        const char *words;
    } cases[] = {
        {swap_nodes, "is read before it is written"},
        {change_an_inner_type, "is tensor(double), but its producer gives tensor(float)"},
        {drop_an_output, "the inputs and outputs changed"},
        {emit_composites, "(SwiGLU): it was not expanded"},
    };
    assert_ok(add_mock("Neg Abs", 0, NULL));
    for (size_t i = 0; i < FR_COUNT_OF(cases); i++) {
        mock.damage = cases[i].damage;
        ferrule_session *session = offload_open("x: a = Neg x; y = Abs a: y", "backends=mock require_full=true");
        char *text;
        assert_dump(session, "rewrite", "Abs(", true);
        assert_fails(ferrule_session_dump(session, "prepare", &text), FERRULE_INTERNAL_ERROR, "after stage 'prepare'");
        assert_fails(ferrule_session_dump(session, "prepare", &text), FERRULE_INTERNAL_ERROR, cases[i].words);
        ferrule_session_release(session);
    }
}

static void each_promise_is_checked(void **state) {
    (void)state;
    fr_builder b = {fr_graph_create("test", FR_NEWEST_OPSET), "test"};
    fr_edge *y = FR_EMIT(&b, OP_Identity, add_input(&b, FERRULE_FLOAT32, (fr_shape){1, {FR_UNKNOWN}}));
    for (int i = 0; i < 2; i++) assert_true(FR_PUSH(&b.graph->arena, b.graph->outputs, y));
    assert_ok(fr_graph_tidy(b.graph));
    const fr_pipeline pipeline = {0};
    const fr_key ports = fr_ports_key(b.graph);
    assert_ok(fr_check_invariants(b.graph, FR_TYPED | FR_EXPANDED | FR_SAME_PORTS, &pipeline, ports));
    assert_fails(fr_check_invariants(b.graph, FR_NO_IDENTITIES, &pipeline, ports), FERRULE_INTERNAL_ERROR, "removed");
    assert_fails(fr_check_invariants(b.graph, FR_DISTINCT_OUTPUTS, &pipeline, ports), FERRULE_INTERNAL_ERROR, "twice");
    assert_fails(fr_check_invariants(b.graph, FR_EXACT_SHAPES, &pipeline, ports), FERRULE_INTERNAL_ERROR, "exact");
    y->producer->op = NULL;
    assert_fails(fr_check_invariants(b.graph, FR_TYPED, &pipeline, ports), FERRULE_INTERNAL_ERROR, "no descriptor");
    fr_graph_free(b.graph);
}

static void a_dump_needs_its_arguments(void **state) {
    (void)state;
    ferrule_session *session = offload_open(SPELLED_SWISH, "");
    char *text;
    assert_fails(ferrule_session_dump(NULL, "load", &text), FERRULE_INVALID_ARGUMENT, "NULL");
    assert_fails(ferrule_session_dump(session, NULL, &text), FERRULE_INVALID_ARGUMENT, "NULL");
    assert_fails(ferrule_session_dump(session, "load", NULL), FERRULE_INVALID_ARGUMENT, "NULL");
    assert_fails(ferrule_session_dump(session, "", &text), FERRULE_INVALID_ARGUMENT, "are load infer_types expand");
    ferrule_session_release(session);
}

int main(void) {
    setenv("FERRULE_VERIFY_PASSES", "1", 1); // as ctest does
    const struct CMUnitTest tests[] = {
        OFFLOAD_TEST(a_backend_that_names_a_composite_gets_it_whole_with_exact_shapes),
        OFFLOAD_TEST(other_backends_get_the_expansion),
        OFFLOAD_TEST(the_backend_that_takes_over_gets_the_expansion),
        OFFLOAD_TEST(a_converter_for_the_plain_gemm_does_not_get_the_composite_one),
        OFFLOAD_TEST(a_converter_for_the_composite_gemm_gets_it),
        OFFLOAD_TEST(a_failed_allocation_is_an_error_and_nothing_more),
        cmocka_unit_test(attention_has_the_shapes_of_its_expansion),
        cmocka_unit_test(an_input_that_decides_a_shape_of_the_expansion_joins_the_signature),
        cmocka_unit_test(a_kept_composite_of_constants_is_folded),
        cmocka_unit_test(a_composite_that_is_refused_once_shapes_are_known_is_expanded),
        OFFLOAD_TEST(a_backend_gets_the_rewrites_that_it_lists),
        OFFLOAD_TEST(a_backend_gets_no_other_rewrite),
        OFFLOAD_TEST(an_unknown_rewrite_is_refused),
        cmocka_unit_test(rewrites_leave_unknown_forms_alone),
        OFFLOAD_TEST(the_verifier_names_the_stage_that_broke_the_graph),
        cmocka_unit_test(each_promise_is_checked),
        OFFLOAD_TEST(a_dump_needs_its_arguments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

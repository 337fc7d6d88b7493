// Runs graphs that reach every family of kernels on `cpu` and on `reference`, and compares the answers. It needs
// nothing but libc, so that it can be cross-built.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/device_set.h"
#include "backend/engine.h"
#include "backend/prepared.h"
#include "graph/element.h"
#include "ops/nn/inner_attention.h"
#include "pipeline/pipeline.h"

#define TOLERANCE 2e-5
#define F16_TOLERANCE 1e-3
#define INT8_TOLERANCE 3e-2
#define SHAPE(...) ((fr_shape){(int)FR_COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})
#define WITH_INTS(b, name, ...) fr_with_ints(b, name, SHAPE(__VA_ARGS__).dims, (size_t)SHAPE(__VA_ARGS__).rank)

extern const fr_option fr_cpu_winograd_option, fr_cpu_vnni_option;
extern const ferrule_backend fr_cpu_backend, fr_reference_backend;
const ferrule_backend *const fr_builtin_backends[] = {&fr_cpu_backend, &fr_reference_backend, NULL};

static void require(fr_status status) {
    if (!status) return;
    printf("FAILED: %s\n", ferrule_status_message(status));
    exit(EXIT_FAILURE);
}

// Floats from -1 to 1, or any bytes.
static ferrule_value *random_value(ferrule_dtype dtype, fr_shape shape) {
    static uint32_t state = 1;
    ferrule_value *value;
    require(fr_value_create(dtype, &shape, &value));
    for (int64_t i = 0; i < fr_shape_count(&shape); i++) {
        state = state * 1664525 + 1013904223;
        fr_set_real(&value->tensor, i, fr_dtype_is_float(dtype) ? state / 0x1p31 - 1 : state >> 24);
    }
    return value;
}

static fr_edge *typed_weight(fr_builder *b, ferrule_dtype dtype, fr_shape shape) {
    ferrule_value *value = random_value(dtype, shape);
    fr_edge *edge = fr_emit_constant(b, &value->tensor);
    ferrule_value_release(value);
    return edge;
}

#define WEIGHT(b, ...) typed_weight(b, FERRULE_FLOAT32, SHAPE(__VA_ARGS__))

static fr_edge *number(fr_builder *b, double value) {
    return fr_emit_scalar(b, FERRULE_FLOAT32, value);
}

static fr_edge *cast(fr_builder *b, fr_edge *x, ferrule_dtype dtype) {
    fr_with_int(b, "to", dtype);
    return FR_EMIT(b, OP_Cast, x);
}

// ---- Graphs, each of one input of INPUT_SHAPE ----

#define CHANNELS 35
#define SIDE 19
#define INPUT_SHAPE SHAPE(2, CHANNELS, SIDE, SIDE)

static fr_edge *convolved(fr_builder *b, fr_edge *x, int64_t kernel, int64_t stride, int64_t groups) {
    fr_edge *w = WEIGHT(b, CHANNELS, CHANNELS / groups, kernel, kernel), *bias = WEIGHT(b, CHANNELS);
    fr_with_int(b, "group", groups);
    WITH_INTS(b, "strides", stride, stride);
    WITH_INTS(b, "pads", kernel / 2, kernel / 2, kernel / 2, kernel / 2);
    return FR_EMIT(b, OP_Conv, x, w, bias);
}

// The same shape, with the channels last in memory.
static fr_edge *pointwise(fr_builder *b, fr_edge *x) {
    return convolved(b, x, 1, 1, 1);
}

static fr_edge *direct(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_HardSwish, convolved(b, x, 3, 2, 1));
}

static fr_edge *winograd(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_Relu, convolved(b, x, 3, 1, 1));
}

// About one element in a thousand is replaced.
static fr_edge *with_special_values(fr_builder *b, fr_edge *x) {
    fr_edge *high = FR_EMIT(b, OP_Greater, x, number(b, 0.999)), *low = FR_EMIT(b, OP_Less, x, number(b, -0.9995));
    return FR_EMIT(b, OP_Where, high, number(b, 1e30), FR_EMIT(b, OP_Where, low, number(b, NAN), x));
}

static fr_edge *outliers_2d(fr_builder *b, fr_edge *x) {
    return convolved(b, with_special_values(b, x), 3, 1, 1);
}

static fr_edge *outliers_1d(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_Conv, with_special_values(b, x), WEIGHT(b, 96, CHANNELS, 1, 6));
}

static fr_edge *depthwise(fr_builder *b, fr_edge *x) {
    return convolved(b, convolved(b, x, 3, 1, CHANNELS), 5, 2, CHANNELS);
}

static fr_edge *first_layer(fr_builder *b, fr_edge *x) {
    fr_edge *planes = FR_EMIT(b, OP_Slice, x, FR_INTS(b, 0), FR_INTS(b, 3), FR_INTS(b, 1));
    fr_edge *w = WEIGHT(b, CHANNELS, 3, 3, 3);
    WITH_INTS(b, "strides", 2, 1);
    return FR_EMIT(b, OP_HardSwish, FR_EMIT(b, OP_Conv, planes, w));
}

static fr_edge *squeeze_and_excitation(fr_builder *b, fr_edge *x) {
    fr_edge *image = convolved(b, pointwise(b, x), 3, 1, CHANNELS);
    fr_edge *gate = FR_EMIT(b, OP_Sigmoid, FR_EMIT(b, OP_GlobalAveragePool, image));
    return pointwise(b, FR_EMIT(b, OP_Mul, image, gate));
}

static fr_edge *transposed_conv(fr_builder *b, fr_edge *x) {
    fr_edge *w = WEIGHT(b, CHANNELS, 7, 3, 3);
    WITH_INTS(b, "strides", 2, 2);
    return FR_EMIT(b, OP_ConvTranspose, x, w);
}

static fr_edge *dense(fr_builder *b, fr_edge *x) {
    fr_edge *narrow = cast(b, typed_weight(b, FERRULE_FLOAT16, SHAPE(71, 23)), FERRULE_FLOAT32);
    return FR_EMIT(b, OP_MatMul, FR_EMIT(b, OP_Gelu, FR_EMIT(b, OP_MatMul, x, WEIGHT(b, SIDE, 71))), narrow);
}

static fr_edge *special_dense(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_MatMul, with_special_values(b, x), WEIGHT(b, SIDE, 71));
}

static fr_edge *batched(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_MatMul, x, x);
}

static fr_edge *attention(fr_builder *b, fr_edge *x) {
    WITH_INTS(b, "perm", 0, 1, 3, 2);
    fr_edge *keys = FR_EMIT(b, OP_Transpose, x);
    fr_edge *scores = FR_EMIT(b, OP_Add, FR_EMIT(b, OP_MatMul, x, keys), WEIGHT(b, SIDE, SIDE));
    return FR_EMIT(b, OP_MatMul, FR_EMIT(b, OP_Softmax, scores), x);
}

// Causal attention with rotation and a past, in which three query heads share each key head.
static fr_edge *cached_attention(fr_builder *b, fr_edge *x, int64_t queries) {
    const int64_t key_heads = CHANNELS * SIDE / queries / 5, past = 70;
    fr_attention_parameters parameters = {3 * key_heads, key_heads, .packed = true, .causal = true};
    fr_attention_fill_all(&parameters, -INFINITY, false);
    fr_edge *in[FR_ATTENTION_INPUTS] = {FR_EMIT(b, OP_Reshape, x, FR_INTS(b, 2, queries, -1))};
    for (int i = 0; i < 2; i++) {
        in[FR_ATTENTION_PAST_K + i] = WEIGHT(b, 2, key_heads, past, SIDE);
        in[FR_ATTENTION_COS + i] = WEIGHT(b, past + queries, SIDE / 2);
    }
    fr_node *node = fr_emit_inner_attention(b, &parameters, in);
    require(b->status);
    return node->outputs[FR_ATTENTION_Y];
}

static fr_edge *prompt(fr_builder *b, fr_edge *x) {
    return cached_attention(b, x, SIDE);
}

static fr_edge *decoding(fr_builder *b, fr_edge *x) {
    return cached_attention(b, x, 1);
}

static fr_edge *integer_matmul(fr_builder *b, fr_edge *x) {
    fr_node *quantised = fr_emit_node(b, OP_DynamicQuantizeLinear, &x, 1, 3);
    require(b->status);
    return FR_EMIT(b, OP_MatMulInteger, quantised->outputs[0], typed_weight(b, FERRULE_INT8, SHAPE(SIDE, 37)),
                   quantised->outputs[2]);
}

// A convolution of bytes with a residual, and its global average. The scales are powers of 2, so nothing is rounded
// before QuantizeLinear.
static fr_edge *convolved_bytes(fr_builder *b, fr_edge *x, int64_t groups) {
    fr_edge *scale = number(b, 0x1p-7), *zero = fr_emit_scalar(b, FERRULE_UINT8, 120);
    fr_edge *bytes = FR_EMIT(b, OP_QuantizeLinear, x, scale, zero);
    fr_edge *w = typed_weight(b, FERRULE_INT8, SHAPE(CHANNELS, CHANNELS / groups, 5, 3));
    fr_with_int(b, "group", groups);
    WITH_INTS(b, "pads", 2, 1, 2, 1);
    fr_edge *sums = cast(b, FR_EMIT(b, OP_ConvInteger, bytes, w, zero), FERRULE_FLOAT32);
    fr_edge *scaled = FR_EMIT(b, OP_Mul, sums, number(b, 0x1p-16));
    fr_edge *sum = FR_EMIT(b, OP_Add, scaled, FR_EMIT(b, OP_DequantizeLinear, bytes, scale, zero));
    fr_edge *result = FR_EMIT(b, OP_QuantizeLinear, FR_EMIT(b, OP_Relu, sum), scale, zero);
    fr_edge *floats = FR_EMIT(b, OP_DequantizeLinear, result, scale, zero);
    return FR_EMIT(b, OP_Sub, floats, FR_EMIT(b, OP_GlobalAveragePool, floats));
}

static fr_edge *byte_conv(fr_builder *b, fr_edge *x) {
    return convolved_bytes(b, x, 1);
}

static fr_edge *byte_depthwise(fr_builder *b, fr_edge *x) {
    return convolved_bytes(b, x, CHANNELS);
}

static fr_edge *four_bit_matmul(fr_builder *b, fr_edge *x) {
    fr_edge *wide = FR_EMIT(b, OP_MatMul, x, WEIGHT(b, SIDE, 64)), *scales = WEIGHT(b, 21 * 2);
    fr_edge *quantised = typed_weight(b, FERRULE_UINT8, SHAPE(21, 2, 16));
    fr_with_int(b, "K", 64);
    fr_with_int(b, "N", 21);
    fr_with_int(b, "bits", 4);
    fr_with_int(b, "block_size", 32);
    return FR_EMIT(b, OP_MS_MatMulNBits, wide, quantised, scales);
}

// The input is exact, since a last bit that differed could be rounded the other way.
static fr_edge *rounded_matmul(fr_builder *b, fr_edge *x, int bits, int64_t block) {
    enum { K = 2 * SIDE * SIDE, N = 21 };
    const int64_t blocks = (K + block - 1) / block;
    fr_edge *rows = FR_EMIT(b, OP_Reshape, x, FR_INTS(b, -1, K)), *scales = WEIGHT(b, N * blocks);
    fr_edge *quantised = typed_weight(b, FERRULE_UINT8, SHAPE(N, blocks, block * bits / 8));
    fr_edge *zeros = block == 32 ? NULL : typed_weight(b, FERRULE_UINT8, SHAPE(N, (blocks * bits + 7) / 8));
    fr_with_int(b, "K", K);
    fr_with_int(b, "N", N);
    fr_with_int(b, "bits", bits);
    fr_with_int(b, "block_size", block);
    fr_with_int(b, "accuracy_level", 4);
    return FR_EMIT(b, OP_MS_MatMulNBits, rows, quantised, scales, zeros);
}

static fr_edge *rounded_matmuls(fr_builder *b, fr_edge *x) {
    fr_edge *all[6];
    for (int i = 0; i < 6; i++) all[i] = rounded_matmul(b, x, i % 2 ? 4 : 8, 16 << i / 2);
    fr_with_int(b, "axis", 0);
    return fr_emit_edge(b, OP_Concat, all, FR_COUNT_OF(all));
}

static fr_edge *functions(fr_builder *b, fr_edge *x) {
    static const fr_opcode ops[] = {OP_Exp,      OP_Log,  OP_Sin, OP_Cos,   OP_Erf,   OP_Tanh, OP_Sigmoid,
                                    OP_Softplus, OP_Mish, OP_Elu, OP_Floor, OP_Round, OP_Sqrt};
    fr_edge *wide = FR_EMIT(b, OP_Mul, x, number(b, 5)), *size = FR_EMIT(b, OP_Abs, wide), *all[FR_COUNT_OF(ops)];
    for (size_t i = 0; i < FR_COUNT_OF(ops); i++)
        all[i] = FR_EMIT(b, ops[i], ops[i] == OP_Log || ops[i] == OP_Sqrt ? size : wide);
    all[0] = FR_EMIT(b, OP_Mul, all[0], number(b, 0.01));
    fr_with_int(b, "axis", 0);
    return fr_emit_edge(b, OP_Concat, all, FR_COUNT_OF(all));
}

static fr_edge *double_functions(fr_builder *b, fr_edge *x) {
    fr_edge *wide = cast(b, x, FERRULE_FLOAT64), *angle = FR_EMIT(b, OP_Asin, FR_EMIT(b, OP_Sin, wide));
    fr_edge *power = FR_EMIT(b, OP_Pow, FR_EMIT(b, OP_Cosh, angle), FR_EMIT(b, OP_Erf, wide));
    return FR_EMIT(b, OP_Add, FR_EMIT(b, OP_Log, power), FR_EMIT(b, OP_Round, wide));
}

static fr_edge *narrow_integers(fr_builder *b, fr_edge *x) {
    fr_edge *words = cast(b, FR_EMIT(b, OP_Mul, x, number(b, 1e6)), FERRULE_INT16),
            *bytes = cast(b, words, FERRULE_INT8);
    fr_edge *rest = FR_EMIT(b, OP_Mod, words, cast(b, bytes, FERRULE_INT16));
    return FR_EMIT(b, OP_Where, FR_EMIT(b, OP_Less, rest, words), rest, FR_EMIT(b, OP_Mul, words, words));
}

// The logarithm of a negative number is NaN, which both operators keep.
static fr_edge *not_numbers(fr_builder *b, fr_edge *x) {
    fr_edge *logarithm = FR_EMIT(b, OP_Log, x);
    return FR_EMIT(b, OP_IsNaN, FR_EMIT(b, OP_Relu, FR_EMIT(b, OP_Max, logarithm, x)));
}

static fr_edge *casts(fr_builder *b, fr_edge *x) {
    fr_edge *halves = cast(b, FR_EMIT(b, OP_Mul, x, number(b, 3000)), FERRULE_FLOAT16);
    fr_edge *whole = cast(b, halves, FERRULE_INT64);
    return cast(b, FR_EMIT(b, OP_Mul, whole, whole), FERRULE_INT8);
}

static fr_edge *max_pool(fr_builder *b, fr_edge *x) {
    WITH_INTS(b, "kernel_shape", 3, 3);
    WITH_INTS(b, "strides", 2, 2);
    return FR_EMIT(b, OP_MaxPool, x);
}

static fr_edge *byte_pool(fr_builder *b, fr_edge *x) {
    fr_edge *scale = number(b, 0.01), *zero = fr_emit_scalar(b, FERRULE_INT8, 3);
    return FR_EMIT(b, OP_DequantizeLinear, max_pool(b, FR_EMIT(b, OP_QuantizeLinear, x, scale, zero)), scale, zero);
}

static fr_edge *pools(fr_builder *b, fr_edge *x) {
    fr_edge *image = pointwise(b, max_pool(b, x));
    WITH_INTS(b, "kernel_shape", 2, 3);
    return FR_EMIT(b, OP_AveragePool, image);
}

static fr_edge *softmax(fr_builder *b, fr_edge *x) {
    fr_edge *rows = FR_EMIT(b, OP_LogSoftmax, x);
    fr_with_int(b, "axis", 1);
    return FR_EMIT(b, OP_Softmax, rows);
}

static fr_edge *norms(fr_builder *b, fr_edge *x) {
    fr_edge *rows = FR_EMIT(b, OP_LayerNormalization, x, WEIGHT(b, SIDE), WEIGHT(b, SIDE));
    return FR_EMIT(b, OP_InstanceNormalization, pointwise(b, rows), WEIGHT(b, CHANNELS), WEIGHT(b, CHANNELS));
}

static fr_edge *reductions(fr_builder *b, fr_edge *x) {
    return FR_EMIT(b, OP_ReduceL2, FR_EMIT(b, OP_ReduceMax, x, FR_INTS(b, 3)), FR_INTS(b, 1));
}

static fr_edge *arg_extremes(fr_builder *b, fr_edge *x) {
    fr_edge *down = FR_EMIT(b, OP_ArgMin, x);
    fr_with_int(b, "axis", 3);
    fr_edge *across = FR_EMIT(b, OP_ArgMax, x);
    return FR_EMIT(b, OP_Add, down, across);
}

static fr_edge *resize(fr_builder *b, fr_edge *x) {
    fr_with_string(b, "mode", "linear");
    return FR_EMIT(b, OP_Resize, x, NULL, NULL, FR_INTS(b, 2, CHANNELS, 30, 11));
}

static fr_edge *recurrent(fr_builder *b, fr_edge *x, fr_opcode op, int64_t gates, int64_t batch) {
    fr_edge *steps = FR_EMIT(b, OP_Reshape, x, FR_INTS(b, -1, batch, SIDE * SIDE));
    fr_edge *w = FR_EMIT(b, OP_Mul, WEIGHT(b, 2, gates * 21, SIDE * SIDE), number(b, 0.1));
    fr_edge *r = FR_EMIT(b, OP_Mul, WEIGHT(b, 2, gates * 21, 21), number(b, 0.2));
    fr_with_string(b, "direction", "bidirectional");
    return FR_EMIT(b, op, steps, w, r);
}

static fr_edge *lstm(fr_builder *b, fr_edge *x) {
    return recurrent(b, x, OP_LSTM, 4, 1);
}

static fr_edge *gru(fr_builder *b, fr_edge *x) {
    return recurrent(b, x, OP_GRU, 3, 7);
}

typedef struct example {
    const char *name;
    fr_edge *(*make)(fr_builder *b, fr_edge *x);
    const char *kind;       // begins the kind of a step that it must have
    fr_precision precision; // if set, it is forced on every node, and that step must have it
} example;

#define EXAMPLE(name, kind) \
    { #name, name, kind }

static const example examples[] = {
    EXAMPLE(pointwise, "pointwise"),
    EXAMPLE(direct, "conv"),
    EXAMPLE(winograd, "winograd"),
    EXAMPLE(outliers_2d, "winograd 4x4"),
    EXAMPLE(outliers_1d, "winograd 1x4"),
    EXAMPLE(depthwise, "depthwise"),
    EXAMPLE(first_layer, "planar conv"),
    EXAMPLE(squeeze_and_excitation, "gate pointwise"),
    EXAMPLE(transposed_conv, "conv_transpose"),
    EXAMPLE(dense, "dense"),
    EXAMPLE(batched, "matmul"),
    EXAMPLE(attention, "attention"),
    EXAMPLE(prompt, "attention"),
    EXAMPLE(decoding, "attention"),
    EXAMPLE(integer_matmul, "int8"),
    EXAMPLE(byte_conv, "int8 average"),
    EXAMPLE(byte_depthwise, "int8 depthwise"),
    EXAMPLE(four_bit_matmul, "low-bit"),
    EXAMPLE(rounded_matmuls, "low-bit dense int8"),
    EXAMPLE(functions, "elementwise"),
    EXAMPLE(not_numbers, "elementwise"),
    EXAMPLE(casts, "elementwise"),
    EXAMPLE(double_functions, "elementwise"),
    EXAMPLE(narrow_integers, "elementwise"),
    EXAMPLE(byte_pool, "pool"),
    EXAMPLE(pools, "pool"),
    EXAMPLE(softmax, "softmax"),
    EXAMPLE(norms, "group_statistics"),
    EXAMPLE(reductions, "reduce"),
    EXAMPLE(arg_extremes, "reduce"),
    EXAMPLE(resize, "resize"),
    EXAMPLE(lstm, "recurrent"),
    EXAMPLE(gru, "recurrent"),
    {"dense f16", dense, "dense", FR_PRECISION_F16},
    {"special values f16", special_dense, "dense", FR_PRECISION_F16},
    {"batched f16", batched, "matmul", FR_PRECISION_F16},
    {"conv f16", direct, "", FR_PRECISION_F16},
    {"attention f16", attention, "attention", FR_PRECISION_F16},
    {"lstm f16", lstm, "recurrent", FR_PRECISION_F16},
    {"dense int8", dense, "dense", FR_PRECISION_INT8},
};

// ---- Running them ----

static fr_graph *build(const example *e) {
    fr_graph *graph = fr_graph_create(e->name, FR_NEWEST_OPSET);
    fr_edge *x = graph ? fr_graph_add_edge(graph, "x") : NULL;
    require(x && FR_PUSH(&graph->arena, graph->inputs, x) ? NULL : fr_out_of_memory());
    x->type = (fr_type){FERRULE_TENSOR, FERRULE_FLOAT32};
    fr_builder builder = {graph, e->name};
    fr_edge *y = e->make(&builder, x);
    require(builder.status);
    require(FR_PUSH(&graph->arena, graph->outputs, y) ? NULL : fr_out_of_memory());
    for (size_t i = 0; e->precision && i < graph->nodes.count; i++)
        graph->nodes.items[i]->choice = (fr_layer_choice){.precision = e->precision, .is_forced = true};
    require(fr_graph_tidy(graph));
    require(fr_run_model_stages(graph, NULL));
    return graph;
}

// Sets `has_kind` if some step has the example's kind and precision.
static ferrule_value *run_on(const ferrule_device *device, const fr_graph *graph, ferrule_value *input,
                             const example *e, bool *has_kind) {
    fr_graph *prepared;
    fr_engine engine;
    fr_scratch scratch = {0};
    fr_trace trace = {.segment = graph->name};
    ferrule_value *output = NULL;
    require(fr_engine_prepare(device, graph, NULL, &prepared));
    require(fr_engine_compile(&(ferrule_job){device, prepared}, &(fr_tensor){FERRULE_FLOAT32, INPUT_SHAPE}, &engine));
    require(fr_engine_run(&engine, &(ferrule_run){.inputs = &input,
                                                  .outputs = &output,
                                                  .input_count = 1,
                                                  .output_count = 1,
                                                  .scratch = &scratch,
                                                  .trace = &trace}));
    for (size_t i = 0; i < trace.steps.count; i++)
        *has_kind |= strncmp(trace.steps.items[i].kind, e->kind, strlen(e->kind)) == 0 &&
                     (!e->precision || trace.steps.items[i].precision == e->precision);
    fr_arena_free(&trace.arena);
    fr_scratch_free(&scratch);
    fr_engine_release(&engine);
    return output; // `prepared` stays, since the device's store may refer to its weights
}

// NaN must come where it is expected. Huge values are scaled down, so that they hide no error in the others.
static double relative_error(const fr_tensor *got, const fr_tensor *expected) {
    if (got->dtype != expected->dtype || !fr_shape_equal(&got->shape, &expected->shape)) return INFINITY;
    double errors = 0, squares = 0;
    for (int64_t i = 0; i < fr_shape_count(&got->shape); i++) {
        double value = fr_get_real(got, i), wanted = fr_get_real(expected, i), unit = fabs(wanted) > 1e20 ? 1e30 : 1;
        if (isnan(value) && isnan(wanted)) continue;
        errors += pow((value - wanted) / unit, 2);
        squares += pow(wanted / unit, 2);
    }
    return sqrt(errors / squares);
}

static bool passes(const example *e, const ferrule_device *cpu, const ferrule_device *reference) {
    const fr_graph *graph = build(e);
    bool has_kind = false;
    ferrule_value *input = random_value(FERRULE_FLOAT32, INPUT_SHAPE);
    ferrule_value *got = run_on(cpu, graph, input, e, &has_kind);
    ferrule_value *expected = run_on(reference, graph, input, e, &(bool){false});
    double error = relative_error(&got->tensor, &expected->tensor);
    double tolerance = e->precision == FR_PRECISION_INT8 ? INT8_TOLERANCE : e->precision ? F16_TOLERANCE : TOLERANCE;
    bool is_right = error <= (fr_dtype_is_float(got->tensor.dtype) ? tolerance : 0);
    printf("%-18s error %.1e  %s\n", e->name, error,
           !is_right  ? "FAILED"
           : has_kind ? "ok"
                      : "FAILED: its kernel was not used");
    ferrule_value_release(input);
    ferrule_value_release(got);
    ferrule_value_release(expected);
    return is_right && has_kind;
}

// Runs the examples whose kind begins with `kind`.
static int count_failures(bool dot_product, const char *kind) {
    fr_option_value options[] = {{&fr_cpu_winograd_option, true}, {&fr_cpu_vnni_option, dot_product}};
    const fr_settings settings = {
        .threads = 2, .precision = "f32", .backend_options = {.items = options, .count = FR_COUNT_OF(options)}};
    fr_device_set devices = {.settings = &settings};
    const ferrule_device *cpu;
    require(fr_registry_create(&devices.registry));
    require(fr_pool_create(&devices.pool));
    require(fr_prepared_create(&devices.prepared));
    require(fr_device_set_open(&devices));
    require(fr_device_set_get(&devices, "cpu", &cpu));
    int failures = 0;
    for (size_t i = 0; i < FR_COUNT_OF(examples); i++)
        if (!strncmp(examples[i].kind, kind, strlen(kind))) failures += !passes(&examples[i], cpu, devices.reference);
    return failures;
}

int main(void) {
    return count_failures(true, "") + count_failures(false, "low-bit dense int8") + count_failures(false, "dense")
               ? EXIT_FAILURE
               : EXIT_SUCCESS;
}

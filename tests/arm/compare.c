// Runs graphs that reach every family of kernels on `cpu` and on `reference`, and compares the answers. It needs
// nothing but libc, so that it can be cross-built.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/device_set.h"
#include "backend/engine.h"
#include "backend/prepared.h"
#include "examples.h"
#include "graph/element.h"
#include "pipeline/pipeline.h"

#define TOLERANCE 2e-5
#define F16_TOLERANCE 1e-3
#define INT8_TOLERANCE 3e-2

extern const fr_option fr_cpu_winograd_option, fr_cpu_vnni_option;
extern const ferrule_backend fr_cpu_backend, fr_reference_backend;
const ferrule_backend *const fr_builtin_backends[] = {&fr_cpu_backend, &fr_reference_backend, NULL};

void require(fr_status status) {
    if (!status) return;
    printf("FAILED: %s\n", ferrule_status_message(status));
    exit(EXIT_FAILURE);
}

ferrule_value *random_value(ferrule_dtype dtype, fr_shape shape) {
    static uint32_t state = 1;
    ferrule_value *value;
    require(fr_value_create(dtype, &shape, &value));
    for (int64_t i = 0; i < fr_shape_count(&shape); i++) {
        state = state * 1664525 + 1013904223;
        const uint32_t whole = state >> (dtype == FERRULE_BOOL ? 31 : 24);
        fr_set_real(&value->tensor, i, fr_dtype_is_float(dtype) ? state / 0x1p31 - 1 : whole);
    }
    return value;
}

fr_edge *typed_weight(fr_builder *b, ferrule_dtype dtype, fr_shape shape) {
    ferrule_value *value = random_value(dtype, shape);
    fr_edge *edge = fr_emit_constant(b, &value->tensor);
    ferrule_value_release(value);
    return edge;
}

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
    require(fr_engine_compile(&(ferrule_job){device, prepared}, &(fr_tensor){FERRULE_FLOAT32, input->tensor.shape},
                              &engine));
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
    ferrule_value *input = random_value(FERRULE_FLOAT32, e->shape.rank ? e->shape : INPUT_SHAPE);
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
    const example *const lists[] = {layer_examples, operator_examples};
    for (size_t i = 0; i < FR_COUNT_OF(lists); i++)
        for (const example *e = lists[i]; e->name; e++)
            if (!strncmp(e->kind, kind, strlen(kind))) failures += !passes(e, cpu, devices.reference);
    return failures;
}

int main(void) {
    return count_failures(true, "") + count_failures(false, "low-bit dense int8") + count_failures(false, "dense")
               ? EXIT_FAILURE
               : EXIT_SUCCESS;
}

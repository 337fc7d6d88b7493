// The backend "inspector". It logs one warning for its device, and one for each node and each attribute.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mock.h"

#define ADD(line, ...) snprintf((line) + strlen(line), sizeof(line) - strlen(line), __VA_ARGS__)

static ferrule_status *describe_graph(const ferrule_graph *graph);

static ferrule_status *describe_attribute(const ferrule_node *node, const ferrule_attribute *each) {
    char line[256] = "";
    if (ferrule_node_find_attribute(node, each->name, each->kind) != each) abort();
    for (size_t i = 0; i < each->count; i++) {
        switch (each->kind) {
        case FERRULE_ATTRIBUTE_FLOAT:
        case FERRULE_ATTRIBUTE_FLOATS: ADD(line, " %g", (double)each->floats[i]); break;
        case FERRULE_ATTRIBUTE_INT:
        case FERRULE_ATTRIBUTE_INTS: ADD(line, " %lld", (long long)each->ints[i]); break;
        case FERRULE_ATTRIBUTE_STRING:
        case FERRULE_ATTRIBUTE_STRINGS: ADD(line, " '%s'", each->strings[i].bytes); break;
        case FERRULE_ATTRIBUTE_GRAPH: ADD(line, " graph %s", ferrule_graph_name(each->graph)); break;
        case FERRULE_ATTRIBUTE_TYPE:
            ADD(line, " kind %d of %s", each->type->kind, ferrule_dtype_name(each->type->item->dtype));
            break;
        case FERRULE_ATTRIBUTE_TENSOR: {
            ferrule_value *tensor;
            FERRULE_TRY(ferrule_weight_load(each->tensor, &tensor));
            ADD(line, " %zu of %d bits, first byte %d", ferrule_weight_count(each->tensor),
                ferrule_dtype_bits(ferrule_weight_dtype(each->tensor)), *(char *)ferrule_tensor_data(tensor));
            ferrule_value_release(tensor);
        }
        }
    }
    ferrule_log(FERRULE_LOG_WARNING, "inspector: %s =%s", each->name, line);
    return each->kind == FERRULE_ATTRIBUTE_GRAPH ? describe_graph(each->graph) : NULL;
}

static ferrule_status *describe_graph(const ferrule_graph *graph) {
    for (size_t index = 0; index < ferrule_graph_node_count(graph); index++) {
        const ferrule_node *node = ferrule_graph_node(graph, index), *other;
        const ferrule_edge *output = ferrule_node_output(node, 0);
        char line[256] = "";
        for (size_t i = 0; i < ferrule_node_input_count(node); i++) {
            const ferrule_edge *input = ferrule_node_input(node, i);
            other = ferrule_edge_producer(input);
            ADD(line, "%s%s", i ? ", " : "",
                other                        ? ferrule_node_op(other)
                : ferrule_edge_weight(input) ? "weight"
                                             : "input");
        }
        ADD(line, ") %s ->", ferrule_dtype_name(ferrule_edge_type(output)->dtype));
        for (size_t i = 0; (other = ferrule_edge_reader(output, i)); i++) ADD(line, " %s", ferrule_node_op(other));
        if (ferrule_edge_is_output(output)) ADD(line, " output");
        if (ferrule_node_meaning_at(node, 13) == FERRULE_MEANING_CHANGED) ADD(line, ", redefined");
        ferrule_log(FERRULE_LOG_WARNING, "inspector: %s(%s", ferrule_node_op(node), line);
        const ferrule_attribute *each;
        for (size_t i = 0; (each = ferrule_node_attribute(node, i)); i++) FERRULE_TRY(describe_attribute(node, each));
    }
    return NULL;
}

static ferrule_status *prepare(const ferrule_device *device, ferrule_graph *segment) {
    ferrule_log(FERRULE_LOG_WARNING, "%s: opset %d, flushes %d, disk %d", ferrule_device_name(device),
                ferrule_device_model_opset(device), ferrule_device_flushes_subnormals(device),
                ferrule_device_may_use_disk(device));
    return describe_graph(segment);
}

// The engine is the process that compiled it.
static ferrule_status *compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    (void)device, (void)job;
    unsigned *generation = *engine = malloc(sizeof *generation);
    if (!generation) abort();
    *generation = ferrule_fork_generation();
    return NULL;
}

static ferrule_status *block(void *is_interrupted) {
    while (!*(atomic_bool *)is_interrupted) usleep(1000);
    return ferrule_status_create(FERRULE_BACKEND_ERROR, "the library was interrupted");
}

static void interrupt(void *is_interrupted) {
    *(atomic_bool *)is_interrupted = true;
}

// On an empty input it blocks until it is stopped, and it refuses a scalar. It copies by multiplying, which may flush a
// subnormal number.
static ferrule_status *run_engine(void *engine, ferrule_run *run) {
    const ferrule_value *input = ferrule_run_input(run, 0);
    size_t count = ferrule_tensor_count(input);
    atomic_bool is_interrupted = false;
    if (*(unsigned *)engine != ferrule_fork_generation()) return ferrule_status_create(FERRULE_UNAVAILABLE, "forked");
    if (!count && ferrule_run_can_stop(run)) return ferrule_run_interruptible(run, block, interrupt, &is_interrupted);
    if (ferrule_tensor_rank(input) == 0 || !count)
        return ferrule_status_context(ferrule_status_format(FERRULE_UNSUPPORTED, "%zu\nelements", count), "input %d",
                                      0);
    float *copy = malloc(count * sizeof *copy);
    if (!copy) abort();
    volatile float one = 1;
    for (size_t i = 0; i < count; i++) copy[i] = ((const float *)ferrule_tensor_data(input))[i] * one;
    ferrule_value *output;
    ferrule_status *status =
        ferrule_tensor_adopt(FERRULE_FLOAT32, ferrule_tensor_dims(input), ferrule_tensor_rank(input), copy,
                             count * sizeof *copy, free, copy, &output);
    if (status) free(copy);
    if (!status) ferrule_run_set_output(run, 0, output);
    return status;
}

static const ferrule_converter anything = {sizeof anything, "*", "*"};

const ferrule_backend mock_inspector = {
    .size = sizeof mock_inspector,
    .abi = FERRULE_BACKEND_ABI,
    .name = "inspector",
    .flags = FERRULE_BACKEND_ANY_SHAPE | FERRULE_BACKEND_CHECK_SHAPES | FERRULE_BACKEND_FLUSHES_SUBNORMALS,
    .converters = (const ferrule_converter *const[]){&anything, NULL},
    .prepare = prepare,
    .compile = compile,
    .run = run_engine,
    .release = free,
};

// Reading and writing ONNX, on data/medley.onnx whole, damaged, and without enough memory.
#include <stdio.h>
#include <string.h>

#include "ferrule/onnx.h"
#include "onnx/model.h"
#include "pipeline/pipeline.h"
#include "support/check.h"

#define MEDLEY SOURCE_DIR "/tests/c/data/medley.onnx"

enum { NIBBLES = 3, LISTED = 4 }; // outputs

static uint8_t medley[8192];
static size_t medley_size;

static int read_medley(void **state) {
    (void)state;
    FILE *file = fopen(MEDLEY, "rb");
    if (!file) return 1;
    medley_size = fread(medley, 1, sizeof medley, file);
    return fclose(file);
}

static void check_large_weights(const fr_graph *graph) {
    const fr_weight *nibbles = graph->outputs.items[NIBBLES]->weight, *listed = graph->outputs.items[LISTED]->weight;
    assert_true(!nibbles->tensor.data && !listed->tensor.data);
    for (int64_t first = 1020; first < 1031; first++) {
        uint8_t run[11];
        assert_ok(ferrule_weight_read(nibbles, first, 1031 - first, run));
        for (int64_t i = first; i < 1031; i++) assert_int_equal(run[i - first], (i % 15 - 7) & 15);
    }
    int64_t numbers[3];
    assert_ok(ferrule_weight_read(listed, 999, 3, numbers));
    assert_memory_equal(numbers, ((int64_t[]){98, -1, 0}), sizeof numbers);
}

static void a_model_is_read_without_its_large_weights(void **state) {
    (void)state;
    fr_model *model;
    assert_ok(fr_model_open(MEDLEY, &model));
    assert_ok(fr_graph_verify(model->graph));
    assert_string_equal(model->custom.items[0].value, "tests");
    assert_string_equal(model->inputs.items[2].type, "seq(tensor(float))");
    const ferrule_port *x = &model->inputs.items[0];
    assert_true(x->rank == 2 && x->dims[0] == -1 && x->dims[1] == 4 && !x->dim_names[1]);
    assert_string_equal(x->dim_names[0], "N");
    check_large_weights(model->graph);
    fr_model_free(model);
}

static void bodies_get_types_hints_and_only_the_captures_they_need(void **state) {
    (void)state;
    fr_model *model;
    assert_ok(fr_model_open(MEDLEY, &model));
    fr_graph *graph = model->graph;
    const fr_node *loop = graph->outputs.items[0]->producer;
    assert_int_equal(loop->capture_count, 3);
    assert_ok(fr_run_model_stages(graph, NULL));
    assert_ok(fr_graph_verify(graph));
    assert_int_equal(loop->capture_count, 2);
    assert_true(ferrule_node_float(loop->inputs[2]->producer, "alpha", 0) == 0.25F);
    const fr_edge *sum = ferrule_node_find_attribute(loop, "body", FERRULE_ATTRIBUTE_GRAPH)->graph->outputs.items[2];
    assert_int_equal(sum->type.dtype, FERRULE_FLOAT32);
    assert_true(fr_node_is(graph->outputs.items[6]->producer, OP_Flatten));
    assert_string_equal(fr_shape_text(&graph->outputs.items[6]->shape).chars, "[1, ?]");
    fr_model_free(model);
}

static size_t count_nodes(const fr_graph *graph) {
    size_t count = graph->nodes.count;
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        for (int k = 0; k < node->attribute_count; k++) {
            if (node->attributes[k].kind == FERRULE_ATTRIBUTE_GRAPH) count += count_nodes(node->attributes[k].graph);
        }
    }
    return count;
}

static void what_is_written_reads_back(void **state) {
    (void)state;
    fr_model *model, *again;
    ferrule_onnx *written;
    assert_ok(fr_model_open(MEDLEY, &model));
    assert_ok(fr_run_model_stages(model->graph, NULL));
    const fr_shape shapes[] = {{2, {FR_UNKNOWN, 4}}, {0}, {FR_UNKNOWN}};
    for (size_t i = 0; i < model->graph->inputs.count; i++) model->graph->inputs.items[i]->shape = shapes[i];
    ferrule_onnx_options options = {sizeof options, .with_shapes = true, .weights_file = "weights"};
    assert_ok(ferrule_graph_to_onnx(model->graph, &options, &written));
    assert_int_equal(written->weight_count, 1);

    int64_t beside[1030];
    assert_int_equal(written->weights_file_bytes, sizeof beside);
    assert_ok(ferrule_weight_read(written->weights[0].weight, 0, 1030, beside));
    fr_source sources[] = {{"", "model", NULL, written->model, .size = (int64_t)written->model_bytes},
                           {"weights", "weights", NULL, beside, .size = sizeof beside}};
    assert_ok(fr_model_open_sources(sources, 2, &again));
    assert_ok(fr_run_model_stages(again->graph, NULL));
    assert_string_equal(again->inputs.items[1].name, "i1");
    assert_string_equal(again->outputs.items[2].name, "o2");
    assert_int_equal(again->inputs.items[0].dims[1], 4);
    assert_int_equal(count_nodes(again->graph), count_nodes(model->graph));
    assert_int_equal(again->graph->outputs.items[0]->producer->capture_count, 2);
    assert_true(fr_key_equal(again->graph->outputs.items[5]->weight->key, model->graph->outputs.items[5]->weight->key));
    check_large_weights(again->graph);
    ferrule_onnx_free(written);

    model->graph->nodes.items[0]->opset = 6;
    assert_fails(ferrule_graph_to_onnx(model->graph, NULL, &written), FERRULE_UNSUPPORTED, "(Add): it is of opset 6");
    fr_model_free(again);
    fr_model_free(model);
}

static fr_model *read_back(ferrule_onnx *written) {
    fr_model *model;
    assert_ok(fr_model_open_memory(written->model, written->model_bytes, &model));
    ferrule_onnx_free(written);
    return model;
}

static void a_node_is_written_alone(void **state) {
    (void)state;
    fr_model *model;
    assert_ok(fr_model_open(MEDLEY, &model));
    assert_ok(fr_run_model_stages(model->graph, NULL));
    for (size_t i = 0; i < model->graph->nodes.count; i++) {
        fr_node *node = model->graph->nodes.items[i];
        ferrule_onnx *written, *renamed;
        assert_ok(ferrule_node_to_onnx(node, NULL, &written));
        node->name = "another";
        assert_ok(ferrule_node_to_onnx(node, NULL, &renamed));
        assert_int_equal(written->model_bytes, renamed->model_bytes);
        assert_memory_equal(written->model, renamed->model, written->model_bytes);
        ferrule_onnx_free(renamed);

        fr_model *alone = read_back(written);
        assert_int_equal(alone->graph->nodes.count, 1);
        assert_int_equal(alone->graph->nodes.items[0]->opcode, node->opcode);
        size_t present = 0; // constants and captured values become inputs too
        for (int k = 0; k < node->input_count; k++) present += node->inputs[k] != NULL;
        assert_int_equal(alone->graph->inputs.count, present);
        fr_model_free(alone);
    }
    fr_model_free(model);
}

static int opset_written(const fr_node *node, int max_opset) {
    ferrule_onnx *written;
    assert_ok(ferrule_node_to_onnx(node, &(ferrule_onnx_options){sizeof(ferrule_onnx_options), max_opset}, &written));
    fr_model *model = read_back(written);
    int opset = model->graph->opset;
    fr_model_free(model);
    return opset;
}

// ONNX redefined Add at opset 7, when it gained NumPy's broadcasting. Since then it has gained only types.
static void an_opset_is_lowered_only_if_the_meaning_stays(void **state) {
    (void)state;
    fr_model *model;
    assert_ok(fr_model_open(MEDLEY, &model));
    assert_ok(fr_run_model_stages(model->graph, NULL));
    const fr_node *add = model->graph->nodes.items[0];
    assert_true(fr_node_is(add, OP_Add) && add->opset > 7);
    assert_int_equal(opset_written(add, add->opset + 1), add->opset);
    assert_int_equal(opset_written(add, 7), 7);
    assert_int_equal(opset_written(add, 6), add->opset);
    fr_model_free(model);
}

// Everything that is done to a model before a backend sees it. Takes over `status`, which is that of opening it.
static fr_status exercise(fr_status status, fr_model *model) {
    fr_graph *graph = NULL;
    ferrule_onnx *written = NULL;
    if (!status) status = fr_graph_clone(model->graph, &graph);
    if (!status) status = fr_run_model_stages(graph, NULL);
    if (!status) status = fr_graph_verify(graph);
    if (!status) status = ferrule_graph_to_onnx(graph, NULL, &written);
    ferrule_onnx_free(written);
    fr_graph_free(graph);
    fr_model_free(model);
    return status;
}

static void each_allocation_may_fail(void **state) {
    (void)state;
    for (int64_t count = 0, failures = 0;; count++) {
        fr_model *model;
        fr_fail_allocation_after(count);
        fr_status status = fr_model_open(MEDLEY, &model);
        status = exercise(status, model);
        if (fr_fail_allocation_after(-1)) {
            assert_ok(status);
            assert_true(failures > 50);
            return;
        }
        if (!status) continue; // it was for a message that nobody needed
        assert_fails(status, FERRULE_OUT_OF_MEMORY, "out of memory");
        failures++;
    }
}

static ferrule_code outcome(const uint8_t *bytes, size_t size) {
    fr_model *model;
    fr_status status = fr_model_open_memory(bytes, size, &model);
    status = exercise(status, model);
    ferrule_code code = ferrule_status_code(status);
    if (code == FERRULE_INTERNAL_ERROR) print_error("%s\n", ferrule_status_message(status));
    ferrule_status_free(status);
    return code;
}

static void damage_gives_an_error_or_a_sound_graph(void **state) {
    (void)state;
    static uint8_t damaged[sizeof medley];
    uint32_t random = 1;
    int refused = 0;
    for (size_t position = 0; position < medley_size; position++) {
        assert_int_not_equal(outcome(medley, position), FERRULE_INTERNAL_ERROR);
        for (int attempt = 0; attempt < 3; attempt++) {
            random = random * 1664525 + 1013904223;
            memcpy(damaged, medley, medley_size);
            damaged[position] ^= attempt ? 1U << (random >> 29) : random >> 24;
            ferrule_code code = outcome(damaged, medley_size);
            assert_int_not_equal(code, FERRULE_INTERNAL_ERROR);
            refused += code != FERRULE_OK;
        }
    }
    assert_true(refused > 1000);
}

// As in a bundle: part of a larger file, which the caller closes.
static void a_model_may_be_part_of_a_file(void **state) {
    (void)state;
    fr_model *whole, *part;
    assert_ok(fr_model_open(MEDLEY, &whole));
    fr_source source = *whole->sources.items[0];
    source.offset = 2; // past the IR version
    source.size -= 2;
    assert_ok(fr_model_open_sources(&source, 1, &part));
    fr_model_free(whole);
    assert_int_equal(part->ir_version, 0);
    check_large_weights(part->graph);
    fr_model_free(part);
}

static void a_lone_tensor_is_read(void **state) {
    (void)state;
    // dims: 2, data_type: FLOAT, name: "t", and float_data: 1 and -2, not packed.
    static const uint8_t bytes[] = {8, 2, 16, 1, 66, 1, 't', 37, 0, 0, 0x80, 0x3F, 37, 0, 0, 0, 0xC0};
    ferrule_value *tensor;
    char *name;
    assert_ok(ferrule_tensor_from_onnx(bytes, sizeof bytes, &tensor, &name));
    assert_string_equal(name, "t");
    assert_memory_equal(ferrule_tensor_data(tensor), ((float[]){1, -2}), 2 * sizeof(float));
    ferrule_string_free(name);
    ferrule_value_release(tensor);
    assert_fails(ferrule_tensor_from_onnx(bytes, sizeof bytes - 1, &tensor, &name), FERRULE_INVALID_MODEL, "cut short");
    assert_fails(ferrule_tensor_from_onnx(bytes, sizeof bytes - 5, &tensor, NULL), FERRULE_INVALID_MODEL, "shape [2]");
}

// Four elements take three bytes, from the low bits up, and the last byte is padded.
static void six_bit_floats_are_written_packed(void **state) {
    (void)state;
    uint8_t elements[] = {0x01, 0x22, 0x3F, 0x14, 0x2B};
    static const uint8_t packed[] = {0x81, 0xF8, 0x53, 0x2B};
    fr_graph *graph = fr_graph_create("graph", FR_NEWEST_OPSET);
    fr_weight *weight = fr_weight_create(&graph->arena, &(fr_tensor){FERRULE_FLOAT6_E3M2, {1, {5}}, elements});
    fr_edge *constant = fr_graph_add_constant(graph, "w", weight);
    assert_true(FR_PUSH(&graph->arena, graph->outputs, constant));
    assert_ok(fr_graph_tidy(graph));
    ferrule_onnx *written;
    assert_ok(ferrule_graph_to_onnx(graph, NULL, &written));
    assert_non_null(memmem(written->model, written->model_bytes, packed, sizeof packed));

    fr_model *model;
    assert_ok(fr_model_open_memory(written->model, written->model_bytes, &model));
    assert_ok(fr_run_model_stages(model->graph, NULL));
    assert_true(fr_key_equal(model->graph->outputs.items[0]->weight->key, weight->key));
    fr_model_free(model);
    ferrule_onnx_free(written);
    fr_graph_free(graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_model_is_read_without_its_large_weights),
        cmocka_unit_test(bodies_get_types_hints_and_only_the_captures_they_need),
        cmocka_unit_test(what_is_written_reads_back),
        cmocka_unit_test(a_node_is_written_alone),
        cmocka_unit_test(an_opset_is_lowered_only_if_the_meaning_stays),
        cmocka_unit_test(each_allocation_may_fail),
        cmocka_unit_test(damage_gives_an_error_or_a_sound_graph),
        cmocka_unit_test(a_model_may_be_part_of_a_file),
        cmocka_unit_test(a_lone_tensor_is_read),
        cmocka_unit_test(six_bit_floats_are_written_packed),
    };
    return cmocka_run_group_tests(tests, read_medley, NULL);
}

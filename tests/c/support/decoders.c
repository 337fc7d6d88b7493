#include "support/decoders.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "onnx/encoder.h"
#include "onnx/fields.h"
#include "support/check.h"

#define WIDTH 16

static void write_file(const char *folder, const char *name, const void *bytes, size_t size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    assert_true(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

// A port's name tells its type.
static void add_ports(fr_text *out, int field, const char *names) {
    for (ferrule_string word; fr_next_word(&names, &word);) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)word.length, word.bytes);
        bool is_cache = strchr(name, '.'), is_integer = strstr(name, "_ids") || strstr(name, "_mask");
        const int64_t cache[] = {-1, 1, -1, WIDTH},
                      other[] = {-1, -1, strstr(name, "logits") ? DECODER_VOCABULARY : WIDTH};
        fr_type type = {.dtype = is_integer ? FERRULE_INT64 : FERRULE_FLOAT32};
        fr_encode_value(out, field, name, &type, is_cache ? 4 : is_integer ? 2 : 3, is_cache ? cache : other);
    }
}

static void add_weight(fr_text *out, const char *name, const fr_tensor *tensor) {
    size_t opened = fr_encode_open(out, GRAPH_INITIALIZER);
    fr_encode_tensor_type(out, tensor->dtype, tensor->shape.rank, tensor->shape.dims);
    fr_encode_text(out, TENSOR_NAME, name);
    fr_encode_bytes(out, TENSOR_RAW_DATA, tensor->data, fr_tensor_bytes(tensor));
    fr_encode_close(out, opened);
}

// `line` is like "y z = Op a - b size:2", where "-" is an input that is left out.
static void add_node(fr_text *out, char *line) {
    size_t opened = fr_encode_open(out, GRAPH_NODE);
    char *rest, *word = strtok_r(line, " ", &rest);
    for (; *word != '='; word = strtok_r(NULL, " ", &rest)) fr_encode_text(out, NODE_OUTPUT, word);
    fr_encode_text(out, NODE_OP_TYPE, word = strtok_r(NULL, " ", &rest));
    if (strcmp(word, "GroupQueryAttention") == 0) fr_encode_text(out, NODE_DOMAIN, "com.microsoft");
    while ((word = strtok_r(NULL, " ", &rest))) {
        const char *name = strsep(&word, ":");
        if (!word) fr_encode_text(out, NODE_INPUT, *name == '-' ? "" : name);
        if (!word) continue;
        size_t attribute = fr_encode_open(out, NODE_ATTRIBUTE);
        fr_encode_int(out, fr_encode_attribute_head(out, name, FERRULE_ATTRIBUTE_INT), strtol(word, NULL, 10));
        fr_encode_close(out, attribute);
    }
    fr_encode_close(out, opened);
}

static void write_model(const char *folder, const char *name, const char *inputs, const char *nodes,
                        const char *outputs) {
    float numbers[DECODER_VOCABULARY * WIDTH + 1];
    for (size_t i = 0; i < FR_COUNT_OF(numbers); i++) numbers[i] = sinf((float)(i * i % 1009));
    fr_text out = {0};
    fr_encode_int(&out, MODEL_IR_VERSION, fr_ir_version_for(23));
    fr_encode_opset(&out, "", 23);
    fr_encode_opset(&out, "com.microsoft", 1);
    size_t graph = fr_encode_open(&out, MODEL_GRAPH);
    add_weight(&out, "table", &(fr_tensor){FERRULE_FLOAT32, {2, {DECODER_VOCABULARY, WIDTH}}, numbers});
    add_weight(&out, "head", &(fr_tensor){FERRULE_FLOAT32, {2, {WIDTH, DECODER_VOCABULARY}}, numbers + 1});
    add_weight(&out, "one", &(fr_tensor){FERRULE_INT64, {1, {1}}, (int64_t[]){1}});
    add_ports(&out, GRAPH_INPUT, inputs);
    add_ports(&out, GRAPH_OUTPUT, outputs);
    char *lines = strdup(nodes), *rest;
    for (char *line = strtok_r(lines, ";", &rest); line; line = strtok_r(NULL, ";", &rest)) add_node(&out, line);
    free(lines);
    fr_encode_close(&out, graph);
    write_file(folder, name, out.chars, out.length);
    fr_text_free(&out);

    char config[128];
    int size = snprintf(config, sizeof config, "{\"eos_token_id\": [%d], \"n_positions\": %d}", DECODER_STOP_TOKEN,
                        DECODER_CONTEXT);
    write_file(folder, "config.json", config, (size_t)size);
}

#define PAST "past.0.key past.0.value"
#define PRESENT "present.0.key present.0.value"

void write_decoder(const char *folder) {
    write_model(folder, "model.onnx", "input_ids attention_mask " PAST,
                "x = Gather table input_ids; sum = ReduceSum attention_mask one keepdims:0; end = Sub sum one;"
                "last = Cast end to:6; shape = Shape attention_mask; width = Gather shape one; total = Cast width to:6;"
                "y " PRESENT " = GroupQueryAttention x x x " PAST " last total num_heads:1 kv_num_heads:1;"
                "z = Add x y; logits = MatMul z head",
                "logits " PRESENT);
}

#define CROSS_PAST "past.0.encoder.key past.0.encoder.value"
#define CROSS_PRESENT "present.0.encoder.key present.0.encoder.value"
#define MAKE_CROSS(states) \
    "present.0.encoder.key = Unsqueeze " states " one; present.0.encoder.value = Neg present.0.encoder.key;"
#define DECODE(past, cross)                                                                  \
    "x = Gather table input_ids; h = Unsqueeze x one; y " PRESENT " = Attention h h h " past \
    " is_causal:1; c = Attention y " cross "; s = Add c h; z = Squeeze s one; logits = MatMul z head"

void write_encoder_decoder(const char *folder, bool has_starter) {
    write_model(folder, "encoder_model.onnx", "input_ids",
                "last_hidden_state = Gather table input_ids;" MAKE_CROSS("last_hidden_state"),
                has_starter ? "last_hidden_state" : "last_hidden_state " CROSS_PRESENT);
    write_model(folder, "decoder_with_past_model.onnx", "input_ids " PAST " " CROSS_PAST, DECODE("- " PAST, CROSS_PAST),
                "logits " PRESENT);
    if (!has_starter) return;
    write_model(folder, "decoder_model.onnx", "input_ids encoder_hidden_states",
                MAKE_CROSS("encoder_hidden_states") DECODE("", CROSS_PRESENT), "logits " PRESENT " " CROSS_PRESENT);
}

// A session of one operator. Its description is written out as an ONNX model in memory, so everything that a
// session can do, bundles included, works for it too.
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "cache/signature.h"
#include "graph/json_numbers.h"
#include "onnx/encoder.h"
#include "onnx/fields.h"
#include "ops/builder.h"
#include "ops/schema.h"
#include "session/session.h"

#define MAX_OUTPUTS 4096

typedef struct operator_description {
    const char *op, *domain;
    int64_t opset, outputs;
    const cJSON *inputs, *attributes;
} operator_description;

// The names of float attributes, for operators that are left to the fallback and so have no schema here.
static const char float_attributes[] =
    " activation_alpha activation_beta alpha base_values beta bias class_weights clip coefficients cubic_coeff_a"
    " default_float epsilon extrapolation_value gamma high imputed_value_floats intercepts kernel_params keys_floats"
    " lambd low mask_filter_value max mean min momentum nodes_hitrates nodes_values offset prob_a prob_b ratio"
    " replaced_value_float rho scale scales seed softcap spatial_scale support_vectors target_weights threshold value"
    " value_float value_floats values_floats weights ";

// JSON does not tell 1.0 from 1.
static bool is_float_attribute(const operator_description *what, const char *name, bool is_list) {
    fr_opcode opcode = fr_opcode_find(what->domain, what->op);
    if (fr_op_version(opcode, (int)what->opset)) {
        const fr_known_attribute *known = fr_schema_find(opcode, (int)what->opset, name);
        return known && known->type == (is_list ? ATTR_FLOATS : ATTR_FLOAT);
    }
    char word[64];
    return snprintf(word, sizeof word, " %s ", name) < (int)sizeof word && strstr(float_attributes, word);
}

// {"dtype": "int64", "values": [7], "shape": [1]}, where the shape may be left out for a vector.
static fr_status encode_tensor(fr_text *out, const cJSON *object) {
    const cJSON *values = fr_json_member(object, "values"), *shape = fr_json_member(object, "shape");
    fr_tensor tensor = {.shape = {1, {cJSON_GetArraySize(values)}}};
    bool valid = fr_json_read_dtype(fr_json_member(object, "dtype"), &tensor.dtype) &&
                 fr_dtype_can_be_keyed(tensor.dtype) && fr_dtype_bits(tensor.dtype) >= 8 &&
                 (!shape || fr_json_read_shape(shape, &tensor.shape)) &&
                 fr_shape_count(&tensor.shape) == cJSON_GetArraySize(values);
    if (valid) FR_NEED(tensor.data = fr_alloc(fr_tensor_bytes(&tensor), 1));
    valid = valid && fr_json_read_elements(values, &tensor);
    if (valid) {
        size_t opened = fr_encode_open(out, ATTRIBUTE_TENSOR);
        fr_encode_tensor_type(out, tensor.dtype, tensor.shape.rank, tensor.shape.dims);
        fr_encode_bytes(out, TENSOR_RAW_DATA, tensor.data, fr_tensor_bytes(&tensor));
        fr_encode_close(out, opened);
        fr_encode_int(out, ATTRIBUTE_KIND, KIND_TENSOR);
    }
    fr_free(tensor.data);
    if (valid) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "a tensor is written as {\"dtype\": \"int64\", \"values\": [7]}");
}

static fr_status encode_values(fr_text *out, const operator_description *what, const cJSON *attribute) {
    bool is_list = cJSON_IsArray(attribute);
    const cJSON *first = is_list ? attribute->child : attribute, *end = is_list ? NULL : attribute->next;
    bool strings = cJSON_IsString(first), floats = is_float_attribute(what, attribute->string, is_list);
    for (const cJSON *item = first; item != end; item = item->next) {
        floats |= cJSON_IsNumber(item) && item->valuedouble != floor(item->valuedouble);
    }
    for (const cJSON *item = first; item != end; item = item->next) {
        int64_t whole;
        if (strings && cJSON_IsString(item)) {
            fr_encode_text(out, is_list ? ATTRIBUTE_STRINGS : ATTRIBUTE_STRING, item->valuestring);
        } else if (!strings && floats && cJSON_IsNumber(item)) {
            fr_encode_float(out, is_list ? ATTRIBUTE_FLOATS : ATTRIBUTE_FLOAT, (float)item->valuedouble);
        } else if (!strings && !floats && fr_json_read_int(item, &whole)) {
            fr_encode_int(out, is_list ? ATTRIBUTE_INTS : ATTRIBUTE_INT, whole);
        } else {
            return fr_error(FERRULE_INVALID_ARGUMENT, "expected a number, a string, a list of either, or a tensor");
        }
    }
    int kind = strings ? KIND_STRING : floats ? KIND_FLOAT : KIND_INT;
    fr_encode_int(out, ATTRIBUTE_KIND, is_list ? kind + KIND_FLOATS - KIND_FLOAT : kind);
    return NULL;
}

static void encode_name(fr_text *out, int field, const char *stem, int64_t index) {
    char name[32];
    snprintf(name, sizeof name, "%s_%d", stem, (int)index);
    fr_encode_text(out, field, name);
}

static fr_status encode_node(fr_text *out, const operator_description *what) {
    size_t node = fr_encode_open(out, GRAPH_NODE);
    int index = 0;
    for (const cJSON *input = what->inputs ? what->inputs->child : NULL; input; input = input->next, index++) {
        if (cJSON_IsNull(input)) {
            fr_encode_text(out, NODE_INPUT, "");
        } else {
            encode_name(out, NODE_INPUT, "input", index);
        }
    }
    for (int64_t i = 0; i < what->outputs; i++) encode_name(out, NODE_OUTPUT, "output", i);
    fr_encode_text(out, NODE_NAME, what->op);
    fr_encode_text(out, NODE_OP_TYPE, what->op);
    fr_encode_text(out, NODE_DOMAIN, what->domain);
    for (const cJSON *item = what->attributes ? what->attributes->child : NULL; item; item = item->next) {
        size_t attribute = fr_encode_open(out, NODE_ATTRIBUTE);
        fr_encode_text(out, ATTRIBUTE_NAME, item->string);
        FR_TRY(fr_context(cJSON_IsObject(item) ? encode_tensor(out, item) : encode_values(out, what, item),
                          "attribute '%s'", item->string));
        fr_encode_close(out, attribute);
    }
    fr_encode_close(out, node);
    return NULL;
}

static fr_status encode_ports(fr_text *out, const operator_description *what) {
    int index = 0;
    for (const cJSON *input = what->inputs ? what->inputs->child : NULL; input; input = input->next, index++) {
        ferrule_dtype dtype;
        if (cJSON_IsNull(input)) continue;
        if (!fr_json_read_dtype(input, &dtype)) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "input %d must be a type such as \"float32\", or null", index);
        }
        size_t value = fr_encode_open(out, GRAPH_INPUT);
        encode_name(out, VALUE_NAME, "input", index);
        fr_encode_type(out, VALUE_TYPE, &(fr_type){FERRULE_TENSOR, dtype}, FR_UNKNOWN, NULL);
        fr_encode_close(out, value);
    }
    for (int64_t i = 0; i < what->outputs; i++) {
        size_t value = fr_encode_open(out, GRAPH_OUTPUT);
        encode_name(out, VALUE_NAME, "output", i);
        fr_encode_close(out, value);
    }
    return NULL;
}

static fr_status encode_model(fr_text *out, const operator_description *what) {
    fr_encode_int(out, MODEL_IR_VERSION, fr_ir_version_for(what->domain[0] ? FR_BASE_OPSET : (int)what->opset));
    size_t graph = fr_encode_open(out, MODEL_GRAPH);
    FR_TRY(encode_node(out, what));
    fr_encode_text(out, GRAPH_NAME, what->op);
    FR_TRY(encode_ports(out, what));
    fr_encode_close(out, graph);
    fr_encode_opset(out, what->domain, what->opset);
    if (what->domain[0]) fr_encode_opset(out, "", FR_BASE_OPSET);
    FR_NEED(!out->failed);
    return NULL;
}

static int default_opset(const char *op) {
    bool is_newer = !fr_op_find("", op, FR_BASE_OPSET) && fr_op_find("", op, FR_NEWEST_OPSET);
    return is_newer ? FR_NEWEST_OPSET : FR_BASE_OPSET;
}

static fr_status read_description(const cJSON *root, operator_description *what) {
    *what = (operator_description){.domain = "", .outputs = 1};
    for (const cJSON *item = root->child; item; item = item->next) {
        const char *name = item->string, *expected = NULL;
        if (strcmp(name, "op") == 0) {
            if (!(what->op = cJSON_GetStringValue(item))) expected = "an operator's name";
        } else if (strcmp(name, "domain") == 0) {
            if (!(what->domain = cJSON_GetStringValue(item))) expected = "a string";
        } else if (strcmp(name, "opset") == 0) {
            if (!fr_json_read_int(item, &what->opset) || what->opset < 1 || what->opset > INT_MAX)
                expected = "a version";
        } else if (strcmp(name, "outputs") == 0) {
            bool valid = fr_json_read_int(item, &what->outputs) && what->outputs >= 1 && what->outputs <= MAX_OUTPUTS;
            if (!valid) expected = "the number of outputs";
        } else if (strcmp(name, "inputs") == 0) {
            if (!cJSON_IsArray(what->inputs = item)) expected = "a list of types";
        } else if (strcmp(name, "attributes") == 0) {
            if (!cJSON_IsObject(what->attributes = item)) expected = "an object";
        } else {
            return fr_error(FERRULE_INVALID_ARGUMENT,
                            "unknown member \"%s\"; there are op, domain, opset, inputs, outputs and attributes", name);
        }
        if (expected) return fr_error(FERRULE_INVALID_ARGUMENT, "\"%s\" must be %s", name, expected);
    }
    if (!what->op || !what->op[0]) return fr_error(FERRULE_INVALID_ARGUMENT, "\"op\" is missing");
    if (strcmp(what->domain, "ai.onnx") == 0) what->domain = "";
    if (!what->opset) what->opset = what->domain[0] ? 1 : default_opset(what->op);
    return NULL;
}

ferrule_status *ferrule_session_open_operator(ferrule_runtime *runtime, const char *description,
                                              const ferrule_options *options, ferrule_session **session) {
    if (!description || !session) {
        return fr_error(FERRULE_INVALID_ARGUMENT, "a description and a place for the session are needed");
    }
    *session = NULL;
    cJSON *root;
    operator_description what;
    fr_text model = {0};
    fr_status status = fr_json_parse_object(description, strlen(description), &root);
    if (!status) status = read_description(root, &what);
    if (!status) status = encode_model(&model, &what);
    status = fr_context(status, "the operator's description");
    if (!status) status = ferrule_session_open_memory(runtime, model.chars, model.length, options, session);
    fr_text_free(&model);
    cJSON_Delete(root);
    return status;
}

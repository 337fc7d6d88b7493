// Whole numbers and tensors' elements in JSON, whose own numbers are doubles. What a double cannot hold exactly,
// or JSON cannot spell, is a string: "9223372036854775807", "inf".
#ifndef FR_GRAPH_JSON_NUMBERS_H
#define FR_GRAPH_JSON_NUMBERS_H

#include "base/json.h"
#include "graph/tensor.h"

// Returns NULL if there is no such member, or if `object` is NULL.
static inline const cJSON *fr_json_member(const cJSON *object, const char *name) {
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

// These return false if the item is NULL or is not of the expected form.
bool fr_json_read_int(const cJSON *item, int64_t *value);
// Reads a list of sizes, which must pass fr_shape_check.
bool fr_json_read_shape(const cJSON *list, fr_shape *shape);
// Fills the tensor from a flat list, which must have exactly as many elements.
bool fr_json_read_elements(const cJSON *list, const fr_tensor *tensor);
// Reads a type's name, such as "float32".
bool fr_json_read_dtype(const cJSON *item, ferrule_dtype *dtype);

void fr_json_shape(fr_json *json, const char *name, const fr_shape *shape);
void fr_json_elements(fr_json *json, const char *name, const fr_tensor *tensor);

// Parses a JSON object. The error says at which byte the text stops being JSON, or that it is not an object.
fr_status fr_json_parse_object(const char *text, size_t size, cJSON **object);

#endif

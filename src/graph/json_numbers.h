// Whole numbers and tensors' elements in JSON, whose own numbers are doubles. What a double cannot hold exactly,
// or JSON cannot spell, is a string: "9223372036854775807", "inf".
#ifndef FR_GRAPH_JSON_NUMBERS_H
#define FR_GRAPH_JSON_NUMBERS_H

#include "base/json.h"
#include "graph/tensor.h"

// NULL if there is none, or if `object` is NULL.
static inline const cJSON *fr_json_member(const cJSON *object, const char *name) {
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

// These return false if the item, which may be NULL, is not what they read.
bool fr_json_read_int(const cJSON *item, int64_t *value);
// A list of sizes, within the limits.
bool fr_json_read_shape(const cJSON *list, fr_shape *shape);
// A flat list of as many elements as the tensor has.
bool fr_json_read_elements(const cJSON *list, const fr_tensor *tensor);
// A type's name, such as "float32".
bool fr_json_read_dtype(const cJSON *item, ferrule_dtype *dtype);

void fr_json_shape(fr_json *json, const char *name, const fr_shape *shape);
void fr_json_elements(fr_json *json, const char *name, const fr_tensor *tensor);

// Says where the text stops being JSON, or that it is not an object.
fr_status fr_json_parse_object(const char *text, size_t size, cJSON **object);

#endif

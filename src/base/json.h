// Building a JSON document from the top down. A failed allocation is remembered, and reported at the end.
#ifndef FR_BASE_JSON_H
#define FR_BASE_JSON_H

#include <cJSON.h>

#include "base/status.h"

#define FR_JSON_DEPTH 8

// A zeroed struct is empty. Each `name` is a member's name, or NULL in an array and for the root.
typedef struct fr_json {
    cJSON *root;
    cJSON *open[FR_JSON_DEPTH];
    int depth;
    bool failed;
} fr_json;

void fr_json_begin_object(fr_json *json, const char *name);
void fr_json_begin_array(fr_json *json, const char *name);
void fr_json_end(fr_json *json);
void fr_json_null(fr_json *json, const char *name);
void fr_json_bool(fr_json *json, const char *name, bool value);
void fr_json_number(fr_json *json, const char *name, double value);
// A NULL value is written as JSON's null.
void fr_json_string(fr_json *json, const char *name, const char *value);
// Increments the member `name` of the open object, which counts as zero if it is missing.
void fr_json_count(fr_json *json, const char *name);

// Gives the text, to be freed by fr_free, and frees the document.
fr_status fr_json_finish(fr_json *json, char **text);
void fr_json_free(fr_json *json);

#endif

#include "base/json.h"

#include "base/memory.h"

static void add(fr_json *json, const char *name, cJSON *item) {
    cJSON *parent = json->depth && !json->failed ? json->open[json->depth - 1] : NULL;
    if (json->failed || !item) {
        json->failed = true;
    } else if (!parent) {
        json->root = item;
    } else {
        json->failed = !(name ? cJSON_AddItemToObject(parent, name, item) : cJSON_AddItemToArray(parent, item));
    }
    if (json->failed) cJSON_Delete(item);
}

static void begin(fr_json *json, const char *name, cJSON *container) {
    json->failed |= json->depth >= FR_JSON_DEPTH;
    add(json, name, container);
    if (!json->failed) json->open[json->depth] = container;
    json->depth++;
}

void fr_json_begin_object(fr_json *json, const char *name) {
    begin(json, name, cJSON_CreateObject());
}

void fr_json_begin_array(fr_json *json, const char *name) {
    begin(json, name, cJSON_CreateArray());
}

void fr_json_end(fr_json *json) {
    json->depth--;
}

void fr_json_null(fr_json *json, const char *name) {
    add(json, name, cJSON_CreateNull());
}

void fr_json_bool(fr_json *json, const char *name, bool value) {
    add(json, name, cJSON_CreateBool(value));
}

void fr_json_number(fr_json *json, const char *name, double value) {
    add(json, name, cJSON_CreateNumber(value));
}

void fr_json_string(fr_json *json, const char *name, const char *value) {
    add(json, name, value ? cJSON_CreateString(value) : cJSON_CreateNull());
}

void fr_json_count(fr_json *json, const char *name) {
    cJSON *count = json->failed ? NULL : cJSON_GetObjectItemCaseSensitive(json->open[json->depth - 1], name);
    if (count) cJSON_SetNumberHelper(count, count->valuedouble + 1);
    if (!count) fr_json_number(json, name, 1);
}

fr_status fr_json_finish(fr_json *json, char **text) {
    // The application may have given cJSON an allocator of its own.
    char *printed = json->failed ? NULL : cJSON_PrintUnformatted(json->root);
    *text = printed ? fr_strdup(printed) : NULL;
    cJSON_free(printed);
    fr_json_free(json);
    FR_NEED(*text);
    return NULL;
}

void fr_json_free(fr_json *json) {
    cJSON_Delete(json->root);
    *json = (fr_json){0};
}

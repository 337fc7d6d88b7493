#include "runtime/json_numbers.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "graph/element.h"

// cJSON prints whole numbers below this digit for digit.
#define EXACT_LIMIT 1000000000000000

bool fr_json_read_int(const cJSON *item, int64_t *value) {
    if (cJSON_IsString(item)) {
        char *end;
        errno = 0;
        *value = strtoll(item->valuestring, &end, 10);
        return !errno && end != item->valuestring && !*end;
    }
    if (cJSON_IsBool(item)) {
        *value = cJSON_IsTrue(item);
        return true;
    }
    if (!cJSON_IsNumber(item) || item->valuedouble != floor(item->valuedouble) || fabs(item->valuedouble) > 0x1p63) {
        return false;
    }
    *value = item->valuedouble == 0x1p63 ? INT64_MAX : (int64_t)item->valuedouble;
    return true;
}

static bool read_real(const cJSON *item, double *value) {
    if (cJSON_IsNumber(item)) {
        *value = item->valuedouble;
        return true;
    }
    if (!cJSON_IsString(item)) return false;
    char *end;
    *value = strtod(item->valuestring, &end);
    return end != item->valuestring && !*end;
}

bool fr_json_read_shape(const cJSON *list, fr_shape *shape) {
    if (!cJSON_IsArray(list) || cJSON_GetArraySize(list) > FR_MAX_RANK) return false;
    *shape = (fr_shape){0};
    for (const cJSON *item = list->child; item; item = item->next) {
        if (!cJSON_IsNumber(item) || !fr_json_read_int(item, &shape->dims[shape->rank++])) return false;
    }
    fr_status status = fr_shape_check(shape);
    ferrule_status_free(status);
    return !status;
}

bool fr_json_read_elements(const cJSON *list, const fr_tensor *tensor) {
    if (!cJSON_IsArray(list) || cJSON_GetArraySize(list) != fr_shape_count(&tensor->shape)) return false;
    int64_t index = 0, whole;
    double real;
    for (const cJSON *item = list->child; item; item = item->next, index++) {
        if (fr_dtype_is_float(tensor->dtype)) {
            if (!read_real(item, &real)) return false;
            fr_set_real(tensor, index, real);
        } else {
            if (!fr_json_read_int(item, &whole)) return false;
            fr_set_int(tensor, index, whole);
        }
    }
    return true;
}

bool fr_json_read_dtype(const cJSON *item, ferrule_dtype *dtype) {
    for (int each = 1; cJSON_IsString(item) && each < FR_DTYPE_COUNT; each++) {
        if (strcmp(item->valuestring, ferrule_dtype_name(each)) != 0) continue;
        *dtype = each;
        return true;
    }
    return false;
}

static cJSON *int_item(int64_t value) {
    if (value > -EXACT_LIMIT && value < EXACT_LIMIT) return cJSON_CreateNumber((double)value);
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, value);
    return cJSON_CreateString(text);
}

static cJSON *real_item(double value) {
    if (isfinite(value)) return cJSON_CreateNumber(value);
    return cJSON_CreateString(isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
}

bool fr_json_add_shape(cJSON *object, const char *name, const fr_shape *shape) {
    return fr_json_add_elements(object, name, &(fr_tensor){FERRULE_INT64, {1, {shape->rank}}, (void *)shape->dims});
}

bool fr_json_add_elements(cJSON *object, const char *name, const fr_tensor *tensor) {
    cJSON *list = cJSON_AddArrayToObject(object, name);
    for (int64_t i = 0; list && i < fr_shape_count(&tensor->shape); i++) {
        cJSON *item =
            fr_dtype_is_float(tensor->dtype) ? real_item(fr_get_real(tensor, i)) : int_item(fr_get_int(tensor, i));
        if (!cJSON_AddItemToArray(list, item)) return false;
    }
    return list;
}

fr_status fr_json_parse_object(const char *text, size_t size, cJSON **object) {
    const char *end = text;
    *object = cJSON_ParseWithLengthOpts(text, size, &end, false);
    bool parsed = *object;
    while (parsed && end < text + size && *end && strchr(" \t\r\n", *end)) end++;
    if (cJSON_IsObject(*object) && end == text + size) return NULL;
    cJSON_Delete(*object);
    *object = NULL;
    if (parsed && end == text + size) return fr_error(FERRULE_INVALID_ARGUMENT, "expected a JSON object");
    return fr_error(FERRULE_INVALID_ARGUMENT, "the text is not JSON, from byte %td", end - text);
}

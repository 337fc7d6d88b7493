#include "graph/json_numbers.h"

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

static void add_int(fr_json *json, int64_t value) {
    if (value > -EXACT_LIMIT && value < EXACT_LIMIT) {
        fr_json_number(json, NULL, (double)value);
        return;
    }
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, value);
    fr_json_string(json, NULL, text);
}

static void add_real(fr_json *json, double value) {
    if (isfinite(value)) {
        fr_json_number(json, NULL, value);
    } else {
        fr_json_string(json, NULL, isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
    }
}

void fr_json_shape(fr_json *json, const char *name, const fr_shape *shape) {
    fr_json_elements(json, name, &(fr_tensor){FERRULE_INT64, {1, {shape->rank}}, (void *)shape->dims});
}

void fr_json_elements(fr_json *json, const char *name, const fr_tensor *tensor) {
    fr_json_begin_array(json, name);
    for (int64_t i = 0; i < fr_shape_count(&tensor->shape); i++) {
        if (fr_dtype_is_float(tensor->dtype)) {
            add_real(json, fr_get_real(tensor, i));
        } else {
            add_int(json, fr_get_int(tensor, i));
        }
    }
    fr_json_end(json);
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

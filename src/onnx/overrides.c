#include "onnx/overrides.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "onnx/encoder.h"
#include "onnx/source.h"

// The `path` of a source, which is only for messages, marks those that hold weights from the caller's memory.
#define GIVEN_WEIGHTS "<given weights>"
#define GIVEN_SIZE "<given size>"

static const char *const prefixes[] = {
    [FERRULE_OVERRIDE_WEIGHT] = "/weight/",
    [FERRULE_OVERRIDE_WEIGHT_IF_PRESENT] = "/weight/",
    [FERRULE_OVERRIDE_DIMENSION] = "/dimension/",
    [FERRULE_OVERRIDE_DENOTATION] = "/denotation/",
};

static bool is_size(ferrule_override_kind kind) {
    return kind == FERRULE_OVERRIDE_DIMENSION || kind == FERRULE_OVERRIDE_DENOTATION;
}

bool fr_override_replaces_weights(const ferrule_override *override) {
    return !is_size(override->kind) && override->kind != FERRULE_OVERRIDE_DATA_FOLDER;
}

// Returns NULL if there is no memory.
static const char *location_of(const fr_overrides *overrides, ferrule_override_kind kind, const char *name) {
    char *location = (char *)fr_arena_format(&overrides->model->arena, "%s%s", prefixes[kind], name);
    for (char *c = location; c && *c && kind == FERRULE_OVERRIDE_DENOTATION; c++) *c = (char)tolower((unsigned char)*c);
    return location;
}

// ---- Taking them in ----

static fr_status check_override(const ferrule_override *given) {
    if ((unsigned)given->kind > FERRULE_OVERRIDE_DATA_FOLDER || !given->name || !given->name[0])
        return fr_error(FERRULE_INVALID_ARGUMENT, "an override needs a known kind and a name");
    if (is_size(given->kind) && given->size < 0)
        return fr_error(FERRULE_INVALID_ARGUMENT, "the dimension '%s' cannot have a negative size", given->name);
    if (!fr_override_replaces_weights(given)) return NULL;
    const ferrule_value *value = given->tensor;
    bool is_tensor = value && value->kind == FERRULE_TENSOR && value->tensor.dtype && !ferrule_tensor_device(value);
    if (is_tensor && (given->kind != FERRULE_OVERRIDE_DATA_FILE || value->tensor.dtype != FERRULE_STRING)) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' must be given as a tensor in host memory", given->name);
}

static fr_status add_data_file(fr_overrides *overrides, size_t index) {
    const ferrule_override *file = &overrides->given[index];
    overrides->has_data_files = true;
    for (size_t later = index + 1; later < overrides->count; later++) {
        if (overrides->given[later].kind == file->kind && !strcmp(overrides->given[later].name, file->name))
            return NULL;
    }
    if (!fr_stays_inside_folder(file->name))
        return fr_error(FERRULE_INVALID_ARGUMENT, "'%s' cannot be the location of external data", file->name);
    const fr_tensor *bytes = &file->tensor->tensor;
    return fr_source_add_copy(overrides->model, &(fr_source){file->name, GIVEN_WEIGHTS, NULL, bytes->data,
                                                             .size = (int64_t)fr_tensor_bytes(bytes)});
}

fr_status fr_overrides_start(fr_overrides *overrides) {
    for (size_t i = 0; i < overrides->model->sources.count; i++) {
        fr_source *kept = overrides->model->sources.items[i];
        if (kept->location[0] == '/') FR_NEED(fr_map_put(&overrides->sources, fr_name_key(kept->location), kept));
    }
    for (size_t i = 0; i < overrides->count; i++) FR_TRY(check_override(&overrides->given[i]));
    for (size_t i = 0; i < overrides->count; i++) {
        const ferrule_override *given = &overrides->given[i];
        if (given->kind == FERRULE_OVERRIDE_DATA_FOLDER) {
            overrides->data_folder = given->name;
        } else if (given->kind == FERRULE_OVERRIDE_DATA_FILE) {
            FR_TRY(add_data_file(overrides, i));
        } else {
            const char *location = location_of(overrides, given->kind, given->name);
            FR_NEED(location && fr_map_put(&overrides->by_location, fr_name_key(location), (void *)given));
        }
    }
    return NULL;
}

fr_status fr_overrides_check_used(const fr_overrides *overrides) {
    for (size_t i = 0; i < overrides->count; i++) {
        const ferrule_override *given = &overrides->given[i];
        if (given->kind != FERRULE_OVERRIDE_WEIGHT) continue;
        const char *location = location_of(overrides, given->kind, given->name);
        FR_NEED(location);
        if (!fr_map_get(&overrides->sources, fr_name_key(location)))
            return fr_error(FERRULE_INVALID_ARGUMENT, "it has no initializer '%s' to replace", given->name);
    }
    return NULL;
}

void fr_overrides_free(fr_overrides *overrides) {
    fr_map_free(&overrides->by_location);
    fr_map_free(&overrides->sources);
}

// ---- Using them ----

static fr_status add_source(fr_model *model, const char *location, const ferrule_override *given, fr_source **source) {
    FR_NEED(*source = fr_source_add(model, location, is_size(given->kind) ? GIVEN_SIZE : GIVEN_WEIGHTS, NULL));
    fr_text contents = {0};
    if (is_size(given->kind)) {
        fr_text_add(&contents, "%" PRId64, given->size);
    } else {
        const fr_tensor *tensor = &given->tensor->tensor;
        fr_encode_tensor_type(&contents, tensor->dtype, tensor->shape.rank, tensor->shape.dims);
        fr_encode_elements(&contents, tensor);
    }
    size_t size = contents.length;
    char *bytes;
    FR_TRY(fr_text_finish(&contents, &bytes));
    (*source)->memory = bytes;
    (*source)->size = (int64_t)size;
    return NULL;
}

static fr_status find(fr_overrides *overrides, ferrule_override_kind kind, const char *name, const fr_source **found) {
    *found = NULL;
    if (!name || fr_overrides_are_empty(overrides)) return NULL;
    const char *location = location_of(overrides, kind, name);
    FR_NEED(location);
    fr_key key = fr_name_key(location);
    fr_source *source = fr_map_get(&overrides->sources, key);
    const ferrule_override *given = fr_map_get(&overrides->by_location, key);
    if (!source && given) {
        FR_TRY(add_source(overrides->model, location, given, &source));
        FR_NEED(fr_map_put(&overrides->sources, key, source));
    }
    *found = source;
    return NULL;
}

fr_status fr_override_weight(fr_overrides *overrides, const char *name, const fr_source **source) {
    return find(overrides, FERRULE_OVERRIDE_WEIGHT, name, source);
}

static fr_status fix_size(fr_overrides *overrides, ferrule_override_kind kind, const char *name, int64_t *size) {
    const fr_source *source;
    FR_TRY(find(overrides, kind, name, &source));
    if (!source) return NULL;
    char digits[24] = "", *end;
    if (source->size < (int64_t)sizeof digits) FR_TRY(fr_source_read(source, 0, (size_t)source->size, digits));
    int64_t fixed = strtoll(digits, &end, 10);
    if (end == digits || *end || fixed < 0) return fr_source_damaged(source, "the size of a dimension is wrong");
    if (*size >= 0 && *size != fixed) {
        return fr_error(FERRULE_INVALID_ARGUMENT,
                        "the dimension '%s' has the size %" PRId64 ", so it cannot be overridden with %" PRId64, name,
                        *size, fixed);
    }
    *size = fixed;
    return NULL;
}

fr_status fr_override_size(fr_overrides *overrides, const char *name, const char *denotation, int64_t *size) {
    FR_TRY(fix_size(overrides, FERRULE_OVERRIDE_DENOTATION, denotation, size));
    return fix_size(overrides, FERRULE_OVERRIDE_DIMENSION, name, size);
}

// ---- In a model that has been read ----

bool fr_model_has_given_weights(const fr_model *model) {
    for (size_t i = 0; i < model->sources.count; i++) {
        if (!strcmp(model->sources.items[i]->path, GIVEN_WEIGHTS)) return true;
    }
    return false;
}

bool fr_model_is_overridden(const fr_model *model) {
    for (size_t i = 0; i < model->sources.count; i++) {
        if (model->sources.items[i]->location[0] == '/') return true;
    }
    return false;
}

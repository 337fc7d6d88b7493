// What a runtime offers before any model is open: its devices, and its backends' operators.
#include <string.h>

#include "base/json.h"
#include "base/text.h"
#include "ops/op.h"
#include "session/options.h"
#include "session/runtime.h"

typedef struct catalogue {
    fr_settings settings;
    fr_arena arena;
    fr_json out;
} catalogue;

typedef fr_status (*list_fn)(catalogue *list, const fr_registered *backend);

// ---- Devices ----

static void begin_device(fr_json *out, const char *name, const char *backend, bool available) {
    fr_json_begin_object(out, NULL);
    fr_json_string(out, "name", name);
    fr_json_string(out, "backend", backend);
    fr_json_bool(out, "available", available);
}

static fr_status list_devices(catalogue *list, const fr_registered *registered) {
    const char *backend = registered->backend.name;
    ferrule_device_list found;
    fr_status missing = fr_list_devices(&registered->backend, &list->settings, &list->arena, &found);
    if (ferrule_status_code(missing) == FERRULE_OUT_OF_MEMORY) return missing;
    if (missing) {
        begin_device(&list->out, backend, backend, false);
        fr_json_string(&list->out, "reason", ferrule_status_message(missing));
        fr_json_end(&list->out);
        ferrule_status_free(missing);
        return NULL;
    }
    for (size_t i = 0; i < found.devices.count; i++) {
        begin_device(&list->out, found.devices.items[i].name, backend, true);
        fr_json_string(&list->out, "description", found.devices.items[i].description);
        fr_json_string(&list->out, "version", found.version);
        fr_json_end(&list->out);
    }
    return NULL;
}

// ---- Operators ----

static void add_bits(fr_json *out, const char *name, uint64_t mask, bool are_dtypes) {
    fr_json_begin_array(out, name);
    for (int bit = 0; bit < (are_dtypes ? FR_DTYPE_COUNT : 64); bit++) {
        if (!(mask & FERRULE_BIT(bit))) continue;
        if (are_dtypes) fr_json_string(out, NULL, ferrule_dtype_name((ferrule_dtype)bit));
        if (!are_dtypes) fr_json_number(out, NULL, bit);
    }
    fr_json_end(out);
}

static void add_restriction(fr_json *out, const char *name, uint64_t mask, bool are_dtypes) {
    if (mask) add_bits(out, name, mask, are_dtypes);
    if (!mask) fr_json_null(out, name);
}

// The caller ends the row.
static void begin_row(fr_json *out, const char *backend, const char *op, const ferrule_converter *converter) {
    fr_json_begin_object(out, NULL);
    fr_json_string(out, "backend", backend);
    fr_json_string(out, "domain", converter->domain ? converter->domain : "");
    fr_json_string(out, "op", op);
    fr_json_number(out, "min_opset", converter->min_opset ? converter->min_opset : 1);
    if (converter->max_opset) fr_json_number(out, "max_opset", converter->max_opset);
    if (!converter->max_opset) fr_json_null(out, "max_opset");
    add_restriction(out, "dtypes", converter->dtypes, true);
    add_restriction(out, "ranks", converter->ranks, false);
    add_restriction(out, "dynamic_dims", converter->dynamic_dims, false);
    add_bits(out, "constant_inputs", converter->constant_inputs, false);
    fr_json_string(out, "min_version", converter->min_version);
    fr_json_string(out, "max_version", converter->max_version);
    fr_json_number(out, "priority", converter->priority);
    fr_json_bool(out, "checked", converter->check);
}

static bool attributes_change_at(const fr_op *op, int opset) {
    for (const fr_known_attribute *known = op->attributes; known && known->name; known++) {
        if (opset == op->since || opset == known->since || opset == known->until) return true;
    }
    return false;
}

static void add_schemas(fr_json *out, fr_opcode opcode) {
    fr_json_begin_array(out, "schemas");
    for (int opset = 1; opset <= FR_NEWEST_OPSET; opset++) {
        if (!attributes_change_at(fr_op_of(opcode), opset)) continue;
        fr_json_begin_object(out, NULL);
        fr_json_number(out, "min_opset", opset);
        fr_json_begin_object(out, "attributes");
        for (const fr_known_attribute *known = NULL; (known = fr_schema_next(opcode, opset, known));)
            fr_json_string(out, known->name, fr_attribute_type_name(known->type));
        fr_json_end(out);
        fr_json_end(out);
    }
    fr_json_end(out);
}

// The wildcard of `reference` stands for every operator that has a descriptor.
static void add_known_operators(fr_json *out) {
    for (fr_opcode opcode = OP_UNKNOWN + 1; opcode < OP_COUNT; opcode++) {
        if (fr_opcode_is_inner(opcode)) continue;
        begin_row(out, FR_REFERENCE_BACKEND, fr_opcode_name(opcode),
                  &(ferrule_converter){.domain = fr_opcode_domain(opcode), .min_opset = fr_op_of(opcode)->since});
        add_schemas(out, opcode);
        fr_json_end(out);
    }
}

static fr_status list_operators(catalogue *list, const fr_registered *registered) {
    const char *backend = registered->backend.name;
    for (size_t i = 0; i < registered->converter_count; i++) {
        const ferrule_converter *converter = &registered->converters[i];
        if (i == 0 && !strcmp(backend, FR_REFERENCE_BACKEND)) {
            add_known_operators(&list->out);
            continue;
        }
        fr_string name;
        for (const char *cursor = converter->ops; fr_next_word(&cursor, &name);) {
            const char *op = fr_arena_string(&list->arena, name.bytes, name.length);
            FR_NEED(op);
            begin_row(&list->out, backend, op, converter);
            fr_json_end(&list->out);
        }
    }
    return NULL;
}

// ---- Both ----

static bool is_listed(const fr_settings *settings, const char *backend) {
    size_t length = strlen(backend);
    for (size_t i = 0; i < settings->backends.count; i++) {
        const char *name = settings->backends.items[i];
        if (!strncmp(name, backend, length) && (!name[length] || name[length] == ':')) return true;
    }
    return !settings->backends.count;
}

static fr_status fill(catalogue *list, ferrule_runtime *runtime, list_fn add) {
    FR_TRY(fr_runtime_load_plugins(runtime, &list->settings));
    fr_registered backend;
    for (size_t i = 0; i < list->settings.backends.count; i++) {
        const char *name = list->settings.backends.items[i];
        FR_NEED(name = fr_arena_string(&list->arena, name, strcspn(name, ":")));
        FR_TRY(fr_registry_find(runtime->registry, name, &backend));
    }
    fr_json_begin_array(&list->out, NULL);
    for (size_t i = 0; fr_registry_at(runtime->registry, i, &backend); i++) {
        if (is_listed(&list->settings, backend.backend.name)) FR_TRY(add(list, &backend));
    }
    fr_json_end(&list->out);
    return NULL;
}

static fr_status make_catalogue(ferrule_runtime *runtime, const ferrule_options *options, list_fn add, char **json) {
    if (!json) return fr_error(FERRULE_INVALID_ARGUMENT, "a place for the text is needed");
    *json = NULL;
    FR_TRY(fr_runtime_acquire(runtime, &runtime));
    catalogue list = {0};
    fr_status status = fr_settings_resolve(options, NULL, &list.settings);
    if (!status) status = fill(&list, runtime, add);
    if (!status) status = fr_json_finish(&list.out, json);
    fr_json_free(&list.out);
    fr_arena_free(&list.arena);
    fr_settings_free(&list.settings);
    ferrule_runtime_release(runtime);
    return status;
}

ferrule_status *ferrule_runtime_devices(ferrule_runtime *runtime, const ferrule_options *options, char **json) {
    return make_catalogue(runtime, options, list_devices, json);
}

ferrule_status *ferrule_runtime_operators(ferrule_runtime *runtime, const ferrule_options *options, char **json) {
    return make_catalogue(runtime, options, list_operators, json);
}

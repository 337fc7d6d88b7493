#include "backend/device_set.h"

#include <string.h>
#include <strings.h>

#include "backend/converter.h"
#include "backend/engine.h"
#include "base/suggest.h"

#define DEFAULT_BACKEND "cpu"
#define FALLBACK_BACKEND "onnxruntime"

static void add_device_names(fr_text *text, const ferrule_device_list *list, bool *first) {
    for (size_t i = 0; i < list->devices.count; i++) {
        fr_text_add(text, "%s%s", *first ? "" : ", ", list->devices.items[i].name);
        *first = false;
    }
}

static fr_status unavailable_backend(fr_device_set *set, const char *backend, fr_status cause) {
    if (ferrule_status_code(cause) == FERRULE_OUT_OF_MEMORY) return cause;
    fr_text text = {0};
    fr_text_add(&text, "backend '%s' is unavailable: %s; the available devices are ", backend,
                ferrule_status_message(cause));
    ferrule_status_free(cause);
    bool first = true;
    fr_registered other;
    for (size_t i = 0; fr_registry_at(set->registry, i, &other); i++) {
        if (!strcmp(other.backend.name, backend)) continue;
        ferrule_device_list list;
        fr_status missing = fr_list_devices(&other.backend, set->settings, &set->arena, &list);
        if (!missing) add_device_names(&text, &list, &first);
        ferrule_status_free(missing);
    }
    return fr_text_error(FERRULE_UNAVAILABLE, &text);
}

static fr_status unknown_device(const char *name, const ferrule_device_list *list) {
    fr_text text = {0};
    bool first = true;
    fr_text_add(&text, "there is no device '%s'; backend '%s' has ", name, list->backend);
    add_device_names(&text, list, &first);
    return fr_text_error(FERRULE_UNAVAILABLE, &text);
}

static fr_status open_listed(fr_device_set *set, const fr_registered *registered, const ferrule_device_list *list,
                             const fr_listed_device *listed, const ferrule_device **opened) {
    for (size_t i = 0; i < set->opened.count; i++) {
        *opened = set->opened.items[i];
        if (!strcmp((*opened)->name, listed->name)) return NULL;
    }
    *opened = NULL;
    ferrule_device *device = fr_arena_alloc(&set->arena, 1, sizeof *device);
    FR_NEED(device && FR_PUSH(&set->arena, set->opened, device));
    *device = (ferrule_device){.backend = registered->backend,
                               .name = listed->name,
                               .suffix = listed->suffix,
                               .version = list->version,
                               .model_opset = set->model_opset,
                               .settings = set->settings,
                               .pool = set->pool,
                               .prepared = set->prepared};
    fr_converter_set *converters;
    fr_status status = fr_converter_set_create(registered, list->version, &converters);
    device->converters = converters;
    if (!status && device->backend.open) status = device->backend.open(device, &device->state);
    if (status) {
        fr_device_release_memory(device);
        fr_converter_set_free(converters);
        set->opened.count--;
        return fr_context(status, "opening device '%s'", listed->name);
    }
    *opened = device;
    return NULL;
}

// Finds the backend of "backend" or "backend<separator>rest".
static fr_status find_backend(fr_device_set *set, const char *name, char separator, fr_registered *registered) {
    const char *backend = fr_arena_string(&set->arena, name, (size_t)(strchrnul(name, separator) - name));
    FR_NEED(backend);
    return fr_registry_find(set->registry, backend, registered);
}

fr_status fr_device_set_get(fr_device_set *set, const char *name, const ferrule_device **device) {
    for (size_t i = 0; i < set->opened.count; i++) {
        *device = set->opened.items[i];
        if (!strcmp((*device)->name, name)) return NULL;
    }
    for (size_t i = 0; i < set->aliases.count; i++) {
        *device = set->aliases.items[i].device;
        if (!strcmp(set->aliases.items[i].glob, name)) return NULL;
    }
    *device = NULL;
    fr_registered registered = {0};
    FR_TRY(find_backend(set, name, ':', &registered));
    ferrule_device_list list;
    fr_status missing = fr_list_devices(&registered.backend, set->settings, &set->arena, &list);
    if (missing) return unavailable_backend(set, registered.backend.name, missing);
    for (size_t i = 0; i < list.devices.count; i++) {
        const fr_listed_device *listed = &list.devices.items[i];
        if (!strchr(name, ':') || !strcasecmp(name, listed->name)) {
            FR_TRY(open_listed(set, &registered, &list, listed, device));
            fr_placement alias = {fr_arena_string(&set->arena, name, strlen(name)), *device};
            FR_NEED(alias.glob && (!strcmp(name, listed->name) || FR_PUSH(&set->arena, set->aliases, alias)));
            return NULL;
        }
    }
    return unknown_device(name, &list);
}

static bool in_order(const fr_device_set *set, const char *name) {
    for (size_t i = 0; i < set->order.count; i++) {
        const ferrule_device *device = set->order.items[i];
        if (!strcmp(device->backend.name, name) || !strcasecmp(device->name, name)) return true;
    }
    return false;
}

// A backend named without a device is not added if one of its devices already is.
static fr_status prefer_next(fr_device_set *set, const char *name) {
    if (in_order(set, name)) return NULL;
    const ferrule_device *device;
    FR_TRY(fr_device_set_get(set, name, &device));
    FR_NEED(FR_PUSH(&set->arena, set->order, device));
    if (!set->stand_in && !set->reference && fr_device_has(device, FERRULE_BACKEND_QUICK_PLANS)) set->stand_in = device;
    if (fr_device_is_reference(device)) set->reference = device;
    return NULL;
}

fr_status fr_device_set_open(fr_device_set *set) {
    const fr_settings *settings = set->settings;
    for (size_t i = 0; i < settings->backend_settings.count; i++) {
        const char *name = settings->backend_settings.items[i].name;
        fr_registered registered;
        FR_TRY(fr_context(find_backend(set, name, '.', &registered), "option %s", name));
        const char *backend = registered.backend.name;
        if (!strcmp(backend, DEFAULT_BACKEND) || !strcmp(backend, FR_REFERENCE_BACKEND)) {
            return fr_error(FERRULE_INVALID_ARGUMENT, "option %s: backend '%s' has no settings of its own", name,
                            backend);
        }
    }
    if (settings->device) FR_TRY(prefer_next(set, settings->device));
    for (size_t i = 0; i < settings->backends.count; i++) FR_TRY(prefer_next(set, settings->backends.items[i]));
    if (!settings->backends.count) FR_TRY(prefer_next(set, DEFAULT_BACKEND));
    FR_TRY(prefer_next(set, FR_REFERENCE_BACKEND));
    for (size_t i = 0; i < settings->placement.count; i++) {
        fr_placement placement = {.glob = settings->placement.items[i].name};
        FR_TRY(fr_context(fr_device_set_get(set, settings->placement.items[i].value, &placement.device),
                          "placement of '%s'", placement.glob));
        FR_NEED(FR_PUSH(&set->arena, set->placements, placement));
    }
    return NULL;
}

static fr_status open_fallback(fr_device_set *set) {
    fr_registered registered;
    ferrule_device_list list;
    FR_TRY(fr_registry_find(set->registry, FALLBACK_BACKEND, &registered));
    FR_TRY(fr_list_devices(&registered.backend, set->settings, &set->arena, &list));
    return open_listed(set, &registered, &list, &list.devices.items[0], &set->fallback);
}

const ferrule_device *fr_device_set_fallback(fr_device_set *set) {
    if (set->fallback_tried) return set->fallback;
    set->fallback_tried = true;
    if (in_order(set, FALLBACK_BACKEND)) return NULL;
    if (set->settings->backends.count) {
        set->fallback_failure = "the fallback, " FALLBACK_BACKEND ", is not among the `backends`";
        return NULL;
    }
    fr_status status = open_fallback(set);
    if (status) {
        set->fallback_failure = fr_arena_format(&set->arena, "the fallback, " FALLBACK_BACKEND ", is unavailable: %s",
                                                ferrule_status_message(status));
    }
    ferrule_status_free(status);
    return set->fallback;
}

static fr_status refuse_to_compile(const ferrule_device *device, ferrule_job *job, void **engine) {
    (void)device, (void)engine;
    return fr_node_context(fr_error(FERRULE_UNSUPPORTED, "no backend can run it"), job->graph->nodes.items[0]);
}

fr_status fr_device_set_none(fr_device_set *set, const ferrule_device **device) {
    fr_registered none = {{.size = sizeof(ferrule_backend),
                           .name = FR_NO_BACKEND,
                           .flags = FERRULE_BACKEND_ANY_SHAPE | FERRULE_BACKEND_ALL_VALUES,
                           .compile = refuse_to_compile}};
    ferrule_device_list list;
    FR_TRY(fr_list_devices(&none.backend, set->settings, &set->arena, &list));
    return open_listed(set, &none, &list, &list.devices.items[0], device);
}

void fr_device_set_close(fr_device_set *set) {
    for (size_t i = set->opened.count; i-- > 0;) {
        ferrule_device *device = set->opened.items[i];
        if (device->backend.close) device->backend.close(device->state);
        fr_device_release_memory(device);
        fr_converter_set_free((fr_converter_set *)device->converters);
    }
    fr_arena_free(&set->arena);
    *set = (fr_device_set){0};
}

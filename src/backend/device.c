// Listing a backend's devices, and what a backend may ask of one.
#include "backend/device.h"

#include <string.h>

#include "base/monitor.h"

static const char *keep(fr_arena *arena, const char *text) {
    return text ? fr_arena_string(arena, text, strlen(text)) : "";
}

ferrule_status *ferrule_device_list_add(ferrule_device_list *list, const char *suffix, const char *description) {
    fr_listed_device device = {.name = list->backend, .description = keep(list->arena, description)};
    if (suffix) {
        FR_NEED(device.name = fr_arena_format(list->arena, "%s:%s", list->backend, suffix));
        device.suffix = device.name + strlen(list->backend) + 1;
    }
    FR_NEED(device.description && FR_PUSH(list->arena, list->devices, device));
    return NULL;
}

ferrule_status *ferrule_device_list_set_version(ferrule_device_list *list, const char *version) {
    const char *kept = keep(list->arena, version);
    FR_NEED(kept);
    list->version = kept;
    return NULL;
}

fr_status fr_list_devices(const ferrule_backend *backend, const fr_settings *settings, fr_arena *arena,
                          ferrule_device_list *list) {
    *list = (ferrule_device_list){.arena = arena, .backend = backend->name, .version = ""};
    if (!backend->list_devices) return ferrule_device_list_add(list, NULL, "");
    ferrule_device probe = {.backend = *backend, .name = backend->name, .version = "", .settings = settings};
    FR_TRY(backend->list_devices(&probe, list));
    return list->devices.count ? NULL : fr_error(FERRULE_UNAVAILABLE, "it found no device");
}

bool fr_device_is_reference(const ferrule_device *device) {
    return !strcmp(device->backend.name, FR_REFERENCE_BACKEND);
}

void *ferrule_device_state(const ferrule_device *device) {
    return device->state;
}

const char *ferrule_device_name(const ferrule_device *device) {
    return device->name;
}

int ferrule_device_model_opset(const ferrule_device *device) {
    return device->model_opset;
}

const char *ferrule_device_suffix(const ferrule_device *device) {
    return device->suffix;
}

int ferrule_device_threads(const ferrule_device *device) {
    return device->settings->threads;
}

const char *ferrule_device_precision(const ferrule_device *device) {
    return device->settings->precision;
}

bool ferrule_device_flushes_subnormals(const ferrule_device *device) {
    return device->settings->flush_subnormals;
}

bool ferrule_device_may_use_disk(const ferrule_device *device) {
    return *device->settings->cache_dir;
}

unsigned ferrule_fork_generation(void) {
    return fr_claim_now();
}

bool ferrule_device_setting(const ferrule_device *device, size_t index, const char **name, const char **value) {
    const fr_setting_list *all = &device->settings->backend_settings;
    size_t length = strlen(device->backend.name);
    for (size_t i = 0; i < all->count; i++) {
        fr_setting setting = all->items[i];
        if (strncmp(setting.name, device->backend.name, length) != 0 || setting.name[length] != '.') continue;
        if (index-- > 0) continue;
        *name = setting.name + length + 1;
        *value = setting.value;
        return true;
    }
    return false;
}

bool fr_device_takes_choices(const ferrule_device *device) {
    return !strcmp(device->backend.name, "cpu");
}

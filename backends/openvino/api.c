#include "api.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../vendor/library.h"

// Element types were numbered differently in some earlier releases.
#define OLDEST_YEAR 2026

static bool names_source_line(const char *line) {
    return !strncmp(line, "Exception from ", 15) || !strncmp(line, "Check '", 7);
}

ferrule_status *fr_openvino_status(const fr_openvino *ov, ov_status_e code) {
    if (!code) return NULL;
    const char *message = ov->get_last_err_msg();
    if (!message) return ferrule_status_format(FERRULE_BACKEND_ERROR, "OpenVINO failed with status %d", code);
    // The message is a stack of places in OpenVINO's source. The cause is the text after the last of them.
    const char *cause = message;
    for (const char *line = message; *line;) {
        const char *next = strchrnul(line, '\n');
        next += strspn(next, "\n");
        if (names_source_line(line) && *next) cause = next;
        line = next;
    }
    char text[1024];
    size_t length = 0;
    for (; *cause && length + 1 < sizeof text; cause++) text[length++] = *cause == '\n' ? ' ' : *cause;
    while (length && text[length - 1] == ' ') length--;
    ov->free(message);
    return ferrule_status_format(FERRULE_BACKEND_ERROR, "OpenVINO: %.*s", (int)length, text);
}

ov_element_type_e fr_openvino_type(ferrule_dtype dtype) {
#define NUMBER(ours, theirs, number) [ours] = (number),
    static const ov_element_type_e numbers[] = {FR_OPENVINO_TYPES(NUMBER)};
    return dtype < COUNT_OF(numbers) ? numbers[dtype] : 0;
}

static ferrule_status *read_version(fr_openvino *ov) {
    ov_version_t version = {0};
    FERRULE_TRY(FR_OPENVINO(ov, get_openvino_version(&version)));
    snprintf(ov->version, sizeof ov->version, "%s", version.buildNumber);
    ov->version_free(&version);
    if (strtol(ov->version, NULL, 10) >= OLDEST_YEAR) return NULL;
    return ferrule_status_format(FERRULE_UNAVAILABLE, "OpenVINO %s is too old: %d.0 or later is needed", ov->version,
                                 OLDEST_YEAR);
}

static ferrule_status *find_devices(fr_openvino *ov, const ov_core_t *core) {
    ov_available_devices_t found = {0};
    FERRULE_TRY(FR_OPENVINO(ov, core_get_available_devices(core, &found)));
    for (size_t i = 0; i < found.size && i < FR_OPENVINO_MAX_DEVICES; i++, ov->device_count++) {
        snprintf(ov->devices[i].name, sizeof ov->devices[i].name, "%s", found.devices[i]);
        char *full_name = NULL;
        if (ov->core_get_property(core, found.devices[i], "FULL_DEVICE_NAME", &full_name)) continue;
        snprintf(ov->devices[i].description, sizeof ov->devices[i].description, "%s, OpenVINO %.*s", full_name,
                 (int)strcspn(ov->version, "-"), ov->version);
        ov->free(full_name);
    }
    ov->available_devices_free(&found);
    return NULL;
}

static void forward_log(const char *message) {
    ferrule_log(FERRULE_LOG_DEBUG, "openvino: %s", message);
}

static ferrule_status *start(void *handle, void *api) {
    fr_openvino *ov = api;
#define LOOK_UP(name, ...) FERRULE_TRY(fr_vendor_symbol(handle, "ov_" #name, &ov->name));
    FR_OPENVINO_FUNCTIONS(LOOK_UP)
    FERRULE_TRY(read_version(ov));

    // Without a callback, OpenVINO prints its log.
    void (*set_log_callback)(void (*)(const char *));
    FERRULE_TRY(fr_vendor_symbol(handle, "ov_util_set_log_callback", &set_log_callback));
    set_log_callback(forward_log);

    // Asking for devices loads every device's plug-in, so it is done once.
    FERRULE_TRY(FR_OPENVINO(ov, core_create(&ov->first_core)));
    ferrule_status *status = find_devices(ov, ov->first_core);
    if (status) ov->core_free(ov->first_core);
    return status;
}

ferrule_status *fr_openvino_load(const ferrule_device *device, const fr_openvino **ov) {
    static const fr_vendor_library library = {
        .file = "libopenvino_c.so",
        .wheel_folder = "openvino/libs",
        .start = start,
        .api_size = sizeof **ov,
        .advice = "run `pip install openvino` in the active virtual environment, or set the option openvino.library"};
    const void *api = NULL;
    FERRULE_TRY(fr_vendor_load(&library, device, &api));
    *ov = api;
    return NULL;
}

#include "cuda/settings.h"

#include <string.h>

#include "gpu/backend.h"
#include "vendor/library.h"

static fr_status read_switch(const char *name, const char *value, bool *on) {
    *on = !strcmp(value, "true") || !strcmp(value, "1");
    if (*on || !strcmp(value, "false") || !strcmp(value, "0")) return NULL;
    return fr_error(FERRULE_INVALID_ARGUMENT, "cuda.%s is '%s', not true or false", name, value);
}

fr_status fr_cuda_read_settings(const ferrule_device *device, cuda_settings *settings) {
    *settings = (cuda_settings){.folders = fr_vendor_named_library(device), .graphs = true, .start_driver = true};
    const char *name, *value;
    for (size_t i = 0; ferrule_device_setting(device, i, &name, &value); i++) {
        if (!strcmp(name, "graphs")) {
            FR_TRY(read_switch(name, value, &settings->graphs));
        } else if (!strcmp(name, "start_driver")) {
            FR_TRY(read_switch(name, value, &settings->start_driver));
        } else if (strcmp(name, FR_LIBRARY_SETTING) != 0 && strcmp(name, GPU_DUMP_SETTING) != 0) {
            return fr_error(FERRULE_INVALID_ARGUMENT,
                            "there is no option cuda.%s, only " GPU_DUMP_SETTING ", graphs, library and start_driver",
                            name);
        }
    }
    return NULL;
}

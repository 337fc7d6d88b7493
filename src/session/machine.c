// The public call that measures the machine.
#include "backend/roofline.h"
#include "base/text.h"
#include "session/options.h"
#include "session/runtime.h"

static fr_status describe_limits(ferrule_runtime *runtime, const fr_settings *settings, char **json) {
    fr_roofline limits;
    FR_TRY(fr_measure_roofline(runtime->pool, settings, &limits));
    fr_text text = {0}; // in thousandths, since %f would follow the locale
    fr_text_add(&text, "{\"isa\": \"%s\", \"threads\": %d, \"gflops\": %llde-3, \"gbytes\": %llde-3}", limits.isa,
                settings->threads, (long long)(limits.gflops * 1e3), (long long)(limits.gbytes * 1e3));
    return fr_text_finish(&text, json);
}

ferrule_status *ferrule_runtime_measure_limits(ferrule_runtime *runtime, const ferrule_options *options, char **json) {
    if (!json) return fr_error(FERRULE_INVALID_ARGUMENT, "there is nowhere to put the result");
    fr_settings settings;
    FR_TRY(fr_settings_resolve(options, NULL, &settings));
    fr_status status = fr_runtime_acquire(runtime, &runtime);
    if (!status) {
        status = describe_limits(runtime, &settings, json);
        ferrule_runtime_release(runtime);
    }
    fr_settings_free(&settings);
    return status;
}

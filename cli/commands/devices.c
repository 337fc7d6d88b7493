#include "commands/commands.h"

static exit_code list_devices(const arguments *args) {
    char *json = NULL;
    cJSON *devices = json_take(ferrule_runtime_devices(NULL, args->options, &json), &json);
    if (flag_value(args, "json")) {
        print_json(devices);
        return EXIT_OK;
    }
    table rows = {"lll"};
    const cJSON *device;
    cJSON_ArrayForEach(device, devices) {
        bool available = cJSON_IsTrue(json_member(device, "available"));
        table_add(&rows, STYLE_NAME, "%s", json_text(device, "name"));
        table_add(&rows, available ? STYLE_GOOD : STYLE_WARNING, "%s", available ? "available" : "unavailable");
        table_add(&rows, STYLE_PLAIN, "%s", json_text(device, available ? "description" : "reason"));
    }
    table_print(&rows);
    cJSON_Delete(devices);
    return EXIT_OK;
}

const command devices_command = {
    .name = "devices",
    .operands = "",
    .summary = "List the devices, and why a backend is unavailable",
    .description = "Lists the names that --device takes. For a backend that is unavailable, it says why.",
    .flags = (const flag[]){{"json", 0, NULL, "Print JSON"}, {0}},
    .options = " plugins BACKEND.NAME ",
    .examples = "ferrule devices\n"
                "ferrule devices --openvino.library /opt/intel/openvino/runtime/lib/intel64",
    .run = list_devices,
};

// A plug-in that overrides a built-in converter.
//
// The `openvino` backend refuses int64 arithmetic on values that may be large, because OpenVINO keeps 32 bits of them.
// An application that knows its integers to be small can say so, with a converter of a higher priority.
#include <ferrule/backend.h>

ferrule_status *ferrule_plugin_init(ferrule_runtime *runtime) {
    static const ferrule_converter converter = {
        .size = sizeof converter,
        .ops = "Add Sub Mul",
        .min_opset = 7,
        .dtypes = FERRULE_BIT(FERRULE_INT32) | FERRULE_BIT(FERRULE_INT64),
        .priority = 1,
    };
    return ferrule_runtime_add_converter(runtime, "openvino", &converter);
}

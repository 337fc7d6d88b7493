// The part of OpenVINO's C API that we call, declared here so that Ferrule builds without OpenVINO. With
// FR_OPENVINO_HEADERS defined, the types come from its headers instead, so that a test can compare the two.
#ifndef FR_OPENVINO_API_H
#define FR_OPENVINO_API_H

#include "../vendor/common.h"

#ifdef FR_OPENVINO_HEADERS
#include <openvino/c/openvino.h>
#else
typedef struct ov_core ov_core_t;
typedef struct ov_model ov_model_t;
typedef struct ov_compiled_model ov_compiled_model_t;
typedef struct ov_infer_request ov_infer_request_t;
typedef struct ov_tensor ov_tensor_t;
typedef struct ov_output_const_port ov_output_const_port_t;
typedef int ov_status_e;
typedef unsigned ov_element_type_e;

typedef struct {
    const char *buildNumber, *description;
} ov_version_t;

typedef struct {
    char **devices;
    size_t size;
} ov_available_devices_t;

typedef struct {
    int64_t rank;
    int64_t *dims;
} ov_shape_t;

typedef struct {
    int64_t min, max; // both -1 if there is no bound
} ov_dimension_t;

typedef struct {
    ov_dimension_t rank;
    ov_dimension_t *dims;
} ov_partial_shape_t;
#endif

// X(name without "ov_", result, parameters...)
#define FR_OPENVINO_FUNCTIONS(X)                                                                                     \
    X(get_openvino_version, ov_status_e, ov_version_t *)                                                             \
    X(version_free, void, ov_version_t *)                                                                            \
    X(get_last_err_msg, const char *, void)                                                                          \
    X(free, void, const char *)                                                                                      \
    X(core_create, ov_status_e, ov_core_t **)                                                                        \
    X(core_free, void, ov_core_t *)                                                                                  \
    X(core_get_available_devices, ov_status_e, const ov_core_t *, ov_available_devices_t *)                          \
    X(available_devices_free, void, ov_available_devices_t *)                                                        \
    X(core_get_property, ov_status_e, const ov_core_t *, const char *, const char *, char **)                        \
    X(core_set_property, ov_status_e, const ov_core_t *, const char *, ...)                                          \
    X(core_read_model, ov_status_e, const ov_core_t *, const char *, const char *, ov_model_t **)                    \
    X(core_read_model_from_memory_buffer, ov_status_e, const ov_core_t *, const char *, size_t, const ov_tensor_t *, \
      ov_model_t **)                                                                                                 \
    X(core_compile_model, ov_status_e, const ov_core_t *, const ov_model_t *, const char *, size_t,                  \
      ov_compiled_model_t **, ...)                                                                                   \
    X(core_import_model, ov_status_e, const ov_core_t *, const char *, size_t, const char *, ov_compiled_model_t **) \
    X(model_reshape_by_port_indexes, ov_status_e, const ov_model_t *, const size_t *, const ov_partial_shape_t *,    \
      size_t)                                                                                                        \
    X(model_free, void, ov_model_t *)                                                                                \
    X(compiled_model_inputs_size, ov_status_e, const ov_compiled_model_t *, size_t *)                                \
    X(compiled_model_outputs_size, ov_status_e, const ov_compiled_model_t *, size_t *)                               \
    X(compiled_model_input_by_index, ov_status_e, const ov_compiled_model_t *, size_t, ov_output_const_port_t **)    \
    X(compiled_model_output_by_index, ov_status_e, const ov_compiled_model_t *, size_t, ov_output_const_port_t **)   \
    X(compiled_model_create_infer_request, ov_status_e, const ov_compiled_model_t *, ov_infer_request_t **)          \
    X(compiled_model_export_model, ov_status_e, const ov_compiled_model_t *, const char *)                           \
    X(compiled_model_free, void, ov_compiled_model_t *)                                                              \
    X(port_get_partial_shape, ov_status_e, const ov_output_const_port_t *, ov_partial_shape_t *)                     \
    X(port_get_element_type, ov_status_e, const ov_output_const_port_t *, ov_element_type_e *)                       \
    X(output_const_port_free, void, ov_output_const_port_t *)                                                        \
    X(partial_shape_free, void, ov_partial_shape_t *)                                                                \
    X(infer_request_set_input_tensor_by_index, ov_status_e, ov_infer_request_t *, size_t, const ov_tensor_t *)       \
    X(infer_request_set_output_tensor_by_index, ov_status_e, ov_infer_request_t *, size_t, const ov_tensor_t *)      \
    X(infer_request_get_output_tensor_by_index, ov_status_e, const ov_infer_request_t *, size_t, ov_tensor_t **)     \
    X(infer_request_infer, ov_status_e, ov_infer_request_t *)                                                        \
    X(infer_request_start_async, ov_status_e, ov_infer_request_t *)                                                  \
    X(infer_request_wait, ov_status_e, ov_infer_request_t *)                                                         \
    X(infer_request_cancel, ov_status_e, ov_infer_request_t *)                                                       \
    X(infer_request_free, void, ov_infer_request_t *)                                                                \
    X(tensor_create_from_host_ptr, ov_status_e, ov_element_type_e, ov_shape_t, void *, ov_tensor_t **)               \
    X(tensor_get_shape, ov_status_e, const ov_tensor_t *, ov_shape_t *)                                              \
    X(tensor_data, ov_status_e, const ov_tensor_t *, void **)                                                        \
    X(tensor_free, void, ov_tensor_t *)                                                                              \
    X(shape_free, ov_status_e, ov_shape_t *)

// X(our type, OpenVINO's name for it, its number)
#define FR_OPENVINO_TYPES(X)    \
    X(FERRULE_BOOL, BOOLEAN, 1) \
    X(FERRULE_FLOAT16, F16, 3)  \
    X(FERRULE_FLOAT32, F32, 4)  \
    X(FERRULE_INT8, I8, 7)      \
    X(FERRULE_INT32, I32, 9)    \
    X(FERRULE_INT64, I64, 10)   \
    X(FERRULE_UINT8, U8, 16)

#define FR_OPENVINO_MAX_DEVICES 16

typedef struct fr_openvino {
#define FR_OPENVINO_MEMBER(name, result, ...) result (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)
    FR_OPENVINO_FUNCTIONS(FR_OPENVINO_MEMBER)
    ov_core_t *first_core; // kept, because the devices' plug-ins are unloaded with the last core that used them
    char version[64];
    struct {
        char name[32], description[128];
    } devices[FR_OPENVINO_MAX_DEVICES];
    size_t device_count;
} fr_openvino;

ferrule_status *fr_openvino_load(const ferrule_device *device, const fr_openvino **ov);
// NULL for success, else the library's last error.
ferrule_status *fr_openvino_status(const fr_openvino *ov, ov_status_e code);
// 0 for a type that we do not give to OpenVINO.
ov_element_type_e fr_openvino_type(ferrule_dtype dtype);

// Calls ov->FUNCTION(...), and gives a status.
#define FR_OPENVINO(ov, call) fr_openvino_status(ov, (ov)->call)

#endif

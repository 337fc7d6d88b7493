// The built-in backends and their options: a declaration and a row for each.
#include "backend/registry.h"

extern const ferrule_backend fr_cpu_backend;
extern const ferrule_backend fr_reference_backend;
extern const ferrule_backend fr_openvino_backend;
extern const ferrule_backend fr_onnxruntime_backend;
extern const ferrule_backend fr_opencl_backend;
extern const ferrule_backend fr_cuda_backend;

const ferrule_backend *const fr_builtin_backends[] = {
    &fr_cpu_backend,
    &fr_reference_backend,
    &fr_openvino_backend,
    &fr_onnxruntime_backend,
    &fr_opencl_backend,
    &fr_cuda_backend,
    NULL,
};

extern const fr_option fr_cpu_isa_option, fr_cpu_winograd_option, fr_cpu_vnni_option;

const fr_option *const fr_builtin_options[] = {&fr_cpu_isa_option, &fr_cpu_winograd_option, &fr_cpu_vnni_option, NULL};

"""The names of the onnxruntime package, apart from InferenceSession, so that code written for it runs unchanged."""

from .binding import IOBinding, SessionIOBinding
from .enums import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtAllocatorType,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtExecutionProviderDevicePolicy,
    OrtHardwareDeviceType,
    OrtMemoryInfoDeviceType,
    OrtMemType,
)
from .environment import VERSION as VERSION
from .environment import (
    create_and_register_allocator,
    create_and_register_allocator_v2,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    has_collective_ops,
    preload_dlls,
    print_debug_info,
    set_default_logger_callback,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from .memory import OrtArenaCfg, OrtDevice, OrtMemoryInfo
from .metadata import ModelMetadata, NodeArg, OrtEpAssignedNode, OrtEpAssignedSubgraph
from .ort_value import OrtValue, copy_tensors
from .providers import (
    OrtEpDevice,
    OrtHardwareDevice,
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
from .run_options import RunOptions
from .session_options import SessionOptions

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpAssignedNode",
    "OrtEpAssignedSubgraph",
    "OrtEpDevice",
    "OrtExecutionProviderDevicePolicy",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "copy_tensors",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "register_execution_provider_library",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "unregister_execution_provider_library",
]

_ABSENT_BY_REASON = {
    "Ferrule does not read LoRA adapter files; feed the adapter's weights as inputs": "AdapterFormat LoraAdapter",
    "Ferrule takes only dense inputs": "OrtSparseFormat SparseTensor",
    "Ferrule saves a compiled model as a bundle, with session.save()": (
        "ModelCompiler OrtCompileApiFlags OrtEpContextData OrtEpContextDataBuffer OrtExternalInitializerInfo"
    ),
    "Ferrule does not read model packages; open the ONNX file inside": (
        "ModelPackage ModelPackageComponentContext ModelPackageContext ModelPackageOptions ModelPackageWriteMode"
    ),
    "Ferrule's copies are over when they return": "OrtSyncStream",
}
# The names of ONNX Runtime's that Ferrule lacks, each with the reason.
ABSENT = {name: reason for reason, names in _ABSENT_BY_REASON.items() for name in names.split()}

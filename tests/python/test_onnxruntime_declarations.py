"""Our declarations of ONNX Runtime's C API, held against its own headers."""

import re
import subprocess

from support import BUILD, ROOT, missing

CHECKS = """
    #include "vendor/onnxruntime_api.h"
    #include <stdio.h>

    #define SHOW(...) printf("%s = %ld\\n", #__VA_ARGS__, (long)(__VA_ARGS__));
    #define CONSTANT(name, value) SHOW(name)
    #define ENTRY(name, result, ...)           \\
        SHOW((char *)&table.name - (char *)&table) \\
        _Static_assert(_Generic(table.name, result (*)(__VA_ARGS__): 1, default: 0), #name);
    #define GAP(...)
    #define TABLE(type, entries) { type table; entries(ENTRY, GAP) }

    int main(void) {
        FR_ORT_CONSTANTS(CONSTANT)
        TABLE(OrtApiBase, FR_ORT_API_BASE_ENTRIES) TABLE(OrtApi, FR_ORT_API_ENTRIES)
        TABLE(OrtEpApi, FR_ORT_EP_API_ENTRIES) TABLE(OrtEpFactory, FR_ORT_FACTORY_ENTRIES)
        TABLE(OrtEp, FR_ORT_EP_ENTRIES) TABLE(OrtNodeComputeInfo, FR_ORT_KERNEL_ENTRIES)
        SHOW(sizeof(OrtEpFactory)) SHOW(sizeof(OrtEp)) SHOW(sizeof(OrtNodeComputeInfo))
        SHOW(sizeof(OrtNodeFusionOptions)) SHOW(offsetof(OrtNodeFusionOptions, drop_constant_initializers))
        SHOW(sizeof(GraphOptimizationLevel)) SHOW(sizeof(ONNXTensorElementDataType)) SHOW(sizeof(ONNXType))
        SHOW(sizeof(OrtErrorCode)) SHOW(sizeof(OrtHardwareDeviceType)) SHOW(sizeof(OrtLoggingLevel))
        SHOW(sizeof(OrtOpAttrType)) SHOW(sizeof(OrtAllocatorType)) SHOW(sizeof(OrtMemType))
        SHOW(_Generic((OrtLoggingFunction)0, default: 0,
                      void (*)(void *, OrtLoggingLevel, const char *, const char *, const char *, const char *): 1))
    }
"""


def test_they_match_in_layout_types_and_numbers(tmp_path):
    headers = re.search("ONNXRUNTIME_INCLUDE_DIR:.*=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    if headers.endswith("NOTFOUND"):
        missing("ONNX Runtime's headers are not in .deps; run scripts/onnxruntime-headers.sh")
    (tmp_path / "checks.c").write_text(CHECKS)

    def layout(*flags):
        command = ["cc", "-Werror", tmp_path / "checks.c", f"-I{ROOT / 'backends'}", *flags, "-o", tmp_path / "checks"]
        subprocess.run(command, check=True)
        return subprocess.check_output([tmp_path / "checks"], text=True).splitlines()

    assert layout() == layout("-DFR_ORT_HEADERS", "-isystem", headers)

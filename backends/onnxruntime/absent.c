#include "../vendor/absent.h"

FR_ABSENT_BACKEND(fr_onnxruntime_backend, "onnxruntime",
                  "Ferrule was built without ONNX Runtime's headers; install conda-forge's onnxruntime-cpp or set "
                  "ONNXRUNTIME_INCLUDE_DIR, and build it again");

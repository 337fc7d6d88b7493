#include "vendor/absent.h"

FR_ABSENT_BACKEND(fr_cuda_backend, "cuda",
                  "Ferrule was built without the headers of CUDA and cuDNN 9; run scripts/cuda-headers.sh or set "
                  "CUDA_INCLUDE_DIR and CUDNN_INCLUDE_DIR, and build it again");

#include "vendor/absent.h"

FR_ABSENT_BACKEND(fr_opencl_backend, "opencl",
                  "Ferrule was built without OpenCL's headers; install them (opencl-c-headers), and build it again");

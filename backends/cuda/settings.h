// The options that begin with "cuda.".
#ifndef CUDA_SETTINGS_H
#define CUDA_SETTINGS_H

#include "backend/device.h"

typedef struct cuda_settings {
    const char *folders; // see fr_cuda_load; it points into the session's settings
    bool graphs;
    bool start_driver; // if not, a listing of devices only checks the libraries
} cuda_settings;

// Fails on a name or a value that it does not know.
fr_status fr_cuda_read_settings(const ferrule_device *device, cuda_settings *settings);

#endif

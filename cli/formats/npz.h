// NumPy's .npz format: a zip archive of .npy files.
#ifndef FR_CLI_NPZ_H
#define FR_CLI_NPZ_H

#include "formats/file.h"

typedef struct npz_member {
    char *name;         // without ".npy"
    char *decoded_name; // see npz_name_decode
    struct zip *zip;
    uint64_t index, size; // in the archive; and in bytes, once extracted
} npz_member;

typedef struct npz_archive {
    struct zip *zip;
    npz_member *members;
    size_t count;
    bool encoded; // every name is one that npz_name_encode could have given
} npz_archive;

bool npz_recognise(const uint8_t *data, size_t size);
// Lists the arrays. The archive points into `data`, and is closed whether or not this succeeds.
ferrule_status *npz_open(const uint8_t *data, size_t size, npz_archive *archive);
void npz_close(npz_archive *archive);
// `expected` is as for npy_decode.
ferrule_status *npz_decode(const npz_member *member, ferrule_dtype expected, ferrule_value **tensor);

// The names are all different, and come from npz_name_encode.
ferrule_status *npz_write(const char *path, const char *const *names, ferrule_value *const *tensors, size_t count);

#endif

// NumPy's .npy format.
#ifndef FR_CLI_NPY_H
#define FR_CLI_NPY_H

#include "formats/file.h"

#define NPY_MAGIC "\x93NUMPY"

// Takes versions 1 to 3, in either byte order and either axis order. NumPy saves bfloat16 and the other types of
// ml_dtypes as nameless bytes; those are read as `expected`, if it is such a type and has their size.
ferrule_status *npy_decode(const uint8_t *data, size_t size, ferrule_dtype expected, ferrule_value **tensor);

// A file in two parts, so that elements that need no conversion are not copied.
typedef struct npy_file {
    bytes start; // the header, and the elements if they were converted
    span rest;   // the tensor's own elements, if they were not
} npy_file;

// A type that NumPy lacks is written as float32, which holds all its values.
ferrule_status *npy_encode(ferrule_value *tensor, npy_file *file);

#endif

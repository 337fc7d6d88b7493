// The elements of tensors, whatever their type, and conversions between types.
#ifndef FR_CLI_ELEMENTS_H
#define FR_CLI_ELEMENTS_H

#include "formats/error.h"

bool dtype_is_integer(ferrule_dtype dtype); // or bool
bool dtype_is_complex(ferrule_dtype dtype);
// Whether C has the type, so that element_get and element_set take it.
bool dtype_is_plain(ferrule_dtype dtype);

// A long double holds every 64-bit integer exactly. A complex element counts as two.
long double element_get(const ferrule_value *tensor, size_t index);
// Returns false, and stores nothing, if an integer type lacks the value.
bool element_set(ferrule_value *tensor, size_t index, long double value);

ferrule_status *tensor_like(const ferrule_value *tensor, ferrule_dtype dtype, ferrule_value **result);
// The same numbers in a plain type: the tensor itself, or as float32.
ferrule_status *tensor_to_plain(ferrule_value *tensor, ferrule_value **plain);
// Floating-point numbers may be rounded. It is an error if an integer would change, or a finite number be lost.
ferrule_status *tensor_convert(ferrule_value *tensor, ferrule_dtype dtype, ferrule_value **converted);

#endif

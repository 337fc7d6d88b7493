// The elements of tensors, whatever their type, and conversions between types.
#ifndef FR_CLI_ELEMENTS_H
#define FR_CLI_ELEMENTS_H

#include "formats/error.h"

bool dtype_is_integer(ferrule_dtype dtype); // or bool
bool dtype_is_complex(ferrule_dtype dtype);

// These two take any type but strings. A long double holds every 64-bit integer exactly. The real and imaginary parts
// of a complex element have an index each.
long double element_get(const ferrule_value *tensor, size_t index);
// Returns false if an integer type lacks the value, or if it is outside the range of a float type.
bool element_set(ferrule_value *tensor, size_t index, long double value);

// Floats may be rounded. It is an error if an integer would change, a fraction be dropped, or a number overflow.
ferrule_status *tensor_convert(ferrule_value *tensor, ferrule_dtype dtype, ferrule_value **converted);

#endif

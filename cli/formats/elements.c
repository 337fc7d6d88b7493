#include "formats/elements.h"

#include <float.h>
#include <math.h>

#include "graph/element.h"

bool dtype_is_integer(ferrule_dtype dtype) {
    return dtype == FERRULE_BOOL || fr_dtype_is_integer(dtype);
}

bool dtype_is_complex(ferrule_dtype dtype) {
    return dtype == FERRULE_COMPLEX64 || dtype == FERRULE_COMPLEX128;
}

// Views the tensor as a flat list of real numbers, in which a complex element takes two places.
static fr_tensor numbers_of(const ferrule_value *tensor) {
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    if (dtype_is_complex(dtype)) dtype = dtype == FERRULE_COMPLEX64 ? FERRULE_FLOAT32 : FERRULE_FLOAT64;
    return (fr_tensor){.dtype = dtype, .data = ferrule_tensor_data(tensor)};
}

static long double get_number(const fr_tensor *numbers, int64_t index) {
    if (numbers->dtype == FERRULE_UINT64) return (uint64_t)fr_get_int(numbers, index);
    if (numbers->dtype == FERRULE_INT64) return fr_get_int(numbers, index);
    return fr_get_real(numbers, index);
}

// Returns the largest value of a float type of under 8 bits, which is what any larger number saturates to.
static double largest_value(ferrule_dtype dtype) {
    fr_tensor probe = {.dtype = dtype, .data = &(uint8_t){0}};
    fr_set_real(&probe, 0, DBL_MAX);
    return fr_get_real(&probe, 0);
}

static bool set_number(const fr_tensor *numbers, int64_t index, long double value) {
    if (dtype_is_integer(numbers->dtype)) {
        if (!(value >= INT64_MIN && value <= UINT64_MAX)) return false;
        fr_set_int(numbers, index, value < 0 ? (int64_t)value : (int64_t)(uint64_t)value);
        return get_number(numbers, index) == value;
    }
    fr_set_real_unsaturated(numbers, index, (double)value);
    double stored = fr_get_real(numbers, index);
    if (!isfinite(value)) return isnan(value) ? isnan(stored) : stored == value;
    // Floats of 4 and 6 bits have no infinity or NaN to show that they overflowed.
    return isfinite(stored) && (fr_dtype_bits(numbers->dtype) >= 8 || fabsl(value) <= largest_value(numbers->dtype));
}

long double element_get(const ferrule_value *tensor, size_t index) {
    fr_tensor numbers = numbers_of(tensor);
    return get_number(&numbers, (int64_t)index);
}

bool element_set(ferrule_value *tensor, size_t index, long double value) {
    fr_tensor numbers = numbers_of(tensor);
    return set_number(&numbers, (int64_t)index, value);
}

static ferrule_status *convert_elements(const ferrule_value *source, ferrule_value *target) {
    fr_tensor from = numbers_of(source), to = numbers_of(target);
    bool from_integers = dtype_is_integer(from.dtype);
    int64_t count = (int64_t)ferrule_tensor_count(source) * (dtype_is_complex(ferrule_tensor_dtype(source)) ? 2 : 1);
    for (int64_t i = 0; i < count; i++) {
        long double value = get_number(&from, i);
        if (set_number(&to, i, value) && (!from_integers || get_number(&to, i) == value)) continue;
        return bad_input("converting it would change element %zu, since %s has no %.*Lg", (size_t)i,
                         ferrule_dtype_name(ferrule_tensor_dtype(target)), from_integers ? 20 : 9, value);
    }
    return NULL;
}

ferrule_status *tensor_convert(ferrule_value *tensor, ferrule_dtype dtype, ferrule_value **converted) {
    ferrule_dtype source = ferrule_tensor_dtype(tensor);
    if (source == dtype) {
        *converted = ferrule_value_retain(tensor);
        return NULL;
    }
    if (source == FERRULE_STRING || dtype == FERRULE_STRING || dtype_is_complex(source) != dtype_is_complex(dtype))
        return bad_input("there is no conversion between them");
    ferrule_value *result;
    FR_TRY(ferrule_tensor_create(dtype, ferrule_tensor_dims(tensor), ferrule_tensor_rank(tensor), &result));
    ferrule_status *status = convert_elements(tensor, result);
    if (status)
        ferrule_value_release(result);
    else
        *converted = result;
    return status;
}

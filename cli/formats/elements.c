#include "formats/elements.h"

#include <math.h>
#include <stdio.h>

bool dtype_is_integer(ferrule_dtype dtype) {
    switch (dtype) {
    case FERRULE_BOOL:
    case FERRULE_INT2:
    case FERRULE_UINT2:
    case FERRULE_INT4:
    case FERRULE_UINT4:
    case FERRULE_INT8:
    case FERRULE_UINT8:
    case FERRULE_INT16:
    case FERRULE_UINT16:
    case FERRULE_INT32:
    case FERRULE_UINT32:
    case FERRULE_INT64:
    case FERRULE_UINT64: return true;
    default: return false;
    }
}

bool dtype_is_complex(ferrule_dtype dtype) {
    return dtype == FERRULE_COMPLEX64 || dtype == FERRULE_COMPLEX128;
}

bool dtype_is_plain(ferrule_dtype dtype) {
    return dtype > FERRULE_UNDEFINED && dtype <= FERRULE_COMPLEX128 && dtype != FERRULE_STRING &&
           dtype != FERRULE_FLOAT16;
}

long double element_get(const ferrule_value *tensor, size_t index) {
    const void *data = ferrule_tensor_data(tensor);
    switch (ferrule_tensor_dtype(tensor)) {
    case FERRULE_FLOAT32:
    case FERRULE_COMPLEX64: return ((const float *)data)[index];
    case FERRULE_FLOAT64:
    case FERRULE_COMPLEX128: return ((const double *)data)[index];
    case FERRULE_INT8: return ((const int8_t *)data)[index];
    case FERRULE_INT16: return ((const int16_t *)data)[index];
    case FERRULE_INT32: return ((const int32_t *)data)[index];
    case FERRULE_INT64: return ((const int64_t *)data)[index];
    case FERRULE_UINT16: return ((const uint16_t *)data)[index];
    case FERRULE_UINT32: return ((const uint32_t *)data)[index];
    case FERRULE_UINT64: return ((const uint64_t *)data)[index];
    default: return ((const uint8_t *)data)[index];
    }
}

static bool integer_type_has(ferrule_dtype dtype, long double value) {
    bool is_signed =
        dtype == FERRULE_INT8 || dtype == FERRULE_INT16 || dtype == FERRULE_INT32 || dtype == FERRULE_INT64;
    int bits = dtype == FERRULE_BOOL ? 1 : 8 * (int)ferrule_dtype_size(dtype) - is_signed;
    long double limit = 2.0L * (UINT64_C(1) << (bits - 1));
    return value == truncl(value) && value < limit && value >= (is_signed ? -limit : 0);
}

bool element_set(ferrule_value *tensor, size_t index, long double value) {
    void *data = ferrule_tensor_data(tensor);
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    if (dtype_is_integer(dtype) && !integer_type_has(dtype, value)) return false;
    switch (dtype) {
    case FERRULE_FLOAT32:
    case FERRULE_COMPLEX64: ((float *)data)[index] = (float)value; break;
    case FERRULE_FLOAT64:
    case FERRULE_COMPLEX128: ((double *)data)[index] = (double)value; break;
    case FERRULE_INT8: ((int8_t *)data)[index] = (int8_t)value; break;
    case FERRULE_INT16: ((int16_t *)data)[index] = (int16_t)value; break;
    case FERRULE_INT32: ((int32_t *)data)[index] = (int32_t)value; break;
    case FERRULE_INT64: ((int64_t *)data)[index] = (int64_t)value; break;
    case FERRULE_UINT16: ((uint16_t *)data)[index] = (uint16_t)value; break;
    case FERRULE_UINT32: ((uint32_t *)data)[index] = (uint32_t)value; break;
    case FERRULE_UINT64: ((uint64_t *)data)[index] = (uint64_t)value; break;
    default: ((uint8_t *)data)[index] = (uint8_t)value;
    }
    return true;
}

ferrule_status *tensor_like(const ferrule_value *tensor, ferrule_dtype dtype, ferrule_value **result) {
    return ferrule_tensor_create(dtype, ferrule_tensor_dims(tensor), ferrule_tensor_rank(tensor), result);
}

// The types that C lacks are left to the library's Cast operator.
static ferrule_status *cast(ferrule_value *tensor, ferrule_dtype dtype, ferrule_value **result) {
    char description[160];
    snprintf(description, sizeof description,
             "{\"op\": \"Cast\", \"inputs\": [\"%s\"], \"outputs\": 1, \"attributes\": {\"to\": %d}}",
             ferrule_dtype_name(ferrule_tensor_dtype(tensor)), (int)dtype);
    static const char *const settings[][2] = {{"backends", "reference"}, {"device", ""},    {"placement", ""},
                                              {"exclude_ops", ""},       {"cache_dir", ""}, {"batch_split", "off"},
                                              {"compile_mode", "strict"}};
    ferrule_options *options = NULL;
    ferrule_session *session = NULL;
    ferrule_status *status = ferrule_options_create(&options);
    for (size_t i = 0; !status && i < COUNT_OF(settings); i++)
        status = ferrule_options_set(options, settings[i][0], settings[i][1]);
    if (!status) status = ferrule_session_open_operator(NULL, description, options, &session);
    *result = NULL;
    if (!status) status = ferrule_session_run(session, NULL, &tensor, 1, NULL, result, 1);
    ferrule_session_release(session);
    ferrule_options_free(options);
    return status;
}

ferrule_status *tensor_to_plain(ferrule_value *tensor, ferrule_value **plain) {
    if (!dtype_is_plain(ferrule_tensor_dtype(tensor))) return cast(tensor, FERRULE_FLOAT32, plain);
    *plain = ferrule_value_retain(tensor);
    return NULL;
}

static size_t number_count(const ferrule_value *tensor) {
    return ferrule_tensor_count(tensor) * (dtype_is_complex(ferrule_tensor_dtype(tensor)) ? 2 : 1);
}

static ferrule_status *changed_value(const ferrule_value *plain, size_t index, ferrule_dtype dtype) {
    int digits = dtype_is_integer(ferrule_tensor_dtype(plain)) ? 20 : 9;
    return bad_input("converting it would change element %zu, since %s has no %.*Lg", index, ferrule_dtype_name(dtype),
                     digits, element_get(plain, index));
}

static ferrule_status *convert_plain(const ferrule_value *plain, ferrule_dtype dtype, ferrule_value **converted) {
    ferrule_value *result;
    TRY(tensor_like(plain, dtype_is_plain(dtype) ? dtype : FERRULE_FLOAT32, &result));
    ferrule_status *status = NULL;
    for (size_t i = 0, count = number_count(plain); !status && i < count; i++)
        if (!element_set(result, i, element_get(plain, i))) status = changed_value(plain, i, dtype);
    if (!status && dtype_is_plain(dtype))
        *converted = ferrule_value_retain(result);
    else if (!status)
        status = cast(result, dtype, converted);
    ferrule_value_release(result);
    return status;
}

static ferrule_status *check_conversion(const ferrule_value *plain, ferrule_value *converted, bool exact) {
    ferrule_value *back;
    TRY(tensor_to_plain(converted, &back));
    ferrule_status *status = NULL;
    for (size_t i = 0, count = number_count(plain); !status && i < count; i++) {
        long double before = element_get(plain, i), after = element_get(back, i);
        if (exact ? before != after : isfinite(before) && !isfinite(after))
            status = changed_value(plain, i, ferrule_tensor_dtype(converted));
    }
    ferrule_value_release(back);
    return status;
}

ferrule_status *tensor_convert(ferrule_value *tensor, ferrule_dtype dtype, ferrule_value **converted) {
    ferrule_dtype source = ferrule_tensor_dtype(tensor);
    if (source == dtype) {
        *converted = ferrule_value_retain(tensor);
        return NULL;
    }
    if (source == FERRULE_STRING || dtype == FERRULE_STRING || dtype_is_complex(source) != dtype_is_complex(dtype))
        return bad_input("there is no conversion between them");
    ferrule_value *plain, *result = NULL;
    TRY(tensor_to_plain(tensor, &plain));
    ferrule_status *status = convert_plain(plain, dtype, &result);
    if (!status) status = check_conversion(plain, result, dtype_is_integer(source) || dtype_is_integer(dtype));
    ferrule_value_release(plain);
    if (status)
        ferrule_value_release(result);
    else
        *converted = result;
    return status;
}

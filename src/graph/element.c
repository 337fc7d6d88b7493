#include "graph/element.h"

#include <math.h>
#include <string.h>

// A signed float of at most 16 bits. The codes are of magnitudes, without the sign bit.
typedef struct narrow_format {
    int bits, fraction_bits, bias;
    unsigned largest;  // the last finite code; any above it is infinity or NaN
    unsigned infinity; // 0 if there is none
    unsigned nan;      // the code of NaN, which FNUZ types put in place of -0; 0 if there is none
} narrow_format;

static const narrow_format formats[FR_DTYPE_COUNT] = {
    [FERRULE_FLOAT16] = {16, 10, 15, 0x7BFF, 0x7C00, 0x7E00},
    [FERRULE_BFLOAT16] = {16, 7, 127, 0x7F7F, 0x7F80, 0x7FC0},
    [FERRULE_FLOAT8_E4M3FN] = {8, 3, 7, 0x7E, 0, 0x7F},
    [FERRULE_FLOAT8_E4M3FNUZ] = {8, 3, 8, 0x7F, 0, 0x80},
    [FERRULE_FLOAT8_E5M2] = {8, 2, 15, 0x7B, 0x7C, 0x7E},
    [FERRULE_FLOAT8_E5M2FNUZ] = {8, 2, 16, 0x7F, 0, 0x80},
    [FERRULE_FLOAT4_E2M1] = {4, 1, 1, 0x7, 0, 0},
    [FERRULE_FLOAT6_E2M3] = {6, 3, 1, 0x1F, 0, 0},
    [FERRULE_FLOAT6_E3M2] = {6, 2, 3, 0x1F, 0, 0},
};

static double decode(const narrow_format *format, unsigned code) {
    unsigned sign = 1U << (format->bits - 1), magnitude = code & (sign - 1), one = 1U << format->fraction_bits;
    if (code == sign && format->nan == sign) return NAN;
    double value = magnitude == format->infinity ? INFINITY : NAN;
    if (magnitude <= format->largest) {
        int exponent = (int)(magnitude >> format->fraction_bits);
        unsigned significand = exponent ? one + magnitude % one : 2 * magnitude;
        value = ldexp(significand, exponent - format->bias - format->fraction_bits);
    }
    return code & sign ? -value : value;
}

static unsigned encode(const narrow_format *format, double value, bool saturate) {
    unsigned sign_bit = 1U << (format->bits - 1), sign = signbit(value) ? sign_bit : 0;
    if (isnan(value)) return format->nan ? sign | format->nan : sign_bit;

    double code = INFINITY, magnitude = fabs(value);
    if (isfinite(value)) {
        int lowest = 1 - format->bias, exponent = magnitude < ldexp(1, lowest) ? lowest : ilogb(magnitude);
        // A significand that rounds up to the next power of two carries into the exponent.
        code = nearbyint(ldexp(magnitude, format->fraction_bits - exponent)) +
               ((exponent - lowest) << format->fraction_bits);
    }
    if (code > format->largest) {
        if (saturate || !format->nan) return sign | format->largest;
        return sign | (format->infinity ? format->infinity : format->nan);
    }
    return code == 0 && format->nan == sign_bit ? 0 : sign | (unsigned)code;
}

// float8_e8m0 is 2^(code - 127): it has no sign and no zero.
#define E8M0_BIAS 127
#define E8M0_NAN 255

static uint8_t encode_e8m0(double value, bool saturate) {
    if (isnan(value)) return E8M0_NAN;
    if (isinf(value)) return saturate ? E8M0_NAN - 1 : E8M0_NAN;
    if (value == 0) return saturate ? 0 : E8M0_NAN;
    int exponent;
    double fraction = frexp(fabs(value), &exponent);
    int code = exponent - (fraction < 0.75) + E8M0_BIAS;
    if (code >= 0 && code < E8M0_NAN) return (uint8_t)code;
    if (!saturate) return E8M0_NAN;
    return code < 0 ? 0 : E8M0_NAN - 1;
}

static float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

float fr_float16_to_float(uint16_t code) {
    uint32_t magnitude = code & 0x7FFFU;
    float value;
    if (magnitude < 0x400) {
        value = (float)magnitude * 0x1p-24F;
    } else {
        uint32_t rebias = magnitude < 0x7C00 ? 127 - 15 : 255 - 31;
        value = float_of_bits((magnitude << 13) + (rebias << 23));
    }
    return code & 0x8000 ? -value : value;
}

uint16_t fr_float_to_float16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    float magnitude = fabsf(value);
    if (!(magnitude >= 0x1p-14F && magnitude <= 65504))
        return (uint16_t)encode(&formats[FERRULE_FLOAT16], value, false);
    uint32_t rebiased = (bits & 0x7FFFFFFF) - ((127 - 15) << 23);
    return (uint16_t)((bits >> 16 & 0x8000) | (rebiased + 0xFFF + (rebiased >> 13 & 1)) >> 13);
}

// Converts to a 64-bit integer, saturating at the ends of its range. NaN gives 0.
static int64_t truncate_real(double value, bool is_unsigned) {
    if (isnan(value)) return 0;
    if (value < 0x1p63) return value > -0x1p63 ? (int64_t)value : INT64_MIN;
    if (!is_unsigned) return INT64_MAX;
    return (int64_t)(value < 0x1p64 ? (uint64_t)value : UINT64_MAX);
}

static bool is_integral(ferrule_dtype dtype) {
    return dtype == FERRULE_BOOL || fr_dtype_is_integer(dtype);
}

double fr_get_real(const fr_tensor *tensor, int64_t index) {
    const void *data = tensor->data;
    switch (tensor->dtype) {
    case FERRULE_FLOAT32: return ((const float *)data)[index];
    case FERRULE_FLOAT64: return ((const double *)data)[index];
    case FERRULE_FLOAT16: return fr_float16_to_float(((const uint16_t *)data)[index]);
    case FERRULE_BFLOAT16: return float_of_bits((uint32_t)((const uint16_t *)data)[index] << 16);
    case FERRULE_UINT64: return (double)((const uint64_t *)data)[index];
    case FERRULE_FLOAT8_E8M0: {
        int code = ((const uint8_t *)data)[index];
        return code == E8M0_NAN ? NAN : ldexp(1, code - E8M0_BIAS);
    }
    default:
        if (fr_dtype_is_float(tensor->dtype)) return decode(&formats[tensor->dtype], ((const uint8_t *)data)[index]);
        return is_integral(tensor->dtype) ? (double)fr_get_int(tensor, index) : 0;
    }
}

int64_t fr_get_int(const fr_tensor *tensor, int64_t index) {
    const void *data = tensor->data;
    const uint8_t *bytes = data;
    switch (tensor->dtype) {
    case FERRULE_INT64:
    case FERRULE_UINT64: return ((const int64_t *)data)[index];
    case FERRULE_INT32: return ((const int32_t *)data)[index];
    case FERRULE_UINT32: return ((const uint32_t *)data)[index];
    case FERRULE_INT16: return ((const int16_t *)data)[index];
    case FERRULE_UINT16: return ((const uint16_t *)data)[index];
    case FERRULE_INT8: return ((const int8_t *)data)[index];
    case FERRULE_UINT8: return bytes[index];
    case FERRULE_BOOL: return bytes[index] != 0;
    case FERRULE_UINT4: return bytes[index] & 15;
    case FERRULE_INT4: return ((bytes[index] & 15) ^ 8) - 8;
    case FERRULE_UINT2: return bytes[index] & 3;
    case FERRULE_INT2: return ((bytes[index] & 3) ^ 2) - 2;
    default: return fr_dtype_is_float(tensor->dtype) ? truncate_real(fr_get_real(tensor, index), false) : 0;
    }
}

static void set_real(const fr_tensor *tensor, int64_t index, double value, bool saturate) {
    void *data = tensor->data;
    ferrule_dtype dtype = tensor->dtype;
    switch (dtype) {
    case FERRULE_FLOAT32: ((float *)data)[index] = (float)value; break;
    case FERRULE_FLOAT64: ((double *)data)[index] = value; break;
    case FERRULE_FLOAT16:
    case FERRULE_BFLOAT16: ((uint16_t *)data)[index] = (uint16_t)encode(&formats[dtype], value, false); break;
    case FERRULE_FLOAT8_E8M0: ((uint8_t *)data)[index] = encode_e8m0(value, saturate); break;
    case FERRULE_BOOL: ((uint8_t *)data)[index] = value != 0; break;
    default:
        if (fr_dtype_is_float(dtype)) ((uint8_t *)data)[index] = (uint8_t)encode(&formats[dtype], value, saturate);
        if (fr_dtype_is_integer(dtype)) fr_set_int(tensor, index, truncate_real(value, dtype == FERRULE_UINT64));
    }
}

void fr_set_real(const fr_tensor *tensor, int64_t index, double value) {
    set_real(tensor, index, value, true);
}

void fr_set_real_unsaturated(const fr_tensor *tensor, int64_t index, double value) {
    set_real(tensor, index, value, false);
}

void fr_set_int(const fr_tensor *tensor, int64_t index, int64_t value) {
    void *data = tensor->data;
    switch (tensor->dtype) {
    case FERRULE_INT64:
    case FERRULE_UINT64: ((int64_t *)data)[index] = value; break;
    case FERRULE_INT32:
    case FERRULE_UINT32: ((uint32_t *)data)[index] = (uint32_t)value; break;
    case FERRULE_INT16:
    case FERRULE_UINT16: ((uint16_t *)data)[index] = (uint16_t)value; break;
    case FERRULE_INT8:
    case FERRULE_UINT8: ((uint8_t *)data)[index] = (uint8_t)value; break;
    case FERRULE_BOOL: ((uint8_t *)data)[index] = value != 0; break;
    case FERRULE_INT4:
    case FERRULE_UINT4: ((uint8_t *)data)[index] = value & 15; break;
    case FERRULE_INT2:
    case FERRULE_UINT2: ((uint8_t *)data)[index] = value & 3; break;
    case FERRULE_FLOAT32: ((float *)data)[index] = (float)value; break; // one rounding, not two
    default:
        if (fr_dtype_is_float(tensor->dtype)) fr_set_real(tensor, index, (double)value);
    }
}

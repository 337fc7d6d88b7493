// The table of element types. The public functions that read it are in tensor.c, because the command-line tool compiles
// this file too, and must not define them a second time.
#include "graph/tensor.h"

typedef enum family { OTHER, FLOATING, SIGNED, UNSIGNED } family;

typedef struct dtype_info {
    const char *name, *onnx_name;
    int bits;
    family family;
} dtype_info;

static const dtype_info dtypes[FR_DTYPE_COUNT] = {
    [FERRULE_UNDEFINED] = {"undefined", "undefined", 0, OTHER},
    [FERRULE_FLOAT32] = {"float32", "float", 32, FLOATING},
    [FERRULE_UINT8] = {"uint8", "uint8", 8, UNSIGNED},
    [FERRULE_INT8] = {"int8", "int8", 8, SIGNED},
    [FERRULE_UINT16] = {"uint16", "uint16", 16, UNSIGNED},
    [FERRULE_INT16] = {"int16", "int16", 16, SIGNED},
    [FERRULE_INT32] = {"int32", "int32", 32, SIGNED},
    [FERRULE_INT64] = {"int64", "int64", 64, SIGNED},
    [FERRULE_STRING] = {"string", "string", 8 * sizeof(fr_string), OTHER},
    [FERRULE_BOOL] = {"bool", "bool", 8, OTHER},
    [FERRULE_FLOAT16] = {"float16", "float16", 16, FLOATING},
    [FERRULE_FLOAT64] = {"float64", "double", 64, FLOATING},
    [FERRULE_UINT32] = {"uint32", "uint32", 32, UNSIGNED},
    [FERRULE_UINT64] = {"uint64", "uint64", 64, UNSIGNED},
    [FERRULE_COMPLEX64] = {"complex64", "complex64", 64, OTHER},
    [FERRULE_COMPLEX128] = {"complex128", "complex128", 128, OTHER},
    [FERRULE_BFLOAT16] = {"bfloat16", "bfloat16", 16, FLOATING},
    [FERRULE_FLOAT8_E4M3FN] = {"float8_e4m3fn", "float8e4m3fn", 8, FLOATING},
    [FERRULE_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", "float8e4m3fnuz", 8, FLOATING},
    [FERRULE_FLOAT8_E5M2] = {"float8_e5m2", "float8e5m2", 8, FLOATING},
    [FERRULE_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", "float8e5m2fnuz", 8, FLOATING},
    [FERRULE_UINT4] = {"uint4", "uint4", 4, UNSIGNED},
    [FERRULE_INT4] = {"int4", "int4", 4, SIGNED},
    [FERRULE_FLOAT4_E2M1] = {"float4_e2m1fn", "float4e2m1", 4, FLOATING},
    [FERRULE_FLOAT8_E8M0] = {"float8_e8m0fnu", "float8e8m0", 8, FLOATING},
    [FERRULE_UINT2] = {"uint2", "uint2", 2, UNSIGNED},
    [FERRULE_INT2] = {"int2", "int2", 2, SIGNED},
    [FERRULE_FLOAT6_E2M3] = {"float6_e2m3fn", "float6e2m3", 6, FLOATING},
    [FERRULE_FLOAT6_E3M2] = {"float6_e3m2fn", "float6e3m2", 6, FLOATING},
};

static const dtype_info *info_of(ferrule_dtype dtype) {
    return &dtypes[(unsigned)dtype < FR_DTYPE_COUNT ? dtype : FERRULE_UNDEFINED];
}

const char *fr_dtype_numpy_name(ferrule_dtype dtype) {
    return info_of(dtype)->name;
}

const char *fr_dtype_onnx_name(ferrule_dtype dtype) {
    return info_of(dtype)->onnx_name;
}

int fr_dtype_bits(ferrule_dtype dtype) {
    return info_of(dtype)->bits;
}

bool fr_dtype_is_float(ferrule_dtype dtype) {
    return info_of(dtype)->family == FLOATING;
}

bool fr_dtype_is_integer(ferrule_dtype dtype) {
    return info_of(dtype)->family == SIGNED || info_of(dtype)->family == UNSIGNED;
}

bool fr_dtype_is_signed(ferrule_dtype dtype) {
    return info_of(dtype)->family == SIGNED || (fr_dtype_is_float(dtype) && dtype != FERRULE_FLOAT8_E8M0);
}

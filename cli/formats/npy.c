#include "formats/npy.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "formats/elements.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are taken to be little-endian");

#define MAGIC_BYTES 6
#define HEADER_ALIGNMENT 64
#define MAX_NUMBER (INT64_C(1) << 48)

static const char *const type_codes[] = {
    [FERRULE_BOOL] = "b1",      [FERRULE_INT8] = "i1",        [FERRULE_INT16] = "i2",   [FERRULE_INT32] = "i4",
    [FERRULE_INT64] = "i8",     [FERRULE_UINT8] = "u1",       [FERRULE_UINT16] = "u2",  [FERRULE_UINT32] = "u4",
    [FERRULE_UINT64] = "u8",    [FERRULE_FLOAT16] = "f2",     [FERRULE_FLOAT32] = "f4", [FERRULE_FLOAT64] = "f8",
    [FERRULE_COMPLEX64] = "c8", [FERRULE_COMPLEX128] = "c16",
};

typedef struct npy_header {
    char descr[32];
    bool fortran_order;
    size_t rank;
    int64_t dims[MAX_RANK];

    ferrule_dtype dtype;
    size_t item_bytes;
    bool big_endian;
    bool utf32; // of strings; otherwise they are bytes
} npy_header;

// ---- The header is a Python dict: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), } ----

typedef struct scanner {
    const char *at, *end;
} scanner;

static bool accept(scanner *text, const char *token) {
    while (text->at < text->end && isspace((unsigned char)*text->at)) text->at++;
    if (!bytes_start_with((const uint8_t *)text->at, (size_t)(text->end - text->at), token)) return false;
    text->at += strlen(token);
    return true;
}

static bool scan_string(scanner *text, char *string, size_t capacity) {
    if (!accept(text, "'") && !accept(text, "\"")) return false;
    const char *close = memchr(text->at, text->at[-1], (size_t)(text->end - text->at));
    if (!close || (size_t)(close - text->at) >= capacity) return false;
    memcpy(string, text->at, (size_t)(close - text->at));
    string[close - text->at] = 0;
    text->at = close + 1;
    return true;
}

static bool scan_number(scanner *text, int64_t *number) {
    accept(text, "");
    const char *start = text->at;
    for (*number = 0; text->at < text->end && isdigit((unsigned char)*text->at); text->at++) {
        *number = *number * 10 + (*text->at - '0');
        if (*number > MAX_NUMBER) return false;
    }
    return text->at > start;
}

static bool scan_shape(scanner *text, npy_header *header) {
    if (!accept(text, "(")) return false;
    for (header->rank = 0; !accept(text, ")");) {
        if (header->rank == MAX_RANK || !scan_number(text, &header->dims[header->rank++])) return false;
        accept(text, "L"); // as Python 2 wrote
        if (!accept(text, ",")) return accept(text, ")");
    }
    return true;
}

static ferrule_status *parse_header(scanner text, npy_header *header) {
    bool has_descr = false, has_order = false, has_shape = false, ok = accept(&text, "{");
    while (ok && !accept(&text, "}")) {
        char key[16];
        ok = scan_string(&text, key, sizeof key) && accept(&text, ":");
        if (ok && !strcmp(key, "descr")) {
            if (accept(&text, "["))
                return bad_input("it is a structured array; save each field as an array of its own");
            ok = has_descr = scan_string(&text, header->descr, sizeof header->descr);
        } else if (ok && !strcmp(key, "fortran_order")) {
            header->fortran_order = accept(&text, "True");
            ok = has_order = header->fortran_order || accept(&text, "False");
        } else {
            ok = has_shape = ok && !strcmp(key, "shape") && scan_shape(&text, header);
        }
        accept(&text, ",");
    }
    return ok && has_descr && has_order && has_shape ? NULL : bad_input("its .npy header is malformed");
}

static ferrule_status *parse_type(npy_header *header, ferrule_dtype expected) {
    const char *code = header->descr;
    header->big_endian = *code == '>';
    if (*code && strchr("<>|=", *code)) code++;
    if (*code == 'O')
        return bad_input("it holds pickled Python objects; save an array of numbers, or of strings with astype(str)");
    for (size_t dtype = 0; dtype < FR_COUNT_OF(type_codes); dtype++)
        if (type_codes[dtype] && !strcmp(code, type_codes[dtype])) header->dtype = (ferrule_dtype)dtype;
    int64_t width = 0;
    scanner digits = {code + (*code != 0), code + strlen(code)};
    bool has_width = scan_number(&digits, &width) && digits.at == digits.end && width > 0;
    header->utf32 = *code == 'U';
    header->item_bytes = (size_t)width * (header->utf32 ? 4 : 1);
    if (has_width && (*code == 'U' || *code == 'S')) header->dtype = FERRULE_STRING;
    bool nameless = has_width && (*code == 'V' || !strcmp(code, "f1"));
    if (nameless && expected >= FERRULE_BFLOAT16 && ferrule_dtype_size(expected) == header->item_bytes)
        header->dtype = expected;
    return header->dtype ? NULL : bad_input("ONNX has no tensors of NumPy's type '%s'", header->descr);
}

// ---- Reading the elements ----

// Maps an element's row-major index to its index in the file, which may be in Fortran order.
static size_t stored_index(const npy_header *header, size_t index) {
    if (!header->fortran_order) return index;
    size_t stored = 0;
    for (size_t axis = header->rank; axis--;) {
        size_t size = (size_t)header->dims[axis];
        stored = stored * size + index % size;
        index /= size;
    }
    return stored;
}

static void reverse_each(uint8_t *data, size_t size, size_t width) {
    for (uint8_t *word = data; word < data + size; word += width) {
        for (size_t low = 0, high = width - 1; low < high; low++, high--) {
            uint8_t byte = word[low];
            word[low] = word[high];
            word[high] = byte;
        }
    }
}

static void read_numbers(const npy_header *header, const uint8_t *items, ferrule_value *tensor) {
    size_t count = ferrule_tensor_count(tensor), width = header->item_bytes;
    uint8_t *data = ferrule_tensor_data(tensor);
    if (!count) return;
    if (!header->fortran_order) memcpy(data, items, count * width);
    for (size_t i = 0; header->fortran_order && i < count; i++)
        memcpy(data + i * width, items + stored_index(header, i) * width, width);
    if (header->big_endian) reverse_each(data, count * width, dtype_is_complex(header->dtype) ? width / 2 : width);
    ferrule_dtype dtype = header->dtype;
    int bits = ferrule_dtype_bits(dtype);
    for (size_t i = 0; bits < 8 && i < count; i++) data[i] &= (1U << bits) - 1;
    for (size_t i = 0; dtype == FERRULE_BOOL && i < count; i++) data[i] = data[i] != 0;
}

// `text` has room for `item_bytes`, since no character is longer in UTF-8 than in UTF-32.
static ferrule_status *read_string(const npy_header *header, const uint8_t *item, char *text, size_t *length) {
    *length = header->utf32 ? 0 : header->item_bytes;
    memcpy(text, item, *length);
    for (size_t at = 0; header->utf32 && at < header->item_bytes; at += 4) {
        uint32_t character = (uint32_t)load_little_endian(item + at, 4);
        size_t added = fr_utf8_encode(header->big_endian ? __builtin_bswap32(character) : character, text + *length);
        if (!added) return bad_input("one of its strings is not valid Unicode");
        *length += added;
    }
    while (*length && !text[*length - 1]) --*length;
    return NULL;
}

static ferrule_status *read_strings(const npy_header *header, const uint8_t *items, ferrule_value *tensor) {
    size_t count = ferrule_tensor_count(tensor);
    if (!count) return NULL;
    char *text = malloc(header->item_bytes);
    if (!text) return out_of_memory();
    ferrule_status *status = NULL;
    for (size_t i = 0, length; !status && i < count; i++) {
        status = read_string(header, items + stored_index(header, i) * header->item_bytes, text, &length);
        if (!status) status = ferrule_tensor_set_string(tensor, i, text, length);
    }
    free(text);
    return status;
}

static ferrule_status *check_data_size(const npy_header *header, size_t available) {
    size_t needed = header->item_bytes;
    for (size_t axis = 0; axis < header->rank; axis++)
        if (__builtin_mul_overflow(needed, (size_t)header->dims[axis], &needed))
            return bad_input("its shape is impossibly large");
    if (needed > available)
        return bad_input("it is cut short: its shape needs %zu bytes, and there are %zu", needed, available);
    if (needed < available)
        return bad_input("%zu bytes follow its array; save one array to a file, or use numpy.savez",
                         available - needed);
    return NULL;
}

ferrule_status *npy_decode(const uint8_t *data, size_t size, ferrule_dtype expected, ferrule_value **tensor) {
    if (!bytes_start_with(data, size, NPY_MAGIC)) return bad_input("it is not a .npy file");
    if (size < MAGIC_BYTES + 6) return bad_input("it is cut short, in its header");
    int version = data[MAGIC_BYTES];
    if (version < 1 || version > 3) return bad_input("it has .npy version %d, and only 1 to 3 are known", version);
    int length_width = version == 1 ? 2 : 4;
    size_t start = MAGIC_BYTES + 2 + (size_t)length_width;
    size_t end = start + load_little_endian(data + MAGIC_BYTES + 2, length_width);
    if (end > size) return bad_input("it is cut short, in its header");

    npy_header header = {0};
    FR_TRY(parse_header((scanner){(const char *)data + start, (const char *)data + end}, &header));
    FR_TRY(parse_type(&header, expected));
    FR_TRY(check_data_size(&header, size - end));
    ferrule_value *result;
    FR_TRY(ferrule_tensor_create(header.dtype, header.dims, header.rank, &result));
    ferrule_status *status = NULL;
    if (header.dtype == FERRULE_STRING)
        status = read_strings(&header, data + end, result);
    else
        read_numbers(&header, data + end, result);
    if (status)
        ferrule_value_release(result);
    else
        *tensor = result;
    return status;
}

// ---- Writing ----

// Converts one string to UTF-32, and returns its length in characters. With a NULL `utf32`, it only counts them.
static size_t widen_string(const ferrule_value *tensor, size_t index, uint8_t *utf32) {
    size_t length, characters = 0;
    const char *text = ferrule_tensor_string(tensor, index, &length);
    for (size_t at = 0; at < length; characters++) {
        uint32_t character;
        at += fr_utf8_decode(text + at, length - at, &character);
        if (utf32) memcpy(utf32 + 4 * characters, &character, 4);
    }
    return characters;
}

// Allocates the header, then `item_bytes` zeros for each element, and returns where those start.
static uint8_t *start_file(const ferrule_value *tensor, const char *code, size_t item_bytes, bytes *file) {
    char dict[MAX_RANK * 24 + 128];
    int length = sprintf(dict, "{'descr': '<%s', 'fortran_order': False, 'shape': (", code);
    for (size_t axis = 0; axis < ferrule_tensor_rank(tensor) && axis < MAX_RANK; axis++)
        length += sprintf(dict + length, "%" PRId64 ", ", ferrule_tensor_dims(tensor)[axis]);
    length += sprintf(dict + length, "), }");
    size_t start = MAGIC_BYTES + 4;
    size_t end = (start + (size_t)length + HEADER_ALIGNMENT) / HEADER_ALIGNMENT * HEADER_ALIGNMENT;
    if (__builtin_mul_overflow(ferrule_tensor_count(tensor), item_bytes, &file->size)) return NULL;
    file->size += end;
    file->data = calloc(1, file->size);
    if (!file->data) return NULL;
    memcpy(file->data, NPY_MAGIC "\x01", MAGIC_BYTES + 2);
    uint16_t dict_bytes = (uint16_t)(end - start);
    memcpy(file->data + MAGIC_BYTES + 2, &dict_bytes, 2);
    memset(file->data + start, ' ', dict_bytes);
    memcpy(file->data + start, dict, (size_t)length);
    file->data[end - 1] = '\n';
    return file->data + end;
}

static ferrule_status *encode_strings(const ferrule_value *tensor, bytes *file) {
    size_t count = ferrule_tensor_count(tensor), width = 1;
    for (size_t i = 0; i < count; i++) {
        size_t characters = widen_string(tensor, i, NULL);
        if (characters > width) width = characters;
    }
    char code[24];
    snprintf(code, sizeof code, "U%zu", width);
    uint8_t *items = start_file(tensor, code, 4 * width, file);
    if (!items) return out_of_memory();
    for (size_t i = 0; i < count; i++) widen_string(tensor, i, items + i * 4 * width);
    return NULL;
}

ferrule_status *npy_encode(ferrule_value *tensor, npy_file *file) {
    *file = (npy_file){0};
    ferrule_dtype dtype = ferrule_tensor_dtype(tensor);
    size_t count = ferrule_tensor_count(tensor);
    if (dtype == FERRULE_STRING) return encode_strings(tensor, &file->start);
    if (dtype < FR_COUNT_OF(type_codes)) {
        file->rest = (span){ferrule_tensor_data(tensor), count * ferrule_dtype_size(dtype)};
        return start_file(tensor, type_codes[dtype], 0, &file->start) ? NULL : out_of_memory();
    }
    ferrule_value *floats;
    FR_TRY(tensor_convert(tensor, FERRULE_FLOAT32, &floats));
    uint8_t *items = start_file(floats, type_codes[FERRULE_FLOAT32], sizeof(float), &file->start);
    if (items && count) memcpy(items, ferrule_tensor_data(floats), count * sizeof(float));
    ferrule_value_release(floats);
    return items ? NULL : out_of_memory();
}

// Elements, shapes and values.
#include <math.h>

#include "graph/element.h"
#include "graph/map_rows.h"
#include "support/check.h"

static double decoded(ferrule_dtype dtype, uint16_t code) {
    return fr_get_real(&(fr_tensor){dtype, .data = &code}, 0);
}

static unsigned encoded(ferrule_dtype dtype, double value) {
    uint16_t code = 0;
    fr_set_real(&(fr_tensor){dtype, .data = &code}, 0, value);
    return code;
}

// The smallest and largest magnitudes are those in each format's specification.
static const struct narrow_float {
    ferrule_dtype dtype;
    unsigned last_code;
    double smallest, largest, overflow;
} narrow_floats[] = {
    {FERRULE_FLOAT16, 0x7BFF, 0x1p-24, 65504, INFINITY},
    {FERRULE_BFLOAT16, 0x7F7F, 0x1p-133, 0x1.FEp127, INFINITY},
    {FERRULE_FLOAT8_E4M3FN, 0x7E, 0x1p-9, 448, NAN},
    {FERRULE_FLOAT8_E4M3FNUZ, 0x7F, 0x1p-10, 240, NAN},
    {FERRULE_FLOAT8_E5M2, 0x7B, 0x1p-16, 57344, INFINITY},
    {FERRULE_FLOAT8_E5M2FNUZ, 0x7F, 0x1p-17, 57344, NAN},
    {FERRULE_FLOAT4_E2M1, 0x7, 0.5, 6, 6},
    {FERRULE_FLOAT6_E2M3, 0x1F, 0.125, 7.5, 7.5},
    {FERRULE_FLOAT6_E3M2, 0x1F, 0.0625, 28, 28},
};

static void narrow_floats_round_to_nearest_even(void **state) {
    (void)state;
    for (size_t i = 0; i < FR_COUNT_OF(narrow_floats); i++) {
        const struct narrow_float *format = &narrow_floats[i];
        ferrule_dtype dtype = format->dtype;
        assert_true(decoded(dtype, 1) == format->smallest && decoded(dtype, format->last_code) == format->largest);
        for (unsigned code = 0; code < format->last_code; code++) {
            double value = decoded(dtype, code), middle = (value + decoded(dtype, code + 1)) / 2;
            assert_int_equal(encoded(dtype, value), code);
            assert_int_equal(encoded(dtype, nextafter(middle, 0)), code);
            assert_int_equal(encoded(dtype, middle), code + code % 2);
            assert_int_equal(encoded(dtype, nextafter(middle, INFINITY)), code + 1);
            assert_true(decoded(dtype, encoded(dtype, -value)) == -value);
            if (dtype == FERRULE_FLOAT16)
                assert_int_equal(fr_float_to_float16((float)-middle), 0x8000 + code + code % 2);
        }
    }
}

static void narrow_floats_overflow_as_specified(void **state) {
    (void)state;
    for (size_t i = 0; i < FR_COUNT_OF(narrow_floats); i++) {
        const struct narrow_float *format = &narrow_floats[i];
        ferrule_dtype dtype = format->dtype;
        fr_tensor one = {dtype, .data = &(uint16_t){0}};
        fr_set_real_unsaturated(&one, 0, -1e300);
        assert_true(isnan(format->overflow) ? isnan(fr_get_real(&one, 0)) : fr_get_real(&one, 0) == -format->overflow);
        assert_true(decoded(dtype, encoded(dtype, INFINITY)) ==
                    (fr_dtype_bits(dtype) <= 8 ? format->largest : INFINITY));
        assert_true(fr_dtype_bits(dtype) < 8 || isnan(decoded(dtype, encoded(dtype, NAN))));
    }
    assert_int_equal(encoded(FERRULE_FLOAT8_E8M0, 1.49), 127);
    assert_int_equal(encoded(FERRULE_FLOAT8_E8M0, 1.5), 128);
    assert_true(decoded(FERRULE_FLOAT8_E8M0, 0) == 0x1p-127 && isnan(decoded(FERRULE_FLOAT8_E8M0, 255)));
}

static void integers_truncate_and_keep_their_low_bits(void **state) {
    (void)state;
    assert_int_equal(encoded(FERRULE_INT4, -3.9), 13);
    assert_true(decoded(FERRULE_INT4, 13) == -3 && decoded(FERRULE_INT2, 2) == -2 && decoded(FERRULE_UINT4, 13) == 13);
    assert_int_equal(encoded(FERRULE_UINT8, 258), 2);
    assert_int_equal(encoded(FERRULE_INT16, NAN), 0);
    assert_int_equal(encoded(FERRULE_BOOL, 0.25), 1);
    fr_tensor wide = {FERRULE_UINT64, .data = &(uint64_t){0}};
    fr_set_real(&wide, 0, 0x1.8p63);
    assert_true(fr_get_real(&wide, 0) == 0x1.8p63);
}

static void shapes_broadcast_and_have_limits(void **state) {
    (void)state;
    fr_shape a = {3, {2, 1, 0}}, b = {2, {5, 1}};
    int64_t strides[FR_MAX_RANK];
    assert_ok(fr_shape_broadcast(&a, &b, &a));
    assert_string_equal(fr_shape_text(&a).chars, "[2, 5, 0]");
    fr_broadcast_strides(&b, &a, strides);
    assert_memory_equal(strides, ((int64_t[]){0, 1, 0}), 3 * sizeof(int64_t));
    assert_fails(fr_shape_broadcast(&a, &(fr_shape){1, {2}}, &b), FERRULE_INVALID_ARGUMENT, "[2, 5, 0] and [2]");
    assert_fails(fr_shape_check(&(fr_shape){3, {0, INT64_MAX, 4}}), FERRULE_LIMIT_EXCEEDED, "2^40");
    assert_fails(fr_shape_check(&(fr_shape){1, {-2}}), FERRULE_INVALID_ARGUMENT, "negative");
}

static void count_release(void *count) {
    ++*(int *)count;
}

static void wrapped_memory_is_released_once_and_last(void **state) {
    (void)state;
    float data[3] = {1, 2, 3};
    int64_t size = 3;
    int releases = 0;
    ferrule_value *tensor, *sequence, *copy;
    assert_fails(ferrule_tensor_wrap(FERRULE_FLOAT32, &size, 1, data, 11, count_release, &releases, &tensor),
                 FERRULE_INVALID_ARGUMENT, "needs 12 bytes, but got 11");
    assert_fails(ferrule_tensor_wrap(FERRULE_FLOAT32, NULL, 0, (char *)data + 1, 4, count_release, &releases, &tensor),
                 FERRULE_INVALID_ARGUMENT, "aligned");
    assert_ok(ferrule_tensor_wrap(FERRULE_FLOAT32, &size, 1, data, 12, count_release, &releases, &tensor));
    assert_ok(ferrule_sequence_create((ferrule_value *[]){tensor, tensor}, 2, &sequence));
    ferrule_value_release(tensor);
    assert_ok(fr_value_copy(sequence, &copy));
    assert_int_equal(releases, 0);
    ferrule_value_release(sequence);
    assert_int_equal(releases, 1);
    data[2] = 0;
    assert_true(((float *)ferrule_tensor_data(ferrule_value_item(copy, 1)))[2] == 3);
    ferrule_value_release(copy);
}

static void strings_are_owned(void **state) {
    (void)state;
    ferrule_value *tensor, *copy;
    size_t length;
    assert_ok(ferrule_tensor_create(FERRULE_STRING, &(int64_t){2}, 1, &tensor));
    assert_ok(ferrule_tensor_set_string(tensor, 1, "a\0bc", 3));
    assert_fails(ferrule_tensor_set_string(tensor, 2, "", 0), FERRULE_INVALID_ARGUMENT, "element 2");
    assert_ok(fr_value_copy(tensor, &copy));
    ferrule_value_release(tensor);
    assert_string_equal(ferrule_tensor_string(copy, 0, NULL), "");
    assert_memory_equal(ferrule_tensor_string(copy, 1, &length), "a\0b", 4);
    assert_int_equal(length, 3);
    assert_null(ferrule_tensor_data(copy));
    ferrule_value_release(copy);
}

static void a_part_of_a_sequence_of_maps_outlives_it(void **state) {
    (void)state;
    ferrule_value *sequence, *copy;
    float *scores;
    fr_string labels[] = {{"no", 2}, {"yes", 3}};
    assert_ok(fr_map_rows_create(&(fr_tensor){FERRULE_STRING, {1, {2}}, labels}, 3, &scores, &sequence));
    for (int i = 0; i < 6; i++) scores[i] = (float)i;
    assert_int_equal(ferrule_value_kind(sequence), FERRULE_SEQUENCE);
    assert_int_equal(ferrule_value_item_count(sequence), 3);
    assert_ok(fr_value_copy(sequence, &copy));
    ferrule_value *map = ferrule_value_retain(ferrule_value_item(sequence, 2));
    ferrule_value_release(sequence);

    assert_int_equal(ferrule_value_kind(map), FERRULE_MAP);
    ferrule_value *keys = ferrule_value_retain(ferrule_value_item(map, 0));
    ferrule_value *values = ferrule_value_retain(ferrule_value_item(map, 1));
    ferrule_value_release(map);
    assert_int_equal(ferrule_tensor_count(values), 2);
    assert_memory_equal(ferrule_tensor_data(values), ((float[]){4, 5}), 2 * sizeof(float));
    ferrule_value_release(values);
    assert_string_equal(ferrule_tensor_string(keys, 1, NULL), "yes");
    ferrule_value_release(keys);

    values = ferrule_value_item(ferrule_value_item(copy, 1), 1);
    assert_memory_equal(ferrule_tensor_data(values), ((float[]){2, 3}), 2 * sizeof(float));
    ferrule_value_release(copy);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(narrow_floats_round_to_nearest_even),
        cmocka_unit_test(narrow_floats_overflow_as_specified),
        cmocka_unit_test(integers_truncate_and_keep_their_low_bits),
        cmocka_unit_test(shapes_broadcast_and_have_limits),
        cmocka_unit_test(wrapped_memory_is_released_once_and_last),
        cmocka_unit_test(strings_are_owned),
        cmocka_unit_test(a_part_of_a_sequence_of_maps_outlives_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

// The cpu backend's choice of kernels and block sizes, for given processors.
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "cpu/options.h"
#include "cpu/target.h"

#define AVX512 (CPU_HAS_AVX2 | CPU_HAS_AVX512)
#define VNNI (AVX512 | CPU_HAS_AVX512_VNNI)
#define ANY_BYTES (CPU_U8_S8 | CPU_U8_S8_SAFE_PAIRS | CPU_U16_S8)

typedef struct example {
    cpu_processor processor;
    const char *isa, *tuning;
    int float_rows, float_columns, byte_columns;
    cpu_gemm_types for_bytes; // the fastest of ANY_BYTES
    bool has_float16;
} example;

static const example examples[] = {
    {{0}, "portable", "generic", 4, 12, 8, CPU_U16_S8, false},
#if defined(__x86_64__)
    {{0, 0x1a}, "portable", "generic", 4, 12, 8, CPU_U16_S8, false},
    {{CPU_HAS_AVX2}, "avx2", "generic", 4, 24, 16, CPU_U8_S8_SAFE_PAIRS, true},
    {{CPU_HAS_AVX2, 0x17}, "avx2", "generic", 4, 24, 16, CPU_U8_S8_SAFE_PAIRS, true},
    {{CPU_HAS_AVX2, 0x19}, "avx2", "zen3", 4, 24, 16, CPU_U8_S8_SAFE_PAIRS, true},
    {{CPU_HAS_AVX2 | CPU_HAS_AVX512_VNNI, 0x1a}, "avx2", "zen3", 4, 24, 16, CPU_U8_S8_SAFE_PAIRS, true},
    {{CPU_HAS_AVX2 | CPU_HAS_AVX_VNNI}, "avx2", "generic", 4, 24, 16, CPU_U8_S8, true},
    {{AVX512}, "avx512", "generic avx512", 6, 64, 64, CPU_U8_S8_SAFE_PAIRS, true},
    {{VNNI}, "avx512", "generic avx512", 6, 64, 64, CPU_U8_S8, true},
    {{VNNI, 0x19}, "avx512", "zen4", 6, 64, 64, CPU_U8_S8, true},
    {{VNNI, 0x1a}, "avx512", "zen4", 6, 64, 64, CPU_U8_S8, true},
#elif defined(__aarch64__)
    {{CPU_HAS_NEON}, "neon", "generic", 6, 16, 16, CPU_U16_S8, true},
    {{CPU_HAS_NEON | CPU_HAS_NEON_DOT}, "neon", "generic", 6, 16, 16, CPU_U8_S8, true},
#endif
};

static void each_processor_gets_its_kernels_and_tuning(void **state) {
    (void)state;
    for (const example *e = examples; e < examples + FR_COUNT_OF(examples); e++) {
        cpu_target target = fr_cpu_target_for(e->processor);
        const cpu_microkernel *floats = fr_cpu_find_microkernel(e->processor.features, CPU_F32_F32);
        const cpu_microkernel *bytes = fr_cpu_find_microkernel(e->processor.features, ANY_BYTES);
        assert_string_equal(target.isa.name, e->isa);
        assert_string_equal(target.tuning->name, e->tuning);
        assert_int_equal(floats->tile_rows, e->float_rows);
        assert_int_equal(floats->tile_vectors * target.isa.lanes, e->float_columns);
        assert_int_equal(bytes->tile_vectors * target.isa.lanes, e->byte_columns);
        assert_int_equal(bytes->types, e->for_bytes);
        assert_int_equal(fr_cpu_find_microkernel(e->processor.features, CPU_F32_F16) != NULL, e->has_float16);
    }
}

static int vectors_for(cpu_features features, unsigned types) {
    return fr_cpu_find_microkernel(features, types)->tile_vectors;
}

static void kernels_that_share_panels_agree_on_their_width(void **state) {
    (void)state;
    for (size_t i = 0; i < FR_COUNT_OF(examples); i++) {
        cpu_features features = examples[i].processor.features;
        assert_int_equal(vectors_for(features, CPU_F32_LOWBIT), vectors_for(features, CPU_F32_F32));
        assert_int_equal(vectors_for(features, CPU_U8_S8 | CPU_U8_S8_SAFE_PAIRS), vectors_for(features, CPU_U8_S8));
        assert_int_equal(vectors_for(features, CPU_U8_S8 | CPU_U16_S8), vectors_for(features, CPU_U8_S8));
        assert_in_range(vectors_for(features, CPU_F32_F32), 1, CPU_MAX_PANEL_VECTORS);
    }
}

static void low_bit_kernels_use_a_dot_product_if_there_is_one(void **state) {
    (void)state;
#if defined(__x86_64__)
    const cpu_features pairs[][2] = {{CPU_HAS_AVX2, CPU_HAS_AVX_VNNI}, {AVX512, CPU_HAS_AVX512_VNNI}};
#else
    const cpu_features pairs[][2] = {{CPU_HAS_NEON, CPU_HAS_NEON_DOT}};
#endif
    for (size_t i = 0; i < FR_COUNT_OF(pairs); i++) {
        cpu_features plain = pairs[i][0], with_dot = plain | pairs[i][1];
        assert_int_equal(fr_cpu_find_microkernel(plain, CPU_S8_LOWBIT)->needs & ~plain, 0);
        assert_true(fr_cpu_find_microkernel(with_dot, CPU_S8_LOWBIT)->needs & pairs[i][1]);
    }
}

// A block may be rounded up to whole tiles of 4 or 6 rows.
static void blocks_fit_the_arrays_that_hold_them(void **state) {
    (void)state;
    enum { ROUNDING = 12 };
    for (size_t i = 0; i < FR_COUNT_OF(examples); i++) {
        const cpu_blocking *b = fr_cpu_target_for(examples[i].processor).blocking;
        const int64_t rows[] = {b->gemm.rows, b->gemm.resident_rows, b->integer.rows, b->conv.group_rows,
                                b->clipped.rows};
        for (size_t k = 0; k < FR_COUNT_OF(rows); k++) assert_in_range(rows[k], 1, CPU_MAX_BLOCK_ROWS - ROUNDING);
        assert_in_range(b->winograd_1d.tiles, 1, CPU_MAX_BLOCK_TILES);
    }
}

// A member that a family's initialiser leaves out would be 0, and most are divisors.
static void no_block_size_is_left_out(void **state) {
    (void)state;
    for (size_t i = 0; i < FR_COUNT_OF(examples); i++) {
        int64_t members[sizeof(cpu_blocking) / sizeof(int64_t)];
        memcpy(members, fr_cpu_target_for(examples[i].processor).blocking, sizeof members);
        for (size_t k = 0; k < FR_COUNT_OF(members); k++) assert_true(members[k] > 0);
    }
}

// The table chooses one way for a machine, so this runs both. Small whole numbers sum exactly in any order.
static void a_gemv_is_right_whether_or_not_it_splits_k(void **state) {
    (void)state;
    enum { M = 2, K = 23, N = 3 };
    float a[M][K], b[K][CPU_MAX_LANES], expected[M][N] = {0};
    for (int k = 0; k < K; k++) {
        for (int n = 0; n < CPU_MAX_LANES; n++) b[k][n] = (float)((k * k + n) % 11);
        for (int m = 0; m < M; m++) a[m][k] = (float)(k - 7 * m);
        for (int i = 0; i < M * N; i++) expected[i / N][i % N] += a[i / N][k] * b[k][i % N];
    }
    cpu_features features = fr_cpu_target(&(fr_settings){0}).processor.features;
    for (int rows = 1; rows <= M; rows++) {
        for (int splits = 0; splits < 2; splits++) {
            float c[M][N];
            fr_cpu_find_microkernel(features, CPU_F32_F32)
                ->gemm(&(cpu_gemm){.M = rows,
                                   .N = N,
                                   .K = K,
                                   .a = a[0],
                                   .a_stride = K,
                                   .b = b,
                                   .b_stride = CPU_MAX_LANES,
                                   .c = c[0],
                                   .c_stride = N,
                                   .gemv_splits_k = splits});
            assert_memory_equal(c, expected, rows * sizeof *c);
        }
    }
}

static void other_features_mean_other_prepared_weights(void **state) {
    (void)state;
    fr_key with_vnni = fr_cpu_target_for((cpu_processor){VNNI}).layout_key;
    assert_true(fr_key_equal(with_vnni, fr_cpu_target_for((cpu_processor){VNNI, .l2_bytes = 1 << 20}).layout_key));
    assert_false(fr_key_equal(with_vnni, fr_cpu_target_for((cpu_processor){AVX512}).layout_key));
}

static cpu_features allowed(int isa, bool vnni) {
    fr_option_value values[] = {{&fr_cpu_isa_option, isa}, {&fr_cpu_vnni_option, vnni}};
    return fr_cpu_allowed_features(&(fr_settings){.backend_options = {.items = values, .count = FR_COUNT_OF(values)}});
}

static void options_take_features_away(void **state) {
    (void)state;
    assert_int_equal(allowed(CPU_ISA_BEST, true) & VNNI, VNNI);
    assert_int_equal(allowed(CPU_ISA_BEST, false) & VNNI, AVX512);
    assert_int_equal(allowed(CPU_ISA_AVX2, true) & VNNI, CPU_HAS_AVX2);
    assert_int_equal(allowed(CPU_ISA_AVX2, false), CPU_HAS_AVX2 | CPU_HAS_NEON);
    assert_int_equal(allowed(CPU_ISA_NEON, true), CPU_HAS_NEON | CPU_HAS_NEON_DOT);
    assert_int_equal(allowed(CPU_ISA_PORTABLE, true), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_processor_gets_its_kernels_and_tuning),
        cmocka_unit_test(kernels_that_share_panels_agree_on_their_width),
        cmocka_unit_test(low_bit_kernels_use_a_dot_product_if_there_is_one),
        cmocka_unit_test(blocks_fit_the_arrays_that_hold_them),
        cmocka_unit_test(no_block_size_is_left_out),
        cmocka_unit_test(a_gemv_is_right_whether_or_not_it_splits_k),
        cmocka_unit_test(other_features_mean_other_prepared_weights),
        cmocka_unit_test(options_take_features_away),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

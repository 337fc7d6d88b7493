#include "cpu/tuning.h"

#define ZEN3_FAMILY 0x19 // Zen 4 has the same number, and Zen 5 the next

// Tuned on Zen 3 with AVX2, and on Zen 4 and 5 with AVX-512. Sizes that follow L2 are worked out from its real size.
static const cpu_blocking zen = {
    .work_per_thread = 24000,
    .elementwise_l1_bytes = 20 << 10,
    .copy_tile_elements = 8192,
    .gemm = {.rows = 264,
             .resident_rows = 96,
             .resident_floats = 8192,
             .task_columns = 64,
             .l2_parts = 5,
             .cost_per_thread = 600000,
             .weight_cost = 6,
             .batched_rows = 192,
             .batched_k = 256,
             .attention_rows = 48},
    .integer = {.rows = 132, .widen_from_rows = 6, .widen_from_columns = 64, .vectors_per_outlier = 3},
    .lowbit = {.gemv_rows = 3, .expanded_k = 256},
    .conv = {.weight_cost = 16,
             .group_rows = 48,
             .clipped_rows = 96,
             .clipped_k = 512,
             .clipped_find_cost = 1000,
             .clipped_add_cost = 16,
             .transposed_pixels = 192},
    .winograd = {.tiles = 30, .transform_cost = 12},
    .winograd_1d = {.tiles = 24, .transform_cost = 5},
    .winograd_part_cost = 600,
    .winograd_chunk_k = 384,
};

// The first row that fits is taken. Splitting a GEMV's K is faster on Zen 3, but on Zen 4 it can take twice as long
// while other cores keep the memory busy. The generic rows have not been measured: they borrow from the nearest Zen.
// clang-format off
static const cpu_tuning tunings[] = {
    // name             least family  needs           blocking  gemv_splits_k
    {"zen4",            ZEN3_FAMILY,  CPU_HAS_AVX512, &zen,     false},
    {"zen3",            ZEN3_FAMILY,  CPU_HAS_AVX2,   &zen,     true},
    {"generic avx512",  0,            CPU_HAS_AVX512, &zen,     false},
    {"generic",         0,            0,              &zen,     true},
};
// clang-format on

const cpu_tuning *fr_cpu_find_tuning(const cpu_processor *processor) {
    const cpu_tuning *row = tunings;
    while (processor->amd_family < row->least_amd_family || !cpu_has_all(processor->features, row->needs)) row++;
    return row;
}

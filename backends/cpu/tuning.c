#include "cpu/tuning.h"

#define ZEN3_FAMILY 0x19 // Zen 4 has the same number, and Zen 5 the next

// Tuned on Zen 3 with AVX2, and on Zen 4 and 5 with AVX-512. Sizes that follow L2 are worked out from its real size.
// clang-format off
static const cpu_blocking zen = {
    .threads = {.min_work = 24000, .tasks = 4},
    .weight_piece_elements = 64 << 10,
    .gemm = {.rows = 264, .resident_l2_parts = 4, .resident_floats = 8192, .resident_rows = 96, .k_block_l2_parts = 5,
             .task_columns = 64, .task_tiles = 3, .tasks_per_thread = 8, .cost_per_thread = 600000, .weight_cost = 6},
    .gemm_winograd = {.min_rows = 7, .min_k = 96, .min_columns = 128, .min_f16_rows = 32, .k = 384,
                      .rows_l2_parts = 3, .thread_rows = 80},
    .strassen = {.min_rows = 64, .min_k = 256, .min_columns = 240, .rows = 136, .k = 768},
    .scaled = {.rows_l2_parts = 3, .rows = 132, .resident_l2_parts = 3, .resident_bytes = 16 << 10, .resident_rows = 30,
               .k_slice_l2_parts = 5, .thread_rows = 60, .min_k = 32, .min_columns = 48, .min_weights = 8192,
               .memory_bound_rows = 2,
               .min_int8_k = 96, .min_int8_columns = 48, .min_recurrent_weights = 16 << 10},
    .batched = {.rows = 192, .k = 256, .packing_cost = 16, .in_place_tiles = 2, .scaled_rows = 256, .scaled_k = 32, .scaled_columns = 128},
    .attention = {.few_rows = 12, .few_packed_rows = 4, .min_panel_rows = 48, .tasks_per_thread = 8, .read_cost = 32,
                  .panel_cost = 2000, .int16_overhead = 22, .int16_overhead_beside_bf16 = 200, .min_bf16_rows = 16},
    .integer = {.rows = 204, .widen_from_rows = 6, .widen_from_columns = 64,
                .vectors_per_outlier = 3, .quad_outlier_parts = 3, .overhead_words = 16,
                .rescaled_rows = 48, .depthwise_rows = 28, .depthwise_bytes = 16 << 10},
    .integer_winograd = {.tiles = 30, .resident_tiles = 12, .transform_cost = 5, .weight_cost = 0.55},
    .lowbit = {.gemv_tiles = 2, .expanded_k = 256, .rows = 72, .min_rows = 24, .min_tasks = 4, .max_tasks = 32,
               .cost_per_thread = 600000, .weight_cost = 6},
    .sparse = {.max_density = 0.85, .max_density_beside_winograd = 0.66, .cost = 0.6, .l1_share = 0.75,
               .rows = 264, .min_rows = 24, .min_k = 32, .min_vectors = 4},
    .sparse_int16 = {.max_density = 0.78, .max_density_with_vnni = 0.62, .cost = 0.8, .rows = 102, .min_k = 96,
                     .min_vectors = 8},
    .conv = {.weight_cost = 16, .inner_product_cost = 0.85, .group_rows = 48, .depthwise_pixels = 224, .depthwise_rows = 7},
    .scaled_conv = {.pair_word_cost = 1.02, .winograd_word_cost = 0.8, .block_cost = 10, .element_cost = 5,
                    .header_cost = 800, .gather_cost = 150, .window_rows = 30, .tiles = 60, .transform_cost = 12,
                    .set_word_cost = 1.45, .rotation_cost = 14},
    .planar = {.max_channels = 4, .rows = 4},
    .narrow = {.min_width = 16, .min_grouped_width = 48, .max_row_results = 4, .max_row_channels = 7,
               .band_floats = 4096, .max_band_floats = 64 << 10, .band_pixels = 1024},
    .clipped = {.margin = 0.85, .rows = 96, .k = 512, .find_cost = 1000, .add_cost = 16},
    .prologue = {.floats = 6144, .min_rows = 24, .tall_rows = 132, .thread_rows = 48},
    .expansion = {.min_pixels = 36, .slice_channels = 48, .band_l2_parts = 4, .max_waste = 0.2},
    .transposed = {.band_pixels = 192, .band_l2_parts = 4, .piece_floats = 4096, .piece_strides = 8},
    .winograd = {.margin = 0.9, .tiles = 30, .transform_cost = 12, .min_gemm_tiles = 2, .streamed_weights = 32768,
                 .repair_pixels = 48},
    .winograd_1d = {.tiles = 24, .transform_cost = 5, .part_cost = 600, .chunk_k = 384, .overhead = 1.2},
    .elementwise = {.l1_bytes = 20 << 10, .min_block = 256, .max_block_bytes = 8192, .long_row_bytes = 512},
    .copy = {.tile_elements = 8192, .transposed_rows = 64, .min_plane = 256, .min_transposed_plane = 48},
    .typed = {.rows = 132, .k = 256, .columns = 256, .tile_cost = 32768, .in_place_bytes = 16 << 10, .streams = 16,
              .small_side = 8, .thin_rows = 256},
    .reduce = {.tile_elements = 8192, .min_tasks = 32},
    .pool = {.row_floats = 4096, .row_windows = 4},
    .slice_tile_elements = 2048,
    .resize_tile_elements = 4096,
};

// The first row that fits is taken. Splitting a GEMV's K is faster on Zen 3, but on Zen 4 it can take twice as long
// while other cores keep the memory busy. The generic rows have not been measured: they borrow from the nearest Zen.
static const cpu_tuning tunings[] = {
    // name             min family    needs           blocking  gemv_splits_k  has_separate_adders
    {"zen4",            ZEN3_FAMILY,  CPU_HAS_AVX512, &zen,     false,         true},
    {"zen3",            ZEN3_FAMILY,  CPU_HAS_AVX2,   &zen,     true,          true},
    {"generic avx512",  0,            CPU_HAS_AVX512, &zen,     false,         false},
    {"generic",         0,            0,              &zen,     true,          false},
};
// clang-format on

const cpu_tuning *fr_cpu_find_tuning(const cpu_processor *processor) {
    const cpu_tuning *row = tunings;
    while (processor->amd_family < row->min_amd_family || !cpu_has_all(processor->features, row->needs)) row++;
    return row;
}

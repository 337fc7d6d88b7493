// Block sizes and thresholds that depend on the processor. The table, with a row for each family, is in tuning.c.
// A constant that follows from an algorithm stays beside that algorithm.
#ifndef CPU_TUNING_H
#define CPU_TUNING_H

#include "cpu/processor.h"

// No `_rows` or `_tiles` below is larger, so arrays of these lengths can be on the stack.
#define CPU_MAX_BLOCK_ROWS 384
#define CPU_MAX_BLOCK_TILES 64

// Costs are in multiply-adds.
typedef struct cpu_blocking {
    int64_t work_per_thread;      // the least work that repays waking a thread, in fr_cpu_parallel's units
    int64_t elementwise_l1_bytes; // what an element-wise program's registers may take of L1
    int64_t copy_tile_elements;
    struct {
        int64_t rows;                    // of a block of A, where B does not stay in L2
        int64_t resident_rows;           // the fewest where it does,
        int64_t resident_floats;         // and the size of A's block that is aimed at then
        int64_t task_columns;            // the fewest that a task covers, to repay bringing its rows of A into L2
        int64_t l2_parts;                // a block of a panel takes one of this many parts of L2
        int64_t cost_per_thread;         // the least that repays waking a thread
        int64_t weight_cost;             // of fetching one weight
        int64_t batched_rows, batched_k; // the block of a GEMM whose B is packed as it goes
        int64_t attention_rows;          // queries whose scores are held at once
    } gemm;
    struct {
        int64_t rows;
        int64_t widen_from_rows, widen_from_columns; // from this size on, A is widened once and not for each panel
        int64_t vectors_per_outlier; // with more outliers than one to this many vectors, a panel is not for safe pairs
    } integer;
    struct {
        int64_t gemv_rows;  // up to this many rows read the weights as they are stored
        int64_t expanded_k; // more rows share a block of this length, expanded to float32
    } lowbit;
    struct {
        int64_t weight_cost; // of fetching one weight from memory
        int64_t group_rows;  // pixels for which a task computes every group, while their inputs are in the cache
        int64_t clipped_rows, clipped_k;
        int64_t clipped_find_cost, clipped_add_cost; // of finding where a tap reads, and of adding up one of its sums
        int64_t transposed_pixels;                   // the fewest in a band that repay reading the filter
    } conv;
    struct {
        int64_t tiles;          // that go through all three phases together, in one core's cache
        int64_t transform_cost; // of one value
    } winograd, winograd_1d;
    int64_t winograd_part_cost; // of finding the inputs of one part of a filter; see winograd_1d_filters.h
    int64_t winograd_chunk_k;   // long enough to repay loading and storing a chunk's sums
} cpu_blocking;

typedef struct cpu_tuning {
    const char *name;
    int least_amd_family; // 0 for any maker
    cpu_features needs;
    const cpu_blocking *blocking;
    bool gemv_splits_k; // see cpu_gemm
} cpu_tuning;

const cpu_tuning *fr_cpu_find_tuning(const cpu_processor *processor);

#endif

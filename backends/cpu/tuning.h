// Block sizes, thresholds and costs that depend on the processor. tuning.c has the table, with a row for each processor
// family. The sizes that a kernel needs at compile time are in kernels/tiles.h. A constant that follows from an
// algorithm, or that bounds its rounding error, stays beside that algorithm.
#ifndef CPU_TUNING_H
#define CPU_TUNING_H

#include "cpu/processor.h"

// Upper bounds on the `_rows` and `tiles` members below, so that arrays of these lengths can be on the stack.
#define CPU_MAX_BLOCK_ROWS 384
#define CPU_MAX_BLOCK_TILES 64

// A `_cost` is in multiply-adds. An `_l2_parts` of n gives its data one nth of a core's L2 cache.
// The struct is hashed as bytes, so its members all have one size, which leaves no padding.
typedef struct cpu_blocking {
    struct {
        int64_t min_work; // that makes waking a thread worthwhile, in the units of fr_cpu_parallel
        int64_t tasks;    // for each thread; idle threads steal the spare ones
    } threads;
    int64_t weight_piece_elements; // a weight is read and packed this many elements at a time

    struct {
        int64_t rows;              // in a block of A, when B is too large to stay in L2
        int64_t resident_l2_parts; // B counts as staying in L2 if it fits in this share
        int64_t resident_floats;   // in a block of A when B stays in L2,
        int64_t resident_rows;     // which has at least this many rows
        int64_t k_block_l2_parts;  // for one K block of one panel
        int64_t task_columns;      // a task covers at least this many, so that its rows of A are reused from L2
        int64_t task_tiles;        // and at least this many tiles of rows
        int64_t tasks_per_thread;  // unless a smaller number divides evenly among the threads
        int64_t cost_per_thread;   // that makes waking a thread worthwhile
        int64_t weight_cost;       // of fetching one weight
    } gemm;
    // Winograd's inner product; see kernels/gemm_winograd.h.
    struct {
        int64_t min_rows, min_k, min_columns; // a smaller GEMM does not repay the scaling of its rows
        int64_t min_f16_rows;                 // that repay widening a float16 panel
        int64_t k;                            // in a block
        int64_t rows_l2_parts;                // for a block of scaled rows
        int64_t thread_rows;                  // with fewer for each thread, the threads divide the panels instead
    } gemm_winograd;
    // Strassen's method; see kernels/gemm_strassen.h.
    struct {
        int64_t min_rows, min_k, min_columns; // of a thread's part of a GEMM that repays making the operands
        int64_t rows, k;                      // in a block; `rows` is even
    } strassen;
    // The block-scaled GEMM; see kernels/scaled.h.
    struct {
        int64_t rows_l2_parts, rows;             // for a block of scaled rows, which has at least this many
        int64_t resident_l2_parts;               // B counts as staying in L2 if it fits in this share,
        int64_t resident_bytes, resident_rows;   // and then a block has this size and at least this many rows
        int64_t k_slice_l2_parts;                // for one slice of K of one panel
        int64_t thread_rows;                     // with fewer for each thread, the threads divide the panels instead
        int64_t min_k, min_columns, min_weights; // a smaller dense layer does not repay the scaling of its rows
        int64_t min_int8_k, min_int8_columns;    // and one below these is as fast in int16
        int64_t memory_bound_rows;               // up to this many, the time goes into fetching the weights
        int64_t min_recurrent_weights; // with fewer, scaling the state in each time step costs more than it saves
    } scaled;
    // GEMMs whose B is computed, and so is packed during the run.
    struct {
        int64_t rows, k;        // in a block
        int64_t packing_cost;   // of one element of B
        int64_t in_place_tiles; // with up to this many tiles of rows, B is read where it lies and not packed
        int64_t scaled_rows, scaled_k, scaled_columns; // the fewest that repay rounding B to int16
    } batched;
    struct {
        int64_t few_rows;         // up to this many rows of a key head take the decoding kernel, and more take panels
        int64_t few_packed_rows;  // the same where the keys are a short text's or a sequence's live tokens, and so are
                                  // in the cache
        int64_t min_panel_rows;   // rows are not cut into smaller blocks than this, to share them among threads
        int64_t tasks_per_thread; // with fewer blocks of rows than this, their keys may be cut into parts
        int64_t read_cost;        // of fetching one element of the cache
        int64_t panel_cost;       // of starting and finishing a task that takes panels, in the units of fr_cpu_parallel
        // int16 is faster than float32, or than bfloat16, where a task's rows times its keys is over this many times
        // their sum.
        int64_t int16_overhead, int16_overhead_beside_bf16;
        int64_t min_bf16_rows;
    } attention;
    struct {
        int64_t rows;                                // in a block
        int64_t widen_from_rows, widen_from_columns; // from this size on, A is widened once and not for each panel
        int64_t vectors_per_outlier; // a panel with more than one outlier in this many vectors is widened instead
        int64_t quad_outlier_parts;  // quads pay only with this many times fewer outliers than that
        int64_t overhead_words;      // starting and storing a row takes as long as this many words of K
        int64_t rescaled_rows;       // in a block of bytes that go straight to the epilogue
        int64_t depthwise_rows, depthwise_bytes; // a depthwise patch's height, and the size of its words in L1
    } integer;
    struct {
        int64_t tiles, resident_tiles; // in a block; the second where the filters stay in L2
        double transform_cost;         // of a vector at one position, in multiply instructions
        double weight_cost;            // reading a vector of filters takes as long as this many tiles for each lane
    } integer_winograd;
    struct {
        int64_t gemv_tiles; // up to this many tiles of float32 rows are multiplied by the weights as they are stored
        int64_t expanded_k; // more rows share a K block of this length, dequantised to float32
        int64_t rows, min_rows; // in a block of 8-bit rows; it is made shorter to give each thread its own
        int64_t cost_per_thread, weight_cost; // as for `gemm`
        // For each thread, which has one for every two `cost_per_thread`. Tiny ones are slow, since a stolen task's
        // weights have not been prefetched.
        int64_t min_tasks, max_tasks;
    } lowbit;

    // GEMMs that skip the zeros of A.
    struct {
        double max_density;                   // A may have this share of elements that are not 0
        double max_density_beside_winograd;   // or this, where Winograd's inner product is the other choice
        double cost;                          // expected after a ReLU, as a share of the dense kernel's
        double l1_share;                      // for a block of B
        int64_t rows;                         // in a block
        int64_t min_rows, min_k, min_vectors; // of a GEMM that can gain; fewer vectors wait for each other's sums
    } sparse;
    // The same in int16, where the density counts words.
    struct {
        double max_density, max_density_with_vnni;
        double cost;  // expected after a ReLU, as a share of the dense int16 kernel's
        int64_t rows; // a block has at least this many
        int64_t min_k, min_vectors;
    } sparse_int16;
    struct {
        int64_t weight_cost;       // of fetching one weight from memory
        double inner_product_cost; // of Winograd's inner product, as a share of the ordinary kernel's
        int64_t group_rows;        // pixels for which a task computes every group, while their inputs are in the cache
        int64_t depthwise_pixels;  // in one task, so that threads can share the single row of a 1-D convolution
        int64_t depthwise_rows;    // in one task; at most CPU_DEPTHWISE_MAX_ROWS
    } conv;
    // Convolutions by the block-scaled GEMM.
    struct {
        double pair_word_cost, winograd_word_cost; // of a word's products without VNNI, and with the inner product
        int64_t block_cost;                        // of turning one integer sum into a float
        int64_t element_cost, header_cost;         // of scaling one element, and one block
        int64_t gather_cost;                       // of copying one run of a window
        int64_t window_rows;                       // in a block of gathered windows
        int64_t tiles, transform_cost;             // as for `winograd`
        double set_word_cost;                      // of multiplying words of int8 without a dot-product instruction
        int64_t rotation_cost;                     // takes the place of `element_cost` in int8
    } scaled_conv;
    struct {
        int64_t max_channels; // of the input
        int64_t rows;         // of the result, in a band
    } planar;
    // Convolutions with few results in a group; see kernels/narrow_conv.h.
    struct {
        int64_t min_width;                    // of the result,
        int64_t min_grouped_width;            // and of one with many groups
        int64_t max_row_results;              // in a group, for vectors along the rows,
        int64_t max_row_channels;             // which also take a channels-last input of up to this many channels
        int64_t band_floats, max_band_floats; // of a patch's input: what it aims for, and what narrows it
        int64_t band_pixels;                  // in a row of a patch
    } narrow;
    struct {
        double margin;               // the method is chosen only below this share of the direct method's cost
        int64_t rows, k;             // in a block
        int64_t find_cost, add_cost; // of finding where one tap of a pixel reads, and of adding one sum to the output
    } clipped;
    // A pointwise convolution that is fused with the norm or the gate before it.
    struct {
        int64_t floats, min_rows; // in a block of its input,
        int64_t tall_rows;        // which has this many if each block has to fetch the filters again
        int64_t thread_rows;      // the fewest pixels for each thread
    } prologue;
    // A pointwise convolution that is fused with the depthwise one after it.
    struct {
        int64_t min_pixels;     // in an image, or else the pointwise GEMM has too few rows
        int64_t slice_channels; // the fewest that go through both together
        int64_t band_l2_parts;  // for the band of rows that passes from one to the other
        double max_waste;       // the share of the work that threads may repeat or be idle for
    } expansion;
    struct {
        int64_t band_pixels;   // the fewest input pixels in a band that make reading the filter worthwhile
        int64_t band_l2_parts; // for a band's GEMM results
        int64_t piece_floats;  // of the output, that are summed at once in L1,
        int64_t piece_strides; // which span at least this many strides
    } transposed;
    struct {
        double margin;            // the method is chosen only below this share of the next cheapest one's cost
        int64_t tiles;            // go through both transforms and the GEMMs together, in one core's cache
        int64_t transform_cost;   // of one value
        int64_t min_gemm_tiles;   // where a thread's block would fill fewer GEMM tiles, all threads share one block
        int64_t streamed_weights; // at each position, from which on they are laid out to be read from memory
        int64_t repair_pixels;    // in a block of those that are computed again directly
    } winograd;
    struct {
        int64_t tiles, transform_cost; // as above
        int64_t part_cost;             // of finding the inputs of one part of a filter; see winograd_1d_filters.h
        int64_t chunk_k;               // long enough to amortise loading and storing a chunk's sums
        double overhead; // its time over what the costs above give, when it is compared with a scaled method
    } winograd_1d;

    struct {
        int64_t l1_bytes;        // for all the registers of a program
        int64_t min_block;       // the elements in a register are a multiple of this
        int64_t max_block_bytes; // of one register
        int64_t long_row_bytes;  // a row of this size is run alone, rather than gathered with others
    } elementwise;
    struct {
        int64_t tile_elements;
        int64_t transposed_rows;                 // in a tile, where the copy transposes
        int64_t min_plane, min_transposed_plane; // with fewer elements, a plane takes longer to set up than to copy
    } copy;
    struct {
        int64_t rows, k, columns; // in a block
        int64_t tile_cost;        // a block has more rows if it would cost less than this
        int64_t in_place_bytes;   // a fed matrix of this size stays in L1, and is not packed
        int64_t streams;          // the rows of a larger one that a GEMV reads at once
        int64_t small_side;       // the longest of a matrix that is multiplied with no packing
        int64_t thin_rows; // in a whole batch of float32 that is small, or meets a fed vector, for it to come here
    } typed;               // see typed_product.h
    struct {
        int64_t tile_elements;
        int64_t min_tasks; // with fewer tiles than this, the reduced axis is cut into parts for the threads to share
    } reduce;
    struct {
        int64_t row_floats;  // in the row buffer,
        int64_t row_windows; // which spans at least this many windows
    } pool;
    int64_t slice_tile_elements; // for softmax and layer normalisation; see slices.h
    int64_t resize_tile_elements;
} cpu_blocking;

typedef struct cpu_tuning {
    const char *name;
    int min_amd_family; // 0 for any maker
    cpu_features needs;
    const cpu_blocking *blocking;
    bool gemv_splits_k;       // see cpu_gemm
    bool has_separate_adders; // additions run beside multiply-adds at full rate, which the two faster GEMMs rely on
} cpu_tuning;

const cpu_tuning *fr_cpu_find_tuning(const cpu_processor *processor);

#endif

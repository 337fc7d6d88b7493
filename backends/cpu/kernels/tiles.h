// The sizes that kernels need at compile time, for each instruction set. They follow from the number and width of its
// registers. Sizes that follow from the processor's caches are chosen at run time; see tuning.h.
//
//   TILE_ROWS, PANEL_VECTORS   The float GEMM's largest tile. Its sums, one row of the panel and one broadcast element
//                              of A fill the registers.
//   K_UNROLL                   The steps of K in one round of that kernel's inner loop.
//   PREFETCH_PERIOD            The steps of K for each prefetch. Four tiles then fetch the whole of the next panel.
//   PREFETCH_TO_L1             Those prefetches name L1 and not L2, which Zen 5 serves at a higher rate.
//   WINOGRAD_TILE_ROWS         The height of a tile of Winograd's inner product, which holds two rows of the panel.
//                              Only AVX-512 has one: with 16 registers the method gains under a tenth.
//   WINOGRAD_SLICED_TILES      Up to this many of those tiles take turns on a slice of the panel in L1,
//   WINOGRAD_SLICE_CHUNKS      which is this many chunks of each third of K.
//   SCALED_PANEL_VECTORS       The width of the block-scaled GEMM's tile of SCALED_TILE_ROWS.
//   SCALED_WINOGRAD_TILE_ROWS  Its height with Winograd's inner product.
//   INT8_TILE_ROWS             Its height in the int8 kernels that need more registers beside each row's sums.
//   INTEGER_PANEL_VECTORS      The width of the integer GEMM's tile, which needs spare registers for its products.
//   REQUANTISED_VECTORS        The vectors that go through each stage of its epilogue together.
//   ATTENTION_TILE_ROWS        The queries that meet four vectors of keys or values at once in decoding.
//   ATTENTION_PANEL_VECTORS    The width of attention's tile of six rows, in a prompt or an encoder.
//   ATTENTION_BAND_ROWS        The rows whose scores are in L1 together there.
//   ATTENTION_CHUNK_KEYS       The keys that are packed together there. Processors with AVX-512 have a larger L2.
//   LOWBIT_TILE_ROWS           The height of the low-bit integer GEMM's tile, which has integer and float sums.
//   LOWBIT_GEMV_ROWS           The float32 rows that share one unpacking of low-bit weights.
//
// A tile's size is part of its kernel's symbol, so these must be plain numbers that agree with kernel_table.c.
#ifndef CPU_KERNELS_TILES_H
#define CPU_KERNELS_TILES_H

#if defined(CPU_BUILD_AVX512) // 32 registers of a cache line each
#define TILE_ROWS 6
#define PANEL_VECTORS 4
#define K_UNROLL 1
#define PREFETCH_PERIOD 1
#define PREFETCH_TO_L1 1
#define WINOGRAD_TILE_ROWS 5
#define WINOGRAD_SLICED_TILES 6
#define WINOGRAD_SLICE_CHUNKS 2
#define SCALED_WINOGRAD_TILE_ROWS 5
#define SCALED_PANEL_VECTORS 4
#define INTEGER_PANEL_VECTORS 4
#define REQUANTISED_VECTORS 12
#define ATTENTION_TILE_ROWS 6
#define ATTENTION_PANEL_VECTORS 4
#define ATTENTION_BAND_ROWS 16
#define ATTENTION_CHUNK_KEYS 512
#define LOWBIT_TILE_ROWS 6
#define LOWBIT_GEMV_ROWS 4
#elif defined(CPU_BUILD_NEON) // 32 registers
#define TILE_ROWS 6
#define PANEL_VECTORS 4
#define K_UNROLL 4
#define PREFETCH_PERIOD 2
#define PREFETCH_TO_L1 0
#define SCALED_PANEL_VECTORS 4
#define INTEGER_PANEL_VECTORS 4
#define REQUANTISED_VECTORS 12
#define ATTENTION_TILE_ROWS 6
#define ATTENTION_PANEL_VECTORS 4
#define ATTENTION_BAND_ROWS 24
#define ATTENTION_CHUNK_KEYS 256
#define LOWBIT_TILE_ROWS 4
#define LOWBIT_GEMV_ROWS 4
#else // 16 registers
#define TILE_ROWS 4
#define PANEL_VECTORS 3
#define K_UNROLL 4
#define PREFETCH_PERIOD 2
#define PREFETCH_TO_L1 0
#define SCALED_PANEL_VECTORS 2
#define INTEGER_PANEL_VECTORS 2
#define REQUANTISED_VECTORS 6
#define ATTENTION_TILE_ROWS 3
#define ATTENTION_PANEL_VECTORS 2
#define ATTENTION_BAND_ROWS 24
#define ATTENTION_CHUNK_KEYS 256
#define LOWBIT_TILE_ROWS 4
#define LOWBIT_GEMV_ROWS 2
#endif

#if defined(CPU_BUILD_AVX2)
#define HAS_STRASSEN 1 // for want of registers for Winograd's inner product, which gains more
#define SCALED_WINOGRAD_TILE_ROWS 4
#else
#define HAS_STRASSEN 0
#endif

#define SCALED_TILE_ROWS 6
#if defined(CPU_BUILD_NEON)
#define INT8_TILE_ROWS 4
#else
#define INT8_TILE_ROWS 3
#endif
#define INTEGER_TILE_ROWS 6
#define WIDENING_TILE_ROWS 4 // fewer, since that kernel holds each operand in two registers
#define LOWBIT_PANEL_VECTORS 2
#define DEPTHWISE_TILE_PIXELS 7

#define LINE_BYTES 64
#define LINE_FLOATS 16
// Packing prefetches this many rows ahead, since the hardware prefetcher does not follow long strides.
#define PACK_PREFETCH_ROWS 32
// The low-bit GEMV prefetches this far ahead, into L1. With a prefetch into L2 only, Zen 4 still stalls on each line.
#define LOWBIT_PREFETCH_BYTES 8192
// So does a block-scaled GEMM that has one tile of rows. Up to SCALED_SLICED_ROWS take turns on a slice of the panel.
#define SCALED_PREFETCH_BYTES 8192
#define SCALED_SLICED_ROWS 32
#define SCALED_SLICE_BYTES 8192 // rounded up to whole blocks
// The depthwise kernel prefetches the weights of the channels that lie this far ahead.
#define DEPTHWISE_PREFETCH_CHANNELS 64
// A longer row is copied by memcpy.
#define MAX_VECTOR_COPY_FLOATS 1024

#endif

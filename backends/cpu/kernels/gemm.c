#include "cpu/kernels/gemm.h"

#include "base/numbers.h"
#include "cpu/vector/functions.h"

// The widest tile is 6 rows by PANEL_VECTORS: its sums, one row of the panel and one broadcast fill the registers.
#define PANEL_VECTORS (VEC_REGISTERS / 8)
#define TILE_ROWS 6
#define MAX_TILE_ROWS 8 // more would run out of registers for the rows' addresses
#define LINE_BYTES 64
// Packing asks for rows this far ahead, since the processor does not follow long strides by itself.
#define PACK_AHEAD 32

VEC_INLINE int rows_for(int vectors) {
    return vectors == PANEL_VECTORS ? TILE_ROWS : MAX_TILE_ROWS;
}

VEC_INLINE void finish_as(cpu_activation_kind kind, const cpu_finish *finish, float *c, int64_t c_stride, int64_t rows,
                          int64_t columns) {
    vec alpha = vec_splat(finish->activation.alpha), beta = vec_splat(finish->activation.beta);
    for (int64_t row = 0; row < rows; row++, c += c_stride) {
        int64_t n = 0;
        if (!finish->residual) {
            // Several vectors at once, since one function's chain of dependent steps leaves the processor idle.
            for (; n + PANEL_VECTORS * VEC_LANES <= columns; n += PANEL_VECTORS * VEC_LANES) {
                VEC_UNROLL
                for (int v = 0; v < PANEL_VECTORS; v++)
                    vec_store(c + n + v * VEC_LANES, vec_activate(vec_load(c + n + v * VEC_LANES), kind, alpha, beta));
            }
        }
        for (; n < columns; n += VEC_LANES) {
            vec x = vec_load_upto(c + n, columns - n), residual = vec_zero();
            if (finish->residual)
                residual = vec_load_upto(finish->residual + row * finish->residual_stride + n, columns - n);
            x = vec_activate(finish->residual && !finish->residual_last ? x + residual : x, kind, alpha, beta);
            vec_store_upto(c + n, finish->residual && finish->residual_last ? x + residual : x, columns - n);
        }
    }
}

static __attribute__((noinline)) void finish_rows(const cpu_finish *finish, float *c, int64_t stride, int64_t rows,
                                                  int64_t columns) {
    switch (finish->activation.kind) {
    case CPU_IDENTITY:
        if (finish->residual) finish_as(CPU_IDENTITY, finish, c, stride, rows, columns);
        break;
    case CPU_CLAMP: finish_as(CPU_CLAMP, finish, c, stride, rows, columns); break;
    case CPU_LEAKY_RELU: finish_as(CPU_LEAKY_RELU, finish, c, stride, rows, columns); break;
    case CPU_HARD_SIGMOID: finish_as(CPU_HARD_SIGMOID, finish, c, stride, rows, columns); break;
    case CPU_HARD_SWISH: finish_as(CPU_HARD_SWISH, finish, c, stride, rows, columns); break;
    case CPU_SIGMOID: finish_as(CPU_SIGMOID, finish, c, stride, rows, columns); break;
    case CPU_SWISH: finish_as(CPU_SWISH, finish, c, stride, rows, columns); break;
    case CPU_TANH: finish_as(CPU_TANH, finish, c, stride, rows, columns); break;
    case CPU_GELU: finish_as(CPU_GELU, finish, c, stride, rows, columns); break;
    case CPU_GELU_TANH: finish_as(CPU_GELU_TANH, finish, c, stride, rows, columns); break;
    }
}

typedef vec tile_sums[MAX_TILE_ROWS][PANEL_VECTORS];

// A run of tiles of one height, and the prefetching that is spread over their depth.
typedef struct tile_run {
    int64_t row, count;
    uintptr_t prefetch, prefetch_step;
} tile_run;

// Only a panel's last vector can be partly used.
VEC_INLINE vec load_column(const float *row, int v, int vectors, int64_t columns) {
    return v < vectors - 1 ? vec_load(row + v * VEC_LANES)
                           : vec_load_upto(row + v * VEC_LANES, columns - v * VEC_LANES);
}

VEC_INLINE void start_tile(const cpu_panel_product *p, int64_t row, tile_sums sums, int rows, int vectors) {
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) {
        vec bias = p->bias ? vec_load(p->bias + v * VEC_LANES) : vec_zero();
        VEC_UNROLL
        for (int r = 0; r < rows; r++) sums[r][v] = bias;
    }
    if (!p->accumulate) return;
    const float *c = p->c + row * p->c_stride;
    VEC_UNROLL
    for (int r = 0; r < rows; r++, c += p->c_stride) {
        VEC_UNROLL
        for (int v = 0; v < vectors; v++) sums[r][v] = load_column(c, v, vectors, p->columns);
    }
}

// Asks for the lines that the tile will end on, while there is a whole product's time for them to come.
VEC_INLINE void prefetch_tile(const float *first, int64_t stride, int rows, int vectors) {
    for (int r = 0; r < rows; r++, first += stride) {
        VEC_UNROLL
        for (int n = 0; n < vectors * VEC_LANES; n += LINE_BYTES / (int)sizeof(float)) __builtin_prefetch(first + n);
    }
}

VEC_INLINE void sum_tile(const cpu_panel_product *p, tile_run *run, tile_sums sums, int rows, int vectors, bool half) {
    const float *a[MAX_TILE_ROWS];
    VEC_UNROLL
    for (int r = 0; r < rows; r++)
        a[r] = p->a + (p->row_offsets ? p->row_offsets[run->row + r] : (run->row + r) * p->a_stride);
    const char *b = p->b;
    const int64_t b_step = p->b_stride * (half ? 2 : 4), runs = p->run_offsets ? p->runs : 1;
    uintptr_t prefetch = run->prefetch, prefetch_step = run->prefetch_step;
    for (int64_t i = 0; i < runs; i++) {
        int64_t k = p->run_offsets ? p->run_offsets[i] : 0, end = k + p->depth;
#pragma GCC unroll 2
        for (; k < end; k++, b += b_step, prefetch += prefetch_step) {
            vec weights[PANEL_VECTORS];
            VEC_UNROLL
            for (int v = 0; v < vectors; v++)
                weights[v] = half ? vec_load_half((const uint16_t *)b + v * VEC_LANES)
                                  : vec_load((const float *)b + v * VEC_LANES);
            vec_prefetch(prefetch);
            VEC_UNROLL
            for (int r = 0; r < rows; r++) {
                vec x = vec_splat(a[r][k]);
                VEC_UNROLL
                for (int v = 0; v < vectors; v++) sums[r][v] = vec_fma(x, weights[v], sums[r][v]);
            }
        }
    }
    run->prefetch = prefetch;
}

// The residual and a clamp are applied in registers. Other activations go over the tile again while it is in L1.
VEC_INLINE void store_tile(const cpu_panel_product *p, int64_t row, tile_sums sums, int rows, int vectors) {
    cpu_finish rest = p->finish;
    const int64_t columns = p->columns, c_stride = p->c_stride;
    if (rest.residual) rest.residual += row * rest.residual_stride;
    if (rest.residual && (!rest.residual_last || rest.activation.kind == CPU_IDENTITY)) {
        VEC_UNROLL
        for (int r = 0; r < rows; r++) {
            VEC_UNROLL
            for (int v = 0; v < vectors; v++)
                sums[r][v] += load_column(rest.residual + r * rest.residual_stride, v, vectors, columns);
        }
        rest.residual = NULL;
    }
    if (rest.activation.kind == CPU_CLAMP) {
        vec low = vec_splat(rest.activation.alpha), high = vec_splat(rest.activation.beta);
        VEC_UNROLL
        for (int r = 0; r < rows; r++) {
            VEC_UNROLL
            for (int v = 0; v < vectors; v++) sums[r][v] = vec_clamp(sums[r][v], low, high);
        }
        rest.activation.kind = CPU_IDENTITY;
    }
    float *c = p->c + row * c_stride;
    VEC_UNROLL
    for (int r = 0; r < rows; r++) {
        VEC_UNROLL
        for (int v = 0; v < vectors - 1; v++) vec_store(c + r * c_stride + v * VEC_LANES, sums[r][v]);
        vec_store_upto(c + r * c_stride + (vectors - 1) * VEC_LANES, sums[r][vectors - 1],
                       columns - (vectors - 1) * VEC_LANES);
    }
    if (rest.residual || rest.activation.kind != CPU_IDENTITY) finish_rows(&rest, c, c_stride, rows, columns);
}

VEC_INLINE void multiply_tiles(const cpu_panel_product *p, tile_run *run, int rows, int vectors, bool half) {
    if (rows > rows_for(vectors)) return;
    for (int64_t i = 0; i < run->count; i++, run->row += rows) {
        tile_sums sums;
        prefetch_tile(p->c + run->row * p->c_stride, p->c_stride, rows, vectors);
        if (p->finish.residual)
            prefetch_tile(p->finish.residual + run->row * p->finish.residual_stride, p->finish.residual_stride, rows,
                          vectors);
        start_tile(p, run->row, sums, rows, vectors);
        sum_tile(p, run, sums, rows, vectors, half);
        store_tile(p, run->row, sums, rows, vectors);
    }
}

VEC_INLINE void multiply_width(const cpu_panel_product *p, tile_run *run, int rows, int vectors, bool half) {
    if (vectors > PANEL_VECTORS) return;
    switch (rows) {
    case 1: multiply_tiles(p, run, 1, vectors, half); break;
    case 2: multiply_tiles(p, run, 2, vectors, half); break;
    case 3: multiply_tiles(p, run, 3, vectors, half); break;
    case 4: multiply_tiles(p, run, 4, vectors, half); break;
    case 5: multiply_tiles(p, run, 5, vectors, half); break;
    case 6: multiply_tiles(p, run, 6, vectors, half); break;
    case 7: multiply_tiles(p, run, 7, vectors, half); break;
    default: multiply_tiles(p, run, 8, vectors, half); break;
    }
}

// One function for each width and type, which keeps each small enough for good register allocation.
#define DEFINE_WIDTH(name, vectors, half)                                   \
    static void name(const cpu_panel_product *p, tile_run *run, int rows) { \
        multiply_width(p, run, rows, vectors, half);                        \
    }
DEFINE_WIDTH(float_1, 1, false)
DEFINE_WIDTH(float_2, 2, false)
DEFINE_WIDTH(float_3, 3, false)
DEFINE_WIDTH(float_4, 4, false)
DEFINE_WIDTH(half_1, 1, true)
DEFINE_WIDTH(half_2, 2, true)
DEFINE_WIDTH(half_3, 3, true)
DEFINE_WIDTH(half_4, 4, true)

static void (*const widths[2][CPU_MAX_PANEL_VECTORS])(const cpu_panel_product *, tile_run *, int) = {
    {float_1, float_2, float_3, float_4},
    {half_1, half_2, half_3, half_4},
};

// The rows are shared evenly among the fewest tiles, so that none is thin.
static void multiply(const cpu_panel_product *p) {
    int vectors = (int)fr_ceil_div(p->columns, VEC_LANES);
    int64_t tiles = fr_ceil_div(p->rows, rows_for(vectors)), tall_tiles = p->rows % tiles;
    int rows = (int)(p->rows / tiles);
    int64_t steps = tiles * p->depth * (p->run_offsets ? p->runs : 1);
    tile_run run = {.prefetch = (uintptr_t)p->b};
    if (p->prefetch_bytes && steps) {
        run.prefetch = (uintptr_t)p->prefetch;
        run.prefetch_step = fr_min(fr_ceil_div(p->prefetch_bytes, steps), LINE_BYTES);
    }
    if ((run.count = tall_tiles)) widths[p->b_is_half][vectors - 1](p, &run, rows + 1);
    run.count = tiles - tall_tiles;
    widths[p->b_is_half][vectors - 1](p, &run, rows);
}

// Packs one vector's width of columns whose elements are contiguous along the depth.
static void pack_transposed(const float *source, int64_t n_stride, int64_t depth, int64_t columns, vec scale,
                            float *panel, int64_t width) {
    for (int64_t k = 0; k < depth; k += VEC_LANES) {
        vec block[VEC_LANES];
        VEC_UNROLL
        for (int n = 0; n < VEC_LANES; n++) {
            vec_prefetch((uintptr_t)(source + k) + (n + PACK_AHEAD) * n_stride * sizeof(float));
            block[n] = n < columns ? vec_load_upto(source + n * n_stride + k, depth - k) : vec_zero();
        }
        vec_transpose(block);
        VEC_UNROLL
        for (int i = 0; i < VEC_LANES; i++)
            if (k + i < depth) vec_store(panel + (k + i) * width, block[i] * scale);
    }
}

static void pack(const float *source, int64_t k_stride, int64_t n_stride, int64_t depth, int64_t columns,
                 const float *scale, float *panel, int64_t width) {
    vec scales[PANEL_VECTORS];
    for (int64_t n = 0; n < width; n += VEC_LANES)
        scales[n / VEC_LANES] = scale ? vec_load_upto(scale + n, columns - n) : vec_splat(1);
    if (n_stride == 1) {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t n = 0; n < width; n += VEC_LANES) {
                vec_prefetch((uintptr_t)(source + n) + (k + PACK_AHEAD) * k_stride * sizeof(float));
                vec_store(panel + k * width + n,
                          vec_load_upto(source + k * k_stride + n, columns - n) * scales[n / VEC_LANES]);
            }
    } else if (k_stride == 1) {
        for (int64_t n = 0; n < width; n += VEC_LANES)
            pack_transposed(source + n * n_stride, n_stride, depth, columns - n, scales[n / VEC_LANES], panel + n,
                            width);
    } else {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t n = 0; n < width; n++)
                panel[k * width + n] = n < columns ? source[k * k_stride + n * n_stride] * (scale ? scale[n] : 1) : 0;
    }
}

static double peak(int64_t count, float *sink) {
    enum { CHAINS = TILE_ROWS * PANEL_VECTORS };
    vec sums[CHAINS], factor = vec_splat(*sink), total = vec_zero();
    VEC_UNROLL
    for (int i = 0; i < CHAINS; i++) sums[i] = vec_splat((float)i);
    for (int64_t round = 0; round < count; round++) {
        VEC_UNROLL
        for (int i = 0; i < CHAINS; i++) sums[i] = vec_fma(sums[i], factor, factor);
    }
    VEC_UNROLL
    for (int i = 0; i < CHAINS; i++) total += sums[i];
    *sink = vec_sum(total);
    return 2.0 * (double)count * CHAINS * VEC_LANES;
}

const cpu_gemm_kernels CPU_KERNELS(gemm) = {VEC_LANES, PANEL_VECTORS, TILE_ROWS, multiply, pack, finish_rows, peak};

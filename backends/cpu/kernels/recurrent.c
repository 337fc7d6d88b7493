#include "cpu/kernels/recurrent.h"

#include "base/numbers.h"
#include "cpu/kernels/gemm.h"
#include "cpu/kernels/recurrent_scaled.h"
#include "cpu/kernels/tiles.h"
#include "cpu/vector/functions.h"

// Enough independent accumulators to keep two FMA units busy.
#define SUMS (3 * PANEL_VECTORS)

enum { GATE_FUNCTION, CANDIDATE_FUNCTION, OUTPUT_FUNCTION }; // ONNX's f, g and h
enum { GRU_UPDATE, GRU_RESET, GRU_NEW };

// Keeps the compiler from reordering the loads of the weights, which the hardware's prefetcher follows best in order.
VEC_INLINE vec in_order(vec sum) {
#if defined(CPU_BUILD_AVX512) || defined(CPU_BUILD_AVX2)
    __asm__ volatile("" : "+v"(sum));
#endif
    return sum;
}

VEC_INLINE void add_panel(const cpu_gemv *p, int64_t first, int vectors, bool backwards) {
    const int ways = SUMS / vectors;
    const int64_t width = vectors * VEC_LANES, K = p->K, step = backwards ? -1 : 1;
    const float *panel = (const float *)p->panels + first * K, *x = p->x;
    vec sums[SUMS] = {0};
    // Another core may have written the sums so far.
    for (int64_t i = 0; i < width; i += LINE_FLOATS) vec_prefetch_l1((uintptr_t)(p->y + first) + i * sizeof(float));
    int64_t k = backwards ? K - 1 : 0, left = K;
    for (; left >= ways; left -= ways) {
        VEC_UNROLL
        for (int way = 0; way < ways; way++, k += step) {
            VEC_UNROLL
            for (int i = 0; i < vectors; i++) {
                int v = backwards ? vectors - 1 - i : i;
                vec *sum = &sums[way * vectors + v];
                *sum = in_order(vec_fma(vec_splat(x[k]), vec_load(panel + k * width + v * VEC_LANES), *sum));
            }
        }
    }
    for (; left > 0; left--, k += step) {
        VEC_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[v] = vec_fma(vec_splat(x[k]), vec_load(panel + k * width + v * VEC_LANES), sums[v]);
    }
    VEC_UNROLL
    for (int v = 0; v < vectors; v++) {
        int64_t column = first + v * VEC_LANES;
        vec total = vec_load_upto(p->y + column, p->N - column);
        VEC_UNROLL
        for (int way = 0; way < ways; way++) total += sums[way * vectors + v];
        vec_store_upto(p->y + column, total, p->N - column);
    }
}

VEC_INLINE void add_panels(const cpu_gemv *p, bool backwards) {
    _Static_assert(CPU_MAX_PANEL_VECTORS == 4, "each width of panel needs a case");
    int64_t count = fr_ceil_div(p->N, p->panel_width);
    for (int64_t i = 0; i < count; i++) {
        int64_t first = (backwards ? count - 1 - i : i) * p->panel_width;
        switch (fr_ceil_div(fr_min(p->panel_width, p->N - first), VEC_LANES)) {
        case 1: add_panel(p, first, 1, backwards); break;
        case 2: add_panel(p, first, 2, backwards); break;
        case 3: add_panel(p, first, 3, backwards); break;
        default: add_panel(p, first, 4, backwards); break;
        }
    }
}

static void gemv(const cpu_gemv *args) {
    if (args->backwards)
        add_panels(args, true);
    else
        add_panels(args, false);
}

// One vector's worth of a cell's hidden units.
typedef struct lanes {
    const cpu_cell *cell;
    const cpu_cell_row *row;
    int64_t first, count;
    bool is_default;
} lanes;

static __attribute__((noinline)) vec apply_any(const fr_activation *function, vec x) {
    return vec_activate(x, function->kind, vec_splat(function->alpha), vec_splat(function->beta));
}

VEC_INLINE vec apply(lanes at, int function, fr_activation_kind default_kind, vec x) {
    return at.is_default ? vec_activate(x, default_kind, x, x) : apply_any(&at.cell->functions[function], x);
}

VEC_INLINE vec gate(lanes at, int function, fr_activation_kind default_kind, vec sum) {
    if (!at.is_default) sum = vec_clamp(sum, vec_splat(-at.cell->clip), vec_splat(at.cell->clip));
    return apply(at, function, default_kind, sum);
}

// Loads these lanes from gate number `index`, in an array of gates of `hidden` elements each.
VEC_INLINE vec load(lanes at, const float *runs, int index) {
    return vec_load_upto(runs + index * at.cell->hidden + at.first, at.count);
}

VEC_INLINE void store_state(lanes at, vec h) {
    vec_store_upto(at.row->h + at.first, h, at.count);
    vec_store_upto(at.row->y + at.first, h, at.count);
}

VEC_INLINE void rnn_lanes(lanes at) {
    store_state(at, gate(at, GATE_FUNCTION, FR_ACT_TANH, load(at, at.row->gates, 0)));
}

VEC_INLINE void gru_reset_lanes(lanes at) {
    vec reset = gate(at, GATE_FUNCTION, FR_ACT_SIGMOID, load(at, at.row->gates, GRU_RESET));
    vec_store_upto(at.row->extra + at.first, reset * load(at, at.row->h, 0), at.count);
}

VEC_INLINE void gru_lanes(lanes at) {
    const float *gates = at.row->gates;
    vec update = gate(at, GATE_FUNCTION, FR_ACT_SIGMOID, load(at, gates, GRU_UPDATE)), sum = load(at, gates, GRU_NEW);
    if (at.cell->linear_before_reset)
        sum = vec_fma(gate(at, GATE_FUNCTION, FR_ACT_SIGMOID, load(at, gates, GRU_RESET)), load(at, at.row->extra, 0),
                      sum);
    store_state(
        at, vec_fma(1.0f - update, gate(at, CANDIDATE_FUNCTION, FR_ACT_TANH, sum), update * load(at, at.row->h, 0)));
}

VEC_INLINE vec lstm_gate(lanes at, int index, vec c) {
    vec sum = load(at, at.row->gates, index);
    if (!at.is_default && at.cell->peepholes) sum = vec_fma(load(at, at.cell->peepholes, index), c, sum);
    return gate(at, GATE_FUNCTION, FR_ACT_SIGMOID, sum);
}

VEC_INLINE void lstm_lanes(lanes at) {
    enum { INPUT, OUTPUT, FORGET, CANDIDATE };
    vec c = load(at, at.row->c, 0), input = lstm_gate(at, INPUT, c);
    vec forget = !at.is_default && at.cell->input_forget ? 1.0f - input : lstm_gate(at, FORGET, c);
    c = vec_fma(forget, c, input * gate(at, CANDIDATE_FUNCTION, FR_ACT_TANH, load(at, at.row->gates, CANDIDATE)));
    vec_store_upto(at.row->c + at.first, c, at.count);
    store_state(at, lstm_gate(at, OUTPUT, c) * apply(at, OUTPUT_FUNCTION, FR_ACT_TANH, c));
}

// Whole vectors of a default cell get specialised code. The last partial vector and all other cells share general code.
#define DEFINE_CELL(name)                                                                          \
    static void name(const cpu_cell *cell, const cpu_cell_row *row) {                              \
        int64_t i = 0, hidden = cell->hidden;                                                      \
        for (; cell->is_default && i + VEC_LANES <= hidden; i += VEC_LANES)                        \
            name##_lanes((lanes){cell, row, i, VEC_LANES, true});                                  \
        for (; i < hidden; i += VEC_LANES) name##_lanes((lanes){cell, row, i, hidden - i, false}); \
    }
DEFINE_CELL(rnn)
DEFINE_CELL(gru)
DEFINE_CELL(lstm)
DEFINE_CELL(gru_reset)

const cpu_recurrent_kernels CPU_KERNELS(recurrent) = {gemv, scaled_gemv, rnn, gru, lstm, gru_reset};

#include "cpu/kernels/recurrent_scaled.h"

#include "cpu/kernels/scaled_int16.h"
#include "cpu/kernels/scaled_int8.h"

// Panels that are multiplied together share each load of a word of x.
#define GROUP_PANELS 4
#define PANEL_WIDTH (SCALED_PANEL_VECTORS * VEC_LANES)

// The compile-time parameters of a GEMV.
typedef struct gemv_form {
    bool backwards;
    cpu_gemv_method method;
} gemv_form;

VEC_INLINE bool has_bytes(gemv_form form) {
    return form.method == CPU_GEMV_INT8 || form.method == CPU_GEMV_INT8_VNNI;
}

VEC_INLINE uvec add_products(uvec sum, uvec x, uvec weights, cpu_gemv_method method) {
#if VEC_IS_X86
    if (method == CPU_GEMV_INT8) return add_dot_safe_pairs(sum, x, weights);
    if (method == CPU_GEMV_INT8_VNNI) return add_dot_vnni_in_order(sum, x, weights);
#endif
    return method == CPU_GEMV_INT16 ? add_dot_words(sum, x, weights) : add_dot_words_vnni(sum, x, weights);
}

// Adds one block's products to `y`, for some panels that are `panel_words` apart and have `vectors` vectors each.
VEC_INLINE void add_block(const uint32_t *x, const uint32_t *block, int64_t words, int64_t panel_words, int panels,
                          int vectors, float *y, int64_t columns, gemv_form form) {
    const int64_t width = vectors * VEC_LANES, step = form.backwards ? -1 : 1;
    uvec sums[GROUP_PANELS][SCALED_PANEL_VECTORS] = {0};
    VEC_FOR (p, GROUP_PANELS, has_bytes(form) ? panels : 0) {
        VEC_FOR (v, SCALED_PANEL_VECTORS, vectors)
            sums[p][v] = uvec_load(block + p * panel_words + width + v * VEC_LANES); // the corrections
    }
    const uint32_t *word = x + CPU_HEADER_WORDS + (form.backwards ? words - 1 : 0);
    const uint32_t *row = block + (CPU_PANEL_HEADERS + (form.backwards ? words - 1 : 0)) * width;
#pragma GCC unroll 1
    for (int64_t left = words; left > 0; left--, word += step, row += step * width) {
        const uvec elements = uvec_splat_in_order(word);
        VEC_FOR (p, GROUP_PANELS, panels) {
            VEC_FOR (i, SCALED_PANEL_VECTORS, vectors) {
                const int v = form.backwards ? vectors - 1 - i : i;
                const uvec weights = uvec_load_in_order(row + p * panel_words + v * VEC_LANES);
                sums[p][v] = add_products(sums[p][v], elements, weights, form.method);
            }
        }
    }
    const vec scale = (vec)uvec_splat(x);
    VEC_FOR (p, GROUP_PANELS, panels) {
        VEC_FOR (v, SCALED_PANEL_VECTORS, vectors) {
            const int64_t at = p * PANEL_WIDTH + v * VEC_LANES;
            const vec sum = vec_from_int((ivec)sums[p][v]) * (vec)uvec_load(block + p * panel_words + v * VEC_LANES);
            vec_store_upto(y + at, vec_fma(sum, scale, vec_load_upto(y + at, columns - at)), columns - at);
        }
    }
}

// The panels start at column `first`.
VEC_INLINE void add_panels(const cpu_gemv *p, int64_t first, int panels, int vectors, gemv_form form) {
    const int64_t block_words = has_bytes(form) ? INT8_BLOCK / 4 : INT16_BLOCK / 2;
    const int64_t words = p->K, blocks = fr_ceil_div(words, block_words);
    const int64_t rows = words + CPU_PANEL_HEADERS * blocks;
    const int64_t columns = panels > 1 ? panels * PANEL_WIDTH : p->N - first;
    // Another core may have written the sums so far.
    for (int i = 0; i < panels * vectors * VEC_LANES; i += LINE_FLOATS)
        vec_prefetch_l1((uintptr_t)(p->y + first) + i * sizeof(float));
    for (int64_t i = 0; i < blocks; i++) {
        const int64_t block = form.backwards ? blocks - 1 - i : i;
        add_block((const uint32_t *)p->x + block * (CPU_HEADER_WORDS + block_words),
                  (const uint32_t *)p->panels + first * rows +
                      block * (CPU_PANEL_HEADERS + block_words) * vectors * VEC_LANES,
                  fr_min(block_words, words - block * block_words), rows * PANEL_WIDTH, panels, vectors, p->y + first,
                  columns, form);
    }
}

// Whole groups of panels of the full width, and then the rest one at a time; or all that in reverse.
VEC_INLINE void add_matrix(const cpu_gemv *p, gemv_form form) {
    const int64_t groups = p->panel_width < PANEL_WIDTH ? 0 : p->N / (GROUP_PANELS * PANEL_WIDTH),
                  grouped = groups * GROUP_PANELS * PANEL_WIDTH;
    const int64_t count = groups + fr_ceil_div(p->N - grouped, p->panel_width);
    for (int64_t i = 0; i < count; i++) {
        const int64_t index = form.backwards ? count - 1 - i : i, first = grouped + (index - groups) * p->panel_width;
        if (index < groups) {
            add_panels(p, index * GROUP_PANELS * PANEL_WIDTH, GROUP_PANELS, SCALED_PANEL_VECTORS, form);
            continue;
        }
        VEC_UNROLL
        for (int vectors = 1; vectors <= SCALED_PANEL_VECTORS; vectors++)
            if (fr_ceil_div(fr_min(p->panel_width, p->N - first), VEC_LANES) == vectors)
                add_panels(p, first, 1, vectors, form);
    }
}

// A function for each method keeps each small enough for good register allocation.
#define DEFINE_GEMV(name, method)                         \
    static void name(const cpu_gemv *args) {              \
        if (args->backwards)                              \
            add_matrix(args, (gemv_form){true, method});  \
        else                                              \
            add_matrix(args, (gemv_form){false, method}); \
    }
DEFINE_GEMV(int16_gemv, CPU_GEMV_INT16)
#if VEC_IS_X86
DEFINE_GEMV(int16_vnni_gemv, CPU_GEMV_INT16_VNNI)
DEFINE_GEMV(int8_gemv, CPU_GEMV_INT8)
DEFINE_GEMV(int8_vnni_gemv, CPU_GEMV_INT8_VNNI)
#endif

void scaled_gemv(const cpu_gemv *args, cpu_gemv_method method) {
    static void (*const functions[])(const cpu_gemv *) = {
        int16_gemv,
#if VEC_IS_X86
        int16_vnni_gemv,
        int8_gemv,
        int8_vnni_gemv,
#endif
    };
    functions[method](args);
}

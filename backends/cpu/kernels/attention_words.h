// What attend_panel's two 16-bit methods share: the layout of a chunk, the products, and a cheaper exponential. Like
// the files that use it, it is compiled once for each instruction set.
//
// A *word* holds two 16-bit numbers that are neighbours along the depth of a product.
#ifndef CPU_KERNELS_ATTENTION_WORDS_H
#define CPU_KERNELS_ATTENTION_WORDS_H

#include "cpu/kernels/attention_panel.h"
#include "cpu/vector/bfloat16.h"

#define correct_rows CPU_KERNELS(attention_correct_rows)
#define correct_columns CPU_KERNELS(attention_correct_columns)
#define multiply_words CPU_KERNELS(attention_multiply_words)

// ---- Chunks ----

#define WORD_KEY_STRIDE CPU_CHUNK_STRIDE(CPU_WORD_CHUNK_KEYS)
#define WORD_PANEL_WIDTH (2 * VEC_LANES)
#define WORD_PANEL_WORDS (CPU_WORD_CHUNK_KEYS / 2 * WORD_PANEL_WIDTH)

//   keys [key size / 2, WORD_KEY_STRIDE]     values [panels, CPU_WORD_CHUNK_KEYS / 2, WORD_PANEL_WIDTH]
typedef struct word_chunk {
    cpu_attention_method method;
    uint32_t *keys, *values;
} word_chunk;

// Gives the chunk its place at `room`, and returns the end of it.
VEC_INLINE float *place_word_chunk(const cpu_attention_head *head, float *room, word_chunk *into) {
    into->keys = (uint32_t *)room;
    into->values = into->keys + cpu_padded_size(head->keys.size) / 2 * WORD_KEY_STRIDE;
    return (float *)into->values + fr_ceil_div(head->values.size, WORD_PANEL_WIDTH) * WORD_PANEL_WORDS;
}

// Where a column of the values starts.
VEC_INLINE int64_t value_words_at(int64_t column) {
    return column / WORD_PANEL_WIDTH * WORD_PANEL_WORDS + column % WORD_PANEL_WIDTH;
}

// ---- Products ----

// c [rows, columns] = a [rows, depth] x b [depth, columns], where the depth counts words.
//
// Rows are padded to a multiple of CPU_WORD_ROW_GROUP, and columns to whole vectors. What is computed for the extra
// rows is never read.
typedef struct word_product {
    const uint32_t *a, *b; // the rows of `a` are CHUNK_STRIDE words apart
    float *c;
    int64_t b_stride, panel_stride, c_stride; // `panel_stride` takes `b` on by WORD_PANEL_WIDTH columns
    int64_t rows, columns, depth;
    prefetch_list *prefetch;
    cpu_attention_method method;
    const float *factors; // if not NULL, what `c` held is added, times one of these for each row

    // In int16, each sum is multiplied by its column's step, and by its row's unless those are NULL.
    const float *column_steps, *row_steps;
    const uint32_t *row_corrections, *column_corrections; // for CPU_ATTEND_INT16_WINOGRAD
    // In bfloat16, if this is not NULL, the sums are scores times CODE_OF_E. `c` then gets words of raised weights, and
    // each row's are added to one of these.
    vec *totals;
} word_product;

void multiply_words(const word_product *product);

// The band's first key, counted within its chunk.
VEC_INLINE int64_t first_key_of(const band *b) {
    return b->keys.first - b->chunk->range.first;
}

// The product that gives a band's scores.
VEC_INLINE word_product key_product(const band *b, const uint32_t *queries, const word_chunk *words) {
    return (word_product){
        .a = queries,
        .b = words->keys + first_key_of(b),
        .c = b->scores,
        .b_stride = WORD_KEY_STRIDE,
        .panel_stride = WORD_PANEL_WIDTH,
        .c_stride = CHUNK_STRIDE,
        .rows = b->rows.count,
        .columns = b->keys.end - b->keys.first,
        .depth = fr_ceil_div(b->rows.head->keys.size, 2),
        .prefetch = b->prefetch,
        .method = words->method,
    };
}

// The product that gives its sums, once words of weights have replaced the first half of each row of scores.
VEC_INLINE word_product value_product(const band *b, const word_chunk *words, bool is_first) {
    return (word_product){
        .a = (const uint32_t *)b->scores,
        .b = words->values + first_key_of(b) / 2 * WORD_PANEL_WIDTH,
        .c = b->sums,
        .b_stride = WORD_PANEL_WIDTH,
        .panel_stride = WORD_PANEL_WORDS,
        .c_stride = cpu_padded_size(b->rows.head->values.size),
        .rows = b->rows.count,
        .columns = b->rows.head->values.size,
        .depth = fr_ceil_div(b->keys.end - b->keys.first, 2),
        .prefetch = b->prefetch,
        .method = words->method,
        .factors = is_first ? NULL : b->factors,
    };
}

// These two give what the sums of Winograd's inner product start from. Both fill whole vectors.
void correct_rows(const uint32_t *a, int64_t rows, int64_t depth, uint32_t *corrections);
// `shift` is what has been taken from each element of A.
void correct_columns(const uint32_t *b, int64_t stride, int64_t columns, int64_t depth, uint16_t shift,
                     uint32_t *corrections);

// ---- The exponential ----

// The *code* of an exponent x is CODE_OF_0 + CODE_STEP * x. For x from -127 to 128, that is a float from 512 up, whose
// significand holds the biased exponent of 2^x and then 15 bits of the fraction of x.
#define CODE_STEP 2.0f
#define CODE_OF_E (CODE_STEP * VEC_LOG2E) // what a score of 1 adds to a code
#define LEAST_CODE 512.0f
#define CODE_OF_0 (LEAST_CODE + 127 * CODE_STEP)

// Replaces each code by 2^x, with a relative error under 9e-5. That is 0 for an x below -126, and NaN for NaN.
VEC_INLINE void exp2_of_codes(vec *codes, int n) {
    static const float terms[] = {0.0780246616f / 8, 0.226067593f / 4, 0.695833032f / 2, 0.999925308f};
    vec wholes[VEC_MAX_BATCH];
    VEC_FOR (i, VEC_MAX_BATCH, n) wholes[i] = (vec)((uvec)codes[i] & ~0x7fffU);
    VEC_FOR (i, VEC_MAX_BATCH, n) codes[i] -= wholes[i];
    vec_polynomial_each(codes, n, terms, 4);
    VEC_FOR (i, VEC_MAX_BATCH, n) codes[i] *= (vec)((uvec)wholes[i] << 8);
}

#endif

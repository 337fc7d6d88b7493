// attend_panel's two products in block-scaled int16. Like the files that share it, it is compiled once for each
// instruction set.
//
// Each operand is scaled so that the Euclidean norms along a product's depth are at most SHORT_NORM on the left and
// LONG_NORM on the right. By the Cauchy-Schwarz inequality, no 32-bit sum can then overflow.
//
//   Operand   Scaled by
//   queries   row
//   keys      key
//   weights   row, within a chunk
//   values    key, and then by column within a chunk
//
// A value's first scale moves into its key's weights. So what is rounded is the size of each term of the result: a
// small weight that meets a large value keeps its digits, and a masked value costs the others none, however large.
//
// The two products fall back to float32 separately, where their operands are not finite, are extreme, or would lose
// more to rounding than they would in float16.
#ifndef CPU_KERNELS_ATTENTION_INT16_H
#define CPU_KERNELS_ATTENTION_INT16_H

#include "cpu/kernels/attention_words.h"

#define round_chunk CPU_KERNELS(attention_round_chunk)
#define round_queries CPU_KERNELS(attention_round_queries)
#define queries_suit CPU_KERNELS(attention_queries_suit)
#define score_int16_band CPU_KERNELS(attention_score_int16_band)
#define sum_int16_band CPU_KERNELS(attention_sum_int16_band)
#define may_raise_int16_band CPU_KERNELS(attention_may_raise_int16_band)
#define raise_int16_band CPU_KERNELS(attention_raise_int16_band)

// Both leave room under 2^15 and 2^16 for what rounding adds to a norm.
#define SHORT_NORM 32700.0f
#define LONG_NORM 65400.0f
// Winograd's inner product (see scaled_int16.h) adds an element of each operand in 16 bits, so none may be larger than
// this. The limit holds on every instruction set, so that all of them round alike. Weights are exempt: they are never
// negative, so that method can move them down by WEIGHT_SHIFT.
#define MAX_ELEMENT 16380.0f
#define WEIGHT_SHIFT 16384
// A row's sum of squares must be at most this. A value's must be at least its reciprocal, and any other that is less
// counts as that. So all scales, and their products with each other and with the weights, are normal numbers.
#define MAX_SQUARES 0x1p60f

// Weights are computed times 2 to this power, which centres the range in which their squares are normal numbers.
#define WEIGHT_BITS 10

// Has bits set where a sum of squares is too large or NaN.
VEC_INLINE ivec exceeds_range(vec squares) {
    return (ivec)vec_abs(squares) > (ivec)vec_splat(MAX_SQUARES);
}

// What an operand is multiplied by, given its sum of squares, its greatest magnitude and the limit on its norm.
VEC_INLINE vec scale_to(float norm, vec squares, vec greatest) {
    return norm / vec_max(vec_sqrt(vec_max(vec_splat(1 / MAX_SQUARES), squares)), greatest * (norm / MAX_ELEMENT));
}

// The lanes of `first` and then those of `second`, rounded.
VEC_INLINE uvec round_to_words(vec first, vec second) {
    return narrow_to_i16(vec_to_int(first), vec_to_int(second));
}

// ---- Keys and values (attention_int16_pack.c) ----

typedef struct int16_chunk {
    word_chunk words;
    bool has_keys, has_values; // they suit the method, and have been rounded
    uint32_t *key_corrections, *value_corrections;
    float *key_steps;                 // what 1 stands for in each key
    float *element_squares;           // the mean over the keys, for each element that varies
    float most_squares, longest_step; // among the keys
    float *value_powers; // each value was divided by 2 to this power, which is held as exp2_of_codes wants it,
    float *value_scales; // and so multiplied by this
    float *column_steps; // what 1 then stands for in each column
} int16_chunk;

// Gives the chunk its place at `room`, and returns the end of it.
VEC_INLINE float *place_int16_chunk(const cpu_attention_head *head, float *room, int16_chunk *into) {
    const int64_t key_size = cpu_padded_size(head->keys.size), value_size = cpu_padded_size(head->values.size);
    into->key_corrections = (uint32_t *)place_word_chunk(head, room, &into->words);
    into->value_corrections = into->key_corrections + WORD_KEY_STRIDE;
    into->key_steps = (float *)into->value_corrections + value_size;
    into->value_powers = into->key_steps + WORD_KEY_STRIDE;
    into->value_scales = into->value_powers + WORD_KEY_STRIDE;
    into->element_squares = into->value_scales + WORD_KEY_STRIDE;
    into->column_steps = into->element_squares + key_size;
    return into->column_steps + value_size;
}

// Rounds the keys and the values of a packed chunk, where they suit the method.
void round_chunk(const cpu_attention_head *head, const chunk *from, int16_chunk *into);

// ---- Queries (attention_int16_queries.c) ----

// A band's queries, without the head's scale. They are rounded once, for all chunks.
typedef struct int16_queries {
    enum { NOT_ROUNDED, ROUNDED, UNSUITED } state;
    uint32_t *words;
    float steps[ATTENTION_BAND_ROWS], squares[ATTENTION_BAND_ROWS];
    uint32_t corrections[ATTENTION_BAND_ROWS];
} int16_queries;

// The words of a task's band number `index`. Bands lie side by side for as long as they fit in CHUNK_STRIDE.
VEC_INLINE uint32_t *place_queries(uint32_t *room, int64_t size, int64_t index) {
    const int64_t words = cpu_query_words(size), abreast = CHUNK_STRIDE / words;
    return room + index / abreast * ATTENTION_BAND_ROWS * CHUNK_STRIDE + index % abreast * words;
}

// The rows of `queries` are padded with zeros to whole vectors.
void round_queries(const band *b, const float *queries, int64_t stride, cpu_attention_method method,
                   int16_queries *into);
// Whether the band's scores would be at least as accurate as with float16 operands.
bool queries_suit(const band *b, const int16_queries *queries, const int16_chunk *keys);

// ---- Bands (attention_int16_band.c) ----

// Does the work of score_band.
void score_int16_band(const band *b, const int16_queries *queries, const int16_chunk *keys);
// Does the work of weigh_band and sum_band.
void sum_int16_band(band *b, const int16_chunk *values, bool is_first);
// Does the work of raise_band and, if that succeeds, of sum_band. It needs scores that the first function accepts.
bool may_raise_int16_band(const band *b, const int16_queries *queries, const int16_chunk *keys);
bool raise_int16_band(band *b, const int16_queries *queries, const int16_chunk *rounded, bool is_first);

#endif

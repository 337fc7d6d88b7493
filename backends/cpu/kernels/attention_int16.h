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

#include "cpu/kernels/attention_panel.h"
#include "cpu/vector/across.h"
#include "cpu/vector/words.h"

#define round_keys CPU_KERNELS(attention_round_keys)
#define round_values CPU_KERNELS(attention_round_values)
#define round_queries CPU_KERNELS(attention_round_queries)
#define score_int16_band CPU_KERNELS(attention_score_int16_band)
#define sum_int16_band CPU_KERNELS(attention_sum_int16_band)

// Both leave room under 2^15 and 2^16 for what rounding adds to a norm.
#define SHORT_NORM 32700.0f
#define LONG_NORM 65400.0f

#define INT16_KEY_STRIDE CPU_CHUNK_STRIDE(CPU_INT16_CHUNK_KEYS)

// A *word* holds two int16 numbers that are neighbours along the depth of a product.
//
//   keys [key size / 2, INT16_KEY_STRIDE]     values [panels, CPU_INT16_CHUNK_KEYS / 2, PANEL_WIDTH]
typedef struct int16_chunk {
    bool has_vnni;
    bool has_keys, has_values; // they suit the method, and have been rounded
    uint32_t *keys, *values;
    float *key_steps;    // what 1 stands for in each key
    float *margins;      // for each element of a key; see round_keys
    float allowance;     // likewise
    float *value_powers; // each value was divided by 2 to this power, which is held as vec_exp2_coded wants it,
    float *value_scales; // and so multiplied by this
    float *column_steps; // what 1 then stands for in each column
} int16_chunk;

// Gives the chunk its place at `room`, and returns the end of it.
VEC_INLINE float *place_int16_chunk(const cpu_attention_head *head, float *room, int16_chunk *into) {
    const int64_t key_size = cpu_padded_size(head->keys.size), value_size = cpu_padded_size(head->values.size);
    into->keys = (uint32_t *)room;
    into->values = into->keys + key_size / 2 * INT16_KEY_STRIDE;
    into->key_steps = (float *)into->values + CPU_INT16_CHUNK_KEYS / 2 * value_size;
    into->value_powers = into->key_steps + INT16_KEY_STRIDE;
    into->value_scales = into->value_powers + INT16_KEY_STRIDE;
    into->margins = into->value_scales + INT16_KEY_STRIDE;
    into->column_steps = into->margins + key_size;
    return into->column_steps + value_size;
}

// These two round a packed chunk, and return whether it suits the method.
bool round_keys(const cpu_attention_head *head, const chunk *from, int16_chunk *into);
bool round_values(const cpu_attention_head *head, const chunk *from, int16_chunk *into);

// A band's queries, [rows, padded size / 2].
typedef struct int16_queries {
    uint32_t *words;
    float steps[ATTENTION_BAND_ROWS];
} int16_queries;

// Rounds `rows` queries, each times `scale`, and returns whether they suit the chunk's keys.
bool round_queries(const int16_chunk *keys, const float *queries, int64_t stride, int64_t rows, int64_t size,
                   float scale, int16_queries *into);

// Does the work of score_band.
void score_int16_band(const band *b, const int16_chunk *keys, const int16_queries *queries);
// Does the work of weigh_band and sum_band.
void sum_int16_band(band *b, const int16_chunk *values, bool is_first);

// Stores the lanes of `first` and then those of `second`, rounded.
VEC_INLINE void store_int16(int16_t *target, vec first, vec second) {
    uvec_store(target, narrow_to_i16(vec_to_int(first), vec_to_int(second)));
}

// ---- The exponential ----

// The *code* of an exponent x is CODE_OF_0 + CODE_STEP * x. From x = -127 on, that is a float from 512 up, whose
// significand holds the biased exponent of 2^x and then 15 bits of the fraction of x.
#define CODE_STEP 2.0f
#define CODE_OF_0 (512 + 127 * CODE_STEP)

// 2^x, given the code of an x below 128, with a relative error under 9e-5. It is 0 for an x below -126.
VEC_INLINE vec vec_exp2_coded(vec code) {
    static const float terms[] = {0.0780246616f / 8, 0.226067593f / 4, 0.695833032f / 2, 0.999925308f};
    code = vec_max(vec_splat(512), code);
    const vec whole = (vec)((uvec)code & ~0x7fffU);
    return vec_polynomial(code - whole, terms, 4) * (vec)((uvec)whole << 8);
}

#endif

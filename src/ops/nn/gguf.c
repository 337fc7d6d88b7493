// Decoding GGUF's blocks. Each format has one function, which gives element `i` of the block at `b`. Its comment
// draws the block as | field: bytes |. As in ggml, the quants are the quantised values.
#include "ops/nn/gguf.h"

#include <math.h>
#include <string.h>

#include "graph/element.h"

static uint32_t word_at(const uint8_t *bytes, size_t size) {
    uint32_t word = 0;
    memcpy(&word, bytes, size);
    return word;
}

static float float16_at(const uint8_t *bytes) {
    return fr_float16_to_float((uint16_t)word_at(bytes, 2));
}

// Field `i` of `bits` bits, where each run of `run` bytes gives the lowest fields of all its bytes first, then the
// next ones. With a run of 1 that is plain little-endian order.
static int field(const uint8_t *bytes, int i, int bits, int run) {
    int per_run = run * 8 / bits, within = i % per_run;
    return bytes[i / per_run * run + within % run] >> (within / run * bits) & ((1 << bits) - 1);
}

// ---- One scale for a block ----

// | scale: 2 | quants: 16 |
static float q4_0(const uint8_t *b, int i) {
    return float16_at(b) * (float)(field(b + 2, i, 4, 16) - 8);
}

// | scale: 2 | offset: 2 | quants: 16 |
static float q4_1(const uint8_t *b, int i) {
    return float16_at(b) * (float)field(b + 4, i, 4, 16) + float16_at(b + 2);
}

static int five_bits(const uint8_t *high_then_low, int i) {
    return field(high_then_low, i, 1, 1) << 4 | field(high_then_low + 4, i, 4, 16);
}

// | scale: 2 | high bits: 4 | low bits: 16 |
static float q5_0(const uint8_t *b, int i) {
    return float16_at(b) * (float)(five_bits(b + 2, i) - 16);
}

// | scale: 2 | offset: 2 | high bits: 4 | low bits: 16 |
static float q5_1(const uint8_t *b, int i) {
    return float16_at(b) * (float)five_bits(b + 4, i) + float16_at(b + 2);
}

// | scale: 2 | quants: 32 |
static float q8_0(const uint8_t *b, int i) {
    return float16_at(b) * (float)(int8_t)b[2 + i];
}

// | scale: 2 | sum: 2 | quants: 32 |
static float q8_1(const uint8_t *b, int i) {
    return float16_at(b) * (float)(int8_t)b[4 + i];
}

// | scale: 4 | quants: 256 | sums: 32 |
static float q8_k(const uint8_t *b, int i) {
    float scale;
    memcpy(&scale, b, sizeof scale);
    return scale * (float)(int8_t)b[4 + i];
}

// | scale: 2 | signs: 16 |
static float q1_0(const uint8_t *b, int i) {
    return field(b + 2, i, 1, 1) ? float16_at(b) : -float16_at(b);
}

// | scale: 2 | quants: 16 |
static float q2_0(const uint8_t *b, int i) {
    return float16_at(b) * (float)(field(b + 2, i, 2, 1) - 1);
}

// | quants: 32 | quants: 16 | quants: 4 | scale: 2 |
// Each byte is a fraction of 256, whose digits in base 3 are the quants.
static float tq1_0(const uint8_t *b, int i) {
    static const int powers[] = {1, 3, 9, 27, 81};
    int start = i < 160 ? 0 : i < 240 ? 32 : 48, run = i < 160 ? 32 : i < 240 ? 16 : 4, within = i - 5 * start;
    int quant = (b[start + within % run] * powers[within / run] & 255) * 3 >> 8;
    return float16_at(b + 52) * (float)(quant - 1);
}

// | quants: 64 | scale: 2 |
static float tq2_0(const uint8_t *b, int i) {
    return float16_at(b + 64) * (float)(field(b, i, 2, 32) - 1);
}

// ---- The K formats: a small integer scales each 16 or 32 elements ----

// | scales and minima: 16 | quants: 64 | scale: 2 | scale of minima: 2 |
static float q2_k(const uint8_t *b, int i) {
    int scale = b[i / 16] & 15, minimum = b[i / 16] >> 4;
    return float16_at(b + 80) * (float)scale * (float)field(b + 16, i, 2, 32) - float16_at(b + 82) * (float)minimum;
}

// | high bits: 32 | low bits: 64 | low bits of scales: 8 | their high bits: 4 | scale: 2 |
static float q3_k(const uint8_t *b, int i) {
    int scale = (field(b + 104, i / 16, 2, 4) << 4 | field(b + 96, i / 16, 4, 8)) - 32;
    return float16_at(b + 108) * (float)scale * (float)((field(b, i, 1, 32) << 2 | field(b + 32, i, 2, 32)) - 4);
}

// | scale: 2 | scale of minima: 2 | eight scales and eight minima of six bits: 12 |
static float with_minimum(const uint8_t *b, int i, int quant) {
    int part = i / 32;
    const uint8_t *at = b + 4 + part % 4;
    int scale = part < 4 ? at[0] & 63 : (at[0] >> 6) << 4 | (at[8] & 15);
    int minimum = part < 4 ? at[4] & 63 : (at[4] >> 6) << 4 | at[8] >> 4;
    return float16_at(b) * (float)scale * (float)quant - float16_at(b + 2) * (float)minimum;
}

// | the header above: 16 | quants: 128 |
static float q4_k(const uint8_t *b, int i) {
    return with_minimum(b, i, field(b + 16, i, 4, 32));
}

// | the header above: 16 | high bits: 32 | low bits: 128 |
static float q5_k(const uint8_t *b, int i) {
    return with_minimum(b, i, field(b + 16, i, 1, 32) << 4 | field(b + 48, i, 4, 32));
}

// | low bits: 128 | high bits: 64 | scales: 16 | scale: 2 |
static float q6_k(const uint8_t *b, int i) {
    int quant = (field(b + 128, i, 2, 32) << 4 | field(b, i, 4, 64)) - 32, scale = (int)(int8_t)b[192 + i / 16];
    return float16_at(b + 208) * (float)scale * (float)quant;
}

// ---- Four bits that index a table ----

static const float iq4_values[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const float doubled_fp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

// | scale: 2 | indices: 16 |
static float iq4_nl(const uint8_t *b, int i) {
    return float16_at(b) * iq4_values[field(b + 2, i, 4, 16)];
}

// | scale: 2 | high bits of scales: 2 | their low bits: 4 | indices: 128 |
static float iq4_xs(const uint8_t *b, int i) {
    int scale = (field(b + 2, i / 32, 2, 1) << 4 | field(b + 4, i / 32, 4, 1)) - 32;
    return float16_at(b) * (float)scale * iq4_values[field(b + 8, i, 4, 16)];
}

// | exponent: 1 | indices: 16 |
static float mxfp4(const uint8_t *b, int i) {
    return ldexpf(doubled_fp4[field(b + 1, i, 4, 16)], b[0] - 128);
}

// | four scales that are 8-bit floats without a sign: 4 | indices: 32 |
static float nvfp4(const uint8_t *b, int i) {
    int code = b[i / 16], exponent = code >> 3 & 15, fraction = code & 7;
    float half_scale = code == 127 ? 0 : ldexpf((float)(exponent ? 8 + fraction : 2 * fraction), exponent - 11);
    return half_scale * doubled_fp4[field(b + 4, i, 4, 8)];
}

// ---- The IQ formats: each 8 or 4 elements are a row of a codebook ----

// Seven stored signs imply the eighth, which makes the number of minus signs even.
static uint32_t with_parity(uint32_t signs) {
    return (signs & 127) | (uint32_t)__builtin_parity(signs & 127) << 7;
}

static float signed_by(uint32_t signs, int i, float value) {
    return signs >> i % 8 & 1 ? -value : value;
}

static float iq2(const uint8_t *b, int i, uint32_t scale, uint16_t row, uint32_t signs) {
    static const float values[4] = {8, 25, 43};
    return signed_by(signs, i, float16_at(b) * (0.5f + (float)scale) * 0.25f * values[row >> i % 8 * 2 & 3]);
}

// | scale: 2 | and then, for each 32 elements, | indices: 4 | four sets of signs and a scale: 4 |
static float iq2_xxs(const uint8_t *b, int i) {
    int part = 2 + i / 32 * 8, group = i / 8 % 4;
    uint32_t word = word_at(b + part + 4, 4);
    return iq2(b, i, word >> 28, fr_iq2xxs_codebook[b[part + group]], with_parity(word >> 7 * group));
}

// | scale: 2 | words of an index and signs: 64 | scales: 8 |
static float iq2_xs(const uint8_t *b, int i) {
    int at = 2 + i / 8 * 2;
    uint32_t word = word_at(b + at, 2);
    return iq2(b, i, (uint32_t)field(b + 66, i / 16, 4, 1), fr_iq2xs_codebook[word & 511], with_parity(word >> 9));
}

// | scale: 2 | low bits of indices: 32 | signs: 32 | high bits of indices: 8 | scales: 8 |
static float iq2_s(const uint8_t *b, int i) {
    int index = field(b + 66, i / 8, 2, 1) << 8 | b[2 + i / 8];
    return iq2(b, i, (uint32_t)field(b + 74, i / 16, 4, 1), fr_iq2s_codebook[index], b[34 + i / 8]);
}

// | scale: 2 | indices: 64 | words of four sets of signs and a scale: 32 |
static float iq3_xxs(const uint8_t *b, int i) {
    static const float values[] = {4, 12, 20, 28, 36, 44, 52, 62};
    int at = 66 + i / 32 * 4;
    uint32_t word = word_at(b + at, 4);
    float quant = values[fr_iq3xxs_codebook[b[2 + i / 4]] >> i % 4 * 4 & 7];
    return signed_by(with_parity(word >> i / 8 % 4 * 7), i,
                     float16_at(b) * (0.5f + (float)(word >> 28)) * 0.5f * quant);
}

// | scale: 2 | low bits of indices: 64 | high bits of indices: 8 | signs: 32 | scales: 4 |
static float iq3_s(const uint8_t *b, int i) {
    int index = field(b + 66, i / 4, 1, 1) << 8 | b[2 + i / 4], quant = fr_iq3s_codebook[index] >> i % 4 * 4 & 7;
    return signed_by(b[74 + i / 8], i,
                     float16_at(b) * (float)(2 * field(b + 106, i / 32, 4, 1) + 1) * (float)(2 * quant + 1));
}

static float iq1(float block_scale, int i, uint32_t scale, uint32_t index, bool shifts_down) {
    static const float values[4] = {0, 1, -1};
    float quant = values[fr_iq1s_codebook[index] >> i % 8 * 2 & 3] + (shifts_down ? -0.125f : 0.125f);
    return block_scale * (float)(2 * scale + 1) * quant;
}

// | scale: 2 | low bits of indices: 32 | words of four indices' high bits, a scale and a shift: 16 |
static float iq1_s(const uint8_t *b, int i) {
    int at = 34 + i / 32 * 2;
    uint32_t word = word_at(b + at, 2);
    return iq1(float16_at(b), i, word >> 12 & 7, (word >> i / 8 % 4 * 3 & 7) << 8 | b[2 + i / 8], word >> 15);
}

// | low bits of indices: 32 | their high bits and shifts: 16 |
// | words of four scales and a quarter of the block's scale: 8 |
static float iq1_m(const uint8_t *b, int i) {
    uint16_t block_scale = (uint16_t)(b[49] >> 4 | (b[51] >> 4) << 4 | (b[53] >> 4) << 8 | (b[55] >> 4) << 12);
    int at = 48 + i / 64 * 2;
    uint32_t high = (uint32_t)field(b + 32, i / 8, 4, 1), scale = word_at(b + at, 2) >> i / 16 % 4 * 3 & 7;
    return iq1(fr_float16_to_float(block_scale), i, scale, (high & 7) << 8 | b[i / 8], high >> 3);
}

#define FORMAT(name, elements, bytes) \
    { "gguf:" #name, elements, bytes, name }

const fr_gguf_format fr_gguf_formats[] = {
    FORMAT(q4_0, 32, 18),     FORMAT(q4_1, 32, 20),    FORMAT(q5_0, 32, 22),     FORMAT(q5_1, 32, 24),
    FORMAT(q8_0, 32, 34),     FORMAT(q8_1, 32, 36),    FORMAT(q2_k, 256, 84),    FORMAT(q3_k, 256, 110),
    FORMAT(q4_k, 256, 144),   FORMAT(q5_k, 256, 176),  FORMAT(q6_k, 256, 210),   FORMAT(q8_k, 256, 292),
    FORMAT(iq2_xxs, 256, 66), FORMAT(iq2_xs, 256, 74), FORMAT(iq3_xxs, 256, 98), FORMAT(iq1_s, 256, 50),
    FORMAT(iq4_nl, 32, 18),   FORMAT(iq3_s, 256, 110), FORMAT(iq2_s, 256, 82),   FORMAT(iq4_xs, 256, 136),
    FORMAT(iq1_m, 256, 56),   FORMAT(tq1_0, 256, 54),  FORMAT(tq2_0, 256, 66),   FORMAT(mxfp4, 32, 17),
    FORMAT(nvfp4, 64, 36),    FORMAT(q1_0, 128, 18),   FORMAT(q2_0, 64, 18),     {0},
};

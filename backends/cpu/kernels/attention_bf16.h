// attend_panel's two products in bfloat16, which needs no scales and so suits small heads. The functions exist only
// where VEC_HAS_BF16 is set.
#ifndef CPU_KERNELS_ATTENTION_BF16_H
#define CPU_KERNELS_ATTENTION_BF16_H

#include "cpu/kernels/attention_words.h"

#define pack_bf16_chunk CPU_KERNELS(attention_pack_bf16_chunk)
#define narrow_queries CPU_KERNELS(attention_narrow_queries)
#define score_bf16_band CPU_KERNELS(attention_score_bf16_band)
#define raise_bf16_band CPU_KERNELS(attention_raise_bf16_band)
#define sum_bf16_band CPU_KERNELS(attention_sum_bf16_band)

void pack_bf16_chunk(const cpu_attention_head *head, cpu_key_range range, const word_chunk *into);

// Rounds the band's queries, each times `scale`, into rows of `words` that are CHUNK_STRIDE apart. The rows of
// `queries` are padded with zeros to whole vectors.
void narrow_queries(const band *b, const float *queries, int64_t stride, float scale, uint32_t *words);

// These do the work of score_band and sum_band.
void score_bf16_band(const band *b, const uint32_t *queries, const word_chunk *words);
void sum_bf16_band(const band *b, const word_chunk *words, bool is_first);
// Does the work of raise_band and, if that succeeds, of sum_band. The queries are also multiplied by CODE_OF_E.
bool raise_bf16_band(band *b, const uint32_t *queries, const word_chunk *words, bool is_first);

#endif

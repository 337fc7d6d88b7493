// Choosing a token from logits.
#ifndef FR_GENERATE_SAMPLING_H
#define FR_GENERATE_SAMPLING_H

#include "base/status.h"
#include "ferrule/generate.h"

// A NULL sampling is greedy. Any other must pass this check before it is used.
fr_status fr_sampling_check(const ferrule_sampling *given);

// `tokens` are those of the sequence so far, and are below `count`. Of equal logits, the lowest token counts as the
// larger. A NaN among the logits is an error.
fr_status fr_choose_token(const ferrule_sampling *sampling, const float *logits, size_t count, const int64_t *tokens,
                          size_t token_count, int64_t *token);

#endif

// Regular expressions. ONNX's are in RE2's syntax, which PCRE2 reads too. As in RE2, no pattern takes exponential time.
#ifndef FR_OPS_PATTERN_H
#define FR_OPS_PATTERN_H

#include "base/memory.h"
#include "graph/tensor.h"

typedef struct fr_pattern fr_pattern; // never changes, so threads may share it
typedef struct fr_matcher fr_matcher; // one thread's working memory, for any pattern

// Both live in `arena`. A pattern is either for fr_match_whole or for fr_match_next.
fr_status fr_pattern_compile(fr_string source, bool matches_whole, fr_arena *arena, const fr_pattern **result);
fr_status fr_matcher_create(fr_arena *arena, fr_matcher **result);

// Text that is not UTF-8 matches nothing.
fr_status fr_match_whole(fr_matcher *matcher, const fr_pattern *pattern, fr_string text, bool *matches);
// Finds the leftmost match from `start` on, and of those the longest. Its bytes are NULL if there is none. The text
// must be valid UTF-8, and `start` the start of a character.
fr_status fr_match_next(fr_matcher *matcher, const fr_pattern *pattern, fr_string text, size_t start, fr_string *match);

#endif

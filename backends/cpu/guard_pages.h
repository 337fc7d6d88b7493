// The arena would hide a kernel's overrun from AddressSanitizer. So in a build with it, each buffer has a mapping of
// its own, which ends at a guard page and is poisoned around the buffer.
#ifndef CPU_GUARD_PAGES_H
#define CPU_GUARD_PAGES_H

#include <stddef.h>

// Aligned to FR_ALIGNMENT. NULL if there is no memory.
void *fr_cpu_guarded_alloc(size_t bytes);
// Poisons all but the first `used` bytes, in place of any earlier limit.
void fr_cpu_guarded_limit(void *buffer, size_t used, size_t bytes);
void fr_cpu_guarded_free(void *buffer, size_t bytes);

#endif

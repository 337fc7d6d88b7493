// A group of nodes as the host runs it: one Ferrule session, which reads and writes the host's tensors in place.
#ifndef EP_KERNEL_H
#define EP_KERNEL_H

#include "settings.h"

// `fused` is the node that stands for `group` in the host's graph. The kernel keeps nothing of either, but its runs
// read `settings`.
OrtStatus *ep_kernel_create(const OrtGraph *group, const OrtNode *fused, const ep_settings *settings,
                            OrtNodeComputeInfo **kernel);
// Accepts NULL.
void ep_kernel_free(OrtNodeComputeInfo *kernel);

#endif

// Rewrites of a segment that do not depend on shapes, and so are done once.
#ifndef FR_REWRITES_REWRITES_H
#define FR_REWRITES_REWRITES_H

#include "ops/builder.h"

fr_status fr_rewrite(fr_graph *segment);

#endif

// A sequence of maps that have the same keys, such as a classifier's scores by label. It is made in one allocation,
// whatever its length.
#ifndef FR_GRAPH_MAP_ROWS_H
#define FR_GRAPH_MAP_ROWS_H

#include "graph/value.h"

// Makes `rows` maps from `keys`, a vector that is copied once, to float32. The caller fills `values`, row by row.
fr_status fr_map_rows_create(const fr_tensor *keys, int64_t rows, float **values, ferrule_value **sequence);

#endif

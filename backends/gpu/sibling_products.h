// Products of one value by several weights, such as a layer's queries, keys and values, become one product.
#ifndef GPU_SIBLING_PRODUCTS_H
#define GPU_SIBLING_PRODUCTS_H

#include "graph/graph.h"

// The graph is tidy. It leaves the joined weights for fr_fold_constants, and sets `changed` if there are any.
fr_status fr_gpu_merge_sibling_products(fr_graph *graph, bool *changed);

#endif

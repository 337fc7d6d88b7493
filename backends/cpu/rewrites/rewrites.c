#include "cpu/rewrites/rewrites.h"

fr_status fr_cpu_rewrite(fr_graph *segment) {
    return fr_graph_tidy(segment);
}

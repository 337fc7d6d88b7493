// The stages that turn an fr_forest into the form of kernels/forest.h.
#ifndef CPU_FOREST_BUILD_H
#define CPU_FOREST_BUILD_H

#include "cpu/kernels/forest.h"
#include "ops/ml/forest.h"

// A node in the kernels' terms, before it has a place. A leaf has column 0.
typedef struct cpu_tree_test {
    uint32_t threshold, column, mask;
    int32_t next[2]; // left and right
    int32_t height;  // the most steps from it to a leaf
} cpu_tree_test;

typedef struct cpu_forest_build {
    const fr_forest *source;
    int lanes;
    fr_arena arena; // holds all that follows
    cpu_forest_counts counts;

    // From fr_cpu_forest_leaves.
    cpu_tree *trees;    // with only their targets
    uint32_t *payloads; // for each leaf of the source, what its threshold is to hold
    void *leaves;
    size_t leaf_bytes;

    // From fr_cpu_forest_tests.
    FR_LIST(cpu_forest_column) columns;
    double *points;
    int64_t point_count;
    FR_LIST(cpu_tree_test) tests;
    int32_t *test_of; // for each node of the source
} cpu_forest_build;

// Chooses the form of the leaves' votes, and writes them in it.
fr_status fr_cpu_forest_leaves(cpu_forest_build *build);
// Finds the columns, and restates each node as tests on their keys.
fr_status fr_cpu_forest_tests(cpu_forest_build *build);

#endif

// Walking decision trees without branches.
//
// A sample's features are first turned into unsigned 32-bit keys, one for each column of the forest. Every test, of any
// mode and element type, is then "go right if (key & mask) > threshold", and a missing value needs no case of its own.
//
// A node is named by the index of its first word. Siblings lie side by side, so a step is `node = child + goes_right`:
//
//     threshold threshold | column column | child child | mask mask      (masks only if the forest has sets)
//
// A column is named by where its keys start in a block of samples. A leaf is its own child and reads column 0, whose
// key is always 0, so a walk that has ended stays where it is. Its threshold holds its votes instead.
#ifndef CPU_KERNELS_FOREST_H
#define CPU_KERNELS_FOREST_H

#include <stdbool.h>
#include <stdint.h>

enum { CPU_NODE_THRESHOLD = 0, CPU_NODE_COLUMN = 2, CPU_NODE_CHILD = 4, CPU_NODE_MASK = 6 };

// The most samples that walk one tree together, and the most trees that one sample walks together.
#define CPU_FOREST_BLOCK 128
// A sweep takes a multiple of this many samples.
#define CPU_FOREST_SWEEP 64
// From one column's keys to the next one's, in a block. It is no power of two, so that columns spread over the cache.
#define CPU_FOREST_STRIDE (CPU_FOREST_BLOCK + 16)
// Samples that walk alone have their keys in smaller blocks, of this many samples with no gap between columns.
#define CPU_FOREST_SMALL_BLOCK 9
_Static_assert(CPU_FOREST_STRIDE == 16 * CPU_FOREST_SMALL_BLOCK, "a shift finds a column in a small block");
// A column of a set has a bit for each of this many values, and then one for NaN.
#define CPU_SET_BITS 31

typedef enum cpu_column_kind {
    CPU_ORDER_COLUMN, // of float32: cpu_float_key
    CPU_RANK_COLUMN,  // of float64: 1 plus the number of its points that are below the feature
    CPU_SET_COLUMN,   // the bit of the point that equals the feature, or 0
} cpu_column_kind;

typedef struct cpu_forest_column {
    int32_t kind, feature;
    uint32_t missing_key;
    int32_t first_point, point_count; // points are sorted
} cpu_forest_column;

// Keys that sort as floats do, with one zero. No number has the key 0 or UINT32_MAX.
static inline uint32_t cpu_float_key(uint32_t bits) {
    uint32_t negative = -(bits >> 31);
    return 0x80000000u + (((bits & INT32_MAX) ^ negative) - negative);
}

// How samples are taken through a tree, or one sample through a block of trees.
typedef struct cpu_walk {
    int32_t steps;     // that all walkers take
    int32_t is_ragged; // whether some may need more, which only they then take
} cpu_walk;

// The top of a tree is swept: each of its nodes is tested on whole vectors of samples. That needs no gather, and beats
// walking while a level has few nodes. A sample's place is the node where it would leave the swept part if it went left
// from now on. So a node need only move the samples that are at its own place and go right.
typedef struct cpu_swept_node {
    uint32_t column, mask, threshold, place, right_place;
} cpu_swept_node;

typedef struct cpu_tree {
    uint32_t first_place;
    int32_t first_swept, swept_count; // in the forest's `swept`, parents first
    cpu_walk walk;                    // after the sweep
    int32_t target;                   // under CPU_LEAF_ONE
} cpu_tree;

// What a leaf's threshold holds. A score that has had no vote is -0 under sums, which any other number replaces, and
// NaN under minima and maxima.
typedef enum cpu_leaf_kind {
    CPU_LEAF_ONE,  // a float32 weight for its tree's target, or the index of a float64 one in `leaves`
    CPU_LEAF_ROW,  // the index in `leaves` of a weight for each of `width` targets
    CPU_LEAF_LIST, // the index in `leaves` of its first cpu_leaf_vote
} cpu_leaf_kind;

typedef struct cpu_leaf_vote {
    int32_t target, is_last;
    double weight;
} cpu_leaf_vote;

typedef struct cpu_forest_counts {
    int64_t trees, columns, targets;
    int64_t width; // of a sample's scores while they are added up; a multiple of 4 under CPU_LEAF_ROW
    int32_t leaf_kind;
    int32_t extreme; // -1 to keep the least vote, 1 the greatest, or 0 to add votes
    bool has_sets, is_double;
} cpu_forest_counts;

typedef struct cpu_forest {
    cpu_forest_counts counts;
    const cpu_forest_column *columns;
    const double *points;
    const uint32_t *nodes, *roots;
    const cpu_swept_node *swept;
    const cpu_tree *trees;
    const cpu_walk *block_walks; // from the roots of each CPU_FOREST_BLOCK trees
    const void *leaves;
    const double *bases;
    int64_t base_count, divisor;
} cpu_forest;

// Where a sample's key for column 0 is, among small blocks.
static inline int64_t cpu_small_block_offset(const cpu_forest *forest, int64_t row) {
    int64_t within = row % CPU_FOREST_SMALL_BLOCK;
    return (row - within) * forest->counts.columns + within;
}

// Samples and scores are float32 or float64, as the forest is. Either result may be NULL.
typedef struct cpu_forest_rows {
    int64_t count;
    const void *samples;
    int64_t row_stride, feature_stride; // in elements
    void *scores;
    int64_t *best;
} cpu_forest_rows;

typedef struct cpu_forest_kernels {
    // Scores at most a block of samples, tree by tree. `keys` has CPU_FOREST_STRIDE words for each column, and `sums`
    // has `width` scores for each sample.
    void (*score_block)(const cpu_forest *forest, const cpu_forest_rows *rows, uint32_t *keys, void *sums);
    // For a few samples there are three stages instead. The first writes their keys in small blocks.
    void (*key_rows)(const cpu_forest *forest, const cpu_forest_rows *rows, uint32_t *keys);
    // The second finds one sample's leaf in each tree of a block. `leaves` has a word for each tree of the forest.
    void (*walk_trees)(const cpu_forest *forest, int64_t block, const uint32_t *keys, uint32_t *leaves);
    // The third scores each sample from its row of leaves. `sums` has `width` scores.
    void (*score_leaves)(const cpu_forest *forest, const cpu_forest_rows *rows, const uint32_t *leaves, void *sums);
} cpu_forest_kernels;

#endif

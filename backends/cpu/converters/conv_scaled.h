// Convolution by the block-scaled integer GEMM of kernels/scaled.h, for layers that accept less than float32.
//
// A scale belongs to one input pixel, or to one output pixel's window. So an input changes the rounding of only those
// outputs that depend on it.
#ifndef CPU_CONVERTERS_CONV_SCALED_H
#define CPU_CONVERTERS_CONV_SCALED_H

#include "cpu/converters/conv.h"
#include "cpu/scaled_matrix.h"

// ---- Choosing (conv_scaled_choice.c) ----

// The layout in which this layer's precision allows a matrix to be multiplied. Its `format` is NULL if there is none.
cpu_scaled_matrix fr_cpu_layer_layout(const cpu_lowering *lowering, const fr_node *layer, int64_t runs,
                                      int64_t run_length, int64_t N);
// Costs are in float32 multiply-adds. That of multiplying this many rows, once they are scaled:
double fr_cpu_scaled_gemm_cost(const cpu_scaled_matrix *layout, int64_t rows);
// And that of scaling this many runs.
double fr_cpu_scaling_cost(const cpu_scaled_matrix *layout, int64_t runs);
// Whether the layer should take this layout for a plain GEMM of this many rows, as below.
bool fr_cpu_prefers_scaled_gemm(const fr_node *layer, const cpu_scaled_matrix *layout, int64_t rows);

// The size of this many packed forms of one layout, one after another.
static inline int64_t cpu_scaled_forms_bytes(const cpu_scaled_matrix *layout, int64_t count) {
    return count * fr_round_up(fr_cpu_scaled_form_bytes(layout), FR_ALIGNMENT);
}

// A matrix for each of them, which lives as long as the plan; or NULL if any does not suit.
fr_status fr_cpu_open_scaled_forms(cpu_lowering *lowering, const cpu_scaled_matrix *layout, const void *forms,
                                   int64_t count, const cpu_scaled_matrix **matrices);

// Packs one group's filters, with a run for each tap. If they do not suit, `filters->words.panels` stays NULL.
fr_status fr_cpu_pack_scaled_filters(cpu_lowering *lowering, const cpu_conv *conv, int64_t group,
                                     cpu_scaled_matrix *filters);
// Whether a plain pointwise convolution should take such filters: they are allowed, and either gain or are forced.
bool fr_cpu_prefers_scaled_pointwise(const cpu_lowering *lowering, const cpu_conv *conv);
// Packs them if so. They live as long as the plan, and are NULL if they are not preferred or do not suit.
fr_status fr_cpu_choose_scaled_pointwise(cpu_lowering *lowering, const cpu_conv *conv,
                                         const cpu_scaled_matrix **filters);

// Lowers the convolution by the cheapest scaled method, if one is allowed and costs less than `to_beat`, or is forced.
fr_status fr_cpu_try_scaled_conv(cpu_lowering *lowering, const cpu_conv *conv, double to_beat, bool *lowered);

// Marks a step as one that multiplies by this many matrices like `filters`, in place of the node's float32 weights.
void fr_cpu_describe_scaled_step(cpu_step_info *info, const cpu_conv *conv, const cpu_scaled_matrix *filters,
                                 int64_t count);

// ---- The methods. Each leaves `lowered` false if the weights do not suit. ----

// One GEMM for each group, with a run for each tap.
fr_status fr_cpu_lower_scaled_direct(cpu_lowering *lowering, const cpu_conv *conv, bool *lowered);
// For an input with few channels: each output pixel's window is gathered, and scaled as one run.
fr_status fr_cpu_lower_scaled_windows(cpu_lowering *lowering, const cpu_conv *conv, bool *lowered);

// Winograd's F(2x2, 3x3), and F(2, 3) along one axis.
fr_status fr_cpu_lower_scaled_winograd(cpu_lowering *lowering, const cpu_conv *conv, bool *lowered);
fr_status fr_cpu_lower_scaled_pairs(cpu_lowering *lowering, const cpu_conv *conv, bool *lowered);

// ---- Their parts ----

#define CPU_PAIR_POSITIONS 4
#define CPU_SQUARE_POSITIONS 16

// The transformed filters at each position, for pairs along `axis`, or for square tiles if that is -1. They live as
// long as the plan, and are NULL if the weights do not suit.
fr_status fr_cpu_prepare_scaled_winograd(cpu_lowering *lowering, const cpu_conv *conv, int axis,
                                         const cpu_scaled_matrix **positions);

// How an image is cut into the tiles of F(2, 3). Tiles are numbered as pixels are, with `tiles` in place of `length`.
typedef struct cpu_pair_tiling {
    int64_t length, tiles, dilation, pad; // along the axis
    int64_t inner;                        // the pixels between neighbours on that axis
    int64_t channels, pixel_stride;
} cpu_pair_tiling;

// The axis that pairs would lie along, or -1.
int fr_cpu_pair_axis(const cpu_conv *conv);
// The geometry of the convolution over the other axes, whose pixels are the tiles and whose groups are the positions.
cpu_conv fr_cpu_conv_of_pairs(const cpu_conv *conv, int axis);
// Transforms `count` tiles of the input into dense pixels of that convolution.
void fr_cpu_transform_pairs(const cpu_context *context, const cpu_pair_tiling *tiling, const float *input,
                            int64_t first, int64_t count, float *tiles);

// Adds a step that scales each input pixel, with a run for each group, and pads the result with zeros. `filters` has an
// entry for each group, and lives as long as the plan. If `pairs` is not NULL, the pixels are the input's transformed
// tiles. Offsets in `im2col` count words.
fr_status fr_cpu_scaled_im2col(cpu_lowering *lowering, const cpu_conv *conv, const cpu_scaled_matrix *filters,
                               const cpu_pair_tiling *pairs, cpu_im2col *im2col);

#endif

// What the convolution methods share. Each writes its result channels-last; see kernels/image.h.
#ifndef CPU_CONVERTERS_CONV_H
#define CPU_CONVERTERS_CONV_H

#include "cpu/epilogue.h"
#include "cpu/kernels/image.h"
#include "cpu/matrix.h"
#include "ops/window.h"

typedef struct cpu_conv {
    const fr_node *node;
    fr_window window;
    int64_t batch, groups, in_channels, out_channels, taps;
    cpu_fusion fusion; // with the bias, and the nodes that follow
} cpu_conv;

// Fills in `conv`, with nothing fused yet.
fr_status fr_cpu_conv_geometry(const fr_node *node, cpu_conv *conv);
// The same, and absorbs the nodes that its epilogue can take.
fr_status fr_cpu_describe_conv(cpu_lowering *lowering, const fr_node *node, cpu_conv *conv);
// The pixels of the result, and of the input, in all their images.
static inline int64_t cpu_conv_pixels(const cpu_conv *conv) {
    int64_t pixels = conv->batch;
    for (int i = 0; i < conv->window.rank; i++) pixels *= conv->window.output[i];
    return pixels;
}

static inline int64_t cpu_conv_input_pixels(const cpu_conv *conv) {
    int64_t pixels = conv->batch;
    for (int i = 0; i < conv->window.rank; i++) pixels *= conv->window.input[i];
    return pixels;
}

// Whether it is one GEMM of the input's pixels by constant filters.
bool fr_cpu_is_plain_pointwise(const cpu_conv *conv);
// One group's constant filters as the B of a GEMM, whose K is the taps times the channels, with the fusion's scale.
cpu_matrix_source fr_cpu_filter_matrix(const cpu_conv *conv, int64_t group);
// Every group's filters, packed.
typedef struct cpu_conv_filters {
    cpu_matrix layout;   // of one group's
    const void **panels; // for each group; NULL if the filters are computed, and so are in `packed`
    fr_view packed_view;
    cpu_ref packed;
} cpu_conv_filters;

// Computed filters are packed by a step that this adds.
fr_status fr_cpu_pack_filters(cpu_lowering *lowering, const cpu_conv *conv, cpu_conv_filters *filters);

// Makes them readable by the step that was added last.
static inline void cpu_use_filters(cpu_lowering *lowering, cpu_conv_filters *filters) {
    if (!filters->panels) filters->packed = fr_cpu_use(lowering, &filters->packed_view);
}

static inline cpu_matrix cpu_group_filters(const cpu_context *context, const cpu_conv_filters *filters, int64_t group) {
    cpu_matrix matrix = filters->layout;
    matrix.panels = filters->panels ? filters->panels[group]
                                    : (char *)cpu_at(context, filters->packed) + group * fr_cpu_matrix_bytes(&matrix);
    return matrix;
}

// A step's description, with the convolution's arithmetic and traffic.
cpu_step_info fr_cpu_conv_info(const cpu_conv *conv, const char *kind, cpu_step_fn run, size_t params_size);

// The first image of the input and of the result, in one or two dimensions, without their addresses.
typedef struct cpu_conv_images {
    cpu_image input, output;
    fr_view input_view, output_view;
} cpu_conv_images;

fr_status fr_cpu_conv_images(cpu_lowering *lowering, const cpu_conv *conv, cpu_conv_images *images);

// An im2col matrix that is never built: where the GEMM finds its rows in the padded input (see kernels/gemm.h). The
// offset of element i of `rows` is where output pixel i's window starts. The window is `runs` runs of `run_length`
// elements.
typedef struct cpu_im2col {
    fr_view input; // with its padding
    fr_view rows;
    const int64_t *run_offsets;
    int64_t runs, run_length;
} cpu_im2col;

// Copies the input into a padded channels-last buffer, unless it can be read as it is. An input of bytes never has
// gaps, and is padded with the one element of `fill` (its zero point), or with 0 if that is NULL.
fr_status fr_cpu_implicit_im2col(cpu_lowering *lowering, const cpu_conv *conv, const fr_edge *fill, cpu_im2col *im2col);
// The same for a float32 input in planes, whose windows are read in the filters' own order.
fr_status fr_cpu_planar_im2col(cpu_lowering *lowering, const cpu_conv *conv, cpu_im2col *im2col);

// The parts of those, for a step that fills the padded image itself.
fr_shape fr_cpu_padded_shape(const cpu_conv *conv);
fr_view fr_cpu_inside_padding(const cpu_conv *conv, const fr_view *padded);
// Adds a step that zeroes the border of a dense channels-last image.
fr_status fr_cpu_clear_border(cpu_lowering *lowering, const cpu_conv *conv, const fr_view *padded);
// Fills in the rest of `im2col` from its `input`, with one run for each tap.
fr_status fr_cpu_locate_taps(cpu_lowering *lowering, const cpu_conv *conv, cpu_im2col *im2col);

// The costs of the methods below are in multiply-adds.

// Direct convolution: one GEMM whose K is the taps times the channels. It takes any convolution.
fr_status fr_cpu_lower_direct_conv(cpu_lowering *lowering, const cpu_conv *conv);
// Its cost, with or without the gain from Winograd's inner product.
double fr_cpu_direct_cost(const cpu_lowering *lowering, const cpu_conv *conv, bool with_inner_product);
// Whether it is expected to skip many zeros of the input; see sparse_gemm.h.
bool fr_cpu_conv_expects_zeros(const cpu_lowering *lowering, const cpu_conv *conv);
// Whether it is expected to use Winograd's inner product otherwise; see matrix_winograd.h.
bool fr_cpu_conv_expects_inner_product(const cpu_lowering *lowering, const cpu_conv *conv);

// Planar convolution, for an input with few channels that is stored in planes.
fr_status fr_cpu_suits_planar_conv(cpu_lowering *lowering, const cpu_conv *conv, bool *suits);
fr_status fr_cpu_lower_planar_conv(cpu_lowering *lowering, const cpu_conv *conv);

// Two methods for so few results in a group that most of a GEMM's lanes would be idle; see kernels/narrow_conv.h. Each
// takes a `conv` with nothing fused yet, and only clears `done` if it does not suit that.
fr_status fr_cpu_try_row_conv(cpu_lowering *lowering, const cpu_conv *conv, bool *done);
fr_status fr_cpu_try_dot_conv(cpu_lowering *lowering, const cpu_conv *conv, bool *done);

// If this element-wise node is a batch normalisation or a gate that leads to a pointwise convolution, makes it part of
// that convolution's step. The node has passed fr_cpu_can_emit.
fr_status fr_cpu_fuse_prologue(cpu_lowering *lowering, const fr_node *node, bool *fused);

// Clipped convolution, which skips the multiplications by padding. The cost is infinite where it does not apply.
double fr_cpu_clipped_cost(const cpu_blocking *blocking, const cpu_conv *conv);
fr_status fr_cpu_lower_clipped_conv(cpu_lowering *lowering, const cpu_conv *conv);

// Whether it is a plain 3x3 convolution, which square Winograd tiles need; and how many of this side cover its result.
bool fr_cpu_suits_square_tiles(const cpu_conv *conv);
int64_t fr_cpu_square_tiles(const cpu_conv *conv, int size);
// The side of the square tile that would be fastest, whose cost replaces `to_beat`. It is 0 if none applies or costs
// less than that.
int fr_cpu_winograd_size(const cpu_lowering *lowering, const cpu_conv *conv, double *to_beat);
fr_status fr_cpu_lower_winograd(cpu_lowering *lowering, const cpu_conv *conv, int size);
// The transformed filters at the first position. The others follow.
fr_status fr_cpu_prepare_winograd(cpu_lowering *lowering, const cpu_conv *conv, int size, cpu_matrix *filters);
// See fr_cpu_may_prepare.
bool fr_cpu_may_prepare_winograd(const cpu_lowering *lowering, const cpu_conv *conv, int size);
// As fr_cpu_winograd_size, for 1-D tiles: the axis that they should lie along, or -1.
int fr_cpu_winograd_axis(const cpu_lowering *lowering, const cpu_conv *conv, double *to_beat);
fr_status fr_cpu_lower_winograd_1d(cpu_lowering *lowering, const cpu_conv *conv, int axis);
// Fills in Winograd's filter transform G, which has 4 or 6 rows of three factors.
void fr_cpu_winograd_rows(int positions, double rows[][3]);

// Whether a grouped convolution has groups so narrow that the depthwise kernel should take it.
bool fr_cpu_has_narrow_groups(const cpu_lowering *lowering, const cpu_conv *conv);
fr_status fr_cpu_lower_depthwise(cpu_lowering *lowering, const cpu_conv *conv);
// Whether `expansion` is pointwise, and its result so large that it is best fused with the depthwise one after it.
fr_status fr_cpu_should_fuse_expansion(cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise,
                                       bool *should);
fr_status fr_cpu_lower_expanded(cpu_lowering *lowering, const cpu_conv *expansion, const cpu_conv *depthwise);

#endif

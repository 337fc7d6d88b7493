// Conv: its geometry and epilogue, and the choice of method.
#include "cpu/converters/conv.h"

#include "cpu/converters/conv_scaled.h"
#include "cpu/converters/converters.h"
#include "ops/nn/sample.h"

// A bias that is not a constant is added as a residual that every pixel shares.
static fr_status add_bias(cpu_lowering *lowering, cpu_conv *conv) {
    const fr_edge *bias = fr_node_input(conv->node, fr_node_is(conv->node, OP_DeformConv) ? FR_DEFORM_BIAS : 2);
    cpu_fusion *fusion = &conv->fusion;
    if (!bias) return NULL;
    if (bias->weight) return fr_cpu_fuse_bias(lowering, fusion, bias, 1);
    fr_view view;
    FR_TRY(fr_cpu_dense_view(lowering, bias, NULL, &view));
    for (; view.shape.rank < fusion->result->shape.rank - 1; view.shape.rank++) view.shape.dims[view.shape.rank] = 1;
    fr_cpu_fuse_residual(fusion, &view);
    return NULL;
}

fr_status fr_cpu_conv_geometry(const fr_node *node, cpu_conv *conv) {
    const fr_shape *input = &node->inputs[0]->shape, *filter = &node->inputs[1]->shape;
    *conv = (cpu_conv){
        .node = node,
        .batch = input->dims[0],
        .groups = ferrule_node_int(node, "group", 1),
        .in_channels = input->dims[1],
        .out_channels = filter->dims[0],
        .taps = fr_shape_span(filter, 2, filter->rank),
        .fusion = fr_cpu_fusion_start(node->outputs[0], 1),
    };
    return fr_window_of(node, input, filter, &conv->window);
}

fr_status fr_cpu_describe_conv(cpu_lowering *lowering, const fr_node *node, cpu_conv *conv) {
    FR_TRY(fr_cpu_conv_geometry(node, conv));
    FR_TRY(add_bias(lowering, conv));
    return fr_cpu_fuse_readers(lowering, &conv->fusion, true);
}

bool fr_cpu_is_plain_pointwise(const cpu_conv *conv) {
    const fr_window *window = &conv->window;
    for (int i = 0; i < window->rank; i++)
        if (window->stride[i] != 1 || window->pad_begin[i] || window->pad_end[i]) return false;
    return conv->taps == 1 && conv->groups == 1 && conv->node->inputs[1]->weight;
}

cpu_matrix_source fr_cpu_filter_matrix(const cpu_conv *conv, int64_t group) {
    int64_t K = conv->in_channels / conv->groups * conv->taps, N = conv->out_channels / conv->groups;
    return (cpu_matrix_source){.weight = conv->node->inputs[1]->weight,
                               .first = group * N * K,
                               .K = K,
                               .N = N,
                               .transposed = true,
                               .taps = conv->taps,
                               .scale = conv->fusion.scale ? conv->fusion.scale + group * N : NULL};
}

cpu_step_info fr_cpu_conv_info(const cpu_conv *conv, const char *kind, cpu_step_fn run, size_t params_size) {
    const fr_node *node = conv->node;
    int64_t elements = fr_shape_count(&node->inputs[0]->shape) + fr_shape_count(&node->inputs[1]->shape) +
                       fr_shape_count(&node->outputs[0]->shape) * (conv->fusion.has_residual ? 2 : 1);
    return (cpu_step_info){node, kind, run, params_size, node->flops, 4.0 * (double)elements, .is_float_gemm = true};
}

fr_status fr_cpu_conv_images(cpu_lowering *lowering, const cpu_conv *conv, cpu_conv_images *images) {
    const fr_window *window = &conv->window;
    int x = window->rank - 1;
    images->input = (cpu_image){NULL, x ? window->input[0] : 1, window->input[x], conv->in_channels};
    images->output = (cpu_image){NULL, x ? window->output[0] : 1, window->output[x], conv->out_channels};
    FR_TRY(fr_cpu_rows_view(lowering, conv->node->inputs[0], 1, &images->input_view, &images->input.pixel_stride));
    return fr_cpu_rows_output(lowering, conv->fusion.result, 1, &images->output_view, &images->output.pixel_stride);
}

static fr_status convert_depthwise(void *builder, const fr_node *node) {
    cpu_conv conv;
    bool done;
    FR_TRY(fr_cpu_conv_geometry(node, &conv));
    FR_TRY(fr_cpu_try_row_conv(builder, &conv, &done));
    if (done) return NULL;
    FR_TRY(fr_cpu_describe_conv(builder, node, &conv));
    return fr_cpu_lower_depthwise(builder, &conv);
}

// Returns the edge's only reader if that is a depthwise convolution with constant weights and bias; else NULL.
static const fr_node *depthwise_reader(const cpu_lowering *lowering, const fr_edge *edge) {
    const fr_node *node = fr_cpu_sole_reader(lowering, edge);
    if (!fr_node_is(node, OP_Conv) || !node->outputs[0] || !fr_shape_count(&node->outputs[0]->shape)) return NULL;
    const ferrule_converter *converter = fr_device_converter(lowering->device, node, NULL);
    const fr_edge *bias = fr_node_input(node, 2);
    return converter && converter->convert == convert_depthwise && (!bias || bias->weight) ? node : NULL;
}

// The cheapest float32 method. If no member says otherwise, it is direct or planar convolution.
typedef struct float_method {
    int winograd_size, winograd_axis;
    bool clips;
    double cost;
} float_method;

static float_method choose_float_method(const cpu_lowering *lowering, const cpu_conv *conv) {
    const cpu_blocking *blocking = lowering->target->blocking;
    const double direct = fr_cpu_direct_cost(lowering, conv, false), clipped = fr_cpu_clipped_cost(blocking, conv);
    float_method best = {.winograd_axis = -1, .clips = clipped < blocking->clipped.margin * direct};
    if (lowering->target->may_use_winograd && conv->node->inputs[1]->weight && conv->groups == 1) {
        best.cost = blocking->winograd.margin * (best.clips ? clipped : direct);
        best.winograd_size = fr_cpu_winograd_size(lowering, conv, &best.cost);
        if (!best.winograd_size) best.winograd_axis = fr_cpu_winograd_axis(lowering, conv, &best.cost);
        if (best.winograd_axis >= 0) best.cost *= blocking->winograd_1d.overhead;
        if (best.winograd_size || best.winograd_axis >= 0) return best;
    }
    best.cost = best.clips ? clipped : fr_cpu_direct_cost(lowering, conv, true);
    return best;
}

static fr_status lower_by_cheapest_method(cpu_lowering *lowering, const cpu_conv *conv) {
    if (fr_cpu_has_narrow_groups(lowering, conv)) return fr_cpu_lower_depthwise(lowering, conv);
    const float_method method = choose_float_method(lowering, conv);
    bool is_scaled, planar;
    FR_TRY(fr_cpu_try_scaled_conv(lowering, conv, method.cost, &is_scaled));
    if (is_scaled) return NULL;
    if (method.winograd_size) return fr_cpu_lower_winograd(lowering, conv, method.winograd_size);
    if (method.winograd_axis >= 0) return fr_cpu_lower_winograd_1d(lowering, conv, method.winograd_axis);
    if (method.clips) return fr_cpu_lower_clipped_conv(lowering, conv);
    FR_TRY(fr_cpu_suits_planar_conv(lowering, conv, &planar));
    return planar ? fr_cpu_lower_planar_conv(lowering, conv) : fr_cpu_lower_direct_conv(lowering, conv);
}

static fr_status convert_dense(void *builder, const fr_node *node) {
    cpu_conv conv, next;
    bool done;
    FR_TRY(fr_cpu_conv_geometry(node, &conv));
    FR_TRY(fr_cpu_try_row_conv(builder, &conv, &done));
    if (!done) FR_TRY(fr_cpu_try_dot_conv(builder, &conv, &done));
    if (done) return NULL;
    FR_TRY(fr_cpu_describe_conv(builder, node, &conv));
    const fr_node *reader = depthwise_reader(builder, conv.fusion.result);
    bool fuses = false;
    if (reader) {
        FR_TRY(fr_cpu_conv_geometry(reader, &next));
        FR_TRY(fr_cpu_should_fuse_expansion(builder, &conv, &next, &fuses));
    }
    if (!fuses) return lower_by_cheapest_method(builder, &conv);
    fr_cpu_absorb(builder, reader);
    FR_TRY(fr_cpu_describe_conv(builder, reader, &next));
    return fr_cpu_lower_expanded(builder, &conv, &next);
}

static const char *check_depthwise(const ferrule_device *device, const fr_node *node) {
    (void)device;
    const fr_shape *filter = &node->inputs[1]->shape;
    bool depthwise = (filter->rank == 3 || filter->rank == 4) && filter->dims[1] == 1 && filter->dims[0] > 1 &&
                     filter->dims[0] == ferrule_node_int(node, "group", 1);
    return depthwise ? NULL : "it is not a depthwise convolution in one or two dimensions";
}

CPU_CONVERTER(dense_conv, FR_OPS(Conv), CPU_FLOATS, convert_dense, .priority = -1);
CPU_CONVERTER(depthwise_conv, FR_OPS(Conv), CPU_FLOATS, convert_depthwise, .constant_inputs = FERRULE_BIT(1),
              .check = check_depthwise);

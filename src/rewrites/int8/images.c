#include "rewrites/int8/images.h"

#include <string.h>

#include "base/numbers.h"
#include "graph/element.h"
#include "ops/nn/resize.h"
#include "ops/parameters.h"
#include "rewrites/patterns.h"

// Operators' own rules are asked about an image with this size along every axis but the channels.
#define SAMPLE_SIZE 61

static bool is_float(const fr_edge *edge) {
    return edge && edge->type.kind == FERRULE_TENSOR && edge->type.dtype == FERRULE_FLOAT32;
}

static bool has_constant_filters(const fr_node *node) {
    const fr_edge *filters = node->inputs[1];
    return is_float(filters) && filters->weight && filters->shape.rank >= 3 && fr_shape_count(&filters->shape) > 0 &&
           ferrule_node_int(node, "group", 1) > 0 && filters->shape.dims[0] % ferrule_node_int(node, "group", 1) == 0;
}

bool fr_is_constant_conv(const fr_node *node) {
    return fr_is_plain(node, OP_Conv) && has_constant_filters(node) && is_float(node->inputs[0]) &&
           !node->inputs[0]->weight && is_float(fr_node_output(node, 0));
}

static bool succeeds(fr_status status) {
    ferrule_status_free(status);
    return !status;
}

static bool is_channel_axis(int64_t axis, int rank) {
    return axis == 1 || axis == 1 - rank;
}

// A call of the node on a sample of `image`; NULL unless its other inputs are small constants.
static fr_call *call_on(fr_edge_call *storage, const fr_node *node, fr_image image) {
    for (int i = 1; i < node->input_count; i++)
        if (node->inputs[i] && !fr_edge_tensor(node->inputs[i])) return NULL;
    fr_call_from_edges(storage, node);
    fr_shape *shape = &storage->tensors[0].shape;
    shape->rank = image.rank;
    for (int axis = 0; axis < image.rank; axis++) shape->dims[axis] = axis == 1 ? image.channels : SAMPLE_SIZE;
    return &storage->call;
}

static fr_image made_from(fr_image input, fr_image_source source) {
    return (fr_image){input.rank, source, input.channels};
}

// ---- One function for each kind of node. It gives the image that the node makes, or one of rank 0. ----

static bool broadcasts_to(const fr_edge *constant, fr_image image) {
    const fr_shape *shape = &constant->shape;
    int missing = image.rank - shape->rank;
    if (missing < 0 || (missing == 0 && shape->dims[0] != 1)) return false;
    return missing > 1 || shape->dims[1 - missing] == 1 || shape->dims[1 - missing] == image.channels;
}

static fr_image mapped(const fr_image *images, const fr_node *node) {
    fr_image result = {0};
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i] && images[node->inputs[i]->id].channels > result.channels)
            result = made_from(images[node->inputs[i]->id], FR_IMAGE_MAPPED);
    for (int i = 0; i < node->input_count && result.rank; i++) {
        const fr_edge *input = node->inputs[i];
        if (!input) continue;
        fr_image image = images[input->id];
        bool fits = input->weight
                        ? broadcasts_to(input, result)
                        : image.rank == result.rank && (image.channels == 1 || image.channels == result.channels);
        if (!fits) return (fr_image){0};
    }
    return result;
}

static fr_image joined(const fr_image *images, const fr_node *node) {
    fr_image result = {images[node->inputs[0]->id].rank, FR_IMAGE_PICKED};
    for (int i = 0; i < node->input_count; i++) {
        if (!node->inputs[i] || images[node->inputs[i]->id].rank != result.rank) return (fr_image){0};
        result.channels += images[node->inputs[i]->id].channels;
    }
    bool fits = is_channel_axis(ferrule_node_int(node, "axis", 1), result.rank) && result.channels <= INT32_MAX;
    return fits ? result : (fr_image){0};
}

static fr_image sliced(const fr_node *node, fr_image input) {
    fr_edge_call storage;
    const fr_call *call = call_on(&storage, node, input);
    const fr_tensor *axes = fr_edge_tensor(fr_node_input(node, 3));
    fr_slice slice;
    if (!call || !axes || fr_shape_count(&axes->shape) != 1 || !is_channel_axis(fr_get_int(axes, 0), input.rank) ||
        !succeeds(fr_slice_of(call, &slice)) || slice.step[1] != 1 || !slice.shape.dims[1])
        return (fr_image){0};
    return (fr_image){input.rank, FR_IMAGE_PICKED, slice.shape.dims[1], slice.start[1]};
}

static fr_image resized(const fr_node *node, fr_image input) {
    fr_edge_call storage;
    const fr_call *call = call_on(&storage, node, input);
    fr_resize resize;
    if (!call || !strcmp(ferrule_node_string(node, "coordinate_transformation_mode", ""), "tf_crop_and_resize") ||
        !succeeds(fr_resize_of(call, &resize)) || resize.scale[0] != 1 || resize.scale[1] != 1)
        return (fr_image){0};
    bool has_sizes = fr_node_input(node, 3); // which would fix the batch, whatever it was in the sample
    return has_sizes ? (fr_image){0}
                     : made_from(input, resize.mode == FR_RESIZE_NEAREST ? FR_IMAGE_PICKED : FR_IMAGE_FILTERED);
}

static fr_image mean_of_pixels(const fr_node *node, fr_image input) {
    fr_edge_call storage;
    const fr_call *call = call_on(&storage, node, input);
    uint32_t axes = 0;
    bool fits = call && ferrule_node_int(node, "keepdims", 1) && succeeds(fr_reduced_axes_of(call, &axes)) &&
                axes == (1u << input.rank) - 4;
    return fits ? made_from(input, FR_IMAGE_AVERAGED) : (fr_image){0};
}

static fr_image padded(const fr_node *node, fr_image input) {
    fr_edge_call storage;
    const fr_call *call = call_on(&storage, node, input);
    fr_padding padding;
    bool fits = call && succeeds(fr_padding_of(call, &padding)) && !padding.before[0] && !padding.after[0] &&
                !padding.before[1] && !padding.after[1];
    return fits ? made_from(input, FR_IMAGE_FILTERED) : (fr_image){0};
}

static fr_image transposed_conv(const fr_node *node) {
    if (!has_constant_filters(node)) return (fr_image){0};
    const fr_shape *filters = &node->inputs[1]->shape;
    return (fr_image){filters->rank, FR_IMAGE_FILTERED, filters->dims[1] * ferrule_node_int(node, "group", 1)};
}

static fr_image result_of(const fr_image *images, const fr_node *node) {
    if (fr_is_constant_conv(node))
        return (fr_image){node->inputs[1]->shape.rank, FR_IMAGE_CONVOLVED, node->inputs[1]->shape.dims[0]};
    if (node->op->flags & FR_OP_ELEMENTWISE) return mapped(images, node);
    fr_image input = images[node->inputs[0]->id];
    if (!input.rank) return input;
    switch (node->opcode) {
    case OP_BatchNormalization:
        return fr_batch_norm_is_training(node) ? (fr_image){0} : made_from(input, FR_IMAGE_MAPPED);
    case OP_GlobalMaxPool:
    case OP_GroupNormalization:
    case OP_InstanceNormalization:
    case OP_LRN: return made_from(input, FR_IMAGE_FILTERED);
    case OP_Pad: return padded(node, input);
    case OP_MaxPool: return made_from(input, FR_IMAGE_PICKED);
    case OP_AveragePool:
    case OP_GlobalAveragePool: return made_from(input, FR_IMAGE_AVERAGED);
    case OP_ReduceMean: return mean_of_pixels(node, input);
    case OP_Concat: return joined(images, node);
    case OP_Slice: return sliced(node, input);
    case OP_Resize: return resized(node, input);
    case OP_ConvTranspose: return transposed_conv(node);
    default: return (fr_image){0};
    }
}

static void find_parts(fr_image *images, const fr_node *split) {
    enum { MOST_PARTS = 16 };
    fr_image input = images[split->inputs[0]->id];
    if (!input.rank || split->output_count > MOST_PARTS ||
        !is_channel_axis(ferrule_node_int(split, "axis", 0), input.rank))
        return;
    for (int i = 0; i < split->output_count; i++)
        if (!split->outputs[i]) return;
    fr_edge_call storage;
    fr_tensor parts[MOST_PARTS] = {0};
    fr_arena scratch = {0};
    fr_call *call = call_on(&storage, split, input);
    if (!call) return;
    call->out = parts;
    call->scratch = &scratch;
    bool fits = succeeds(fr_call_shapes(call));
    fr_arena_free(&scratch);
    for (int i = 0; i < split->output_count && fits; i++) fits = parts[i].shape.dims[1] > 0;
    int64_t first = 0;
    for (int i = 0; i < split->output_count && fits; first += parts[i++].shape.dims[1])
        images[split->outputs[i]->id] = (fr_image){input.rank, FR_IMAGE_PICKED, parts[i].shape.dims[1], first};
}

static bool gives_pixel(const fr_image *images, const fr_node *node) {
    if (fr_node_is(node, OP_GlobalAveragePool) || fr_node_is(node, OP_GlobalMaxPool) || fr_node_is(node, OP_ReduceMean))
        return true;
    if (fr_node_is(node, OP_Resize) || fr_node_is(node, OP_ConvTranspose)) return false;
    for (int i = 0; i < node->input_count; i++) {
        const fr_edge *input = node->inputs[i];
        if (input && images[input->id].rank && !images[input->id].is_pixel) return false;
    }
    return true;
}

// What a convolution that reads the edge says of it.
static fr_image as_read(const fr_edge *edge) {
    for (int i = 0; i < edge->use_count; i++) {
        const fr_node *conv = edge->uses[i];
        if (!fr_is_constant_conv(conv) || conv->inputs[0] != edge) continue;
        const fr_shape *filters = &conv->inputs[1]->shape;
        return (fr_image){filters->rank, FR_IMAGE_FOREIGN, filters->dims[1] * ferrule_node_int(conv, "group", 1)};
    }
    return (fr_image){0};
}

void fr_find_images(const fr_graph *graph, fr_image *images) {
    for (size_t i = 0; i < graph->edges.count; i++) images[i] = as_read(graph->edges.items[i]);
    for (size_t i = 0; i < graph->nodes.count; i++) {
        const fr_node *node = graph->nodes.items[i];
        if (!fr_is_plain(node, node->opcode) || node->op->flags & FR_OP_NEVER_FOLDED || !fr_node_input(node, 0) ||
            !is_float(fr_node_output(node, 0)))
            continue;
        if (fr_node_is(node, OP_Split)) find_parts(images, node);
        fr_image result = node->output_count == 1 ? result_of(images, node) : (fr_image){0};
        if (!result.rank) continue;
        result.is_pixel = gives_pixel(images, node);
        images[node->outputs[0]->id] = result;
    }
}

// 16-bit floats are widened before convolutions are quantised, so they count as float32 here.
fr_status fr_mark_images(const fr_graph *graph, bool *is_image) {
    fr_graph *widened;
    FR_TRY(fr_graph_clone(graph, &widened));
    for (size_t i = 0; i < widened->edges.count; i++) {
        ferrule_dtype *dtype = &widened->edges.items[i]->type.dtype;
        if (*dtype == FERRULE_FLOAT16 || *dtype == FERRULE_BFLOAT16) *dtype = FERRULE_FLOAT32;
    }
    fr_image *images = fr_arena_alloc(&widened->arena, graph->edges.count + 1, sizeof *images);
    if (images) fr_find_images(widened, images);
    for (size_t i = 0; images && i < graph->edges.count; i++) is_image[i] = images[i].rank && !images[i].is_pixel;
    fr_status status = images ? NULL : fr_out_of_memory();
    fr_graph_free(widened);
    return status;
}

#include "gpu/converters/converters.h"

#include "gpu/backend.h"
#include "gpu/source.h"

const char *fr_gpu_check_types(const ferrule_device *device, const fr_node *node) {
    (void)device;
    for (int i = 0; i < node->input_count + node->output_count; i++) {
        const fr_edge *edge = i < node->input_count ? node->inputs[i] : node->outputs[i - node->input_count];
        if (edge && !fr_gpu_value_type(edge->type.dtype))
            return "a GPU computes only with float32, float16, bool and integers of 8 to 64 bits";
    }
    return NULL;
}

// clang-format off
const ferrule_converter *const fr_gpu_converters[] = {
    &fr_gpu_real_function, &fr_gpu_number_function, &fr_gpu_binary, &fr_gpu_power, &fr_gpu_selection,
    &fr_gpu_cast_converter, &fr_gpu_batch_norm,
    &fr_gpu_shape, &fr_gpu_reshape, &fr_gpu_transpose, &fr_gpu_expand, &fr_gpu_slice, &fr_gpu_split, &fr_gpu_block_move,
    &fr_gpu_concat, &fr_gpu_pad, &fr_gpu_generate, &fr_gpu_triangle,
    &fr_gpu_gather, &fr_gpu_gather_places, &fr_gpu_scatter_places,
    &fr_gpu_reduce_reals, &fr_gpu_reduce_numbers, &fr_gpu_arg_extreme, &fr_gpu_global_pool, &fr_gpu_einsum,
    &fr_gpu_running_total,
    &fr_gpu_softmax, &fr_gpu_layer_norm, &fr_gpu_group_norm, &fr_gpu_lrn,
    &fr_gpu_matmul, &fr_gpu_gemm, &fr_gpu_convolution, &fr_gpu_pool, &fr_gpu_resize,
    NULL,
};
// clang-format on

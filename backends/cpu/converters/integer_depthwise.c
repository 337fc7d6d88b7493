// The step that runs a depthwise ConvInteger in one or two dimensions.
#include "cpu/kernels/integer_depthwise.h"

#include "cpu/converters/integer.h"
#include "cpu/weight_pieces.h"

// The limit on a thread's words. A filter that needs more is left to the GEMM.
#define MAX_WINDOW_PIXELS (1 << 16)

typedef struct depthwise_step {
    cpu_byte_depthwise conv;
    int64_t batch, channels, output_height, panel_width;
    int64_t bands, pieces, panels; // an image is cut along y, x and its channels
    cpu_planned_requantise output;
    cpu_ref input, zero;
    const cpu_thread_scratch *words;
} depthwise_step;

static void convolve_patches(const void *params, const cpu_context *context, int64_t begin, int64_t end, int thread) {
    const depthwise_step *step = params;
    const cpu_requantise output = fr_cpu_requantise_at(&step->output, context);
    const uint8_t *input = cpu_at(context, step->input), *zero = cpu_at(context, step->zero);
    cpu_byte_depthwise conv = step->conv;
    conv.zero = (zero ? *zero : 0) ^ conv.flip;
    conv.output = &output;
    conv.words = cpu_scratch_at(context, step->words, thread);
    for (int64_t i = begin; i < end; i++) {
        const int64_t piece = i / step->panels % step->pieces, bands = i / step->panels / step->pieces;
        const int64_t band = bands % step->bands, image = bands / step->bands;
        cpu_byte_patch patch = {.y = step->output_height * band / step->bands,
                                .x = conv.output_width * piece / step->pieces,
                                .channel = i % step->panels * step->panel_width};
        patch.rows = step->output_height * (band + 1) / step->bands - patch.y;
        patch.pixels = conv.output_width * (piece + 1) / step->pieces - patch.x;
        patch.channels = fr_min(step->panel_width, step->channels - patch.channel);
        conv.input = input + image * conv.height * conv.width * conv.pixel_stride;
        conv.first_result = image * step->output_height * conv.output_width;
        context->target->isa.integer_depthwise->convolve(&conv, &patch);
    }
}

static fr_status run_depthwise(const void *params, const cpu_context *context) {
    const depthwise_step *step = params;
    const int64_t patches = step->bands * step->pieces * step->panels;
    fr_cpu_apply_factor(&step->output, context);
    fr_cpu_parallel(context, step->batch * patches,
                    fr_ceil_div(step->output_height * step->conv.output_width * step->channels, patches),
                    convolve_patches, step);
    return NULL;
}

// ---- Packing ----

// The prepared form is the words of every panel, and then the sum of each channel's weights.
typedef struct packing {
    const depthwise_step *step;
    const fr_weight *weight;
    const int32_t *zeros; // or NULL
} packing;

static int64_t packed_words(const depthwise_step *step) {
    return step->panels * step->conv.planes * step->conv.kernel[1] * step->panel_width;
}

static fr_status fill_filters(const void *context, void *bytes) {
    const packing *job = context;
    const depthwise_step *step = job->step;
    const cpu_byte_depthwise *conv = &step->conv;
    ferrule_value *filters;
    FR_TRY(ferrule_weight_load(job->weight, &filters));
    const uint8_t *source = filters->tensor.data, flip = filters->tensor.dtype == FERRULE_UINT8 ? CPU_SIGN_BIT : 0;
    const int bits = 32 / conv->rows_in_word;
    uint32_t *words = bytes, *sums = words + packed_words(step);
    for (int64_t c = 0; c < step->channels; c++) {
        for (int64_t age = conv->kernel[0] - 1; age >= 0; age--) {
            const int64_t plane = c / step->panel_width * conv->planes + age / conv->rows_in_word;
            for (int64_t x = 0; x < conv->kernel[1]; x++) {
                const uint32_t weight = (uint32_t)((int8_t)(*source++ ^ flip) - (job->zeros ? job->zeros[c] : 0));
                words[(plane * conv->kernel[1] + x) * step->panel_width + c % step->panel_width] |=
                    (weight & ((1u << bits) - 1)) << (age % conv->rows_in_word * bits);
                sums[c] += weight;
            }
        }
    }
    ferrule_value_release(filters);
    return NULL;
}

static fr_status pack_filters(cpu_lowering *lowering, const fr_weight *weight, const int32_t *zeros,
                              depthwise_step *step) {
    fr_key recipe =
        fr_key_int(fr_cpu_recipe("integer depthwise", step->conv.rows_in_word, NULL, 0), step->conv.kernel[0]);
    recipe = fr_key_int(recipe, step->channels);
    if (zeros) recipe = fr_key_bytes(recipe, zeros, step->channels * sizeof *zeros);
    const int64_t words = packed_words(step) + step->panels * step->panel_width;
    const void *packed;
    FR_TRY(fr_cpu_prepare(lowering, weight, recipe, words * (int64_t)sizeof(uint32_t), fill_filters,
                          &(packing){step, weight, zeros}, &packed));
    step->conv.weights = packed;
    step->conv.weight_sums = (const int32_t *)packed + packed_words(step);
    return NULL;
}

// ---- Planning ----

bool fr_cpu_is_integer_depthwise(const cpu_conv *conv) {
    const fr_window *window = &conv->window;
    if (conv->groups == 1 || conv->groups != conv->in_channels || conv->groups != conv->out_channels) return false;
    return window->rank <= 2 && (double)conv->taps * (double)window->dilation[window->rank - 1] <= MAX_WINDOW_PIXELS;
}

static fr_status divide_image(cpu_lowering *lowering, depthwise_step *step) {
    const cpu_byte_depthwise *conv = &step->conv;
    const cpu_target *target = lowering->target;
    const int64_t extent = (conv->kernel[1] - 1) * conv->dilation[1] + 1;
    const int64_t lanes = fr_min(step->panel_width, fr_round_up(step->channels, target->isa.lanes));
    const int64_t pixel_bytes = conv->planes * lanes * (int64_t)sizeof(uint32_t);
    const int64_t room = fr_max(target->blocking->integer.depthwise_bytes / pixel_bytes, 2 * extent);
    step->pieces = fr_ceil_div(conv->output_width, (room - extent) / conv->stride[1] + 1);
    step->bands = fr_ceil_div(step->output_height, target->blocking->integer.depthwise_rows);
    // The layers before and after divide their pixels among the threads in the same way.
    if (step->batch % lowering->threads)
        step->bands = fr_min(fr_round_up(step->bands, lowering->threads), step->output_height);
    return fr_cpu_thread_scratch(lowering, room * pixel_bytes, &step->words);
}

fr_status fr_cpu_lower_integer_depthwise(cpu_lowering *lowering, const cpu_conv *conv,
                                         const cpu_integer_fusion *fused) {
    const fr_window *window = &conv->window;
    const int x = window->rank - 1;
    const int32_t *zeros = NULL;
    fr_view input;
    int64_t pixel_stride;
    FR_TRY(fr_cpu_weight_zero_points(lowering, conv->node, conv->out_channels, &zeros));
    FR_TRY(fr_cpu_rows_view(lowering, conv->node->inputs[0], 1, &input, &pixel_stride));
    cpu_step_info info =
        fr_cpu_integer_info(conv->node, fused, "int8 depthwise", run_depthwise, sizeof(depthwise_step));
    depthwise_step *step = fr_cpu_add_step(lowering, &info);
    FR_NEED(step);
    const bool as_bytes = fr_cpu_has_byte_dot(lowering->target) && !zeros && input.dtype == FERRULE_UINT8;
    *step = (depthwise_step){
        .conv = {.rows_in_word = as_bytes ? 4 : 2,
                 .height = x ? window->input[0] : 1,
                 .width = window->input[x],
                 .pixel_stride = pixel_stride,
                 .flip = input.dtype == FERRULE_INT8 ? CPU_SIGN_BIT : 0,
                 .kernel = {x ? window->kernel[0] : 1, window->kernel[x]},
                 .stride = {x ? window->stride[0] : 1, window->stride[x]},
                 .dilation = {x ? window->dilation[0] : 1, window->dilation[x]},
                 .pad = {x ? window->pad_begin[0] : 0, window->pad_begin[x]},
                 .int_bias = fused->int_bias,
                 .output_width = window->output[x]},
        .batch = conv->batch,
        .channels = conv->out_channels,
        .output_height = x ? window->output[0] : 1,
        .panel_width = fr_cpu_integer_panel_width(lowering->target),
        .input = fr_cpu_use(lowering, &input),
        .zero = fused->zero.buffer ? fr_cpu_use(lowering, &fused->zero) : (cpu_ref){0},
    };
    step->conv.planes = fr_ceil_div(step->conv.kernel[0], step->conv.rows_in_word);
    step->panels = fr_ceil_div(step->channels, step->panel_width);
    FR_TRY(divide_image(lowering, step));
    FR_TRY(pack_filters(lowering, conv->node->inputs[1]->weight, zeros, step));
    return fr_cpu_plan_requantise(lowering, fused, &step->output);
}

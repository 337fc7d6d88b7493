// A Pad with zeros before a Conv is folded into the Conv's `pads` attribute.
#include <string.h>

#include "graph/element.h"
#include "rewrites/patterns.h"

#define MOST_PADDING (1 << 20)

// The amounts before each axis and then after each, if the node only adds zeros.
static bool read_zero_padding(const fr_node *pad, int64_t amounts[2 * FR_MAX_RANK], size_t *count) {
    double value = ferrule_node_float(pad, "value", 0);
    int rank = 0;
    if (strcmp(ferrule_node_string(pad, "mode", "constant"), "constant") != 0 || fr_node_input(pad, 3)) return false;
    if ((fr_node_input(pad, 2) && !fr_match_scalar(pad->inputs[2], &value, &rank)) || value != 0) return false;
    const int64_t *listed = ferrule_node_ints(pad, "pads", count);
    const fr_tensor *given = listed ? NULL : fr_edge_tensor(fr_node_input(pad, 1));
    if (given) *count = (size_t)fr_shape_count(&given->shape);
    if ((!listed && !given) || *count > 2 * FR_MAX_RANK || *count < 6 || *count % 2) return false;
    for (size_t i = 0; i < *count; i++) {
        amounts[i] = listed ? listed[i] : fr_get_int(given, (int64_t)i);
        if (amounts[i] < 0 || amounts[i] > (i % (*count / 2) < 2 ? 0 : MOST_PADDING)) return false;
    }
    return true;
}

bool fr_rewrite_padded_conv(fr_builder *builder, fr_node *node) {
    const fr_node *pad = fr_node_is(node, OP_Conv) ? fr_made_by(node->inputs[0], OP_Pad) : NULL;
    int64_t amounts[2 * FR_MAX_RANK], pads[2 * FR_MAX_RANK];
    size_t count = 0, own_count = 0;
    if (!pad || !read_zero_padding(pad, amounts, &count)) return false;
    const char *automatic = ferrule_node_string(node, "auto_pad", "NOTSET");
    bool is_valid = strcmp(automatic, "VALID") == 0;
    const int64_t *own = is_valid ? NULL : ferrule_node_ints(node, "pads", &own_count);
    size_t spatial = count / 2 - 2;
    if ((!is_valid && strcmp(automatic, "NOTSET") != 0) || (own && own_count != 2 * spatial)) return false;
    for (size_t i = 0; i < 2 * spatial; i++) {
        if (own && (own[i] < 0 || own[i] > MOST_PADDING)) return false;
        pads[i] = amounts[i + (i < spatial ? 2 : 4)] + (own ? own[i] : 0);
    }
    // The zeros move the statistics only a little, and every range of bytes includes 0.
    if (!pad->inputs[0]->calibration) pad->inputs[0]->calibration = node->inputs[0]->calibration;
    fr_with_ints(builder, "pads", pads, 2 * spatial);
    FR_WITH_ATTRIBUTES_OF(builder, node, "kernel_shape", "strides", "dilations", "group");
    fr_emit_result(builder, node, 0,
                   FR_EMIT(builder, OP_Conv, pad->inputs[0], node->inputs[1], fr_node_input(node, 2)));
    return true;
}

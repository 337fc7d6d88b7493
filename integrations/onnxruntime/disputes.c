#include "disputes.h"

#include <stdlib.h>
#include <string.h>

// ---- Reading a node ----

// Gives the size of the value, or 0 if the node has no such attribute or it does not fit.
static size_t read_attribute(const ep_node *node, const char *name, OrtOpAttrType type, void *data, size_t room) {
    const OrtOpAttr *attribute = NULL;
    size_t size = 0;
    OrtStatus *status = ep_ort->Node_GetAttributeByName(node->host, name, &attribute);
    if (!status && attribute) status = ep_ort->ReadOpAttr(attribute, type, data, room, &size);
    if (status) size = 0;
    ep_ort->ReleaseStatus(status);
    return size;
}

static int64_t int_of(const ep_node *node, const char *name, int64_t otherwise) {
    int64_t value;
    return read_attribute(node, name, ORT_OP_ATTR_INT, &value, sizeof value) ? value : otherwise;
}

static ep_shape ints_of(const ep_node *node, const char *name) {
    ep_shape list = {0};
    list.rank = read_attribute(node, name, ORT_OP_ATTR_INTS, list.dims, sizeof list.dims) / sizeof *list.dims;
    return list;
}

static bool starts_with(const ep_node *node, const char *name, const char *start) {
    char text[64];
    size_t length = strlen(start);
    return read_attribute(node, name, ORT_OP_ATTR_STRING, text, sizeof text) >= length && !memcmp(text, start, length);
}

// The size of a list, in bytes; 0 if the node has none.
static size_t list_bytes(const ep_node *node, const char *name, OrtOpAttrType type) {
    const OrtOpAttr *attribute = NULL;
    size_t size = 0;
    ep_ort->ReleaseStatus(ep_ort->Node_GetAttributeByName(node->host, name, &attribute));
    if (attribute) ep_ort->ReleaseStatus(ep_ort->ReadOpAttr(attribute, type, NULL, 0, &size)); // it fails, but sizes
    return size;
}

// A list that the caller frees. It is NULL, with a size of 0, if it is absent or there is no memory.
static void *read_list(const ep_node *node, const char *name, OrtOpAttrType type, size_t *size) {
    *size = list_bytes(node, name, type);
    void *list = *size ? malloc(*size) : NULL;
    *size = list ? read_attribute(node, name, type, list, *size) : 0;
    return list;
}

static bool has_attribute(const ep_node *node, const char *name) {
    const OrtOpAttr *attribute = NULL;
    ep_ort->ReleaseStatus(ep_ort->Node_GetAttributeByName(node->host, name, &attribute));
    return attribute != NULL;
}

static const ep_value *at(const ep_values *values, size_t index) {
    return index < values->count && values->items[index].info ? &values->items[index] : NULL;
}

static bool read_weight(const ep_value *value, ep_tensor *tensor) {
    const OrtValue *host = NULL;
    OrtStatus *status = value->is_constant ? ep_ort->ValueInfo_GetInitializerValue(value->info, &host) : NULL;
    if (!status && host) status = ep_tensor_read(host, tensor);
    bool found = !status && host;
    ep_ort->ReleaseStatus(status);
    return found;
}

static bool is_float(const ep_value *value) {
    return value && strstr(ferrule_dtype_name(value->dtype), "float");
}

// ---- The forms on which the answers differ ----

static bool always(const ep_node *node) {
    (void)node;
    return true;
}

static bool may_train(const ep_node *node) {
    const ep_value *mode = at(&node->inputs, 2);
    ep_tensor flag;
    return mode && !(read_weight(mode, &flag) && flag.bytes == 1 && !*(const uint8_t *)flag.data);
}

// A size that is not known counts as 1.
static int64_t window_size(const ep_node *node, size_t axis) {
    ep_shape window = ints_of(node, "kernel_shape");
    if (axis < window.rank) return window.dims[axis];
    const ep_value *filter = at(&node->inputs, strcmp(node->op, "QLinearConv") ? 1 : 3);
    return filter && filter->is_constant && axis + 2 < filter->shape.rank ? filter->shape.dims[axis + 2] : 1;
}

// Whether SAME padding could total -2 or less. A total of -1 is harmless, since half of it is no padding at the start.
static bool may_pad_negatively(const ep_node *node) {
    if (!starts_with(node, "auto_pad", "SAME")) return false;
    ep_shape strides = ints_of(node, "strides");
    for (size_t axis = 0; axis < strides.rank; axis++) {
        if (strides.dims[axis] > 2 && strides.dims[axis] - 1 > window_size(node, axis)) return true;
    }
    return false;
}

static bool pads_dilated_window(const ep_node *node) {
    if (!starts_with(node, "auto_pad", "SAME")) return false;
    ep_shape dilations = ints_of(node, "dilations");
    for (size_t axis = 0; axis < dilations.rank; axis++) {
        if (dilations.dims[axis] > 1) return true;
    }
    return false;
}

// Whether scales other than 1 could leave every size as it is, since sizes are rounded down.
static bool barely_grow(const float *scales, size_t count) {
    bool any_grows = false;
    for (size_t i = 0; i < count; i++) {
        if (scales[i] < 1 || scales[i] >= 2) return false;
        any_grows |= scales[i] > 1;
    }
    return any_grows;
}

static bool may_scale_to_same_shape(const ep_node *node) {
    if (at(&node->inputs, 3)) return starts_with(node, "keep_aspect_ratio_policy", "not_");
    const ep_value *input = at(&node->inputs, node->since < 11 ? 1 : 2);
    if (input) {
        ep_tensor scales;
        return !read_weight(input, &scales) || barely_grow(scales.data, scales.bytes / sizeof(float));
    }
    float scales[FERRULE_MAX_RANK];
    size_t size = read_attribute(node, "scales", ORT_OP_ATTR_FLOATS, scales, sizeof scales);
    return barely_grow(scales, size / sizeof *scales);
}

static bool interpolates_integers(const ep_node *node) {
    return !is_float(at(&node->inputs, 0)) && !starts_with(node, "mode", "nearest");
}

static bool lacks_bound(const ep_node *node) {
    return node->since >= 11 && is_float(at(&node->inputs, 0)) && !(at(&node->inputs, 1) && at(&node->inputs, 2));
}

static bool is_unsorted(const ep_node *node) {
    return !int_of(node, "sorted", 1);
}

static bool takes_mean(const ep_node *node) {
    return starts_with(node, "reduction", "mean");
}

static bool dilates_other_than_planes(const ep_node *node) {
    return has_attribute(node, "dilations") && list_bytes(node, "dilations", ORT_OP_ATTR_INTS) != 2 * sizeof(int64_t);
}

static bool aligns_corners(const ep_node *node) {
    return int_of(node, "align_corners", 0);
}

static bool gives_scores(const ep_node *node) {
    return at(&node->outputs, 3) != NULL;
}

// With more bits and shorter blocks, Ferrule rounds the input as the host does.
static bool only_host_rounds(const ep_node *node) {
    return int_of(node, "accuracy_level", 0) == 4 &&
           (int_of(node, "bits", 4) < 4 || int_of(node, "block_size", 0) > 256);
}

static bool has_few_classes(const ep_node *node, const char *labels) {
    return list_bytes(node, labels, ORT_OP_ATTR_INTS) <= 2 * sizeof(int64_t);
}

// The two agree on the form that converters write: one score for two classes, in votes for the first.
static bool is_unusual_binary(const ep_node *node) {
    if (!has_few_classes(node, "classlabels_int64s")) return false;
    if (list_bytes(node, "classlabels_int64s", ORT_OP_ATTR_INTS) < 2 * sizeof(int64_t) ||
        list_bytes(node, "base_values", ORT_OP_ATTR_FLOATS) > sizeof(float) ||
        has_attribute(node, "base_values_as_tensor") || starts_with(node, "post_transform", "PROBIT"))
        return true;
    size_t id_bytes, weight_bytes;
    int64_t *ids = read_list(node, "class_ids", ORT_OP_ATTR_INTS, &id_bytes);
    float *weights = read_list(node, "class_weights", ORT_OP_ATTR_FLOATS, &weight_bytes);
    bool names_second = !id_bytes, has_negative = false;
    for (size_t i = 0; i < id_bytes / sizeof *ids; i++) names_second |= ids[i] != 0;
    for (size_t i = 0; i < weight_bytes / sizeof *weights; i++) has_negative |= weights[i] < 0;
    free(ids);
    free(weights);
    return names_second || (!has_negative && starts_with(node, "post_transform", "LOGISTIC"));
}

static bool may_lose_base(const ep_node *node) {
    return int_of(node, "n_targets", 1) > 1 &&
           (has_attribute(node, "base_values") || has_attribute(node, "base_values_as_tensor"));
}

static int compare_pairs(const void *a, const void *b) {
    return memcmp(a, b, 2 * sizeof(int64_t));
}

// onnxmltools writes such leaves for an XGBoost regressor with several outputs.
static bool may_vote_twice(const ep_node *node) {
    if (int_of(node, "n_targets", 1) > 1) return false;
    size_t tree_bytes, id_bytes;
    int64_t *trees = read_list(node, "target_treeids", ORT_OP_ATTR_INTS, &tree_bytes);
    int64_t *ids = read_list(node, "target_nodeids", ORT_OP_ATTR_INTS, &id_bytes);
    size_t count = tree_bytes == id_bytes ? id_bytes / sizeof *ids : 0;
    int64_t(*leaves)[2] = count ? malloc(count * sizeof *leaves) : NULL;
    bool repeats = !leaves;
    for (size_t i = 0; leaves && i < count; i++) {
        leaves[i][0] = trees[i];
        leaves[i][1] = ids[i];
    }
    if (leaves) qsort(leaves, count, sizeof *leaves, compare_pairs);
    for (size_t i = 1; !repeats && i < count; i++) repeats = !compare_pairs(leaves[i - 1], leaves[i]);
    free(leaves);
    free(ids);
    free(trees);
    return repeats;
}

static bool is_softmax_or_logistic(const ep_node *node) {
    int64_t transform = int_of(node, "post_transform", 0);
    return transform == 1 || transform == 2;
}

static bool is_binary_without_vectors(const ep_node *node) {
    return has_few_classes(node, "classlabels_ints") && !list_bytes(node, "support_vectors", ORT_OP_ATTR_FLOATS);
}

// The host runs a list of several values along axis 1, or takes only its first if the lengths differ.
static bool may_misplace_list(const ep_node *node) {
    size_t count =
        (list_bytes(node, "imputed_value_floats", ORT_OP_ATTR_FLOATS) + list_bytes(node, "scale", ORT_OP_ATTR_FLOATS)) /
            sizeof(float) +
        list_bytes(node, "imputed_value_int64s", ORT_OP_ATTR_INTS) / sizeof(int64_t);
    const ep_shape *shape = &at(&node->inputs, 0)->shape;
    return count > 1 && (shape->rank != 2 || shape->dims[1] != (int64_t)count);
}

static const struct {
    const char *ops; // names, with a space before and after each
    bool (*applies)(const ep_node *node);
    const char *reason;
} disputes[] = {
    {" Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike ", always,
     "it draws from ONNX Runtime's generator"},
    {" Dropout ", may_train, "in training mode it draws from ONNX Runtime's generator"},
    {" AveragePool Conv ConvInteger FusedConv LpPool MaxPool NhwcMaxPool QLinearAveragePool QLinearConv ",
     may_pad_negatively, "ONNX Runtime shifts the windows where SAME padding would be negative"},
    {" AveragePool LpPool MaxPool NhwcMaxPool ", pads_dilated_window,
     "ONNX Runtime leaves dilations out of SAME padding"},
    {" Resize Upsample ", may_scale_to_same_shape, "ONNX Runtime ignores scales that leave the shape as it is"},
    {" Resize Upsample ", interpolates_integers, "ONNX Runtime rounds interpolated integers in its own way"},
    {" Clip ", lacks_bound, "ONNX Runtime makes infinities finite where a bound is left out"},
    {" TopK ", is_unsorted, "ONNX Runtime has its own order for unsorted results"},
    {" ScatterElements ScatterND ", takes_mean, "ONNX Runtime takes the reduction `mean` for `none`"},
    {" MeanVarianceNormalization ", always, "ONNX Runtime gives NaN where the variance is zero"},
    {" ReduceLogSumExp ", always, "ONNX Runtime can underflow beside an element that is minus infinity"},
    {" DFT STFT ", always, "ONNX Runtime leaves rounding errors in place of zeros, and phases follow their signs"},
    {" Col2Im ", dilates_other_than_planes, "ONNX Runtime gives other sums with dilations along one or three axes"},
    {" AffineGrid ", aligns_corners, "ONNX Runtime puts an axis of size 1 at its other end"},
    {" Attention ", gives_scores, "ONNX Runtime gives masked scores a finite value"},
    {" MatMulNBits ", only_host_rounds, "ONNX Runtime rounds its input to 8 bits, and Ferrule would not"},
    {" TreeEnsembleClassifier ", is_unusual_binary, "ONNX Runtime has its own rules for two classes in this form"},
    {" TreeEnsembleRegressor ", may_lose_base, "ONNX Runtime drops the base of a target that gets no vote"},
    {" TreeEnsembleRegressor ", may_vote_twice, "ONNX Runtime counts only a leaf's first vote for an only target"},
    {" TreeEnsemble ", is_softmax_or_logistic, "ONNX Runtime swaps the transforms SOFTMAX and LOGISTIC"},
    {" SVMClassifier ", is_binary_without_vectors, "ONNX Runtime has its own rules for two classes in this form"},
    {" Imputer Scaler ", may_misplace_list, "ONNX Runtime pairs its values with features in its own way"},
    {" LabelEncoder ", always, "ONNX Runtime treats repeated keys and NaN in its own way"},
    {" DynamicQuantizeLSTM ", always, "ONNX Runtime rounds its states to 8 bits"},
};

static bool lists(const char *ops, const char *op) {
    size_t length = strlen(op);
    for (const char *space = ops; space[1]; space = strchr(space + 1, ' ')) {
        if (!strncmp(space + 1, op, length) && space[1 + length] == ' ') return true;
    }
    return false;
}

const char *ep_dispute(const ep_node *node) {
    for (size_t i = 0; i < sizeof disputes / sizeof *disputes; i++) {
        if (lists(disputes[i].ops, node->op) && disputes[i].applies(node)) return disputes[i].reason;
    }
    return NULL;
}

// The attributes that are switches. A name means a switch in every operator that has it.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ops/rules.h"

// In the order of strcmp. Not listed are those, such as transA, for which the standard says that any value but 0 is on.
static const char *const switches[] = {
    "align_corners",
    "allowzero",
    "antialias",
    "batch_axis",
    "broadcast",
    "ceil_mode",
    "center_point_box",
    "count_include_pad",
    "detect_negative",
    "detect_positive",
    "directions",
    "exclude_outside",
    "exclusive",
    "fmod",
    "input_forget",
    "interleaved",
    "inverse",
    "is_case_sensitive",
    "is_causal",
    "keepdims",
    "largest",
    "layout",
    "new_axis",
    "noop_with_empty_axes",
    "onesided",
    "periodic",
    "reverse",
    "saturate",
    "scan_input_directions",
    "scan_output_directions",
    "select_last_index",
    "sorted",
    "spatial",
    "storage_order",
    "time_axis",
    "training_mode",
    "upper",
};

static int compare_name(const void *name, const void *entry) {
    return strcmp(name, *(const char *const *)entry);
}

fr_status fr_check_switches(const fr_node *node) {
    for (int i = 0; i < node->attribute_count; i++) {
        const fr_attribute *attribute = &node->attributes[i];
        if (attribute->kind != FR_ATTRIBUTE_INT && attribute->kind != FR_ATTRIBUTE_INTS) continue;
        for (size_t k = 0; k < attribute->count; k++) {
            int64_t value = attribute->ints[k];
            if (value == 0 || value == 1) continue;
            FR_CHECK_SUPPORT(!bsearch(attribute->name, switches, FR_COUNT_OF(switches), sizeof *switches, compare_name),
                             "attribute '%s' is %" PRId64 ", but only 0 and 1 are supported", attribute->name, value);
            break;
        }
    }
    return NULL;
}

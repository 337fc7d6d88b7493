// Groups of layers that get one precision together, and what each precision would gain and cost in them.
#ifndef FR_PRECISION_GROUPS_H
#define FR_PRECISION_GROUPS_H

#include "precision/ranges.h"

// The search's precisions, the most accurate first.
#define FR_METHOD_COUNT 5
extern const fr_precision fr_methods[FR_METHOD_COUNT];

typedef struct fr_method_facts {
    bool is_offered;
    double seconds;       // of the group's steps
    double squared_error; // of the outputs, when only this group has the precision
} fr_method_facts;

// Most groups are one layer. The two products of spelled-out attention are one group, since they run as one step. So
// are dense layers of one shape that read one value, such as a query, a key and a value.
typedef struct fr_group {
    fr_node_list layers;
    // It reaches a float output through floats alone, so its error can be measured. Otherwise it stays float32.
    bool is_measurable;
    fr_key kind; // equal for groups that do the same work; see fr_time_groups
    fr_method_facts with[FR_PRECISION_COUNT];
    // If both are calibrated convolutions, the group whose result it reads, else NULL. When just one of the two is in
    // int8, converting between bytes and floats takes about this much more time.
    struct fr_group *source;
    double conversion_seconds;
    fr_precision precision; // in the choices that fr_choices_of_groups makes
} fr_group;

typedef struct fr_groups {
    fr_group *items; // in the model's order
    size_t count;
    fr_map by_layer;         // by name
    bool *follows_layers;    // for each of the model's outputs: whether a layer can change it
    const fr_ranges *ranges; // and the kinds of calibration that int8 layers get from them
    unsigned calibrated;
} fr_groups;

// The groups live in the harness's arena, apart from `by_layer`, which the caller frees even on failure.
fr_status fr_find_groups(fr_harness *harness, fr_groups *groups);
// A backend may run a convolution within the step of the next one. This puts such pairs in one group, and leaves the
// first one's empty.
fr_status fr_join_fused_groups(fr_harness *harness, fr_groups *groups, const fr_sample_inputs *sample);
// Gives the groups a calibration, and links those that would pass bytes to each other.
fr_status fr_calibrate_groups(fr_harness *harness, fr_groups *groups, const fr_ranges *ranges, unsigned kinds);

static inline fr_group *fr_group_of(const fr_groups *groups, const char *layer) {
    return layer ? fr_map_get(&groups->by_layer, fr_name_key(layer)) : NULL;
}

// Gives each group that is offered the precision that one, and the others float32.
void fr_give_groups(const fr_groups *groups, fr_precision precision);
// Makes choices from each group's `precision`. `choices` starts zeroed; free it even on failure.
fr_status fr_choices_of_groups(const fr_groups *groups, bool is_forced, fr_choices *choices);
fr_status fr_open_trial_of_groups(fr_harness *harness, const fr_groups *groups, bool is_forced,
                                  ferrule_session **trial);

#endif

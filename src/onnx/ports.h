// A model's inputs and outputs: finding them by name, and holding values against their declarations.
#ifndef FR_ONNX_PORTS_H
#define FR_ONNX_PORTS_H

#include "onnx/model.h"

// Inputs are numbered with those that must be fed first, then those with a default.
const ferrule_port *fr_input_port(const fr_model *model, size_t index);
// `likely` is the index to try first. The errors list the names that there are.
fr_status fr_find_input(const fr_model *model, const char *name, size_t likely, size_t *index);
fr_status fr_find_output(const fr_model *model, const char *name, size_t likely, size_t *index);
// Leaves the model only the outputs of these names, in this order. An empty list leaves it as it is.
fr_status fr_keep_outputs(fr_model *model, const fr_name_list *names);
// Types, ranks and fixed sizes must be as declared, except that a scalar may have any shape. What an optional holds may
// stand for it.
fr_status fr_check_input(const fr_model *model, size_t index, const ferrule_value *value);
// Names each input that must be fed but is NULL in `inputs`.
fr_status fr_missing_inputs(const fr_model *model, ferrule_value *const *inputs);

// An empty optional stands for None. It may be fed for any required input, as long as the run does not read that.
static inline bool fr_value_is_none(const ferrule_value *value) {
    return value->kind == FERRULE_OPTIONAL && !value->item_count;
}

#endif
